//! The scan skeleton: a thread walks a line, or one part of it after a first dispatch has totalled each.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Kernel, Parts, Scan, Store};
use tensorweld_ir::loops::{Block, Loop, Place, Term};
use tensorweld_ir::target::Reduction;

use crate::draft::Draft;
use crate::memory::load;
use crate::points::{At, Points};
use crate::target::BUSY_THREADS;

/// A shorter line is walked whole.
const SHORTEST_CUT: i64 = 256;

/// A thread joins the totals of the parts before its own, so there are about as many parts as each has steps.
pub fn parts(Reduction { lines, length, .. }: Reduction) -> i64 {
    if length < SHORTEST_CUT {
        return 1;
    }
    (BUSY_THREADS / lines.max(1)).max(length / 4096).min(length.isqrt()).max(1)
}

pub fn drafts<'k>(kernel: &'k Kernel, scan: &Scan) -> Vec<Draft<'k>> {
    let totals = scan.parts.map(|_| walk(kernel, scan, true));
    totals.into_iter().chain([walk(kernel, scan, false)]).collect()
}

/// A short call has fewer parts, rather than shorter ones.
fn parts_of_call(kernel: &Kernel, scan: &Scan) -> Expr {
    scan.parts.map_or(Expr::ONE, |Parts { most, .. }| {
        let shortest = (kernel.cols.at_bounds() / most).clamp(1, 1024);
        kernel.cols.div_ceil(shortest).least(most.into()).greatest(Expr::ONE)
    })
}

fn walk<'k>(kernel: &'k Kernel, scan: &Scan, only_totals: bool) -> Draft<'k> {
    let (&Kernel { rows, cols, .. }, count) = (kernel, parts_of_call(kernel, scan));
    let (draft, mut run, number) = Draft::for_each(kernel, rows * count);
    let (line, part) = (run.define("line", &number % rows), run.define("part", number / rows));
    let (at, mut points) =
        (At::new(draft.variable(line.clone(), rows), Expr::ZERO), Points::new(&draft, kernel));
    let first = points.values(&mut run, &scan.first, at);
    let carries =
        Vec::from_iter((0..).zip(&first).map(|(n, own)| Place::new(format!("carry{n}"), own.ty)));
    carries.iter().for_each(|carry| run.declare(carry));
    let assign = |block: &mut Block, values: &[Term]| {
        carries.iter().zip(values).for_each(|(carry, value)| block.assign(carry, value));
    };
    let current = || carries.iter().map(Place::get);
    let place =
        |part: &Term, carry: usize| (part * carries.len() as i64 + carry as i64) * rows + &line;

    assign(&mut run, &first);
    if let (Some(Parts { totals, .. }), Some(join)) = (scan.parts, &scan.join) {
        if only_totals {
            let identity =
                join.identity.iter().map(|&own| Term::literal(own, kernel.dtype(scan.first[0])));
            assign(&mut run, &Vec::from_iter(identity));
        } else {
            run.repeat(Loop::new("earlier", 0, &part), |block, earlier| {
                let theirs =
                    (0..carries.len()).map(|carry| load(kernel, totals, place(&earlier, carry)));
                let joined =
                    join.combine.inline(block, "joined", &Vec::from_iter(current().chain(theirs)));
                assign(block, &joined);
            });
        }
    }
    let length = run.define("steps", (Term::from(cols) + count - 1) / count);
    let start = run.define("start", &part * &length);
    run.repeat(Loop::new("col", &start, (&start + length).min(cols)), |block, col| {
        let (at, mut points) = (At { col: draft.variable(col, cols), ..at }, points.clone());
        let operands = points.values(block, &scan.operands, at);
        let results =
            scan.step.inline(block, "stepped", &Vec::from_iter(current().chain(operands)));
        if !only_totals {
            points.give_accumulators(at, &results);
            points.store(block, &[at], |store| !store.is_per_row());
        }
        assign(block, &results);
    });
    match scan.parts.filter(|_| only_totals) {
        Some(Parts { totals, .. }) => {
            for (number, carry) in current().enumerate() {
                run.call(format!("store{totals}"), [place(&part, number), carry]);
            }
        }
        None => run.when(part.equals(count - 1), |block| {
            for store in kernel.stores.iter().filter(|store| store.is_per_row()) {
                points.give(store.value(), at, carries[kernel.last_carry(store.value())].get());
            }
            points.store(block, &[at], Store::is_per_row);
        }),
    }
    draft.run(&run)
}
