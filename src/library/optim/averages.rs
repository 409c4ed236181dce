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
    }

    impl Accumulator {
        /// Empty sums for these parameters.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let sums = params.into_iter().map(|param| (param, zeros(param))).collect();
            Self { sums, count: Buffer::new(Tensor::full((), 0)) }
        }

        /// Adds one batch's gradients.
        pub fn add(&self, grads: Grads) {
            self.count.set(self.count.get() + 1);
            for (param, sum) in &self.sums {
                let Some(gradient) = grads.get(*param) else { continue };
                sum.set(sum.get() + gradient);
            }
        }

        /// The mean of what has been added since the last `take`.
        pub fn take(&self) -> Grads {
            let count = self.count.get().clamp_min(1);
            self.count.set(Tensor::full((), 0));
            let drain = |&(param, sum): &(Param, Buffer)| {
                let total = sum.get();
                sum.set(total.zeros_like());
                (param, total / count)
            };
            self.sums.iter().map(drain).collect()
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
    }

    impl WeightAverage {
        /// The plain mean of the weights at each update, as in stochastic weight averaging.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let Accumulator { sums, count } = Accumulator::new(params);
            Self { averages: sums, count, decay: None }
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

        /// Exchanges the weights and their averages; doing it again undoes that. Before the first
        /// update it changes nothing.
        pub fn swap(&self) {
            let is_ready = self.count.get().gt(0);
            for (param, average) in &self.averages {
                let (value, mean) = (param.get(), average.get());
                param.set(is_ready.where_cond(mean, value));
                average.set(is_ready.where_cond(value, mean));
            }
        }
    }
}
