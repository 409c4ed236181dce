//! The attention skeletons, which keep a running softmax and store no scores.

use tensorweld_ir::kernel::{
    Attention, AttentionGradients, AttentionShape, Kernel, Limit, MASK_TILE, Modifier, Strided,
};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::draft::{Draft, given};
use crate::matmul::{TILES, Tile};
use crate::memory::load;
use crate::runs::Matrices;
use crate::target::power_of_two;

const SCORES: &str = include_str!("wgsl/scores.wgsl");
const TILED: [&str; 3] = [TILES, SCORES, include_str!("wgsl/attention.wgsl")];

/// A wider head's results would not fit a workgroup's registers, nor a step's threads.
const WIDEST: i64 = 512;
/// Up to this many queries each get a workgroup, whose threads share the keys out.
const MOST_STEPS: i64 = 4;

/// Results are laid out with aligned rows only if their width allows it.
pub fn is_offered(shape: &AttentionShape) -> bool {
    let fits = |width: i64| width <= WIDEST && width * shape.dtype.size() as i64 % 16 == 0;
    fits(shape.width) && fits(shape.value_width)
}

pub fn forward<'k>(kernel: &'k Kernel, attention: &Attention) -> Draft<'k> {
    let AttentionShape { batch, heads, queries, keys, value_width, .. } = attention.shape;
    let is_step = queries.at_bounds() <= MOST_STEPS;
    let draft = match is_step {
        true => {
            let threads = power_of_two(keys.at_bounds().max(value_width / 4 + 1), 256);
            Draft::new(kernel, threads, batch * heads * queries)
        }
        false => tiled(kernel, batch * heads, queries),
    };
    describe(&draft, attention);
    writer(&draft, "put_result", &attention.out, [batch, heads.into(), queries], value_width);
    draft.putter("put_lse", Some(attention.lse), Type::F32);
    match is_step {
        true => draft.running(&[SCORES, include_str!("wgsl/attention_step.wgsl")], "attend_once"),
        false => draft.running(&TILED, "attend"),
    }
}

/// The queries' gradient, and then that of the keys and values. Each is one workgroup's own sum.
pub fn backward<'k>(
    kernel: &'k Kernel,
    attention: &Attention,
    gradients: &AttentionGradients,
) -> Vec<Draft<'k>> {
    let shape @ AttentionShape { batch, heads, kv_heads, queries, keys, .. } = attention.shape;
    let (of_queries, of_keys) = ([batch, heads.into(), queries], [batch, kv_heads.into(), keys]);
    let half = |own: [Expr; 3], function: &str| {
        let draft = tiled(kernel, own[0] * own[1], own[2]);
        describe(&draft, attention);
        for (name, tensor) in [("result_run", &attention.out), ("gradient_run", &gradients.d_out)] {
            reader(&draft, name, tensor, of_queries, 1, shape.value_width);
        }
        writer(&draft, "put_dq", &gradients.dq, of_queries, shape.width);
        writer(&draft, "put_dk", &gradients.dk, of_keys, shape.width);
        writer(&draft, "put_dv", &gradients.dv, of_keys, shape.value_width);
        for (name, binding) in [("lse", attention.lse), ("delta", gradients.scratch)] {
            draft.formula(format_args!("{name}_at(i: i32)"), load(kernel, binding, given("i")));
        }
        draft.putter("put_delta", Some(gradients.scratch), Type::F32);
        draft.putter("put_d_score", gradients.d_scores, Type::F32);
        draft.running(&TILED, function)
    };
    let second = shape.gives_keys.then(|| half(of_keys, "key_gradients"));
    [half(of_queries, "query_gradients")].into_iter().chain(second).collect()
}

fn tiled(kernel: &Kernel, heads: Expr, positions: Expr) -> Draft<'_> {
    let draft = Tile::SMALL.draft(kernel, heads * positions.div_ceil(Tile::SMALL.rows));
    draft.constant("TEAM", Tile::SMALL.cols / 4);
    draft.constant("TEAM_STRIDE", 1);
    draft
}

