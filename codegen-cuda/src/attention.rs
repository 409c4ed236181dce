//! Specialises `attention.cuh` and `attention_step.cuh`.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{
    Attention, AttentionGradients, AttentionShape, Kernel, Limit, Strided,
};

use tensorweld_ir::schedule::Target;

use crate::Tier;
use crate::piece::{Family, Geometry, Piece, Writer};
use crate::scalar::{literal, stored_type};
use crate::target::{Gpu, PROCESSORS};

/// One of the functions of `attention.cuh`, and how it is cut.
struct Pass {
    function: &'static str,
    /// How many tiles of its own rows a block keeps.
    own_tiles: i64,
    own: i64,
    streamed: i64,
    stages: i64,
    resident: i64,
}

pub fn pieces(
    kernel: &Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    gpu: Gpu,
) -> Vec<Piece> {
    if is_step(&attention.shape) {
        return vec![step(kernel, attention, gpu)];
    }
    let shape = attention.shape;
    let pass = |function, own_tiles, defaults: [i64; 4]| {
        let mut defaults = defaults.into_iter();
        let [own, streamed, stages, resident] =
            ["own", "streamed", "stages", "resident"].map(|name| {
                gpu.tuning.constant(&format!("{function}.{name}"), defaults.next().unwrap_or(1))
            });
        Pass { function, own_tiles, own, streamed, stages, resident }
    };
    let is_hopper = gpu.tier == Tier::Sm90a;
    // With few blocks, time is the longest block's; with many, what fits on a multiprocessor counts.
    let is_sparse =
        (shape.batch * shape.heads * shape.queries.div_ceil(64)).typical() <= 3 * PROCESSORS;
    let [forward, queries, keys] = match shape.width {
        65.. if is_hopper => [[128, 64, 2, 2], [128, 64, 2, 1], [64, 64, 2, 2]],
        65.. => [[64, 64, 2, 2], [64, 32, 2, 2], [64, 32, 2, 2]],
        _ if !is_hopper => [[64, 64, 2, 3], [64, 64, 2, 2], [64, 64, 2, 2]],
        _ if is_sparse => [[64, 64, 3, 3], [64, 64, 2, 3], [64, 64, 2, 3]],
        ..=32 => [[128, 64, 2, 3], [64, 64, 2, 3], [64, 64, 3, 3]],
        _ => [[64, 64, 2, 5], [64, 64, 2, 3], [64, 64, 3, 3]],
    };
    let passes = match gradients {
        None => vec![pass("forward", 1, forward)],
        Some(_) => vec![pass("query_gradients", 3, queries), pass("key_gradients", 2, keys)],
    };
    passes.iter().map(|pass| piece(kernel, attention, gradients, pass, gpu)).collect()
}

/// Whether there are so few queries that each gets blocks of its own.
pub fn is_step(shape: &AttentionShape) -> bool {
    let row_bytes = shape.width * shape.dtype.size() as i64;
    let is_few = shape.queries.typical() <= 4 && !shape.is_gradient && shape.limit != Limit::Mask;
    is_few && row_bytes % 16 == 0 && row_bytes <= 512
}

/// The members that say where the tensors are.
fn operands<'k>(
    kernel: &'k Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
) -> Writer<'k> {
    let shape = attention.shape;
    let mut out = Writer::new(kernel);
    out.line(format!("using Element = {};", stored_type(shape.dtype)));
    out.line(format!("static constexpr float SCALE = {};", literal(shape.scale)));
    out.constants(&[("HEADS", shape.heads), ("KV_HEADS", shape.kv_heads), ("WIDTH", shape.width)]);
    out.constants(&[
        ("CAUSAL", shape.causal.into()),
        ("MASKED", (shape.limit == Limit::Mask).into()),
    ]);
    for (name, size) in [("batch", shape.batch), ("queries", shape.queries), ("keys", shape.keys)] {
        out.function(format!("Index {name}()"), out.size(size));
    }

    let mut rows = |name: &str, tensor: &Strided, count: Expr, is_written: bool| {
        let [offset, batch, head, pitch] =
            [tensor.offset, tensor.strides[0], tensor.strides[1], tensor.strides[2]]
                .map(|e| out.size(e));
        let first = format!("b{} + ({offset} + batch * {batch} + head * {head})", tensor.buffer);
        let element = if is_written { "Element" } else { "const Element" };
        let signature = format!("Rows<{element}, Index> {name}(Index batch, Index head)");
        out.function(signature, format!("{{{first}, {pitch}, {}}}", out.size(count)));
    };
    rows("q", &attention.q, shape.queries, false);
    rows("k", &attention.k, shape.keys, false);
    rows("v", &attention.v, shape.keys, false);
    rows("out", &attention.out, shape.queries, gradients.is_none());
    if let Some(gradients) = gradients {
        rows("d_out", &gradients.d_out, shape.queries, false);
        rows("dq", &gradients.dq, shape.queries, true);
        rows("dk", &gradients.dk, shape.keys, true);
        rows("dv", &gradients.dv, shape.keys, true);
    }
    let scratch = gradients.map(|gradients| ("scratch", gradients.scratch));
    for (name, buffer) in [("lse", attention.lse)].into_iter().chain(scratch) {
        let first = format!("b{buffer} + (batch * HEADS + head) * queries()");
        out.function(format!("auto {name}(Index batch, Index head)"), first);
    }
    let element = |limit: &Strided| {
        format!(
            "b{}[{} + key * {}]",
            limit.buffer,
            out.size(limit.offset),
            out.size(limit.strides[0])
        )
    };
    let (keeps, start) = match (shape.limit, attention.limit.as_ref()) {
        (Limit::Mask, Some(mask)) => (element(mask), "0".into()),
        (Limit::Start, Some(start)) => {
            let start = format!("b{}[{}]", start.buffer, out.size(start.offset));
            ("true".into(), format!("greatest<i64>(least<i64>({start}, keys()), -queries())"))
        }
        _ => ("true".into(), "0".into()),
    };
    out.function("bool keeps(Index batch, Index key)", keeps);
    out.function("Index start()", start);
    out
}

