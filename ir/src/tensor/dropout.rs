//! Dropout.

use super::attention::is_softmax;
use crate::record::{Outcome, attempt, is_training, mistake};
use crate::{DType, Expr, Tensor};

impl Tensor {
    /// In a `#[train]` entry point, zeros each element with probability `p` and scales the others
    /// by `1 / (1 - p)`. Elsewhere it changes nothing.
    pub fn dropout(self, p: f64) -> Tensor {
        attempt("dropout", || {
            let factor = factor(&self.sizes()?, p, is_softmax(self.id()?))?;
            Ok(factor.map_or(self, |factor| self.in_f32("dropout", |x| Ok(x * factor))))
        })
    }
}

/// What dropout multiplies by, if it changes anything.
///
/// Hashing each of attention's probabilities would take longer than the attention. So theirs is the
/// wrapping product of a random odd number for the row and a random number for the column. Within a
/// row those are independent and uniform.
pub(super) fn factor(shape: &[Expr], p: f64, of_attention: bool) -> Outcome<Option<Tensor>> {
    if !(0.0..=1.0).contains(&p) {
        return Err(mistake(format!("the probability {p} is not between 0 and 1")));
    }
    if p == 0.0 || !is_training() {
        return Ok(None);
    }
    let is_dropped = match *shape {
        [ref heads @ .., rows, cols] if of_attention => {
            let [rows, cols] =
                [[rows, Expr::ONE], [Expr::ONE, cols]].map(|own| word(&[heads, &own].concat()));
            let limit = (f64::from(i32::MIN) + p * 2f64.powi(32)) as i32;
            ((rows * 2 + 1) * cols).lt(i64::from(limit))
        }
        _ => Tensor::rand(shape.to_vec()).lt(p),
    };
    Ok(Some(is_dropped.where_cond(0.0, if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })))
}

/// Uniform over all i32s.
fn word(shape: &[Expr]) -> Tensor {
    let half = || (Tensor::rand(shape.to_vec()) * 65536.0).to_dtype(DType::I32);
    half() * 65536 + half()
}
