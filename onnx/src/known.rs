//! Small tensors whose elements are known while the crate builds, such as shapes and axes.

use tensorweld_ir::{DType, Dim, Expr, Literal, Operand, Tensor};

use crate::{Result, proto};

/// The most elements of a result that is computed while the crate builds.
const MOST_ELEMENTS: i64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer or a bool, which may depend on run-time sizes.
    Int(Expr),
    Float(f32),
}

#[derive(Clone, Debug)]
pub struct Known {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In row-major order.
    pub elements: Vec<Number>,
}

impl Number {
    pub fn literal(self) -> Option<Literal> {
        match self {
            Number::Int(size) => size.as_const().map(Literal::Int),
            Number::Float(value) => Some(Literal::Float(value)),
        }
    }

    pub fn size(self) -> Option<Expr> {
        if let Number::Int(size) = self { Some(size) } else { None }
    }

    pub fn operand(self) -> Operand {
        match self {
            Number::Int(size) => Dim::from(size).into(),
            Number::Float(value) => f64::from(value).into(),
        }
    }
}

impl From<Literal> for Number {
    fn from(literal: Literal) -> Number {
        match literal {
            Literal::Int(value) => Number::Int(value.into()),
            Literal::Float(value) => Number::Float(value),
        }
    }
}

impl Known {
    pub fn read(tensor: &proto::Tensor) -> Result<Known> {
        let elements = tensor.elements()?.into_iter().map(Number::from).collect();
        Ok(Known { dtype: tensor.dtype()?, shape: tensor.shape()?, elements })
    }

    pub fn scalar(dtype: DType, number: Number) -> Known {
        Known { dtype, shape: Vec::new(), elements: vec![number] }
    }

    pub fn list(dtype: DType, elements: impl IntoIterator<Item = Number>) -> Known {
        let elements = Vec::from_iter(elements);
        Known { dtype, shape: vec![elements.len()], elements }
    }

    /// A tensor from its element at each position, if its shape is fixed and small and it has them all.
    pub fn from_fn(
        dtype: DType,
        shape: &[Expr],
        element: impl Fn(&[usize]) -> Option<Number>,
    ) -> Option<Known> {
        let small = |size: &Expr| size.as_const().filter(|size| (0..=MOST_ELEMENTS).contains(size));
        let shape = shape.iter().map(small).collect::<Option<Vec<_>>>()?;
        let room = shape.iter().fold(1, |count: i64, &size| count.saturating_mul(size.max(1)));
        if room > MOST_ELEMENTS {
            return None;
        }
        let shape = Vec::from_iter(shape.into_iter().map(|size| size as usize));
        let mut position = vec![0; shape.len()];
        let elements = (0..shape.iter().product()).map(|mut flat: usize| {
            for (at, size) in position.iter_mut().zip(&shape).rev() {
                (*at, flat) = (flat % size, flat / size);
            }
            element(&position)
        });
        Some(Known { dtype, elements: elements.collect::<Option<_>>()?, shape })
    }

    /// The element at a position of a shape that this one broadcasts to.
    pub fn at(&self, position: &[usize]) -> Option<Number> {
        let own = &position[position.len().checked_sub(self.shape.len())?..];
        let flat = own.iter().zip(&self.shape).try_fold(0, |flat, (&at, &size)| match size {
            1 => Some(flat),
            _ => (at < size).then_some(flat * size + at),
        });
        self.elements.get(flat?).copied()
    }

    /// Its element, if it has just one.
    pub fn only(&self) -> Option<Number> {
        if let [only] = self.elements[..] { Some(only) } else { None }
    }

    pub fn sizes(&self) -> Option<Vec<Expr>> {
        self.elements.iter().map(|number| number.size()).collect()
    }

    pub fn floats(&self) -> Option<Vec<f64>> {
        self.elements.iter().map(|number| Some(number.literal()?.as_f32().into())).collect()
    }

    /// Constants and positions are recorded as such, which lets the compiler see through masks.
    pub fn tensor(&self) -> Tensor {
        let is_same = |a: &Number, b: &Number| match (a, b) {
            (Number::Float(a), Number::Float(b)) => a.to_bits() == b.to_bits(),
            _ => a == b,
        };
        let (count, shape) = (self.elements.len(), self.shape.clone());
        let tensor = match &self.elements[..] {
            [] => Tensor::zeros(shape),
            [first, rest @ ..] if rest.iter().all(|own| is_same(own, first)) => {
                Tensor::full(shape, first.operand())
            }
            all if (0..).zip(all).all(|(at, own)| *own == Number::Int(at.into())) => {
                Tensor::arange(count).reshape(shape)
            }
            all => Tensor::from_values(all.iter().map(|own| own.operand())).reshape(shape),
        };
        tensor.to_dtype(self.dtype)
    }
}
