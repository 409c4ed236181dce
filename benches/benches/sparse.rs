//! Times sorts, scans and scatters, with lengths that are run-time sizes. Each line has an operation, its
//! rows, length and slots, and microseconds. `peers/sparse_reference.py` adds PyTorch's to such lines.

use std::time::Instant;

use clap::Parser;
use tensorweld::{Array, Device, Result};

#[tensorweld::model]
mod operations {
    use tensorweld::prelude::*;

    const N: Dim = Dim::up_to(10_000_000);
    const ROWS: Dim = Dim::up_to(4096);

    #[forward]
    fn cumsum(x: Tensor![f32; N]) -> Tensor {
        x.cumsum(0)
    }

    #[forward]
    fn logcumsumexp(x: Tensor![f32; N]) -> Tensor {
        x.logcumsumexp(0)
    }

    #[forward]
    fn topk(x: Tensor![f32; N]) -> (Tensor, Tensor) {
        x.topk(5, 0)
    }

    #[forward]
    fn sort(x: Tensor![f32; N]) -> (Tensor, Tensor) {
        x.sort(0, false)
    }

    #[forward]
    fn sort_integers(index: Tensor![i64; N]) -> (Tensor, Tensor) {
        index.sort(0, false)
    }

    #[forward]
    fn searchsorted(sorted: Tensor![f32; N], x: Tensor![f32; N]) -> Tensor {
        sorted.searchsorted(x, false)
    }

    #[forward]
    fn bincount(index: Tensor![i64; N]) -> Tensor {
        index.bincount(1000)
    }

    #[forward]
    fn histogram(index: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        Tensor::zeros(1000).scatter_add(0, index, x)
    }

    #[forward]
    fn scatter(index: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        x.scatter(0, index, x)
    }

    #[forward]
    fn scatter_add(index: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        x.scatter_add(0, index, x)
    }

    #[forward]
    fn scatter_max(index: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        x.scatter_max(0, index, x)
    }

    #[forward]
    fn scatter_mean(index: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        x.scatter_mean(0, index, x)
    }

    #[forward]
    fn cumsum_rows(x: Tensor![f32; ROWS, 1024]) -> Tensor {
        x.cumsum(1)
    }

    #[forward]
    fn topk_rows(x: Tensor![f32; ROWS, 1024]) -> (Tensor, Tensor) {
        x.topk(5, 1)
    }

    #[forward]
    fn sort_rows(x: Tensor![f32; ROWS, 1024]) -> (Tensor, Tensor) {
        x.sort(1, false)
    }

    #[forward]
    fn scatter_rows(index: Tensor![i64; ROWS, 1024], x: Tensor![f32; ROWS, 1024]) -> Tensor {
        x.scatter(1, index, x)
    }

    #[forward]
    fn scatter_add_rows(index: Tensor![i64; ROWS, 1024], x: Tensor![f32; ROWS, 1024]) -> Tensor {
        x.scatter_add(1, index, x)
    }
}

#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Print each kernel's time too.
    #[arg(long)]
    profile: bool,
    /// Only these operations.
    names: Vec<String>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Operands {
    x: Array<f32>,
    sorted: Array<f32>,
    index: Array<i64>,
}

type Call = fn(&mut operations::Model, &Operands) -> Result<()>;

const SCATTERED: &[usize] = &[40_000, 400_000, 4_000_000];
const SCANNED: &[usize] = &[100_000, 1_000_000, 10_000_000];

