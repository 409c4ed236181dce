//! Specialises `attention.cuh` and `attention_step.cuh`.

use tensorweld_ir::kernel::{
    Attention, AttentionGradients, AttentionShape, Kernel, Limit, Strided,
};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::{DType, Expr};

use crate::gpu::Gpu;
use crate::names::{address, binding, given, skeleton};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::print::{BRACES, stored_type};

/// One of the functions of `attention.cuh`.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    QueryGradients,
    KeyGradients,
}

/// How a pass is cut.
#[derive(Clone, Copy)]
struct Tiles {
    /// The rows that a block keeps, and those of each tile that it streams past them.
    own: i64,
    streamed: i64,
    stages: i64,
    resident: i64,
}

impl Pass {
    fn function(self) -> &'static str {
        match self {
            Pass::Forward => "forward",
            Pass::QueryGradients => "query_gradients",
            Pass::KeyGradients => "key_gradients",
        }
    }

    /// How many tiles of its own rows a block keeps.
    fn own_tiles(self) -> i64 {
        match self {
            Pass::Forward => 1,
            Pass::QueryGradients => 3,
            Pass::KeyGradients => 2,
        }
    }

    fn tiles(self, shape: &AttentionShape, gpu: Gpu) -> Tiles {
        // With few blocks, time is the longest block's; with many, what fits on a multiprocessor counts.
        let is_sparse = (shape.batch * shape.heads * shape.queries.div_ceil(64)).at_bounds()
            <= 3 * gpu.processors();
        let usual = Tiles { own: 64, streamed: 64, stages: 2, resident: 2 };
        let tiles = match (self, shape.width, gpu.is_hopper()) {
            (Pass::Forward, 65.., true) => Tiles { own: 128, ..usual },
            (Pass::QueryGradients, 65.., true) => Tiles { own: 128, resident: 1, ..usual },
            (Pass::KeyGradients, 65.., true) | (Pass::Forward, 65.., false) => usual,
            (_, 65.., false) => Tiles { streamed: 32, ..usual },
            (Pass::Forward, _, false) => Tiles { resident: 3, ..usual },
            (_, _, false) => usual,
            (Pass::Forward, ..) if is_sparse => Tiles { stages: 3, resident: 3, ..usual },
            (Pass::Forward, ..=32, _) => Tiles { own: 128, resident: 3, ..usual },
            (Pass::Forward, ..) => Tiles { resident: 5, ..usual },
            (Pass::KeyGradients, ..) if !is_sparse => Tiles { stages: 3, resident: 3, ..usual },
            _ => Tiles { resident: 3, ..usual },
        };
        let tuned = |name: &str, default| {
            gpu.tuning.constant(&format!("{}.{name}", self.function()), default)
        };
        Tiles {
            own: tuned("own", tiles.own),
            streamed: tuned("streamed", tiles.streamed),
            stages: tuned("stages", tiles.stages),
            resident: tuned("resident", tiles.resident),
        }
    }
}

/// If there are kernels for this attention, how many partial sums its key gradients are left in.
pub fn partials(shape: &AttentionShape, gpu: Gpu) -> Option<i64> {
    let is_flash = shape.dtype.size() == 2 && shape.width % 16 == 0 && shape.width <= 128;
    let is_fused =
        is_step(shape) || (is_flash && !(shape.is_gradient && shape.limit == Limit::Start));
    let blocks = (shape.batch * shape.kv_heads * shape.keys.div_ceil(64)).at_bounds();
    is_fused.then_some(if shape.is_gradient && blocks < 4 * gpu.processors() {
        shape.heads / shape.kv_heads
    } else {
        1
    })
}

pub fn pieces(
    kernel: &Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    gpu: Gpu,
) -> Vec<Piece> {
    let passes = match gradients {
        None if is_step(&attention.shape) => return vec![step(kernel, attention, gpu)],
        None => &[Pass::Forward][..],
        Some(_) => &[Pass::QueryGradients, Pass::KeyGradients],
    };
    passes.iter().map(|&pass| piece(kernel, attention, gradients, pass, gpu)).collect()
}

/// Whether there are so few queries that each gets blocks of its own.
fn is_step(shape: &AttentionShape) -> bool {
    let row_bytes = shape.width * shape.dtype.size() as i64;
    let is_few = shape.queries.at_bounds() <= 4 && !shape.is_gradient && shape.limit != Limit::Mask;
    is_few && row_bytes % 16 == 0 && row_bytes <= 512
}