/// Declares what `scores.wgsl` needs.
fn describe(draft: &Draft, Attention { shape, q, k, v, limit, .. }: &Attention) {
    let AttentionShape { batch, heads, kv_heads, queries, keys, .. } = *shape;
    let (kernel, is_paged) = (draft.kernel, shape.has(Modifier::Page));
    for (name, value) in [
        ("HEADS", heads),
        ("SHARERS", heads / kv_heads),
        ("WIDTH", shape.width),
        ("VALUE_WIDTH", shape.value_width),
        ("PAGE", shape.page.max(1)),
        ("MASK_TILE", MASK_TILE),
    ] {
        draft.constant(name, value);
    }
    draft.constant("IS_CAUSAL", shape.causal && shape.limit != Limit::Mask);
    draft.constant("IS_STRICT", shape.is_strict);
    draft.constant("HAS_START", shape.limit == Limit::Start);
    draft.formula("scale()", Term::literal(shape.scale, DType::F32));
    draft.size("query_count", queries);
    draft.size("key_count", keys);

    reader(draft, "query_run", q, [batch, heads.into(), queries], 1, shape.width);
    // How many pages there are is not known here.
    let held = match is_paged {
        true => [((1 << 30) / heads).into(), heads.into(), shape.page.into()],
        false => [batch, heads.into(), keys],
    };
    reader(draft, "held_key_run", k, held, heads / kv_heads, shape.width);
    reader(draft, "held_value_run", v, held, heads / kv_heads, shape.value_width);

    let limit_at = |own: &Strided, key: Expr| {
        let offset = own.offset.with(Var::Batch, draft.parameter("batch", batch));
        load(
            kernel,
            own.buffer,
            draft.index(offset + key * own.strides.last().copied().unwrap_or(Expr::ZERO)),
        )
    };
    let [start, is_kept] = match (shape.limit, limit) {
        (Limit::Start, Some(own)) => {
            [Term::call("saturated", [limit_at(own, Expr::ZERO)], Type::Index), Term::all([])]
        }
        (Limit::Mask, Some(own)) => [0.into(), limit_at(own, draft.parameter("key", keys))],
        _ => [0.into(), Term::all([])],
    };
    draft.formula("start_of(batch: i32)", start);
    draft.formula("is_kept(batch: i32, key: i32)", is_kept);

    let maps = kernel.modifiers();
    use Modifier::{Factor, Mask, Page, Score, Sink, Slope, Tiles};
    for kind in [Score, Slope, Mask, Tiles, Factor, Sink, Page] {
        let (name, map) =
            (format!("{kind:?}").to_lowercase(), maps.iter().find(|own| own.0 == kind));
        draft.constant(&format!("HAS_{}", name.to_uppercase()), map.is_some());
        match map {
            Some((_, map)) => Matrices { map: map.clone(), count: batch * heads }
                .element(draft, &format!("{name}_at")),
            None => draft.formula(
                format_args!("{name}_at(batch: i32, row: i32, col: i32, product: f32)"),
                Term::given(if kind == Score { "product" } else { "1.0" }, Type::F32),
            ),
        }
    }
}

/// Where an element is, among `heads` of which each `sharers` are one of the tensor's.
fn offset(tensor: &Strided, heads: Expr, sharers: i64, [head, row, col]: [Expr; 3]) -> Expr {
    let at = [head / heads, head % heads / sharers, row];
    at.iter()
        .zip(&tensor.strides)
        .fold(tensor.offset + col, |sum, (&at, &stride)| sum + at * stride)
}

fn reader(draft: &Draft, name: &str, tensor: &Strided, sizes: [Expr; 3], sharers: i64, width: i64) {
    let [batch, heads, rows] = sizes;
    let place = |at| (offset(tensor, heads, sharers, at), Vec::new());
    Matrices::loaded(draft.kernel, tensor.buffer, [batch * heads, rows, width.into()], place)
        .reader(draft, name);
}

fn writer(
    draft: &Draft,
    name: &str,
    tensor: &Strided,
    [batch, heads, rows]: [Expr; 3],
    width: i64,
) {
    let place = |at| offset(tensor, heads, 1, at);
    Matrices::stored(draft.kernel, tensor.buffer, [batch * heads, rows, width.into()], place)
        .writer(draft, name);
}
