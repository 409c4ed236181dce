//! Reads a case's files, whose format `tests/cases/make_cases.py` describes.

use std::fmt::Debug;
use std::sync::LazyLock;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tensorweld::{Array, Element, bf16};

static INDEX: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let index: Value = serde_json::from_str(include_str!("../../cases/cases.json")).unwrap();
    index["cases"].as_array().unwrap().clone()
});

pub fn names() -> impl Iterator<Item = &'static str> {
    INDEX.iter().map(|entry| entry["name"].as_str().unwrap())
}

/// An element of any type, exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Float(f32),
    Int(i64),
}

pub trait Stored: Element + Copy + Debug {
    const NAME: &str;
    fn decode_one(bytes: &[u8]) -> Self;
    fn number(self) -> Number;
}

macro_rules! stored {
    ($($type:ident: $decode:expr, $number:ident;)*) => {$(
        impl Stored for $type {
            const NAME: &str = stringify!($type);

            fn decode_one(bytes: &[u8]) -> Self {
                $decode(bytes.try_into().unwrap())
            }

            fn number(self) -> Number {
                Number::$number(self.into())
            }
        }
    )*};
}

stored! {
    f32: f32::from_le_bytes, Float;
    bf16: bf16::from_le_bytes, Float;
    i64: i64::from_le_bytes, Int;
    i32: i32::from_le_bytes, Int;
    bool: |[byte]: [u8; 1]| byte != 0, Int;
}

pub struct Case {
    entry: &'static Value,
    tensors: SafeTensors<'static>,
}

impl Case {
    pub fn new(name: &str, bytes: &'static [u8]) -> Case {
        let entry = INDEX.iter().find(|entry| entry["name"] == name).unwrap();
        Case { entry, tensors: SafeTensors::deserialize(bytes).unwrap() }
    }

    fn read<T: Stored>(&self, key: &str) -> Vec<T> {
        let data = self.tensors.tensor(key).unwrap().data();
        data.chunks(size_of::<T>()).map(T::decode_one).collect()
    }

    pub fn input<T: Stored>(&self, name: &str) -> Vec<T> {
        self.read(&format!("in.{name}"))
    }

    pub fn cotangent(&self, shape: &[usize]) -> Vec<f32> {
        assert_eq!(self.tensors.tensor("cot").unwrap().shape(), shape);
        self.read("cot")
    }

    pub fn check_result<T: Stored>(&self, result: &Array<T>) -> Result<(), String> {
        let (wanted, name) = (&self.entry["out"], &self.entry["name"]);
        if wanted["dtype"] != T::NAME || wanted["shape"] != Value::from(result.shape()) {
            return Err(format!("{name} gives {result:?}, not {wanted}"));
        }
        self.check("out", &result.to_vec().unwrap())
    }

    /// `all` holds the gradients end to end.
    pub fn check_gradients(&self, mut all: &[f32]) -> Result<(), String> {
        for input in self.entry["grad"].as_array().unwrap() {
            let key = format!("grad.{}", input.as_str().unwrap());
            let count = self.read::<f32>(&key).len().min(all.len());
            self.check(&key, all.split_off(..count).unwrap())?;
        }
        assert!(all.is_empty(), "{} has too many gradients", self.entry["name"]);
        Ok(())
    }

    pub fn check<T: Stored>(&self, key: &str, got: &[T]) -> Result<(), String> {
        let wanted: Vec<Number> = match self.tensors.tensor(key).unwrap().dtype() {
            Dtype::F32 => self.read::<f32>(key).into_iter().map(Number::Float).collect(),
            _ => self.read::<T>(key).into_iter().map(T::number).collect(),
        };
        let [rtol, atol] = ["rtol", "atol"].map(|name| self.entry[name].as_f64().unwrap());
        let agree = |got: Number, wanted: Number| match (got, wanted) {
            (Number::Float(a), Number::Float(b)) if b.is_finite() => {
                (f64::from(a) - f64::from(b)).abs() <= atol + rtol * f64::from(b.abs())
            }
            (Number::Float(a), Number::Float(b)) if b.is_nan() => a.is_nan(),
            _ => got == wanted,
        };
        let name = &self.entry["name"];
        assert_eq!(got.len(), wanted.len(), "the length of `{key}` of {name}");
        match (0..got.len()).find(|&at| !agree(got[at].number(), wanted[at])) {
            Some(at) => Err(format!("{name}: {key}[{at}] is {:?}, not {:?}", got[at], wanted[at])),
            None => Ok(()),
        }
    }
}
