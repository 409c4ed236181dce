//! What the live page shows of each model.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tensorweld_ir::{DType, Signature};

use crate::array::{Storage, Untyped};
use crate::checkpoint::convert;
use crate::element::Plain;
use crate::lock;
use crate::machine::Machine;
use crate::memory::Memory;

/// How many models stay on the page after they have been freed.
const FINISHED_RUNS: usize = 8;
/// At this many points, every other one is dropped.
const POINTS: usize = 1000;
/// Reading a scalar makes a GPU's queue run dry, so it is done no more often than this.
const GPU_PAUSE: Duration = Duration::from_millis(100);
const RATE_WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Board(Mutex<Vec<(usize, Arc<Mutex<Run>>)>>);

pub(super) struct Run {
    memory: Weak<Memory>,
    entries: Vec<Entry>,
}

struct Entry {
    name: String,
    calls: u64,
    /// When the rate was last worked out, and the calls by then.
    window: Option<(Instant, u64)>,
    rate: Option<f64>,
    /// The least number of calls between points.
    stride: u64,
    sampled: Option<(Instant, u64)>,
    curves: Vec<Curve>,
}

/// A floating-point scalar result, against the number of its call.
struct Curve {
    result: usize,
    dtype: DType,
    points: Vec<(u64, f32)>,
}

impl Board {
    pub fn add(&self, machine: &Machine) -> Arc<Mutex<Run>> {
        let entries = machine.schema.entries.iter().map(Entry::new).collect();
        let run = Arc::new(Mutex::new(Run { memory: Arc::downgrade(&machine.memory), entries }));
        let mut runs = lock(&self.0);
        let number = runs.last().map_or(1, |(last, _)| last + 1);
        let is_over = |run: &Arc<Mutex<Run>>| lock(run).memory.strong_count() == 0;
        let mut over = runs.iter().filter(|(_, run)| is_over(run)).count();
        runs.retain(|(_, run)| {
            let goes = over > FINISHED_RUNS && is_over(run);
            over -= usize::from(goes);
            !goes
        });
        runs.push((number, run.clone()));
        run
    }

    /// The runs, newest first, and the bytes that they hold.
    pub fn report(&self) -> (Vec<Value>, usize) {
        let mut total = 0;
        let report = |(number, run): &(usize, Arc<Mutex<Run>>)| {
            let run = lock(run);
            let bytes = run.memory.upgrade().map(|memory| memory.held_bytes());
            total += bytes.unwrap_or(0);
            let used = run.entries.iter().filter(|entry| entry.calls > 0);
            let entries: Vec<Value> = used.map(Entry::report).collect();
            json!({ "number": number, "bytes": bytes, "entries": entries })
        };
        let runs = lock(&self.0).iter().rev().map(report).collect();
        (runs, total)
    }
}

impl Run {
    /// Counts a call. `is_ready` says that reading its results would not wait.
    pub fn record(run: &Mutex<Run>, entry: usize, results: &[Untyped], is_ready: bool) {
        let wanted = lock(run).entries[entry].count(is_ready);
        // Read without the lock, which the page needs too.
        let read = |(result, dtype): (usize, DType)| scalar(&results[result], dtype);
        let values: Vec<f32> = wanted.into_iter().map(read).collect();
        if !values.is_empty() {
            lock(run).entries[entry].plot(&values);
        }
    }
}

impl Entry {
    fn new(signature: &Signature) -> Entry {
        let outputs = signature.outputs.iter().enumerate();
        let curves = outputs
            .filter(|(_, spec)| spec.dtype.is_float() && spec.shape.is_empty())
            .map(|(result, spec)| Curve { result, dtype: spec.dtype, points: Vec::new() });
        let (name, curves) = (signature.name.clone(), curves.collect());
        Entry { name, calls: 0, window: None, rate: None, stride: 1, sampled: None, curves }
    }

    /// Counts a call, and gives the results of it that should be plotted.
    fn count(&mut self, is_ready: bool) -> Vec<(usize, DType)> {
        self.calls += 1;
        if self.window.is_none_or(|(start, _)| start.elapsed() >= RATE_WINDOW) {
            self.rate = self.rate_in_window();
            self.window = Some((Instant::now(), self.calls));
        }
        let is_due = self.sampled.is_none_or(|(time, call)| {
            self.calls >= call + self.stride && (is_ready || time.elapsed() >= GPU_PAUSE)
        });
        self.curves.iter().filter(|_| is_due).map(|curve| (curve.result, curve.dtype)).collect()
    }

    fn plot(&mut self, values: &[f32]) {
        self.sampled = Some((Instant::now(), self.calls));
        for (curve, &value) in self.curves.iter_mut().zip(values) {
            if curve.points.len() == POINTS {
                curve.points = curve.points.iter().copied().step_by(2).collect();
                self.stride = self.calls / curve.points.len() as u64;
            }
            curve.points.push((self.calls, value));
        }
    }

    fn rate_in_window(&self) -> Option<f64> {
        self.window
            .map(|(start, calls)| (self.calls - calls) as f64 / start.elapsed().as_secs_f64())
    }

    fn report(&self) -> Value {
        // Once calls stop, the last full window no longer says how fast they come.
        let is_current = self.window.is_some_and(|(start, _)| start.elapsed() < 2 * RATE_WINDOW);
        let rate = self.rate.filter(|_| is_current).or_else(|| self.rate_in_window());
        let curve = |curve: &Curve| json!({ "result": curve.result, "points": curve.points });
        let curves: Vec<Value> = self.curves.iter().map(curve).collect();
        json!({ "name": self.name, "calls": self.calls, "per_second": rate, "curves": curves })
    }
}

/// Reads past the call's verdict, so that a bad index is still there for the client to hear of.
fn scalar(array: &Untyped, dtype: DType) -> f32 {
    let Storage::Local { buffer, .. } = &array.storage else { return f32::NAN };
    let read =
        || f32::decode(&convert::apply(convert::stored(dtype), DType::F32, &buffer.read()?)?);
    read().unwrap_or_default().first().copied().unwrap_or(f32::NAN)
}
