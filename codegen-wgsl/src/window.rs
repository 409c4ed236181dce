//! The window skeleton: each thread does one channel of a few neighbouring results.

use tensorweld_ir::kernel::{Kernel, Window};
use tensorweld_ir::loops::window::{Channels, Tiling};
use tensorweld_ir::loops::{Block, Loop, Term, Type};
use tensorweld_ir::{Expr, graph};

use crate::draft::Draft;
use crate::memory::read;
use crate::points::{At, Points};
use crate::target::BUSY_THREADS;

/// The fewest windows that are worth a partial sum of their own, and the most that one adds up accurately.
const SPLIT: [i64; 2] = [64, 4096];

/// Into how many partial sums to split a filter's gradient.
pub fn splits(window: &graph::Window, channels: Expr) -> i64 {
    let taps = window.axes.iter().map(|axis| axis.taps).product::<i64>();
    let threads = taps / window.axes[window.axes.len() - 1].taps * channels.at_bounds();
    let [most, least] = SPLIT.map(|length| (window.terms().at_bounds() / taps / length).max(1));
    (BUSY_THREADS / threads.max(1)).clamp(least, most)
}

pub fn draft<'k>(kernel: &'k Kernel, window: &Window) -> Draft<'k> {
    let tiling = Tiling::new(window, 4);
    let (draft, mut run, number) = Draft::for_each(kernel, tiling.units() * kernel.cols);
    let channel = run.define("channel", &number % kernel.cols);
    let unit = tiling.locate(&mut run, number / kernel.cols);
    let totals = tiling.accumulate(kernel, &mut run, &unit, 1.into(), &Channel(kernel, &channel));
    run.repeat(Loop::unrolled("item", tiling.items()), |block, item| {
        block.when(Term::all(unit.rows.iter().map(|rows| item.clone().lt(rows))), |block| {
            let row = draft.coordinate(block, "row", &unit.first_row + &item, kernel.rows);
            let at = At::new(row, draft.variable(channel.clone(), kernel.cols));
            let mut points = Points::new(&draft, kernel);
            points.give_accumulators(
                at,
                &Vec::from_iter(totals.iter().map(|own| own.at(&item).at(0).get())),
            );
            points.store(block, &[at], |_| true);
        });
    });
    draft.run(&run)
}

struct Channel<'a>(&'a Kernel, &'a Term);

impl Channels for Channel<'_> {
    fn load(
        &self,
        block: &mut Block,
        name: &str,
        buffer: usize,
        offset: Term,
        exists: Term,
    ) -> Term {
        let ty = Type::holding(self.0.bindings[buffer].dtype);
        block.define(name, read("load", buffer, offset + self.1, exists, ty))
    }

    fn element(&self, loaded: Term, _: Term) -> Term {
        loaded
    }

    fn each_lane(&self, block: &mut Block, fill: &mut dyn FnMut(&mut Block, Term)) {
        block.scoped(|block| fill(block, 0.into()));
    }
}
