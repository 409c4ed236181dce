//! Operations on one element. Their meaning here is what every backend must compute.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

use crate::DType;

/// One element of any type; a bool is 0 or 1. Equal only when the bits are.
#[derive(Clone, Copy)]
pub enum Literal {
    Float(f32),
    Int(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub enum UnaryOp {
    Neg,
    Abs,
    /// Logical for bools, bitwise for integers.
    Not,
    Exp,
    Log,
    Log1p,
    Sqrt,
    Rsqrt,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Trunc,
}

/// Both operands have one type. Integers wrap; arithmetic never sees bools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero, and give zero when divided by zero.
    Div,
    /// Has the dividend's sign; zero for an integer divided by zero.
    Rem,
    /// Floats only.
    Pow,
    /// NaN if either is.
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    And,
    Or,
    Xor,
}

/// Reductions take f32 or i64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub enum ReduceOp {
    Sum,
    Max,
    Min,
    Product,
}

impl Literal {
    /// `value` as the nearest element of `dtype`.
    pub fn of(value: f64, dtype: DType) -> Literal {
        if dtype.is_float() { Literal::Float(value as f32) } else { Literal::Int(value as i64) }
            .cast(dtype)
    }

    pub fn as_f32(self) -> f32 {
        match self {
            Literal::Float(x) => x,
            Literal::Int(x) => x as f32,
        }
    }

    pub fn as_i64(self) -> i64 {
        match self {
            Literal::Float(x) => x as i64,
            Literal::Int(x) => x,
        }
    }

    /// Floats round to nearest even. A float becomes an integer by truncating to i64, saturating
    /// and with NaN as zero; integers then wrap.
    pub fn cast(self, dtype: DType) -> Literal {
        match dtype {
            DType::F32 => Literal::Float(self.as_f32()),
            DType::BF16 => Literal::Float(bf16::from_f32(self.as_f32()).to_f32()),
            DType::F16 => Literal::Float(f16::from_f32(self.as_f32()).to_f32()),
            DType::I64 => Literal::Int(self.as_i64()),
            DType::I32 => Literal::Int((self.as_i64() as i32).into()),
            DType::I8 => Literal::Int((self.as_i64() as i8).into()),
            DType::U8 => Literal::Int((self.as_i64() as u8).into()),
            DType::Bool => Literal::Int((self.as_f32() != 0.0).into()),
        }
    }

    pub(crate) fn bits(self) -> (bool, i64) {
        match self {
            Literal::Float(x) => (true, x.to_bits().into()),
            Literal::Int(x) => (false, x),
        }
    }
}

impl UnaryOp {
    pub fn apply(self, operand: Literal, dtype: DType) -> Literal {
        let x = match (self, operand) {
            (UnaryOp::Not, Literal::Int(x)) if dtype == DType::Bool => return Literal::Int(x ^ 1),
            (UnaryOp::Not, Literal::Int(x)) => return Literal::Int(!x).cast(dtype),
            (UnaryOp::Neg, Literal::Int(x)) => return Literal::Int(x.wrapping_neg()).cast(dtype),
            (UnaryOp::Abs, Literal::Int(x)) => return Literal::Int(x.wrapping_abs()).cast(dtype),
            (_, Literal::Int(_)) => return operand,
            (_, Literal::Float(x)) => f64::from(x),
        };
        let y = match self {
            UnaryOp::Neg => -x,
            UnaryOp::Abs => x.abs(),
            UnaryOp::Not => x,
            UnaryOp::Exp => libm::exp(x),
            UnaryOp::Log => libm::log(x),
            UnaryOp::Log1p => libm::log1p(x),
            UnaryOp::Sqrt => x.sqrt(),
            UnaryOp::Rsqrt => x.sqrt().recip(),
            UnaryOp::Sin => libm::sin(x),
            UnaryOp::Cos => libm::cos(x),
            UnaryOp::Tanh => libm::tanh(x),
            UnaryOp::Sigmoid => (1.0 + libm::exp(-x)).recip(),
            UnaryOp::Erf => libm::erf(x),
            UnaryOp::Floor => x.floor(),
            UnaryOp::Ceil => x.ceil(),
            UnaryOp::Round => x.round_ties_even(),
            UnaryOp::Trunc => x.trunc(),
        };
        Literal::of(y, dtype)
    }
}

