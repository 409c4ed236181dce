//! The gradients of a model's parameters.

use rustc_hash::FxHashMap;

use super::differentiate;
use crate::record::{attempt, try_attempt, with};
use crate::{DType, Operand, Param, Slot, Tensor};

/// A gradient for each of some parameters, from [`Tensor::backward`].
#[derive(Clone, Debug, Default)]
pub struct Grads {
    pairs: Vec<(Param, Tensor)>,
    places: FxHashMap<Param, usize>,
}

impl Tensor {
    /// The gradient of this scalar for every unfrozen parameter that it depends on.
    pub fn backward(self) -> Grads {
        let (params, snapshots): (Vec<Param>, Vec<Tensor>) = with(|recorder| {
            let trained =
                recorder.slots.iter().enumerate().filter(|(_, slot)| slot.is_param && !slot.frozen);
            trained
                .flat_map(|(id, slot)| {
                    slot.snapshots.iter().map(move |&value| (Param(Slot(id)), value))
                })
                .unzip()
        });
        let gradients =
            try_attempt("backward", || differentiate(self, &snapshots)).unwrap_or_default();
        params
            .into_iter()
            .zip(gradients)
            .filter_map(|(param, gradient)| Some((param, gradient?)))
            .collect()
    }
}

impl Grads {
    /// The parameter's gradient, if it has one here. Asking for one that no entry point ever has
    /// is a build error, since the parameter would silently stay as it is.
    pub fn get(&self, param: Param) -> Option<Tensor> {
        let gradient = self.places.get(&param).map(|&place| self.pairs[place].1);
        let noted = param.0.edit(|slot| {
            slot.wants_gradient |= !slot.frozen;
            slot.has_gradient |= gradient.is_some();
        });
        noted.ok().and(gradient)
    }

    /// The gradients of these parameters alone.
    pub fn only(&self, params: impl IntoIterator<Item = Param>) -> Grads {
        let mut places: Vec<usize> =
            params.into_iter().filter_map(|param| self.places.get(&param).copied()).collect();
        places.sort_unstable();
        places.dedup();
        places.into_iter().map(|place| self.pairs[place]).collect()
    }

    /// The Euclidean norm of all the gradients together.
    pub fn norm(&self) -> Tensor {
        if self.pairs.is_empty() {
            return Tensor::zeros(());
        }
        let squares =
            self.pairs.iter().map(|(_, gradient)| gradient.to_dtype(DType::F32).square().sum_all());
        attempt("norm", || Ok(Tensor::stack(squares, 0).sum_all().sqrt()))
    }

    /// The gradients, scaled down if need be so that their [`norm`](Self::norm) is at most `max`.
    pub fn clip_norm(&self, max: impl Into<Operand>) -> Grads {
        let scale =
            attempt(
                "clip_norm",
                || Ok((Tensor::full((), max) / (self.norm() + 1e-6)).minimum(1.0)),
            );
        self.pairs.iter().map(|&(param, gradient)| (param, gradient * scale)).collect()
    }
}

/// Gradients given for one parameter add up.
impl FromIterator<(Param, Tensor)> for Grads {
    fn from_iter<I: IntoIterator<Item = (Param, Tensor)>>(pairs: I) -> Grads {
        let mut grads = Grads::default();
        for (param, gradient) in pairs {
            match *grads.places.entry(param).or_insert(grads.pairs.len()) {
                place if place < grads.pairs.len() => grads.pairs[place].1 += gradient,
                _ => grads.pairs.push((param, gradient)),
            }
        }
        grads
    }
}

impl IntoIterator for Grads {
    type Item = (Param, Tensor);
    type IntoIter = std::vec::IntoIter<(Param, Tensor)>;

    fn into_iter(self) -> Self::IntoIter {
        self.pairs.into_iter()
    }
}
