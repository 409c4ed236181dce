//! The gradients of attention's operands.

use super::Attending;
use crate::autodiff::{or_zeros, pull, with_joint_rule};
use crate::graph::{Forward, Modifier};
use crate::record::{Outcome, note_stored_scores, recorded};
use crate::{DType, Tensor};

impl Attending {
    /// The operands' gradients from the whole operation. Theirs come from the decomposition.
    pub fn gradients(self, results: &[Tensor], gradient: Tensor) -> Outcome<Vec<Option<Tensor>>> {
        let forward = Forward { out: results[0], lse: results[1], d_out: gradient };
        let (mut gradients, inputs) = (self.first_gradients(forward)?, self.operands.to_vec());
        let places = Vec::from_iter((0..inputs.len()).filter(|&at| gradients[at].is_some()));
        let all = Vec::from_iter(places.iter().map(|&at| inputs[at]).chain([gradient]));
        let first = Vec::from_iter(gradients.iter().flatten().copied());
        let ruled = with_joint_rule(&first, &all.clone(), move |second| {
            let (fresh, mut inputs) =
                (Vec::from_iter(all.iter().map(|x| x.alias())), inputs.clone());
            let (sources, gradient) = (&fresh[..places.len()], fresh[places.len()]);
            places.iter().zip(sources).for_each(|(&at, &source)| inputs[at] = source);
            let attention = Attending::of(&self.op, &inputs);
            note_stored_scores(
                &recorded(attention.products()?.id()?),
                "it has a second derivative",
            );
            let result = attention.decomposed()?[0];
            let first = or_zeros(pull(&[(result, gradient)], sources)?, sources);
            let seeds = first.into_iter().zip(second).filter_map(|(of, seed)| Some((of, seed?)));
            Ok(or_zeros(pull(&seeds.collect::<Vec<_>>(), &fresh)?, &fresh))
        })?;
        gradients.iter_mut().flatten().zip(ruled).for_each(|(own, ruled)| *own = ruled);
        Ok(gradients)
    }

    fn first_gradients(&self, forward: Forward<Tensor>) -> Outcome<Vec<Option<Tensor>>> {
        let mut backward = self.clone();
        backward.operands.forward = Some(forward);
        backward.op.gives_scores = self.operands.all(Modifier::Score).any(|x| x.dtype().is_float());
        let results = backward.record(1)?;
        let of_arguments = match results.get(3) {
            Some(d_scores) => {
                self.through_score(&self.arguments()?, d_scores.to_dtype(DType::F32))?
            }
            None => Vec::new(),
        };
        let mut of_captured = of_arguments.into_iter().skip(1);
        let mut gradients = Vec::from_iter(results[..3].iter().copied().map(Some));
        gradients.extend(self.operands.limit.map(|_| None));
        gradients.extend(self.operands.modifiers.iter().map(|&(kind, operand)| match kind {
            Modifier::Score => of_captured.next().filter(|_| operand.dtype().is_float()),
            Modifier::Sink => Some(-forward.probability(operand) * forward.expected()),
            _ => None,
        }));
        Ok(gradients)
    }
}
