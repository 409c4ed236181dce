//! Graphs as text. Sites are left out, so that graphs compare by what they compute.

use std::fmt::{self, Debug, Display, Formatter};

use super::{Graph, Limit, Module, Node, Op};

fn word(name: impl Debug) -> String {
    format!("{name:?}").to_lowercase()
}

fn flag(is_set: bool, name: &str) -> String {
    if is_set { format!(" {name}") } else { String::new() }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Op::Input(number) => write!(f, "input {number}"),
            Op::Read(state) => write!(f, "state {state}"),
            Op::Table(values) if values.len() <= 8 => write!(f, "table {values:?}"),
            Op::Table(values) => write!(f, "table {:?}..", &values[..8]),
            Op::Const(literal) => write!(f, "const {literal}"),
            Op::Size(size) => write!(f, "size {size}"),
            Op::Random { stream } => write!(f, "random stream={stream}"),
            Op::Unary(op) => f.write_str(&word(op)),
            Op::Binary(op) => f.write_str(&word(op)),
            Op::Decode(format) => write!(f, "decode {}", word(format)),
            Op::Permute(order) => write!(f, "permute {order:?}"),
            Op::Slice { axis, start } => write!(f, "slice axis={axis} start={start}"),
            Op::Flip { axis } => write!(f, "flip axis={axis}"),
            Op::Unfold { axis, stride, dilation } => {
                write!(f, "unfold axis={axis} stride={stride} dilation={dilation}")
            }
            Op::Concat { axis } => write!(f, "concat axis={axis}"),
            Op::Reduce { op, axes } => write!(f, "reduce {} {axes:?}", word(op)),
            Op::Scatter { op, .. } => write!(f, "scatter {}", word(op)),
            Op::Update { axis } => write!(f, "update axis={axis}"),
            Op::Sparse { op, .. } => f.write_str(&word(op)),
            Op::GroupedMatmul { tf32, grouping } => {
                write!(f, "grouped_matmul {}{}", word(grouping), flag(*tf32, "tf32"))
            }
            Op::Matmul { tf32, splits } => {
                let splits = flag(*splits > 1, &format!("splits={splits}"));
                write!(f, "matmul{}{splits}", flag(*tf32, "tf32"))
            }
            Op::Attention(own) | Op::AttentionGrad(own) => {
                let name = if let Op::Attention(_) = self { "attention" } else { "attention_grad" };
                let limit = flag(own.limit != Limit::None, &format!("limit={}", word(own.limit)));
                let [causal, tf32] = [flag(own.causal, "causal"), flag(own.tf32, "tf32")];
                let with =
                    flag(!own.modifiers.is_empty(), &format!("with {}", word(&own.modifiers)));
                let strict = flag(own.is_strict, "strict");
                write!(f, "{name} scale={}{causal}{limit}{tf32}{strict}{with}", own.scale)
            }
            Op::Window(own) => {
                let (reduction, result) = (word(own.reduction), word(own.result));
                write!(f, "window {reduction} of {} into {result}", word(&own.operands))?;
                own.axes.iter().try_for_each(|axis| write!(f, " ({axis})"))
            }
            Op::PrefixScan(own) => {
                let reverse = flag(own.reverse, "reverse");
                write!(f, "prefix_scan axis={}{reverse} carries={}", own.axis, own.carries)?;
                if own.parts > 1 { write!(f, " parts={}", own.parts) } else { Ok(()) }
            }
            Op::Loop(own) => {
                let (length, carries, sequences) = (own.length, own.carries, own.sequences);
                let reverse = flag(own.reverse, "reverse");
                write!(f, "loop turns={length}{reverse} carries={carries} sequences={sequences}")
            }
            Op::Call(own) => match &own.kernel {
                Some(kernel) => write!(f, "call {kernel:?}"),
                None => f.write_str("call"),
            },
            Op::Foreign(_) => f.write_str("foreign"),
            Op::AllReduce => f.write_str("all_reduce"),
            Op::Result(number) => write!(f, "result {number}"),
            Op::Check { check, bound } => write!(f, "check {check} below {bound}"),
            Op::PartialSums => f.write_str("partial_sums"),
            Op::Rule(number) => write!(f, "rule {number}"),
            Op::Iota
            | Op::Cast
            | Op::Select
            | Op::Reshape
            | Op::Broadcast
            | Op::Gather
            | Op::Copy
            | Op::Matvec
            | Op::Detach => f.write_str(&word(self)),
        }
    }
}

impl Graph {
    /// Writes a node's line, with `note` at its end, and then its subgraphs.
    pub(crate) fn write_node(&self, f: &mut Formatter, id: usize, note: &str) -> fmt::Result {
        let Node { op, inputs, dtype, shape, .. } = &self.nodes[id];
        match op.results() {
            Some(_) => write!(f, "%{id} = {op}")?,
            None => write!(f, "%{id}: {dtype}{shape:?} = {op}")?,
        }
        inputs.iter().try_for_each(|input| write!(f, " %{input}"))?;
        writeln!(f, "{note}")?;
        op.subgraphs().into_iter().try_for_each(|(name, graph)| {
            writeln!(f, "  {name}:")?;
            graph.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))
        })
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.ids().try_for_each(|id| self.write_node(f, id, ""))?;
        self.writes.iter().try_for_each(|(state, node)| writeln!(f, "state {state} = %{node}"))?;
        self.outputs.iter().try_for_each(|node| writeln!(f, "return %{node}"))
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (number, state) in self.schema.states.iter().enumerate() {
            let tensor = &state.tensor;
            writeln!(f, "state {number}: {}{:?} {}", tensor.dtype, tensor.shape, tensor.name)?;
        }
        for (group, graph) in self.inits.iter().enumerate() {
            write!(f, "\ninit {group}:\n{graph}")?;
        }
        let mut entries = self.schema.entries.iter().zip(&self.entries);
        entries.try_for_each(|(signature, graph)| write!(f, "\nentry {}:\n{graph}", signature.name))
    }
}
