//! The loop of a row kernel whose values use neighbouring rows'. Each team walks a run of rows, and
//! a window of them slides through its registers.

use std::collections::BTreeSet;

use tensorweld_ir::Expr;
use tensorweld_ir::loops::{Block, Loop, Statement, Term, Type};

use crate::gpu::Gpu;
use crate::names::{block_number, lagged, team};
use crate::thread::Thread;

/// Runs `step` for each row of the team's share, and for those that warm the window up.
pub fn slide<'v>(
    thread: &mut Thread<'v>,
    run: &mut Block,
    [blocks, teams_in_block]: [Expr; 2],
    gpu: Gpu,
    step: impl FnOnce(&mut Thread<'v>, &mut Block),
) {
    let vectors = thread.vectors;
    let (kernel, timing) = (&vectors.kernel, &vectors.timing);
    let share = run.define("share", kernel.rows.div_ceil(blocks * teams_in_block));
    let begin = run.define("begin", (block_number() * teams_in_block + team()) * &share);
    let kept = Vec::from_iter(kernel.ids().filter(|&id| timing.depths[id as usize] > 0));
    kept.iter().for_each(|&id| run.declare_zeroed(&thread.history(id)));
    let streams = vectors.plain_streams().filter(|&id| vectors.varies(id).row);
    let streams =
        Vec::from_iter(streams.map(|id| (id, thread.room_for(id, format!("next{id}"), None))));
    streams.iter().for_each(|(_, next)| run.declare(next));

    let prefetch = gpu.tuning.constant("window_prefetch", 3);
    // One step more, to load the first row.
    run.repeat(Loop::new("step", -timing.lead - 1, &share + timing.trail), |block, number| {
        let ahead =
            streams.iter().flat_map(|&(id, _)| [1, prefetch].map(|steps| timing.lag(id) - steps));
        for lag in BTreeSet::from_iter(timing.lags.iter().copied().chain(ahead)) {
            let (turn, [row, has_row, owns_row]) = (
                &number - lag,
                [("row", Type::Index), ("has_row", Type::BOOL), ("owns_row", Type::BOOL)]
                    .map(|(name, ty)| lagged(name, ty, lag)),
            );
            block.push(Statement::Let(row.clone(), &begin + &turn));
            block.push(Statement::Let(
                has_row.clone(),
                Term::all([row.get().is_non_negative(), row.get().lt(kernel.rows)]),
            ));
            block.push(Statement::Let(
                owns_row,
                Term::all([has_row.get(), turn.clone().is_non_negative(), turn.lt(&share)]),
            ));
        }
        for (id, next) in &streams {
            let loaded = thread.room_for(*id, format!("p{id}"), None);
            block.declare(&loaded);
            block.call("assign", [loaded.get(), next.get()]);
            thread.keep_in(*id, loaded, true);
        }
        thread.for_items(block, &[], |thread, block| {
            for (id, next) in &streams {
                let next = thread.in_item(next.clone(), *id);
                block.assign(&next, Term::zero(next.ty));
                thread.at(timing.lag(*id) - 1).read(block, *id, next);
            }
            for &(id, _) in streams.iter().filter(|_| prefetch > 1) {
                thread.at(timing.lag(id) - prefetch).prefetch(block, id);
            }
        });
        step(thread, block);
        kept.iter().for_each(|&id| {
            block.call("remember", [thread.history(id).get(), thread.variable(id).get()])
        });
    });
}
