//! Averages of gradients and of weights.

#[tensorweld::model]
pub mod averages {
    use tensorweld::prelude::*;

    use crate::library::optim::groups::groups::zeros;

    /// Averages the gradients of several calls, for a batch that does not fit in one.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Accumulator {
        /// Each parameter, and the f32 sum of its gradients.
        pub sums: Vec<(Param, Buffer)>,
        /// How many times gradients have been added, an i64.
        pub count: Buffer,
        /// How many of those times each parameter had none.
        missed: Vec<(Param, Buffer)>,
    }

    impl Accumulator {
        /// Empty sums for these parameters.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let sums = Vec::from_iter(params.into_iter().map(|param| (param, zeros(param))));
            let missed = sums.iter().map(|sum| (sum.0, Buffer::optional((), DType::F32))).collect();
            Self { sums, count: Buffer::new(Tensor::full((), 0)), missed }
        }

        /// Adds one batch's gradients.
        pub fn add(&self, grads: Grads) {
            self.count.set(self.count.get() + 1);
            for ((param, sum), (_, missed)) in self.sums.iter().zip(&self.missed) {
                grads.when(*param, false, || missed.set(missed.get() + 1));
                let Some(gradient) = grads.get(*param) else { continue };
                sum.set(sum.get() + gradient);
            }
        }

        /// The mean of what has been added since the last `take`. An optimizer passes over a
        /// parameter that had no gradient in all that time, though here it reads as zeros.
        pub fn take(&self) -> Grads {
            let count = self.count.get();
            self.count.set(Tensor::full((), 0));
            let drained = self.sums.iter().zip(&self.missed).map(|(&(param, sum), (_, missed))| {
                let (total, is_present) = (sum.get(), missed.get().lt(count));
                sum.set(total.zeros_like());
                missed.set(Tensor::zeros(()));
                ((param, total / count.clamp_min(1)), is_present)
            });
            Grads::summed(drained)
        }
    }

    /// A running average of the weights, which often generalises better than they do.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct WeightAverage {
        /// Each parameter, and its f32 average.
        pub averages: Vec<(Param, Buffer)>,
        /// How many updates there have been, an i64.
        pub count: Buffer,
        /// How slowly it forgets. With `None` all updates count alike.
        pub decay: Option<f64>,
        /// What a 16-bit weight cannot hold of the average that is swapped into it, in f32.
        remainders: Vec<(Param, Buffer)>,
    }

    impl WeightAverage {
        /// The plain mean of the weights at each update, as in stochastic weight averaging.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let Accumulator { sums, count, .. } = Accumulator::new(params);
            let remainder = |param: Param| (param, Buffer::optional(param.shape(), DType::F32));
            let remainders = sums.iter().map(|sum| remainder(sum.0)).collect();
            Self { averages: sums, count, decay: None, remainders }
        }

        /// Makes it an exponential moving average.
        pub fn decay(self, decay: f64) -> Self {
            assert!(decay.floor() == 0.0, "the decay {decay} is not in [0, 1)");
            Self { decay: Some(decay), ..self }
        }

        /// Takes in the current weights. The first update copies them.
        pub fn update(&self) {
            self.count.set(self.count.get() + 1);
            let share = match self.decay {
                Some(decay) => self.count.get().eq(1).where_cond(1.0, 1.0 - decay),
                None => self.count.get().reciprocal(),
            };
            for (param, average) in &self.averages {
                average.set(average.get().lerp(param.get(), share));
            }
        }

        /// Exchanges the weights and their averages; doing it again undoes that exactly. Before the first
        /// update it changes nothing.
        pub fn swap(&self) {
            let is_ready = self.count.get().gt(0);
            // Read first, since a parameter may be listed twice.
            let values = Vec::from_iter(self.averages.iter().map(|(param, _)| param.get()));
            for (place, (param, average)) in self.averages.iter().enumerate() {
                let (mut value, mean) = (values[place].to_dtype(DType::F32), average.get());
                let entering = is_ready.where_cond(mean, value);
                param.set(entering);
                if param.dtype() != DType::F32 {
                    let remainder = self.remainders[place].1;
                    value += remainder.get();
                    let lost = entering - param.get();
                    remainder.set(lost.isfinite().where_cond(lost, 0.0));
                }
                average.set(is_ready.where_cond(value, mean));
            }
        }
    }
}
