//! The gradients of a model's parameters.

use rustc_hash::{FxHashMap, FxHashSet};

use super::differentiate;
use crate::record::{attempt, try_attempt, with};
use crate::{DType, Operand, Param, Slot, Tensor};

/// A gradient for each of some parameters, from [`Tensor::backward`].
#[derive(Clone, Debug, Default)]
pub struct Grads {
    pairs: Vec<(Param, Tensor)>,
    places: FxHashMap<Param, usize>,
}

/// Whether a parameter has a gradient in a call. It is noted with the parameter, so that it holds
/// also after a `Grads` has been taken apart and collected again.
#[derive(Clone, Copy)]
pub(crate) enum Presence {
    /// Nothing has given it one yet.
    Unknown,
    /// A backward pass has.
    Certain,
    /// Only a sum of earlier calls' gradients has, and this tells whether the sum has any.
    If(Tensor),
}

impl Tensor {
    /// The gradient of this scalar for every unfrozen parameter that it depends on.
    pub fn backward(self) -> Grads {
        let loss = self.id().ok();
        let trained = with(|recorder| {
            loss.and_then(|loss| recorder.snapshots_behind(loss)).unwrap_or_else(|| {
                let slots = recorder.slots.iter().enumerate().filter(|(_, slot)| slot.is_trained());
                Vec::from_iter(slots.flat_map(|(id, slot)| {
                    slot.snapshots.iter().map(move |&value| (Param(Slot(id, 0)), value))
                }))
            })
        });
        let (params, snapshots): (Vec<Param>, Vec<Tensor>) = trained.into_iter().unzip();
        let gradients =
            try_attempt("backward", || differentiate(self, &snapshots)).unwrap_or_default();
        let found = params.into_iter().zip(gradients);
        let grads: Grads = found.filter_map(|(param, gradient)| Some((param, gradient?))).collect();
        grads.pairs.iter().for_each(|(param, _)| param.set_presence(Presence::Certain));
        grads
    }
}

impl Param {
    pub(crate) fn presence(self) -> Presence {
        self.0.edit(|slot| slot.presence).unwrap_or(Presence::Unknown)
    }

    pub(crate) fn set_presence(self, presence: Presence) {
        let _ = self.0.edit(|slot| slot.presence = presence);
    }
}

impl Grads {
    /// The parameter's gradient, if it has one here. Asking for one that no entry point ever has
    /// is a build error, since the parameter would silently stay as it is.
    pub fn get(&self, param: Param) -> Option<Tensor> {
        let gradient = self.places.get(&param).map(|&place| self.pairs[place].1);
        let noted = param.0.edit(|slot| {
            slot.wants_gradient |= !slot.frozen;
            // A sum has a place for every parameter, so only what was added to it counts.
            slot.has_gradient |= gradient.is_some() && !matches!(slot.presence, Presence::If(_));
        });
        noted.ok().and(gradient)
    }

    /// Gradients summed over earlier calls, each with whether any of them had one. A parameter that
    /// is given again keeps its first.
    #[doc(hidden)]
    pub fn summed(sums: impl IntoIterator<Item = ((Param, Tensor), Tensor)>) -> Grads {
        let mut seen = FxHashSet::default();
        let note = |((param, sum), is_present): ((Param, Tensor), Tensor)| {
            param.set_presence(match param.presence() {
                Presence::Unknown => Presence::If(is_present),
                Presence::If(earlier) => Presence::If(earlier | is_present),
                Presence::Certain => Presence::Certain,
            });
            (param, sum)
        };
        sums.into_iter().filter(|sum| seen.insert(sum.0.0)).map(note).collect()
    }

    /// Makes the changes of state in `action` only if the parameter has a gradient here, or with
    /// `is_present` false only if it has none. For a sum, that is decided anew in each call.
    #[doc(hidden)]
    pub fn when(&self, param: Param, is_present: bool, action: impl FnOnce()) {
        match (self.places.contains_key(&param), param.presence()) {
            (true, Presence::If(condition)) => {
                let condition = if is_present { condition } else { !condition };
                let outer = with(|recorder| recorder.guard);
                let guard = outer.map_or(condition, |outer| outer & condition);
                with(|recorder| recorder.guard = Some(guard));
                action();
                with(|recorder| recorder.guard = outer);
            }
            (has, _) if has == is_present => action(),
            _ => {}
        }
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
