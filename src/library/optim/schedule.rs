//! Learning rates that are computed on the device.

#[tensorweld::model]
pub mod schedule {
    use tensorweld::prelude::*;

    /// A learning rate as a function of the step, as in
    /// `Schedule::cosine(1e-3, 1e-4, 2000).warmup(100).at(optimizer.steps.get())`.
    ///
    /// A rate that the host computes can simply be an input.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct Schedule {
        /// The rate at step zero, before the warm-up scales it.
        pub start: f64,
        /// How it falls.
        pub decay: Decay,
        /// Over how many steps it is scaled up to its full size.
        pub warmup: usize,
    }

    /// How a [`Schedule`] falls.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub enum Decay {
        /// Not at all.
        Constant,
        /// In a line to this rate, which it reaches after so many steps and then keeps.
        Linear(f64, usize),
        /// Likewise along half a cosine wave.
        Cosine(f64, usize),
        /// By this factor, once in so many steps.
        Steps(f64, usize),
    }

    impl Schedule {
        /// A rate that stays as it is.
        pub fn constant(rate: f64) -> Self {
            Self { start: rate, decay: Decay::Constant, warmup: 0 }
        }

        /// A line from `start` to `end` over `steps` steps.
        pub fn linear(start: f64, end: f64, steps: usize) -> Self {
            Self { decay: Decay::Linear(end, steps), ..Self::constant(start) }
        }

        /// Half a cosine wave from `start` to `end` over `steps` steps.
        pub fn cosine(start: f64, end: f64, steps: usize) -> Self {
            Self { decay: Decay::Cosine(end, steps), ..Self::constant(start) }
        }

        /// A rate that is multiplied by `factor` after every `steps` steps.
        pub fn stepped(start: f64, factor: f64, steps: usize) -> Self {
            Self { decay: Decay::Steps(factor, steps), ..Self::constant(start) }
        }

        /// Scales the first `steps` rates by `1 / steps`, `2 / steps` and so on.
        pub fn warmup(self, steps: usize) -> Self {
            Self { warmup: steps, ..self }
        }

        /// The rate once `step` steps, an integer scalar, have been taken.
        pub fn at(&self, step: Tensor) -> Tensor {
            let progress = |step: Tensor, steps: usize| (step / steps.max(1) as f64).clamp_max(1.0);
            let rate = match self.decay {
                Decay::Constant => Tensor::full((), self.start),
                Decay::Linear(end, steps) => {
                    self.start + progress(step, steps) * (end - self.start)
                }
                Decay::Cosine(end, steps) => {
                    let wave = (progress(step, steps) * std::f64::consts::PI).cos();
                    end + (wave + 1.0) * (0.5 * (self.start - end))
                }
                Decay::Steps(factor, steps) => {
                    Tensor::full((), factor).pow(step.floor_divide(steps.max(1) as i64))
                        * self.start
                }
            };
            rate * progress(step + 1, self.warmup)
        }
    }
}
