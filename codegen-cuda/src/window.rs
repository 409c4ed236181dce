//! The window skeleton: each thread does one vector of channels for a few neighbouring results.

use tensorweld_ir::kernel::{Kernel, Window};
use tensorweld_ir::loops::window::{Channels, Tiling};
use tensorweld_ir::loops::{Block, Loop, Place, Statement, Term, Type};
use tensorweld_ir::{Expr, Var, graph};

use crate::gpu::Gpu;
use crate::map::deal_out;
use crate::names::binding;
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::thread::Thread;
use crate::vectors::Vectors;

/// How many accumulators a thread has.
const MOST_TOTALS: i64 = 32;
/// The fewest windows that are worth a partial sum of their own.
const SHORTEST_SPLIT: i64 = 64;

/// Into how many partial sums to split a filter's gradient, to fill the GPU with threads.
pub fn splits(window: &graph::Window, channels: Expr, gpu: Gpu) -> i64 {
    let (taps, last) = (
        window.axes.iter().map(|axis| axis.taps).product::<i64>(),
        window.axes[window.axes.len() - 1],
    );
    let threads = (taps / last.taps * channels.at_bounds() / 4).max(1);
    (2 * THREADS * gpu.processors() / threads)
        .min(window.terms().at_bounds() / taps / SHORTEST_SPLIT)
        .max(1)
}

pub fn piece(kernel: &Kernel, window: &Window) -> Piece {
    let vectors = Vectors::new(kernel, lanes(kernel, window), Var::Row);
    let tiling = Tiling::new(window, MOST_TOTALS / vectors.lanes.max(4));
    let mut run = Block::default();
    let (line, blocks) = deal_out(&mut run, &vectors, tiling.units());
    let unit = tiling.locate(&mut run, line);
    let item = Block::of(|item| {
        item.define("row", &unit.first_row + Term::named("i"));
        item.define("has_row", Term::all(unit.rows.iter().map(|rows| Term::named("i").lt(rows))));
    });
    let mut thread = Thread::new(&vectors, tiling.items(), item);
    thread.accumulators =
        tiling.accumulate(kernel, &mut run, &unit, vectors.lanes.into(), &Packs(&vectors));
    thread.read_fault(&mut run);
    thread.store_points(&mut run, &|_| None);
    let mut members = Members::new(kernel);
    members.procedure("run(int block)", &[], &run);
    members.finish(Family::Light, Geometry { is_sociable: false, ..Geometry::light(blocks) })
}

/// The widest aligned vectors. Long filters leave registers for only four lanes.
fn lanes(kernel: &Kernel, window: &Window) -> i64 {
    let operands = || window.operands.iter().map(|(_, operand)| operand);
    let is_aligned = |lanes: &i64| {
        let sizes = operands()
            .flat_map(|own| own.strides[..own.strides.len() - 1].iter().chain([&own.offset]));
        sizes.chain([&kernel.cols]).all(|size| size.is_multiple_of(*lanes))
    };
    let is_light = operands().all(|own| kernel.bindings[own.buffer].dtype.size() <= 2)
        && window.axes.iter().all(|axis| axis.taps <= 3);
    [8, 4, 2].into_iter().skip(usize::from(!is_light)).find(is_aligned).unwrap_or(1)
}

struct Packs<'v>(&'v Vectors);

impl Channels for Packs<'_> {
    fn load(
        &self,
        block: &mut Block,
        name: &str,
        buffer: usize,
        offset: Term,
        exists: Term,
    ) -> Term {
        let Vectors { kernel, lanes, .. } = self.0;
        let vector = Place::new(name, Type::Vector(kernel.bindings[buffer].dtype, *lanes));
        let address = binding(kernel, buffer).offset(offset + Term::named("group") * *lanes);
        block.declare(&vector);
        block.when(exists, |block| {
            block.push(Statement::LoadVector { vector: vector.clone(), address, lanes: None })
        });
        vector.get()
    }

    fn element(&self, loaded: Term, lane: Term) -> Term {
        loaded.lane(lane)
    }

    fn each_lane(&self, block: &mut Block, fill: &mut dyn FnMut(&mut Block, Term)) {
        block.repeat(Loop::unrolled("l", self.0.lanes), fill);
    }
}
