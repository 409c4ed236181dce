//! A model with its inputs, behind one interface for timing and checking.

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::path::Path;
use std::time::{Duration, Instant};

use tensorweld::{Array, Element, Instance};
use tensorweld_runtime::LaunchProfile;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Named lists of numbers that show whether a workload computed the right thing.
pub type Series = BTreeMap<String, Vec<f32>>;

/// How many losses a training workload is checked by.
const CHECKED_STEPS: usize = 20;

/// How many elements of each result any other workload is checked by.
const SAMPLES: usize = 32;

pub trait Workload {
    /// Queues this many steps and waits for them.
    fn time(&mut self, steps: u64) -> Outcome<Duration>;

    /// It must come before any other step.
    fn observe(&mut self) -> Outcome<Series>;

    fn profile(&mut self) -> Outcome<Vec<LaunchProfile>>;
    fn save_weights(&mut self, path: &Path) -> Outcome<()>;
    fn kernels(&self) -> usize;

    /// Of the model's device memory, which leaves out its inputs.
    fn peak_bytes(&self) -> usize;
}

/// A model `M` whose entry point `step` returns `R`.
pub struct Running<M, R> {
    model: M,
    step: Box<Step<M, R>>,
    observe: Box<Observe<M, R>>,
}

type Step<M, R> = dyn Fn(&mut M) -> tensorweld::Result<R>;
type Observe<M, R> = dyn Fn(&mut M, &Step<M, R>) -> tensorweld::Result<Series>;

impl<M: 'static> Running<M, Array<f32>> {
    /// A step that returns its loss.
    pub fn training(
        model: M,
        step: impl Fn(&mut M) -> tensorweld::Result<Array<f32>> + 'static,
    ) -> Self {
        let observe = |model: &mut M, step: &Step<M, Array<f32>>| {
            let losses = (0..CHECKED_STEPS).map(|_| step(model)?.item());
            Ok(Series::from([("loss".to_owned(), losses.collect::<tensorweld::Result<_>>()?)]))
        };
        Running { model, step: Box::new(step), observe: Box::new(observe) }
    }
}

type Mixed<T> = (Array<T>, Array<T>, Array<T>, Array<f32>, Array<f32>);

impl<M: 'static, T: Element + Into<f32>> Running<M, Mixed<T>> {
    /// A step that returns the mixer's output and its four gradients.
    pub fn mixing(
        model: M,
        step: impl Fn(&mut M) -> tensorweld::Result<Mixed<T>> + 'static,
    ) -> Self {
        let observe = |model: &mut M, step: &Step<M, Mixed<T>>| {
            let (out, dx, d_gate, d_scale, d_taps) = step(model)?;
            let all = [
                sample(&out)?,
                sample(&dx)?,
                sample(&d_gate)?,
                sample(&d_scale)?,
                sample(&d_taps)?,
            ];
            Ok(["out", "dx", "d_gate", "d_scale", "d_taps"]
                .map(str::to_owned)
                .into_iter()
                .zip(all)
                .collect())
        };
        Running { model, step: Box::new(step), observe: Box::new(observe) }
    }
}

/// Evenly spaced elements, from the first to the last.
fn sample<T: Element + Into<f32>>(array: &Array<T>) -> tensorweld::Result<Vec<f32>> {
    let values = array.to_vec()?;
    Ok((0..SAMPLES).map(|i| values[i * (values.len() - 1) / (SAMPLES - 1)].into()).collect())
}

impl<M: DerefMut<Target = Instance<M>>, R> Workload for Running<M, R> {
    fn time(&mut self, steps: u64) -> Outcome<Duration> {
        let start = Instant::now();
        for _ in 0..steps {
            (self.step)(&mut self.model)?;
        }
        self.model.sync()?;
        Ok(start.elapsed())
    }

    fn observe(&mut self) -> Outcome<Series> {
        Ok((self.observe)(&mut self.model, &*self.step)?)
    }

    fn profile(&mut self) -> Outcome<Vec<LaunchProfile>> {
        self.model.start_profile();
        (self.step)(&mut self.model)?;
        Ok(self.model.finish_profile())
    }

    fn save_weights(&mut self, path: &Path) -> Outcome<()> {
        Ok(self.model.save(path)?)
    }

    fn kernels(&self) -> usize {
        self.model.kernel_count("step").unwrap_or(0)
    }

    fn peak_bytes(&self) -> usize {
        self.model.peak_bytes()
    }
}
