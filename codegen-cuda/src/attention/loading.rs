//! The members that `attention_feed_hopper.cuh` needs.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Attention, AttentionGradients, Limit, Modifier};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::plan::TensorMap;

use super::passes::{Pass, Tiles};
use crate::names::by_number;
use crate::piece::Members;

pub fn write(
    members: &mut Members,
    attention: &Attention,
    gradients: Option<&AttentionGradients>,
    (pass, tiles): (Pass, Tiles),
) {
    let shape = attention.shape;
    let keys = match shape.limit {
        Limit::Start => shape.keys,
        _ if shape.causal => shape.keys.least(shape.queries),
        _ => shape.keys,
    };
    let [query_lines, key_lines] =
        if pass.owns_keys() { [tiles.streamed, tiles.own] } else { [tiles.own, tiles.streamed] };
    let of_queries = (shape.queries, shape.heads, query_lines);
    let of_keys = (keys, shape.kv_heads, key_lines);
    let is_mapped = !shape.has(Modifier::Page);
    let tensors = [
        ("q", Some(&attention.q), shape.width, of_queries),
        ("d_out", gradients.map(|own| &own.d_out), shape.value_width, of_queries),
        ("k", is_mapped.then_some(&attention.k), shape.width, of_keys),
        ("v", is_mapped.then_some(&attention.v), shape.value_width, of_keys),
    ];
    let maps = tensors.map(|(name, tensor, width, (rows, heads, lines))| {
        let Some(tensor) = tensor else { return Term::given("q_map", Type::Opaque) };
        let size = shape.dtype.size() as i64;
        members.tensor_map(format_args!("{name}_map"), tensor.buffer, |location| TensorMap {
            location,
            offset_bytes: tensor.offset * size,
            dtype: shape.dtype,
            sizes: [width.into(), rows, heads.into(), shape.batch]
                .map(|n| n.greatest(Expr::ONE))
                .into(),
            stride_bytes: [2, 1, 0]
                .map(|axis| (tensor.strides[axis] * size).greatest(16.into()))
                .into(),
            tile: vec![64, lines as u32, 1, 1],
            swizzle_bytes: 128,
        });
        Term::given(format!("{name}_map"), Type::Opaque)
    });
    members.function("const ptx::TensorMap& map(int tensor)", by_number("tensor", maps.into()));

    let (working, loading) = registers(tiles);
    members.constants(&[
        ("SLOTS", tiles.slots),
        ("HAS_START", (shape.limit == Limit::Start).into()),
        ("REGISTERS", working),
        ("LOADING_REGISTERS", loading),
        ("TAKES_TURNS", tiles.take_turns.into()),
    ]);
    members.draws_tickets = true;
}

/// The registers of a thread that multiplies and of one that loads, or zeros if both have all they can use.
fn registers(tiles: Tiles) -> (i64, i64) {
    let groups = tiles.own / 64;
    let at_launch = 512 / ((groups + 1) * tiles.resident) / 8 * 8;
    let all = at_launch * (groups + 1);
    let working = (all - tiles.loading_registers) / groups / 8 * 8;
    if at_launch > 240 { (0, 0) } else { (working, all - working * groups) }
}
