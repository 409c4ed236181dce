//! A kernel's entry: it describes the problem to its skeleton's driver in the runtime.

use tensorweld_ir::kernel::{
    Attention, AttentionGradients, Gathered, Kernel, Matmul, Skeleton, Store, Strided,
};
use tensorweld_ir::schedule::Target;
use tensorweld_ir::{DType, Expr, Schema};

use crate::packing::Variant;
use crate::text::{Text, block, emit};
use crate::{Cpu, body, gather, scalar};

/// How many rows that lie side by side are worth a task.
const ROWS_ACROSS: i64 = 64;

struct Describer<'a> {
    schema: &'a Schema,
    kernel: &'a Kernel,
    is_packed: bool,
}

pub fn write(text: &mut Text, schema: &Schema, variant: &Variant, number: usize) {
    let Variant { ref kernel, is_packed } = *variant;
    let call = Describer { schema, kernel, is_packed }.call(number);
    block!(text, "unsafe fn kernel_{number}(call: &Call)" => {
        read_sizes(text, schema);
        emit!(text, "unsafe {{ {call} }}");
    });
    if !matches!(kernel.skeleton, Skeleton::Attention(_) | Skeleton::AttentionBackward(..)) {
        emit!(text, "\n#[inline(always)]");
        block!(text, "unsafe fn body_{number}<const FMA: bool>(call: &Call, tile: &Tile)" => {
            read_sizes(text, schema);
            block!(text, "unsafe" => { body::write(text, schema, kernel) });
        });
    }
    if let Skeleton::Matmul(Matmul { a, gathered: Some(gathered), .. }) = &kernel.skeleton {
        emit!(text, "\n#[inline(always)]");
        block!(text, "unsafe fn gather_{number}<const FMA: bool>(call: &Call, tile: &Tile)" => {
            read_sizes(text, schema);
            let dtype = kernel.bindings[a.buffer].dtype;
            block!(text, "unsafe" => { gather::write(text, schema, a.buffer, dtype, gathered) });
        });
    }
}

fn read_sizes(text: &mut Text, schema: &Schema) {
    for number in 0..schema.sizes.len() {
        emit!(text, "let s{number} = call.sizes[{number}];");
    }
}

fn optional(value: Option<String>) -> String {
    value.map_or("None".to_owned(), |value| format!("Some({value})"))
}

