//! Imports the networks that `sweep/export.py` wrote, compares their results with the recorded
//! ones, and times the first call.
//!
//!     sweep interpreter|cpu|gpu f32|tf32|bf16 [--profile] FOLDER...
//!
//! It prints a line of JSON for each, and fails if one is refused or wrong.

#[path = "../case.rs"]
mod case;

use std::env;
use std::error::Error;
use std::fs::File;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use crate::case::{Call, Case, value};
use tensorweld::{Array, Device};
use tensorweld_ir::graph::Op;
use tensorweld_ir::{DType, Module, Precision};
use tensorweld_runtime::embed;
use tensorweld_tests::{Backend, Recorded, Value, program};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Options {
    /// None for the reference interpreter.
    backend: Option<Backend>,
    precision: Precision,
    /// Of the largest value of an output.
    tolerance: f32,
    is_profiled: bool,
}

fn main() -> Result<ExitCode> {
    const USAGE: &str = "usage: sweep interpreter|cpu|gpu f32|tf32|bf16 [--profile] FOLDER...";
    let mut arguments = env::args().skip(1).filter(|own| own != "--bench").peekable();
    let backend = match arguments.next().as_deref() {
        Some("interpreter") => None,
        Some("cpu") => Some(Backend::Cpu),
        Some("gpu") => Some(Backend::Gpu),
        _ => return Err(USAGE.into()),
    };
    let (precision, tolerance) = match arguments.next().as_deref() {
        Some("f32") => (Precision::F32, 1e-4),
        Some("tf32") => (Precision::Tf32, 1e-2),
        Some("bf16") => (Precision::Bf16, 8e-2),
        _ => return Err(USAGE.into()),
    };
    let is_profiled = arguments.next_if_eq("--profile").is_some();
    let (options, mut status) =
        (Options { backend, precision, tolerance, is_profiled }, ExitCode::SUCCESS);
    for folder in arguments {
        if let Err(why) = sweep(Path::new(&folder), &options) {
            eprintln!("{folder}: {why}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn sweep(folder: &Path, options: &Options) -> Result<()> {
    let case = Case::read(folder);
    let module = case.record(options.precision)?;
    let (results, time) = match options.backend {
        Some(backend) => run(&case, &module, backend, options.is_profiled)
            .map(|(all, time)| (all, Some(time)))?,
        None => (case.interpret(&module)?, None),
    };
    let errors = case.calls.iter().zip(&results).map(|(call, own)| error(call, own));
    let error = errors.fold(0.0, f32::max);
    let attentions =
        module.entries[0].nodes.iter().filter(|node| matches!(node.op, Op::Attention(_)));
    let (name, notes) =
        (folder.file_name().unwrap_or_default().to_string_lossy(), &module.schema.notes);
    println!(
        "{}",
        serde_json::json!({ "name": name, "error": error, "us": time, "attentions": attentions.count(), "notes": notes.len() })
    );
    if error <= options.tolerance { Ok(()) } else { Err("its results are wrong".into()) }
}

/// Each call's results, and the microseconds that the first takes.
fn run(
    case: &Case,
    module: &Module,
    backend: Backend,
    is_profiled: bool,
) -> Result<(Vec<Vec<Value>>, f64)> {
    let device = backend.device();
    let mut model =
        Recorded::builder(program(module, backend)).checkpoint(&case.model).build(&device)?;
    let inputs = case.calls.iter().map(|call| call.inputs.iter().map(value).collect());
    let inputs: Vec<Vec<Value>> = inputs.collect::<std::result::Result<_, _>>()?;
    let results = inputs.iter().map(|own| model.call(&module.schema, 0, own));
    let results = results.collect::<tensorweld::Result<_>>()?;

    let resident =
        inputs[0].iter().map(|input| Resident::new(&device, input)).collect::<Result<Vec<_>>>()?;
    let arguments = Vec::from_iter(resident.iter().map(Resident::argument));
    let mut per_step = |steps: u32| {
        let start = Instant::now();
        (0..steps).try_for_each(|_| embed::call_dynamic(&mut model, 0, &arguments).map(drop))?;
        model.sync().map(|()| start.elapsed().as_secs_f64() * 1e6 / f64::from(steps))
    };
    // Several may compile at once, and take turns here.
    let turn = File::create(env::temp_dir().join("tensorweld-sweep.lock"))?;
    turn.lock()?;
    // As `benches/peers/measure.py` times the peers.
    per_step(2)?;
    let steps = ((150_000.0 / per_step(3)?) as u32).max(2);
    let mut times = (0..7).map(|_| per_step(steps)).collect::<tensorweld::Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    if is_profiled {
        model.start_profile();
        embed::call_dynamic(&mut model, 0, &arguments)?;
        eprintln!("{}\n{}", model.explain(), model.finish_profile());
    }
    Ok((results, times[3].round()))
}

/// An input on the device.
enum Resident {
    Floats(Array<f32>),
    Integers(Array<i64>),
}

impl Resident {
    fn new(device: &Device, Value { dtype, shape, elements }: &Value) -> Result<Resident> {
        let (elements, shape) = (elements.iter(), shape.clone());
        Ok(match dtype {
            DType::F32 => Resident::Floats(Array::new(
                device,
                (Vec::from_iter(elements.map(|x| x.as_f32())), shape),
            )?),
            DType::I64 => Resident::Integers(Array::new(
                device,
                (Vec::from_iter(elements.map(|x| x.as_i64())), shape),
            )?),
            _ => return Err(format!("inputs of {dtype} are not timed").into()),
        })
    }

    fn argument(&self) -> embed::Argument<'_> {
        match self {
            Resident::Floats(array) => embed::argument(array),
            Resident::Integers(array) => embed::argument(array),
        }
    }
}

/// The largest error, over the largest value of its output. Infinite for a wrong shape or a NaN.
fn error(call: &Call, results: &[Value]) -> f32 {
    assert_eq!(results.len(), call.outputs.len());
    let error = |(got, wanted): (&Value, Value)| {
        let (mut error, mut largest) = (0.0, f32::MIN_POSITIVE);
        for (a, b) in got.elements.iter().zip(&wanted.elements) {
            let difference = (a.as_f32() - b.as_f32()).abs();
            error = if difference.is_nan() { f32::INFINITY } else { difference.max(error) };
            largest = largest.max(b.as_f32().abs());
        }
        if got.shape == wanted.shape { error / largest } else { f32::INFINITY }
    };
    let wanted = call.outputs.iter().map(|own| value(own).unwrap());
    results.iter().zip(wanted).map(error).fold(0.0, f32::max)
}
