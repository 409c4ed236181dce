//! Timing for a row kernel whose values use neighbouring rows'.
//!
//! A team walks its rows in steps. At step `s` it computes a value for row `s - lag`, and keeps
//! as many of the value's earlier rows as later values still need.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Kernel, Scalar, ValueId};
use tensorweld_ir::{Expr, Var};

use crate::body::Body;
use crate::scalar::stored_type;
use crate::target::Gpu;

#[derive(Default)]
pub struct Window {
    /// For each value. The others are empty too if the kernel shifts nothing.
    pub lags: Vec<i64>,
    pub depths: Vec<i64>,
    /// How many steps before its first row a team starts, and how many after its last it ends.
    pub lead: i64,
    pub trail: i64,
}

impl Window {
    pub fn of(kernel: &Kernel) -> Window {
        if !kernel.slides() {
            return Window::default();
        }
        let by_row = kernel.varies_with(Var::Row);
        let count = kernel.body.len();
        // Each operand that changes from row to row, and how many rows on it is wanted.
        let operands = |id: usize| {
            let own = &kernel.body[id].op;
            let rows = if let Scalar::Shifted(_, rows) = own { *rows } else { 0 };
            let varying = own.operands().into_iter().filter(|&operand| by_row[operand as usize]);
            varying.map(move |operand| (operand as usize, rows))
        };
        let mut earliest = vec![0; count];
        for id in 0..count {
            earliest[id] =
                operands(id).map(|(operand, rows)| earliest[operand] + rows).max().unwrap_or(0);
        }
        // Stores happen as soon as they can, and all else as late, so that little is kept.
        let mut latest: Vec<Option<i64>> = vec![None; count];
        for store in &kernel.stores {
            let id = store.value() as usize;
            latest[id] = Some(earliest[id]);
        }
        for id in (0..count).rev() {
            let lag = *latest[id].get_or_insert(earliest[id]);
            for (operand, rows) in operands(id) {
                latest[operand] =
                    Some(latest[operand].map_or(lag - rows, |own| own.min(lag - rows)));
            }
        }
        let lags: Vec<i64> = latest.into_iter().flatten().collect();

        let (mut depths, mut warm_up) = (vec![0; count], vec![0; count]);
        for id in 0..count {
            for (operand, rows) in operands(id) {
                warm_up[id] = warm_up[id].max(lags[id] - rows - lags[operand] + warm_up[operand]);
                let (source, lag) = source(kernel, operand as ValueId, lags[id] - rows);
                depths[source as usize] = depths[source as usize].max(lag - lags[source as usize]);
            }
        }
        let stored = || kernel.stores.iter().map(|store| store.value() as usize);
        let lead = stored().map(|id| warm_up[id] - lags[id]).max().unwrap_or(0);
        let trail = stored().map(|id| lags[id]).max().unwrap_or(0);
        Window { lags, depths, lead, trail }
    }

    pub fn lag(&self, id: ValueId) -> i64 {
        self.lags.get(id as usize).copied().unwrap_or(0)
    }
}

/// The value that `id` at this lag stands for, and the lag at which it does.
pub fn source(kernel: &Kernel, mut id: ValueId, mut lag: i64) -> (ValueId, i64) {
    while let Scalar::Shifted(operand, rows) = kernel.body[id as usize].op {
        (id, lag) = (operand, lag - rows);
    }
    (id, lag)
}

/// The end of the name of a variable that belongs to the row at this lag.
pub fn suffix(lag: i64) -> String {
    match lag {
        0 => String::new(),
        1.. => format!("_back{lag}"),
        _ => format!("_on{}", -lag),
    }
}

/// Opens the loop in which each of `teams` teams walks its own run of rows.
pub fn begin_step(body: &mut Body, teams: Expr, gpu: Gpu) {
    let (count, rows) = (body.kernel.body.len() as ValueId, body.out.size(body.kernel.rows));
    let Window { lead, trail, .. } = body.window;
    let is_streamed = |&id: &ValueId| {
        let plain = body.stream(id).is_some() && body.op(id).operands().is_empty();
        plain && body.by_row[id as usize]
    };
    let streams: Vec<ValueId> = (0..count).filter(is_streamed).collect();
    let prefetch = gpu.tuning.constant("window_prefetch", 3);
    body.out
        .line(format!("const Index share = {};", body.out.size(body.kernel.rows.div_ceil(teams))));
    body.out.line("const Index begin = (block * Threads::ROWS + Threads::row()) * share;");
    for id in 0..count {
        if let depth @ 1.. = body.window.depths[id as usize] {
            body.declare_as(&format!("h{id}[{depth}]"), id, " = {}");
        }
    }
    for &id in &streams {
        body.out.line(format!(
            "struct {{ Pack<{}, LANES> items[ITEMS]; }} next{id};",
            stored_type(body.dtype(id))
        ));
    }
    body.out.line("_Pragma(\"unroll 1\")");
    // One step more, to load the first row.
    body.out.open(format!("for (Index step = {}; step < share + {trail}; step++)", -lead - 1));
    let ahead =
        streams.iter().flat_map(|&id| [1, prefetch].map(|steps| body.window.lag(id) - steps));
    for lag in body.window.lags.iter().copied().chain(ahead).collect::<BTreeSet<i64>>() {
        let (end, turn) = (suffix(lag), format!("(step - ({lag}))"));
        body.out.line(format!("const Index row{end} = begin + {turn};"));
        body.out.line(format!("const bool has_row{end} = row{end} >= 0 && row{end} < {rows};"));
        body.out.line(format!(
            "const bool owns_row{end} = has_row{end} && {turn} >= 0 && {turn} < share;"
        ));
    }
    streams.iter().for_each(|&id| body.take_loaded(id));
    body.for_items(&[], true, |body| {
        streams.iter().for_each(|&id| body.load_ahead(id, 1));
        streams.iter().filter(|_| prefetch > 1).for_each(|&id| body.load_ahead(id, prefetch));
    });
}

/// Moves each kept value one row into the past.
pub fn end_step(body: &mut Body) {
    for (id, _) in
        body.window.depths.clone().into_iter().enumerate().filter(|&(_, depth)| depth > 0)
    {
        body.out.line(format!("remember(h{id}, v{id});"));
    }
}