impl Describer<'_> {
    fn call(&self, number: usize) -> String {
        let (kernel, body) = (self.kernel, format!("body!(call, body_{number})"));
        let space = format!("call, {}, {}", self.index(kernel.rows), self.index(kernel.cols));
        let cost = kernel.body.iter().map(|value| scalar::cost(&value.op)).sum::<i64>() + 1;
        let sums_columns =
            kernel.stores.iter().any(|store| matches!(store, Store::ColumnSum { .. }));
        match &kernel.skeleton {
            Skeleton::Map => format!("map({space}, {cost}, {body})"),
            Skeleton::Row { .. } if sums_columns => {
                format!("strips({space}, {}, {cost}, {body})", self.index(kernel.strips))
            }
            Skeleton::Row { across } => {
                format!("rows({space}, {}, {cost}, {body})", if *across { ROWS_ACROSS } else { 1 })
            }
            Skeleton::Matmul(matmul) => {
                let p = matmul.product;
                let sizes = self.fields(&[
                    ("batch", p.batch),
                    ("m", p.m),
                    ("n", p.n),
                    ("k", p.k),
                    ("splits", p.splits.into()),
                ]);
                let (a, b) = (self.matrices(&matmul.a), self.matrices(&matmul.b));
                let gather = optional(matmul.gathered.as_ref().map(|Gathered { run, .. }| {
                    let is_transposed = matmul.a.strides[1] != Expr::ONE;
                    let fill = format!("body!(call, gather_{number})");
                    format!("Gather {{ run: {run}, is_transposed: {is_transposed}, fill: {fill} }}")
                }));
                let packed =
                    optional(self.is_packed.then(|| self.operand(kernel.bindings.len() - 1)));
                let extras = format!("\n    gather: {gather},\n    packed: {packed},");
                format!(
                    "matmul(call, &Matmul {{{sizes}\n    a: {a},\n    b: {b},{extras}\n}}, {body})"
                )
            }
            Skeleton::Scatter(s) => {
                let sizes = self.fields(&[
                    ("batch", s.batch),
                    ("slots", s.slots),
                    ("count", s.count),
                    ("cols", kernel.cols),
                ]);
                let (index, source) = (self.matrices(&s.index), self.matrices(&s.source));
                format!(
                    "scatter(call, &Scatter {{{sizes}\n    index: {index},\n    source: {source},\n}}, {body})"
                )
            }
            Skeleton::Attention(attention) => {
                format!("attention(call, &{})", self.attention(attention))
            }
            Skeleton::AttentionBackward(attention, gradients) => {
                let AttentionGradients { d_out, dq, dk, dv, .. } = &**gradients;
                let tensors = self.heads(&[("d_out", d_out), ("dq", dq), ("dk", dk), ("dv", dv)]);
                let is_spread = Cpu.spreads_gradients(&attention.shape);
                let attention = self.attention(attention);
                format!(
                    "attention_backward(call, &{attention}, &AttentionGradients {{\n    is_spread: {is_spread},{tensors}\n}})"
                )
            }
        }
    }

    fn attention(&self, Attention { shape: s, q, k, v, out, lse, limit }: &Attention) -> String {
        let sizes = self.fields(&[
            ("batch", s.batch),
            ("heads", s.heads.into()),
            ("kv_heads", s.kv_heads.into()),
            ("queries", s.queries),
            ("keys", s.keys),
            ("width", s.width.into()),
        ]);
        let (causal, scale) = (s.causal, scalar::literal(s.scale, DType::F32));
        let limit =
            limit.as_ref().map(|limit| format!("({})", self.matrices(limit))).unwrap_or_default();
        let tensors = self.heads(&[("q", q), ("k", k), ("v", v), ("out", out)]);
        format!(
            "Attention {{{sizes}\n    causal: {causal}, scale: {scale}, lse: {lse},{tensors}\n    limit: Limit::{:?}{limit},\n}}",
            s.limit
        )
    }

    fn fields(&self, fields: &[(&str, Expr)]) -> String {
        fields
            .iter()
            .map(|&(name, value)| format!("\n    {name}: {},", self.index(value)))
            .collect()
    }

    fn heads(&self, tensors: &[(&str, &Strided)]) -> String {
        let field = |&(name, tensor): &(&str, &Strided)| {
            let (layout, offset) = (self.layout(tensor, 3), self.index(tensor.offset));
            format!("\n    {name}: Heads {{ {layout}, offset: {offset} }},")
        };
        tensors.iter().map(field).collect()
    }

    fn matrices(&self, matrices: &Strided) -> String {
        let (layout, offset) = (self.layout(matrices, 2), self.index(matrices.offset));
        format!("Matrices {{ {layout}, offset: &|batch: i64| {offset} }}")
    }

    /// The operand and exactly `rank` strides.
    fn layout(&self, &Strided { buffer, ref strides, .. }: &Strided, rank: usize) -> String {
        let strides: Vec<String> = (0..rank)
            .map(|axis| self.index(strides.get(axis).copied().unwrap_or(Expr::ZERO)))
            .collect();
        format!("operand: {}, strides: [{}]", self.operand(buffer), strides.join(", "))
    }

    fn operand(&self, buffer: usize) -> String {
        let dtype = self.kernel.bindings[buffer].dtype;
        format!("Operand {{ buffer: {buffer}, dtype: DType::{dtype:?} }}")
    }

    fn index(&self, expr: Expr) -> String {
        scalar::index(self.schema, expr)
    }
}
