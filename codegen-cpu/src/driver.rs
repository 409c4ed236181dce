//! A kernel's entry: it describes the problem to its skeleton's driver in the runtime.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{
    Attention, AttentionGradients, Grouping, Groups, Kernel, Matmul, Modifier, RowStart, Scalar,
    Skeleton, SparseCall, Store, StoredRows, Strided,
};
use tensorweld_ir::loops::{Block, Term, Text};
use tensorweld_ir::verify::verify;
use tensorweld_ir::{DType, Expr, ReduceOp, Var};

use crate::blocks::Blocks;
use crate::packing::Variant;
use crate::print::Printer;
use crate::{body, dots, gather, passes, scatter};

/// How many rows that lie side by side are worth a task.
const ROWS_ACROSS: i64 = 64;

struct Describer<'a> {
    printer: Printer<'a>,
    kernel: &'a Kernel,
    is_packed: bool,
    check: Option<u32>,
}

pub fn write(text: &mut Text, printer: Printer, variant: &Variant, number: usize) {
    let Variant { ref kernel, is_packed, check } = *variant;
    let read_sizes = |text: &mut Text| {
        (0..printer.0.sizes.len())
            .for_each(|size| text.line(format_args!("let s{size} = call.sizes[{size}];")));
    };
    text.braces(format_args!("unsafe fn kernel_{number}(call: &Call)"), |text| {
        read_sizes(text);
        text.line(format_args!(
            "unsafe {{ {} }}",
            Describer { printer, kernel, is_packed, check }.call(number)
        ));
    });
    let mut function = |name: &str, block: Block| {
        verify(&kernel.name, || block.verify(&[]), kernel);
        text.line("\n#[inline(always)]");
        text.braces(
            format_args!("unsafe fn {name}_{number}<const FMA: bool>(call: &Call, tile: &Tile)"),
            |text| {
                read_sizes(text);
                text.braces("unsafe", |text| printer.block(text, &block));
            },
        );
    };
    if matches!(&kernel.skeleton, Skeleton::Scatter(own) if scatter::is_column(own)) {
        function("body", body::lower(&scatter::as_row(kernel)));
    } else if !kernel.stores.is_empty() {
        function("body", body::lower(kernel));
    }
    if let Skeleton::Matmul(Matmul { a, gathered: Some(gathered), .. }) = &kernel.skeleton {
        function("fill", gather::lower(kernel, a.buffer, gathered));
    } else if let Skeleton::Scatter(own) = &kernel.skeleton {
        function("fill", body::lower_fill(&scatter::source(kernel, own)));
    } else if let Some(unpacker) = kernel.unpacker() {
        function("fill", body::lower_fill(&unpacker));
    }
    for (kind, map) in kernel.modifiers() {
        function(&modifier_name(kind), body::lower_fill(&map));
    }
}

/// Whether so much of the time goes on functions such as `exp`, as in a recurrent layer's gates, that a
/// third copy of the body is worth building.
fn is_wide(kernel: &Kernel) -> bool {
    let step =
        if let Skeleton::Scan(scan) = &kernel.skeleton { &scan.step.values[..] } else { &[] };
    let calls =
        kernel.body.iter().chain(step).filter(|value| passes::cost(&value.op) == passes::CALL);
    calls.count() >= 3 && (kernel.rows * kernel.cols).at_bounds() >= 256
}

fn modifier_name(kind: Modifier) -> String {
    format!("{kind:?}").to_lowercase()
}

fn optional(value: Option<String>) -> String {
    value.map_or("None".to_owned(), |value| format!("Some({value})"))
}