impl BinaryOp {
    pub fn is_comparison(self) -> bool {
        matches!(self, BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le)
    }

    /// `dtype` is the result's.
    pub fn apply(self, left: Literal, right: Literal, dtype: DType) -> Literal {
        let result = match (left, right) {
            (Literal::Int(a), Literal::Int(b)) => Literal::Int(match self {
                BinaryOp::Add => a.wrapping_add(b),
                BinaryOp::Sub => a.wrapping_sub(b),
                BinaryOp::Mul => a.wrapping_mul(b),
                BinaryOp::Div | BinaryOp::Rem if b == 0 => 0,
                BinaryOp::Div => a.wrapping_div(b),
                BinaryOp::Rem => a.wrapping_rem(b),
                BinaryOp::Pow => a.wrapping_pow(b as u32),
                BinaryOp::Max => a.max(b),
                BinaryOp::Min => a.min(b),
                BinaryOp::Eq => (a == b).into(),
                BinaryOp::Ne => (a != b).into(),
                BinaryOp::Lt => (a < b).into(),
                BinaryOp::Le => (a <= b).into(),
                BinaryOp::And => a & b,
                BinaryOp::Or => a | b,
                BinaryOp::Xor => a ^ b,
            }),
            _ => {
                let (a, b) = (left.as_f32(), right.as_f32());
                Literal::Float(match self {
                    BinaryOp::Add => a + b,
                    BinaryOp::Sub => a - b,
                    BinaryOp::Mul => a * b,
                    BinaryOp::Div => a / b,
                    BinaryOp::Rem => a % b,
                    BinaryOp::Pow => libm::powf(a, b),
                    BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f32::NAN,
                    BinaryOp::Max => a.max(b),
                    BinaryOp::Min => a.min(b),
                    BinaryOp::Eq => (a == b).into(),
                    BinaryOp::Ne => (a != b).into(),
                    BinaryOp::Lt => (a < b).into(),
                    BinaryOp::Le => (a <= b).into(),
                    BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => f32::NAN,
                })
            }
        };
        result.cast(dtype)
    }
}

impl ReduceOp {
    /// The operation that joins two partial results.
    pub fn combiner(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Max => BinaryOp::Max,
            ReduceOp::Min => BinaryOp::Min,
            ReduceOp::Product => BinaryOp::Mul,
        }
    }

    pub fn identity(self, dtype: DType) -> Literal {
        let [lowest, highest]: [f64; 2] = match dtype {
            DType::Bool => [0.0, 1.0],
            DType::U8 => [0.0, u8::MAX.into()],
            DType::I8 => [i8::MIN.into(), i8::MAX.into()],
            DType::I32 => [i32::MIN.into(), i32::MAX.into()],
            _ => [f64::NEG_INFINITY, f64::INFINITY],
        };
        match self {
            ReduceOp::Sum => Literal::of(0.0, dtype),
            ReduceOp::Max => Literal::of(lowest, dtype),
            ReduceOp::Min => Literal::of(highest, dtype),
            ReduceOp::Product => Literal::of(1.0, dtype),
        }
    }
}

/// SplitMix64's increment.
pub const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// SplitMix64's output function.
#[inline(always)]
pub const fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Element `counter` of a stream of numbers that are uniform in `[0, 1)`.
#[inline(always)]
pub const fn uniform(key: i64, stream: i64, counter: i64) -> f32 {
    let origin = mix(mix(key as u64).wrapping_add(stream as u64));
    let bits = mix(origin.wrapping_add((counter as u64).wrapping_mul(GOLDEN_GAMMA)));
    (bits >> 40) as i32 as f32 / (1 << 24) as f32
}

impl PartialEq for Literal {
    fn eq(&self, other: &Literal) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Literal {}

impl Ord for Literal {
    fn cmp(&self, other: &Literal) -> std::cmp::Ordering {
        self.bits().cmp(&other.bits())
    }
}

impl PartialOrd for Literal {
    fn partial_cmp(&self, other: &Literal) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

/// As its bits, since JSON has no infinities.
impl serde::Serialize for Literal {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.bits().serialize(serializer)
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Literal::Float(x) => write!(f, "{x:?}"),
            Literal::Int(x) => write!(f, "{x}"),
        }
    }
}
