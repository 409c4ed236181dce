//! Specialises `attention.cuh` and `attention_step.cuh`.

mod loading;
mod modifiers;
mod passes;

use tensorweld_ir::kernel::{
    Attention, AttentionGradients, AttentionShape, Kernel, Limit, MASK_TILE, Modifier, Strided,
};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::{DType, Expr};

use crate::gpu::Gpu;
use crate::names::{address, binding, given, skeleton};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::print::{BRACES, stored_type};
use passes::{Pass, Tiles, has_warpgroups, padded_widths, passes};

/// If there are kernels for this attention, how many partial sums its key gradients are left in.
pub fn partials(shape: &AttentionShape, gpu: Gpu) -> Option<i64> {
    let is_flash =
        passes(shape, gpu).is_some() && !(shape.is_gradient && shape.limit == Limit::Start);
    let is_fused = is_step(shape) || is_flash;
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
    if is_step(&attention.shape) {
        return vec![step(kernel, attention, gpu)];
    }
    let passes = passes(&attention.shape, gpu).expect("the target offered it");
    passes.into_iter().map(|pass| piece(kernel, attention, gradients, pass, gpu)).collect()
}

/// Whether there are so few queries that each gets blocks of its own.
fn is_step(shape: &AttentionShape) -> bool {
    let row_bytes = shape.width * shape.dtype.size() as i64;
    let is_few = shape.queries.at_bounds() <= 4 && !shape.is_gradient && shape.limit != Limit::Mask;
    let is_plain = shape.width == shape.value_width && !shape.has(Modifier::Factor);
    is_few && is_plain && row_bytes % 16 == 0 && row_bytes <= 512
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
        ("VALUE_WIDTH", shape.value_width),
    ]);
    members.constants(&[
        ("CAUSAL", shape.causal.into()),
        ("PADDED", (shape.limit == Limit::Mask).into()),
        ("IS_STRICT", shape.is_strict.into()),
    ]);
    modifiers::write(&mut members, kernel);
    for (name, size) in [("batch", shape.batch), ("queries", shape.queries), ("keys", shape.keys)] {
        members.function(format_args!("Index {name}()"), size);
    }

    members.constants(&[("PAGE", shape.page.max(1))]);
    for (name, tensor) in [("key", &attention.k), ("value", &attention.v)] {
        members.function(format_args!("Index per_{name}_page()"), tensor.strides[0]);
    }
    let mut rows = |name: &str, tensor: &Strided, count: Expr, is_written: bool| {
        let is_paged = shape.has(Modifier::Page) && ["k", "v"].contains(&name);
        let per_batch = if is_paged { Expr::ZERO } else { tensor.strides[0] };
        let steps = given("batch") * per_batch + given("head") * tensor.strides[1];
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
    let lse = (attention.lse, (1 + i64::from(shape.has(Modifier::Score))).into());
    let scratch = gradients.map(|own| (own.scratch, Expr::ONE));
    let d_scores = gradients.and_then(|own| Some((own.d_scores?, shape.keys)));
    members.constants(&[("GIVES_SCORES", d_scores.is_some().into())]);
    for (name, dense) in [("lse", Some(lse)), ("scratch", scratch), ("d_scores", d_scores)] {
        let Some((buffer, per_query)) = dense else { continue };
        let first = binding(kernel, buffer).offset(given("head") * (shape.queries * per_query));
        members.function(format_args!("auto {name}(Index head)"), first);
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
    members.function("Index start(Index batch)", start);
    members
}

fn family(has_hopper: bool) -> Family {
    if has_hopper { Family::HopperAttention } else { Family::Attention }
}

fn step(kernel: &Kernel, attention: &Attention, gpu: Gpu) -> Piece {
    let shape = attention.shape;
    let mut members = operands(kernel, attention, None);
    let team = (shape.width as u64 * shape.dtype.size() as u64 / 16).next_power_of_two() as i64;
    let (all, group) = (shape.batch * shape.heads * shape.queries, shape.heads / shape.kv_heads);
    // With blocks to spare, heads share their loads, which spares L2.
    let can_share =
        |count: &i64| group % count == 0 && 2 * all.at_bounds() / count >= 3 * gpu.processors();
    // Tensor cores take up to eight heads at the cost of one.
    let most = (1..=8).rfind(|count| group % count == 0).unwrap_or(1);
    let is_busy = all.at_bounds() / most >= gpu.processors() / 4;
    let on_tensor_cores = shape.dtype.size() == 2
        && [64, 128].contains(&shape.width)
        && gpu.tuning.constant("step_tensor_cores", (most > 1 && is_busy).into()) == 1;
    let sharers = if on_tensor_cores { most } else { (2..=4).rfind(can_share).unwrap_or(1) };
    let sharers = gpu.tuning.constant("step_sharers", sharers);
    let (threads, problems) = (
        gpu.tuning.constant("step_threads", 256),
        shape.batch * (shape.heads / sharers) * shape.queries,
    );
    let items = gpu.tuning.constant("step_items", if sharers > 1 { 4 } else { 5 });
    let keys = shape.keys.at_bounds();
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
        ("SHARERS", sharers),
        ("ON_TENSOR_CORES", on_tensor_cores.into()),
        (
            "PREFETCHES",
            gpu.tuning.constant("step_ahead", (sharers > 1 && !shape.has(Modifier::Mask)).into()),
        ),
    ]);
    members
        .template("class Begin")
        .function("void run(int block, Begin begin)", skeleton("attention_step", true));
    let is_crowded = sharers > 1 && (problems * splits).at_bounds() > gpu.processors();
    let geometry = Geometry {
        blocks: problems * splits,
        threads,
        shared_bytes: sharers * splits * threads / 32 * (shape.width + 4) * 4,
        cluster: splits,
        resident: gpu.tuning.constant("step_resident", if is_crowded { 2 } else { 1 }),
        is_sociable: false,
        starts_early: true,
    };
    let mut piece = members.finish(family(gpu.is_hopper()), geometry);
    piece.name = "attention_step".into();
    piece
}

