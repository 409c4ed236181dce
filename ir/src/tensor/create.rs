//! Tensors made from nothing.

use std::f64::consts::TAU;

use super::check_sizes;
use crate::graph::Op;
use crate::record::{attempt, emit, mistake, with};
use crate::state::random_key;
use crate::{DType, Dim, Expr, Literal, Operand, Shape, Tensor};

impl Tensor {
    /// f32 zeros.
    pub fn zeros(shape: impl Into<Shape>) -> Tensor {
        attempt("zeros", || Ok(Tensor::full(shape, 0.0)))
    }

    /// f32 ones.
    pub fn ones(shape: impl Into<Shape>) -> Tensor {
        attempt("ones", || Ok(Tensor::full(shape, 1.0)))
    }

    /// Copies of `value`: f32 for a float, i64 for an integer or a size.
    pub fn full(shape: impl Into<Shape>, value: impl Into<Operand>) -> Tensor {
        let shape = shape.into().0;
        attempt("full", || {
            check_sizes(&shape)?;
            let value = value.into();
            Ok(value.as_tensor(value.natural_dtype()?).expand(Shape(shape)))
        })
    }

    /// A list of numbers as one axis. Constants become data in the binary.
    pub fn from_values(values: impl IntoIterator<Item = impl Into<Operand>>) -> Tensor {
        Tensor::listing(values.into_iter().map(Into::into).collect())
    }

    fn listing(values: Vec<Operand>) -> Tensor {
        let constants: Option<Vec<Literal>> = values.iter().map(|value| value.constant()).collect();
        attempt("from_values", || {
            let Some(constants) = constants.filter(|constants| constants.len() > 1) else {
                return Ok(Tensor::cat(values.into_iter().map(|value| Tensor::full(1, value)), 0));
            };
            let has_floats = constants.iter().any(|value| matches!(value, Literal::Float(_)));
            let dtype = if has_floats { DType::F32 } else { DType::I64 };
            let table = constants.iter().map(|value| value.cast(dtype)).collect();
            Ok(emit(Op::Table(table), &[], dtype, &[Dim::from(constants.len()).expr()]))
        })
    }

    /// Zeros of this tensor's shape and type.
    pub fn zeros_like(self) -> Tensor {
        attempt("zeros_like", || {
            self.layout().map(|(dtype, shape)| Tensor::splat(0.0, dtype, &shape))
        })
    }

    /// Ones of this tensor's shape and type.
    pub fn ones_like(self) -> Tensor {
        attempt("ones_like", || {
            self.layout().map(|(dtype, shape)| Tensor::splat(1.0, dtype, &shape))
        })
    }

    /// The i64 values `0..length`.
    pub fn arange(length: impl Into<Dim>) -> Tensor {
        let shape = [length.into().expr()];
        attempt("arange", || check_sizes(&shape).map(|()| emit(Op::Iota, &[], DType::I64, &shape)))
    }

    /// The f32 identity matrix.
    pub fn eye(size: impl Into<Dim>) -> Tensor {
        attempt("eye", || {
            let positions = Tensor::arange(size);
            Ok(positions.unsqueeze(1).eq(positions).to_dtype(DType::F32))
        })
    }

    /// `count` evenly spaced f32 values from `start` to `end`, both included.
    pub fn linspace(start: f64, end: f64, count: impl Into<Dim>) -> Tensor {
        let count = count.into();
        let gaps = Dim::from((count - 1).expr().greatest(Expr::ONE));
        attempt("linspace", || {
            let share = Tensor::arange(count) / gaps;
            Ok((1.0 - share) * start + share * end)
        })
    }

    /// i64 values uniform in `low..high`, a range of at most 2²⁴.
    pub fn randint(low: i64, high: i64, shape: impl Into<Shape>) -> Tensor {
        /// How many different values `rand` has.
        const LEVELS: i64 = 1 << 24;
        let shape = shape.into();
        attempt("randint", || {
            let count = high.saturating_sub(low);
            if !(1..=LEVELS).contains(&count) {
                return Err(mistake(format!("{low}..{high} must have from 1 to {LEVELS} values")));
            }
            // Two draws, so that no value is noticeably likelier than another.
            let draw = || (Tensor::rand(shape.clone()) * LEVELS).to_dtype(DType::I64);
            Ok((draw() * LEVELS + draw()).fmod(count) + low)
        })
    }

    /// f32 values uniform in `[0, 1)`, fresh on every call and equal on every device.
    pub fn rand(shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into().0;
        attempt("rand", || {
            check_sizes(&shape)?;
            let key = random_key();
            let stream = with(|recorder| {
                recorder.streams += 1;
                recorder.streams
            });
            Ok(emit(Op::Random { stream }, &[key], DType::F32, &shape))
        })
    }

    /// f32 values from the standard normal distribution.
    pub fn randn(shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into();
        attempt("randn", || {
            let radius = ((1.0 - Tensor::rand(shape.clone())).log() * -2.0).sqrt();
            Ok(radius * (Tensor::rand(shape) * TAU).cos())
        })
    }

    pub(crate) fn splat(value: f64, dtype: DType, shape: &[Expr]) -> Tensor {
        emit(Op::Const(Literal::of(value, dtype)), &[], dtype, shape)
    }
}