fn family(gpu: Gpu) -> Family {
    if gpu.tier == Tier::Sm90a { Family::HopperAttention } else { Family::Attention }
}

fn step(kernel: &Kernel, attention: &Attention, gpu: Gpu) -> Piece {
    let shape = attention.shape;
    let mut out = operands(kernel, attention, None);
    let team = (shape.width as u64 * shape.dtype.size() as u64 / 16).next_power_of_two() as i64;
    let (threads, problems) =
        (gpu.tuning.constant("step_threads", 256), shape.batch * shape.heads * shape.queries);
    let (items, keys) = (gpu.tuning.constant("step_items", 5), shape.keys.typical());
    let wanted =
        (PROCESSORS / problems.typical().max(1)).min(keys * team / (threads * items)).clamp(1, 8);
    let splits = if gpu.tier == Tier::Sm90a {
        gpu.tuning.constant("step_splits", 1 << wanted.ilog2())
    } else {
        1
    };
    out.constants(&[("THREADS", threads), ("TEAM", team), ("ITEMS", items), ("SPLITS", splits)]);
    out.line("template <class Begin>");
    out.function("void run(int block, Begin begin)", "attention_step(*this, block, begin)");
    let geometry = Geometry {
        blocks: problems * splits,
        threads,
        shared_bytes: splits * threads / 32 * (shape.width + 4) * 4,
        cluster: splits,
        resident: 1,
        is_sociable: false,
        starts_early: true,
    };
    let mut piece = out.finish(family(gpu), geometry);
    piece.name = "attention_step".into();
    piece
}

fn piece(
    kernel: &Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    pass: &Pass,
    gpu: Gpu,
) -> Piece {
    let shape = attention.shape;
    let mut out = operands(kernel, attention, gradients);
    out.constants(&[("OWN", pass.own), ("STREAMED", pass.streamed), ("STAGES", pass.stages)]);
    // The heads in flight together should fit in L2.
    let band = ((16 << 20) / (4 * shape.width * (shape.queries + shape.keys).typical().max(1)))
        .clamp(1, 1024);
    let holds = shape.width <= 64 || gpu.tier == Tier::Sm90a;
    let gradient_heads = if gpu.spreads_gradients(&shape) { shape.heads } else { shape.kv_heads };
    out.constants(&[
        ("BAND", band),
        ("GRADIENT_HEADS", gradient_heads),
        ("HOLDS_OPERANDS", holds.into()),
    ]);
    out.function(
        "void run(int block)",
        format!("Attention<Self>::{}(*this, block)", pass.function),
    );

    let (heads, length) = match pass.function {
        "key_gradients" => (gradient_heads, shape.keys),
        _ => (shape.heads, shape.queries),
    };
    let row_bytes = (shape.width + 63) / 64 * 128;
    let tiles = (pass.own_tiles * pass.own + 2 * pass.stages * pass.streamed) * row_bytes;
    let notes = 8 * pass.stages * pass.streamed;
    let geometry = Geometry {
        threads: 2 * pass.own,
        shared_bytes: tiles + notes,
        resident: pass.resident,
        is_sociable: false,
        ..Geometry::light(shape.batch * heads * length.div_ceil(pass.own))
    };
    let is_hopper = gpu.tier == Tier::Sm90a;
    let mut piece = out.finish(family(gpu), geometry);
    piece.name = format!("attention_{}", pass.function);
    if is_hopper {
        piece.products =
            vec![(shape.dtype, pass.streamed, false), (shape.dtype, shape.width, true)];
    }
    piece
}
