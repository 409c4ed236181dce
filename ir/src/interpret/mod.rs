//! The reference interpreter: the meaning of a graph, written to be plainly right and not fast.

mod attention;
mod heavy;
mod sparse;
mod value;

pub use sparse::sparse_row;
use std::ops::Range;
pub use value::{Elements, apply};

pub(crate) use value::Value;
use value::coordinates;

use crate::graph::{Graph, Loop, Module, Node, NodeId, Op};
use crate::quantize::Place;
use crate::scalar::uniform;
use crate::{DType, Expr, Literal, Quantization, Role, Scales, encode_fault};

/// A model whose entry points are interpreted.
pub struct Interpreter<'m> {
    module: &'m Module,
    /// One for each of the schema's states.
    pub states: Vec<Elements>,
}

impl<'m> Interpreter<'m> {
    /// The model as `#[init]` leaves it, or the fault word of a failed check.
    pub fn new(module: &'m Module, seed: i64) -> Result<Self, u64> {
        let first = |role| vec![Literal::Int(if role == Role::Seed { seed } else { 0 })];
        let states = module.schema.states.iter().map(|state| first(state.role)).collect();
        let mut interpreter = Interpreter { module, states };
        for graph in &module.inits {
            evaluate(graph, &|_| 0, &[], &mut interpreter.states)?;
        }
        Ok(interpreter)
    }

    /// An entry point's outputs, given the run-time sizes by name.
    pub fn call(
        &mut self,
        entry: usize,
        sizes: &dyn Fn(&str) -> i64,
        inputs: &[Elements],
    ) -> Result<Vec<Elements>, u64> {
        evaluate(&self.module.entries[entry], sizes, inputs, &mut self.states)
    }
}

/// The graph's outputs. A failed check gives its fault word and leaves `states` as they were.
pub fn evaluate(
    graph: &Graph,
    sizes: &dyn Fn(&str) -> i64,
    inputs: &[Elements],
    states: &mut [Elements],
) -> Result<Vec<Elements>, u64> {
    let mut values: Vec<Value> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let operands: Vec<&Value> = node.inputs.iter().map(|&input| &values[input]).collect();
        values.push(compute(graph, id, &operands, sizes, inputs, states)?);
    }
    for &(state, node) in &graph.writes {
        states[state].clone_from(&values[node].elements);
    }
    Ok(graph.outputs.iter().map(|&node| values[node].elements.clone()).collect())
}

/// One node's value, from those of its inputs.
pub(crate) fn compute(
    graph: &Graph,
    id: NodeId,
    operands: &[&Value],
    sizes: &dyn Fn(&str) -> i64,
    inputs: &[Elements],
    states: &[Elements],
) -> Result<Value, u64> {
    let (node, size) = (&graph.nodes[id], |e: Expr| e.eval_sizes(sizes));
    let sizes_of =
        |node: &Node| Vec::from_iter(node.shape.iter().map(|&e| size(e).max(0) as usize));
    let results = match &node.op {
        Op::Attention(own) | Op::AttentionGrad(own) => {
            attention::evaluate(own, operands, graph.nodes[id + 1].dtype)
        }
        Op::Window(own) => heavy::window(own, operands, &sizes_of(&graph.nodes[id + 1]), &size),
        Op::PrefixScan(own) => heavy::prefix_scan(own, operands),
        Op::Loop(own) => run_loop(own, operands, sizes)?,
        Op::Sparse { op, .. } => {
            vec![sparse::evaluate(*op, operands, sizes_of(&graph.nodes[id + 1])[1])]
        }
        Op::Call(own) => evaluate(
            &own.body,
            sizes,
            &Vec::from_iter(operands.iter().map(|x| x.elements.clone())),
            &mut [],
        )?,
        _ => Vec::new(),
    };
    let shape = sizes_of(node);
    let elements = match node.op {
        ref op if op.results().is_some() => Vec::new(),
        Op::Input(number) => inputs[number].clone(),
        Op::Read(state) => states[state].clone(),
        Op::Table(ref values) => values.to_vec(),
        Op::Result(number) => operands[0].results[number].clone(),
        Op::Reduce { op, .. } => heavy::reduce(op, operands[0], &shape, node.dtype),
        Op::Check { check, bound } => {
            let mut indices = operands[0].elements.iter().map(|index| index.as_i64());
            match indices.find(|index| !(0..size(bound)).contains(index)) {
                Some(index) => return Err(encode_fault(check, index)),
                None => Vec::new(),
            }
        }
        Op::Scatter { op, .. } => heavy::scatter(op, operands[0], operands[1], &shape),
        Op::Matmul { splits, .. } => heavy::product(operands[0], operands[1], splits as usize),
        Op::Permute(ref order) => operands[0].rearranged(&shape, |axis| Some(order[axis])),
        Op::Broadcast => operands[0]
            .rearranged(&shape, |axis| (operands[0].shape[axis] == shape[axis]).then_some(axis)),
        _ => (0..shape.iter().product())
            .map(|flat| element(node, &shape, flat, operands, &size))
            .collect(),
    };
    Ok(Value { shape, elements, results })
}