/// Each has some lengths, and a number of slots if that is not the length.
const LINES: &[(&str, &[usize], Option<usize>, Call)] = &[
    ("cumsum", SCANNED, None, |m, o| m.cumsum(&o.x).map(drop)),
    ("logcumsumexp", SCANNED, None, |m, o| m.logcumsumexp(&o.x).map(drop)),
    ("topk", &[50_257, 502_570], None, |m, o| m.topk(&o.x).map(drop)),
    ("sort", &[10, 16_384, 163_840, 1_638_400], None, |m, o| m.sort(&o.x).map(drop)),
    ("sort_integers", SCATTERED, None, |m, o| m.sort_integers(&o.index).map(drop)),
    ("searchsorted", &[40_000, 400_000], None, |m, o| m.searchsorted(&o.sorted, &o.x).map(drop)),
    ("bincount", SCATTERED, Some(1000), |m, o| m.bincount(&o.index).map(drop)),
    ("histogram", SCATTERED, Some(1000), |m, o| m.histogram(&o.index, &o.x).map(drop)),
    ("scatter", SCATTERED, None, |m, o| m.scatter(&o.index, &o.x).map(drop)),
    ("scatter_add", SCATTERED, None, |m, o| m.scatter_add(&o.index, &o.x).map(drop)),
    ("scatter_max", SCATTERED, None, |m, o| m.scatter_max(&o.index, &o.x).map(drop)),
    ("scatter_mean", SCATTERED, None, |m, o| m.scatter_mean(&o.index, &o.x).map(drop)),
];

const ROWS: &[(&str, Call)] = &[
    ("cumsum", |m, o| m.cumsum_rows(&o.x).map(drop)),
    ("topk", |m, o| m.topk_rows(&o.x).map(drop)),
    ("sort", |m, o| m.sort_rows(&o.x).map(drop)),
    ("scatter", |m, o| m.scatter_rows(&o.index, &o.x).map(drop)),
    ("scatter_add", |m, o| m.scatter_add_rows(&o.index, &o.x).map(drop)),
];

fn main() -> Result<()> {
    let options = Options::parse();
    let device: Device = options.device.parse()?;
    let mut model = operations::Model::new(&device)?;
    let lines = LINES.iter().flat_map(|&(name, lengths, slots, call)| {
        lengths.iter().map(move |&length| (name, vec![length], slots.unwrap_or(length), call))
    });
    let rows = ROWS.iter().map(|&(name, call)| (name, vec![4096, 1024], 1024, call));
    for (name, shape, slots, call) in lines.chain(rows) {
        if !options.names.is_empty() && !options.names.iter().any(|own| own == name) {
            continue;
        }
        let (operands, length) = (Operands::new(&device, &shape, slots)?, shape[shape.len() - 1]);
        let time = microseconds(&mut model, |model| call(model, &operands))?;
        println!("{name} {} {length} {slots} {time:.1}", shape.iter().product::<usize>() / length);
        if options.profile {
            model.start_profile();
            call(&mut model, &operands)?;
            for launch in model.finish_profile().launches() {
                eprintln!("  {} {:.1}", launch.function, launch.microseconds);
            }
        }
    }
    Ok(())
}

impl Operands {
    fn new(device: &Device, shape: &[usize], slots: usize) -> Result<Operands> {
        let (count, mut random) = (shape.iter().product(), fastrand::Rng::with_seed(0));
        let x = Vec::from_iter((0..count).map(|_| random.f32() - 0.5));
        let sorted = Vec::from_iter((0..count).map(|at| at as f32 / count as f32 - 0.5));
        let index = Vec::from_iter((0..count).map(|_| random.i64(0..slots as i64)));
        Ok(Operands {
            x: Array::new(device, (&x, shape))?,
            sorted: Array::new(device, (&sorted, shape))?,
            index: Array::new(device, (&index, shape))?,
        })
    }
}

/// The least of batches of about 2 ms, which take about 100 ms in all but are at least five.
fn microseconds(
    model: &mut operations::Model,
    call: impl Fn(&mut operations::Model) -> Result<()>,
) -> Result<f64> {
    let mut batch = |count: usize| {
        let start = Instant::now();
        (0..count).try_for_each(|_| call(model))?;
        model.sync().map(|()| start.elapsed().as_secs_f64() * 1e6 / count as f64)
    };
    batch(3)?;
    let time = batch(1)?;
    let (count, batches) = ((2e3 / time).ceil() as usize, ((1e5 / time) as usize).clamp(5, 50));
    (0..batches).try_fold(f64::INFINITY, |least, _| Ok(least.min(batch(count)?)))
}