fn piece(
    kernel: &Kernel,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    (pass, tiles): (Pass, Tiles),
    gpu: Gpu,
) -> Piece {
    let (shape, mut members) = (attention.shape, operands(kernel, attention, gradients));
    let streamed = tiles.streamed.max(MASK_TILE);
    let [queries, keys] =
        if pass.owns_keys() { [streamed, tiles.own] } else { [tiles.own, streamed] };
    members.constants(&[
        ("OWN", tiles.own),
        ("STREAMED", tiles.streamed),
        ("STAGES", tiles.stages),
        ("SHARED_BYTES", pass.shared_bytes(&shape, tiles)),
        ("MASK_TILE", MASK_TILE),
        ("MOST_TILES", pass.most_tiles(&shape)),
        ("RAGGED_QUERIES", (!shape.queries.is_multiple_of(queries)).into()),
        ("RAGGED_KEYS", (!shape.keys.is_multiple_of(keys)).into()),
    ]);
    // The heads in flight together should fit in L2.
    let row_bytes = (shape.width + shape.value_width) * shape.dtype.size() as i64;
    let band =
        ((16 << 20) / (row_bytes * (shape.queries + shape.keys).at_bounds().max(1))).clamp(1, 1024);
    let held_bytes = if pass.owns_keys() { 256 } else { 512 };
    let gradient_heads = gradients.map_or(shape.kv_heads, |own| own.heads);
    members.constants(&[
        ("BAND", band),
        ("GRADIENT_HEADS", gradient_heads),
        ("HOLDS_OPERANDS", (shape.dtype.size() == 2 && row_bytes <= held_bytes).into()),
        ("EXACT", (shape.dtype == DType::F32 && !shape.tf32).into()),
    ]);
    let is_hopper = has_warpgroups(&shape, gpu);
    let gives = |of_keys, of_values| pass == Pass::KeyGradients { of_keys, of_values };
    members.constants(&[
        ("IS_GRADIENT", shape.is_gradient.into()),
        ("OWNS_KEYS", pass.owns_keys().into()),
        ("OF_KEYS", (!gives(false, true)).into()),
        ("OF_VALUES", (!gives(true, false)).into()),
        ("OVERLAPS", tiles.overlaps.into()),
    ]);
    if is_hopper {
        loading::write(&mut members, attention, gradients, (pass, tiles));
    }
    let (heads, length) =
        if pass.owns_keys() { (gradient_heads, shape.keys) } else { (shape.heads, shape.queries) };
    let tasks = shape.batch * heads * length.div_ceil(tiles.own);
    // Blocks that start early are spread unevenly, which costs more than it saves if tasks are few and differ.
    let are_alike = !shape.causal && !shape.has(Modifier::Mask);
    let starts_early =
        is_hopper && (are_alike || tasks.at_bounds() >= 3 * tiles.resident * gpu.processors());
    if starts_early {
        members.template("class Begin");
    }
    let parameters = if starts_early { "int block, Begin begin" } else { "int block" };
    members.function(
        format_args!("void run({parameters})"),
        skeleton("Attention<Self>::run", starts_early),
    );

    let geometry = Geometry {
        threads: 2 * tiles.own + if is_hopper { 128 } else { 0 },
        shared_bytes: pass.shared_bytes(&shape, tiles),
        resident: tiles.resident,
        is_sociable: false,
        starts_early,
        ..Geometry::light(tasks)
    };
    let mut piece = members.finish(family(is_hopper), geometry);
    piece.name = format!("attention_{}", pass.name());
    if is_hopper {
        let blends = padded_widths(&shape).map(|width| (shape.dtype, width, true));
        piece.products = [&[(shape.dtype, tiles.streamed, false)], &blends[..]].concat();
    }
    piece
}