fn run_loop(
    scan: &Loop,
    operands: &[&Value],
    sizes: &dyn Fn(&str) -> i64,
) -> Result<Vec<Elements>, u64> {
    let length = scan.length.eval_sizes(sizes) as usize;
    let mut inputs: Vec<Elements> = operands.iter().map(|x| x.elements.clone()).collect();
    let mut stacked = vec![Vec::new(); scan.body.outputs.len() - scan.carries];
    for step in 0..length {
        let turn = if scan.reverse { length - 1 - step } else { step };
        for number in scan.carries..scan.carries + scan.sequences {
            let count = operands[number].elements.len() / length;
            inputs[number] = operands[number].elements[turn * count..][..count].to_vec();
        }
        let mut outputs = evaluate(&scan.body, sizes, &inputs, &mut [])?;
        stacked.iter_mut().zip(outputs.drain(scan.carries..)).for_each(|(all, y)| all.push(y));
        inputs.splice(..scan.carries, outputs);
    }
    inputs.truncate(scan.carries);
    if scan.reverse {
        stacked.iter_mut().for_each(|all| all.reverse());
    }
    Ok(inputs.into_iter().chain(stacked.iter().map(|all| all.concat())).collect())
}

fn element(
    node: &Node,
    shape: &[usize],
    flat: usize,
    operands: &[&Value],
    size: &dyn Fn(Expr) -> i64,
) -> Literal {
    let operand = |number: usize| operands[number].elements[flat];
    match node.op {
        Op::Const(literal) => literal,
        Op::Size(e) => Literal::Int(size(e)),
        Op::Iota => Literal::Int(flat as i64),
        Op::Random { stream } => {
            Literal::Float(uniform(operands[0].elements[0].as_i64(), stream, flat as i64))
        }
        Op::Unary(op) => op.apply(operand(0), node.dtype),
        Op::Binary(op) => op.apply(operand(0), operand(1), node.dtype),
        Op::Cast => operand(0).cast(node.dtype),
        Op::Select => operand(if operand(0).as_i64() != 0 { 1 } else { 2 }),
        Op::Reshape | Op::Copy | Op::AllReduce | Op::Detach | Op::Rule(_) => operand(0),
        Op::Gather if operands[0].shape[1] == 0 => Literal::of(0.0, node.dtype),
        Op::Decode(format) => decoded(format, operands, flat, flat / shape[1]),
        _ => element_at(&node.op, shape, coordinates(flat, shape), operands, size),
    }
}

fn element_at(
    op: &Op,
    shape: &[usize],
    mut at: Vec<usize>,
    operands: &[&Value],
    size: &dyn Fn(Expr) -> i64,
) -> Literal {
    let mut source = operands[0];
    match *op {
        Op::Slice { axis, start } => at[axis] += size(start) as usize,
        Op::Unfold { axis, stride, dilation } => {
            let tap = at.remove(axis + 1);
            at[axis] = at[axis] * stride as usize + tap * dilation as usize;
        }
        Op::Flip { axis } => at[axis] = shape[axis] - 1 - at[axis],
        Op::Concat { axis } => {
            for next in &operands[1..] {
                if at[axis] >= source.shape[axis] {
                    at[axis] -= source.shape[axis];
                    source = next;
                }
            }
        }
        Op::Update { axis } if !operands[2].shape.is_empty() => {
            let place = |axes: Range<usize>| axes.fold(0, |all, own| all * shape[own] + at[own]);
            let (last, width) = (
                shape[..axis].iter().product::<usize>() - 1,
                shape[axis..].iter().product::<usize>(),
            );
            let is_here =
                |row: &Literal| row.as_i64().clamp(0, last as i64) as usize == place(0..axis);
            if let Some(row) = operands[2].elements.iter().rposition(is_here) {
                return operands[1].elements[row * width + place(axis..shape.len())];
            }
        }
        Op::Update { axis } => {
            let room = (shape[axis] - operands[1].shape[axis]) as i64;
            let start = operands[2].elements[0].as_i64().clamp(0, room) as usize;
            if (start..start + operands[1].shape[axis]).contains(&at[axis]) {
                at[axis] -= start;
                source = operands[1];
            }
        }
        Op::Gather => {
            at[1] = operands[1].at(&at[..2]).as_i64().clamp(0, source.shape[1] as i64 - 1) as usize;
        }
        Op::GroupedMatmul { grouping, .. } => {
            return heavy::grouped_product(grouping, operands, &at);
        }
        _ => unreachable!("{op:?} is not part of a recorded graph"),
    }
    source.at(&at)
}

fn decoded(format: Quantization, parts: &[&Value], flat: usize, row: usize) -> Literal {
    let encoding = format.encoding();
    let places = encoding.places(flat as i64, row as i64);
    let read = |at: Place<i64>, next: usize| parts[at.input].elements[at.flat as usize + next];
    let field = |at: Place<i64>, bits: usize| read(at, 0).as_i64() >> at.shift & ((1 << bits) - 1);
    let code = match encoding.bits {
        8 => read(places.codes, 0).as_i64(),
        _ => field(places.codes, 4) + places.high.map_or(0, |at| field(at, encoding.bits - 4) * 16),
    };
    let scale = |next| {
        let float = |at| read(at, next).cast(DType::F32).as_f32();
        float(places.scales) * places.factors.map_or(1.0, float)
    };
    let minimum = if encoding.scales == Scales::WithMinimum { scale(1) } else { 0.0 };
    Literal::Float((code - i64::from(encoding.offset)) as f32 * scale(0) - minimum)
}