impl Describer<'_> {
    fn call(&self, number: usize) -> String {
        let kernel = self.kernel;
        let space = format!("call, {}, {}", self.index(kernel.rows), self.index(kernel.cols));
        let cost = kernel.body.iter().map(|value| passes::cost(&value.op)).sum::<i64>() + 1;
        let body =
            format!("body!(call, body_{number}{})", if is_wide(kernel) { ", wide" } else { "" });
        let by_rows = |across: bool| {
            format!("rows({space}, {}, {cost}, {body})", if across { ROWS_ACROSS } else { 1 })
        };
        match &kernel.skeleton {
            // The executor does the one, and the CPU offers no kernel for the other.
            Skeleton::AllReduce | Skeleton::Foreign(..) => String::new(),
            Skeleton::Map => format!("map({space}, {cost}, {body})"),
            Skeleton::Row { .. } if !kernel.column_sums().is_empty() => {
                let [segments, each] =
                    [kernel.segments, kernel.partials].map(|count| self.index(count));
                format!("partials({space}, [{segments}, {each}], {cost}, {body})")
            }
            Skeleton::Row { across } => by_rows(*across),
            Skeleton::Scan(scan) => by_rows(scan.across),
            Skeleton::Matvec { .. } => match dots::count_of_blocks(kernel) {
                0 => by_rows(false),
                matrices => format!("matvec_of_blocks({space}, {matrices}, {body})"),
            },
            Skeleton::Window(window) => {
                let tiling = body::tiling(window);
                let terms = window
                    .axes
                    .iter()
                    .fold(window.batch, |count, axis| count * axis.windows * axis.taps);
                let cost =
                    cost * tiling.items() + terms.at_bounds() / tiling.units().at_bounds().max(1);
                format!(
                    "rows(call, {}, {}, 1, {cost}, {body})",
                    self.index(tiling.units()),
                    self.index(kernel.cols)
                )
            }
            Skeleton::Matmul(matmul) => {
                format!("matmul(call, &{}, {body})", self.matmul(matmul, number))
            }
            Skeleton::Scatter(own) => {
                let s = own.shape;
                let sizes = self.fields(&[
                    ("batch", s.batch),
                    ("slots", s.slots),
                    ("count", s.count),
                    ("cols", s.cols),
                ]);
                let (index, is_max) = (self.matrices(&own.index), own.op == ReduceOp::Max);
                let (fill, map) =
                    (format!("body!(call, fill_{number})"), scatter::source(kernel, own));
                let source = match scatter::is_column(own) {
                    true => format!("Column({fill})"),
                    false => format!(
                        "Rows({fill}, &[{}])",
                        Describer { kernel: &map, ..*self }.touched()
                    ),
                };
                format!(
                    "scatter(call, &Scatter {{{sizes}\n    is_max: {is_max},\n    index: {index},\n    source: Source::{source},\n    check: {:?},\n}}, {body})",
                    self.check
                )
            }
            Skeleton::Sparse(SparseCall { shape: s, operands, result, scratch }) => {
                let sizes =
                    self.fields(&[("rows", s.rows), ("length", s.length), ("count", s.count)]);
                let operands =
                    Vec::from_iter(operands.iter().map(|&own| self.operand(own))).join(", ");
                let (op, result) = (s.op, self.operand(*result));
                let scratch = optional(scratch.map(|buffer| self.operand(buffer)));
                format!(
                    "sparse(call, &SparseCall {{{sizes}\n    op: Sparse::{op:?},\n    operands: &[{operands}],\n    result: {result},\n    scratch: {scratch},\n    check: {:?},\n}})",
                    self.check
                )
            }
            Skeleton::Attention(attention) => {
                format!("attention(call, &{})", self.attention(attention, number))
            }
            Skeleton::AttentionBackward(attention, gradients) => {
                let AttentionGradients { d_out, dq, dk, dv, d_scores, .. } = &**gradients;
                let tensors = self.heads(&[("d_out", d_out), ("dq", dq), ("dk", dk), ("dv", dv)]);
                let d_scores = optional(d_scores.map(|buffer| self.operand(buffer)));
                let is_spread = gradients.heads > attention.shape.kv_heads;
                let attention = self.attention(attention, number);
                format!(
                    "attention_backward(call, &{attention}, &AttentionGradients {{\n    is_spread: {is_spread}, d_scores: {d_scores},{tensors}\n}})"
                )
            }
        }
    }

    fn matmul(&self, matmul: &Matmul, number: usize) -> String {
        let Matmul { product: p, a, b, gathered, .. } = matmul;
        let sizes = self.fields(&[
            ("batch", p.batch),
            ("m", p.m),
            ("n", p.n),
            ("k", p.k),
            ("splits", p.splits.into()),
        ]);
        let filled = |run: i64, is_transposed: bool| {
            let fill = format!("body!(call, fill_{number})");
            format!("Gather {{ run: {run}, is_transposed: {is_transposed}, fill: {fill} }}")
        };
        let gather = gathered.as_ref().map(|own| filled(own.run, a.strides[1] != Expr::ONE));
        let unpack = matmul.unpacked.as_ref().map(|_| filled(1, b.strides[0] == Expr::ONE));
        let quantised = self.quantised(matmul);
        let groups = matmul.groups.map(|Groups { grouping, table, matrices }| {
            let (table, matrices) = (self.operand(table), self.index(matrices));
            match grouping {
                Grouping::Rows => {
                    format!("Groups::Rows {{ owners: {table}, matrices: {matrices} }}")
                }
                Grouping::Sums => format!("Groups::Sums {{ starts: {table} }}"),
            }
        });
        let packed = self.is_packed.then(|| self.operand(self.kernel.bindings.len() - 1));
        let is_invariant = self.kernel.bindings[b.buffer].is_invariant
            && matmul.unpacked.is_none()
            && matmul.groups.is_none()
            && !b.offset.has_vars();
        let fields = [
            ("a", self.matrices(a)),
            ("b", self.matrices(b)),
            ("gather", optional(gather)),
            ("unpack", optional(unpack)),
            ("quantised", optional(quantised)),
            ("blocks", optional(self.blocks(matmul))),
            ("packed", optional(packed)),
            ("is_invariant", is_invariant.to_string()),
            ("groups", optional(groups)),
            ("touched", format!("&[{}]", self.touched())),
        ];
        let fields = fields.map(|(name, value)| format!("\n    {name}: {value},")).concat();
        format!("Matmul {{{sizes}{fields}\n}}")
    }

    fn quantised(&self, matmul: &Matmul) -> Option<String> {
        let StoredRows::Quantized { format, parts } = matmul.unpacked.as_ref()?.stored? else {
            return None;
        };
        if format.encoding().rounds_operand {
            return None;
        }
        let [codes, scales] = [parts.codes, parts.scales].map(|RowStart { buffer, offset }| {
            let offset = offset.with(Var::Row, Expr::var(Var::Batch, matmul.b_lines()[0]));
            self.matrices(&Strided { buffer, offset, strides: Vec::new() })
        });
        Some(format!("Quantised::{format:?} {{ codes: {codes}, scales: {scales} }}"))
    }

    fn blocks(&self, matmul: &Matmul) -> Option<String> {
        let stored = matmul.unpacked.as_ref()?.stored.filter(|_| matmul.gathered.is_none())?;
        let Blocks { format, parts, row } = Blocks::of(stored, matmul.product.k)?;
        let row = self.index(row.with(Var::Row, Expr::var(Var::Batch, matmul.b_lines()[0])));
        Some(format!(
            "Blocks {{ format: Quantization::{format:?}, parts: {parts}, row: &|batch: i64| {row} }}"
        ))
    }

    /// The matrices whose rows the body walks along.
    fn touched(&self) -> String {
        let loads = self.kernel.body.iter().filter_map(|value| match value.op {
            Scalar::Load { buffer, offset, .. } => Some((buffer, offset)),
            _ => None,
        });
        let stores = self.kernel.stores.iter().filter_map(|store| match *store {
            Store::Point { buffer, offset, .. } => Some((buffer, offset)),
            _ => None,
        });
        let (rows, cols) =
            (Expr::var(Var::Row, self.kernel.rows), Expr::var(Var::Col, self.kernel.cols));
        let mut seen = BTreeSet::new();
        let described = loads.chain(stores).filter_map(|(buffer, address)| {
            let [offset, second] =
                [Expr::ZERO, Expr::ONE].map(|row| (address - cols).with(Var::Row, row));
            let pitch = second - offset;
            let is_matrix = pitch != Expr::ZERO && address == offset + rows * pitch + cols;
            (is_matrix && !offset.has_vars() && !pitch.has_vars() && seen.insert(buffer)).then(
                || self.matrices(&Strided { buffer, offset, strides: vec![pitch, Expr::ONE] }),
            )
        });
        described.collect::<Vec<_>>().join(", ")
    }

    fn attention(&self, attention: &Attention, number: usize) -> String {
        let Attention { shape: s, q, k, v, out, lse, limit, modifiers } = attention;
        let modifiers = modifiers.iter().map(|own| modifier_name(own.0));
        let modifiers = String::from_iter(
            modifiers.map(|name| format!("{name}: Some(body!(call, {name}_{number})), ")),
        );
        let sizes = self.fields(&[
            ("batch", s.batch),
            ("heads", s.heads.into()),
            ("kv_heads", s.kv_heads.into()),
            ("queries", s.queries),
            ("keys", s.keys),
            ("page", s.page.into()),
            ("width", s.width.into()),
            ("value_width", s.value_width.into()),
        ]);
        let (causal, scale) = (s.causal, self.printer.term(&Term::literal(s.scale, DType::F32)));
        let limit =
            limit.as_ref().map(|limit| format!("({})", self.matrices(limit))).unwrap_or_default();
        let tensors = self.heads(&[("q", q), ("k", k), ("v", v), ("out", out)]);
        format!(
            "Attention {{{sizes}\n    causal: {causal}, scale: {scale}, is_strict: {}, lse: {lse},{tensors}\n    limit: Limit::{:?}{limit},\n    modifiers: Modifiers {{ {modifiers}..Modifiers::default() }},\n}}",
            s.is_strict, s.limit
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
        self.printer.term(&expr.into()).to_string()
    }
}
