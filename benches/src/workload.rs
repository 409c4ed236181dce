//! A model with its inputs, behind one interface for timing and checking.

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::path::Path;
use std::time::{Duration, Instant};

use tensorweld::{Array, Element, Instance, Profile};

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

    fn profile(&mut self) -> Outcome<Profile>;
    fn save_weights(&mut self, path: &Path) -> Outcome<()>;
    fn kernels(&self) -> usize;

    /// Of the model's device memory, which leaves out its inputs.
    fn peak_bytes(&self) -> usize;
}

/// A model `M` whose entry point `step` returns `R`.
pub struct Running<M, R> {
    model: M,
    step: Box<Step<M, R>>,
    describe: fn(R) -> tensorweld::Result<Series>,
    checked_steps: usize,
}

type Step<M, R> = dyn FnMut(&mut M) -> tensorweld::Result<R>;

impl<M, R> Running<M, R> {
    /// A workload that is checked by what `describe` says of its first results.
    pub fn new(
        model: M,
        step: impl FnMut(&mut M) -> tensorweld::Result<R> + 'static,
        describe: fn(R) -> tensorweld::Result<Series>,
    ) -> Self {
        Running { model, step: Box::new(step), describe, checked_steps: 1 }
    }

    /// The same, checked by this many steps.
    pub fn checked_by(self, checked_steps: usize) -> Self {
        Running { checked_steps, ..self }
    }
}

impl<M> Running<M, Array<f32>> {
    /// A step that returns its loss.
    pub fn training(
        model: M,
        step: impl FnMut(&mut M) -> tensorweld::Result<Array<f32>> + 'static,
    ) -> Self {
        let describe = |loss: Array<f32>| Ok(Series::from([("loss".to_owned(), loss.to_vec()?)]));
        Running { checked_steps: CHECKED_STEPS, ..Running::new(model, step, describe) }
    }
}

/// A series of evenly spaced elements, from the first to the last.
pub fn sample<T: Element + Into<f32>>(
    label: &str,
    array: &Array<T>,
) -> tensorweld::Result<(String, Vec<f32>)> {
    let values = array.to_vec()?;
    let samples = (0..SAMPLES).map(|i| values[i * (values.len() - 1) / (SAMPLES - 1)].into());
    Ok((label.to_owned(), samples.collect()))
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
        let mut all = Series::new();
        for _ in 0..self.checked_steps {
            for (label, values) in (self.describe)((self.step)(&mut self.model)?)? {
                all.entry(label).or_default().extend(values);
            }
        }
        Ok(all)
    }

    fn profile(&mut self) -> Outcome<Profile> {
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