/// The members that say where the tensors are.
fn operands<'k>(
    kernel: &'k Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
) -> Members<'k> {
    let shape = attention.shape;
    let mut members = Members::new(kernel);
    members.alias("Element", stored_type(shape.dtype));
    members.float_constant("SCALE", Term::literal(shape.scale, DType::F32));
    members.constants(&[
        ("HEADS", shape.heads),
        ("KV_HEADS", shape.kv_heads),
        ("WIDTH", shape.width),
    ]);
    members.constants(&[
        ("CAUSAL", shape.causal.into()),
        ("MASKED", (shape.limit == Limit::Mask).into()),
    ]);
    for (name, size) in [("batch", shape.batch), ("queries", shape.queries), ("keys", shape.keys)] {
        members.function(format_args!("Index {name}()"), size);
    }

    let mut rows = |name: &str, tensor: &Strided, count: Expr, is_written: bool| {
        let steps = given("batch") * tensor.strides[0] + given("head") * tensor.strides[1];
        let fields = [
            address(kernel, tensor.buffer, tensor.offset).offset(steps),
            tensor.strides[2].into(),
            count.into(),
        ];
        let element = if is_written { "Element" } else { "const Element" };
        let signature = format!("Rows<{element}, Index> {name}(Index batch, Index head)");
        members.function(signature, Term::call(BRACES, fields, Type::Opaque));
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
        let first = binding(kernel, buffer)
            .offset((given("batch") * shape.heads + given("head")) * shape.queries);
        members.function(format_args!("auto {name}(Index batch, Index head)"), first);
    }
    let (mut keeps, mut start) = (Term::all([]), Term::from(0));
    if let Some(limit) = &attention.limit {
        let (first, wide) = (address(kernel, limit.buffer, limit.offset), |e: Expr| {
            Term::from(e).cast(Type::Value(DType::I64))
        });
        match shape.limit {
            Limit::Mask => keeps = first.offset(given("key") * limit.strides[0]).load(),
            _ => start = first.load().min(wide(shape.keys)).max(wide(-shape.queries)),
        }
    }
    members.function("bool keeps(Index batch, Index key)", keeps);
    members.function("Index start()", start);
    members
}

fn family(gpu: Gpu) -> Family {
    if gpu.is_hopper() { Family::HopperAttention } else { Family::Attention }
}

fn step(kernel: &Kernel, attention: &Attention, gpu: Gpu) -> Piece {
    let shape = attention.shape;
    let mut members = operands(kernel, attention, None);
    let team = (shape.width as u64 * shape.dtype.size() as u64 / 16).next_power_of_two() as i64;
    let (threads, problems) =
        (gpu.tuning.constant("step_threads", 256), shape.batch * shape.heads * shape.queries);
    let (items, keys) = (gpu.tuning.constant("step_items", 5), shape.keys.at_bounds());
    let wanted = (gpu.processors() / problems.at_bounds().max(1))
        .min(keys * team / (threads * items))
        .clamp(1, 8);
    let splits =
        if gpu.is_hopper() { gpu.tuning.constant("step_splits", 1 << wanted.ilog2()) } else { 1 };
    members.constants(&[
        ("THREADS", threads),
        ("TEAM", team),
        ("ITEMS", items),
        ("SPLITS", splits),
    ]);
    members
        .template("class Begin")
        .function("void run(int block, Begin begin)", skeleton("attention_step", true));
    let geometry = Geometry {
        blocks: problems * splits,
        threads,
        shared_bytes: splits * threads / 32 * (shape.width + 4) * 4,
        cluster: splits,
        resident: 1,
        is_sociable: false,
        starts_early: true,
    };
    let mut piece = members.finish(family(gpu), geometry);
    piece.name = "attention_step".into();
    piece
}

fn piece(
    kernel: &Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    pass: Pass,
    gpu: Gpu,
) -> Piece {
    let shape = attention.shape;
    let (mut members, tiles) = (operands(kernel, attention, gradients), pass.tiles(&shape, gpu));
    members.constants(&[
        ("OWN", tiles.own),
        ("STREAMED", tiles.streamed),
        ("STAGES", tiles.stages),
    ]);
    // The heads in flight together should fit in L2.
    let band = ((16 << 20) / (4 * shape.width * (shape.queries + shape.keys).at_bounds().max(1)))
        .clamp(1, 1024);
    let holds = shape.width <= 64 || gpu.is_hopper();
    let gradient_heads = gradients.map_or(shape.kv_heads, |own| own.heads);
    members.constants(&[
        ("BAND", band),
        ("GRADIENT_HEADS", gradient_heads),
        ("HOLDS_OPERANDS", holds.into()),
    ]);
    members.function(
        "void run(int block)",
        skeleton(&format!("Attention<Self>::{}", pass.function()), false),
    );

    let (heads, length) = if pass == Pass::KeyGradients {
        (gradient_heads, shape.keys)
    } else {
        (shape.heads, shape.queries)
    };
    let row_bytes = (shape.width + 63) / 64 * 128;
    let tile_bytes = (pass.own_tiles() * tiles.own + 2 * tiles.stages * tiles.streamed) * row_bytes;
    let notes = 8 * tiles.stages * tiles.streamed;
    let geometry = Geometry {
        threads: 2 * tiles.own,
        shared_bytes: tile_bytes + notes,
        resident: tiles.resident,
        is_sociable: false,
        ..Geometry::light(shape.batch * heads * length.div_ceil(tiles.own))
    };
    let mut piece = members.finish(family(gpu), geometry);
    piece.name = format!("attention_{}", pass.function());
    if gpu.is_hopper() {
        piece.products =
            vec![(shape.dtype, tiles.streamed, false), (shape.dtype, shape.width, true)];
    }
    piece
}
