//! Builds a kernel's scalar body, on demand, from the values that it stores.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::analysis::{follow, lines_of, parts, through_padding};
use crate::fuse::{Fused, GroupId, Kind, Space, matvec_operands};
use crate::graph::{Graph, Node, NodeId, Op, Region};
use crate::kernel::{
    Access, Binding, Function, Guard, RowStart, Scalar, StoredRows, Value, ValueId,
};
use crate::layout::{Buffer, Placement, Start, Storage};
use crate::quantize::Place;
use crate::{BinaryOp, DType, Expr, Literal, Quantization, Scales, UnaryOp, Var};

/// A node's element at a row-major position, which is in range wherever the guard holds.
type Element = (NodeId, Expr, Guard);

/// A value, or the element that must be built before it can be.
type Attempt = Result<ValueId, Element>;

/// What all the kernels of a graph share.
pub(super) struct Context {
    /// For each buffer of the layout, the one that is bound in its place.
    pub actual: Vec<usize>,
    /// How many uses each node has.
    pub uses: Vec<usize>,
    pub written: BTreeSet<usize>,
}

pub(super) struct Builder<'a> {
    pub fused: &'a Fused,
    context: &'a Context,
    pub group: GroupId,
    /// The position of the kernel's point.
    pub point: Expr,
    pub body: Vec<Value>,
    pub bindings: Vec<Binding>,
    /// For each binding, its buffer and how many bytes into it the binding starts.
    pub buffers: Vec<(usize, Expr)>,
    pub immediates: Vec<i64>,
    /// The nodes read from memory, each with the offsets at which it is loaded.
    pub loads: BTreeMap<NodeId, Vec<Expr>>,
    pub sites: BTreeSet<u32>,
    /// A buffer that no node has, and the number that it will get.
    pub scratch: Option<Buffer>,
    next_buffer: usize,
    built: FxHashMap<Element, ValueId>,
    numbers: FxHashMap<Value, ValueId>,
}

impl<'a> Builder<'a> {
    pub fn new(
        fused: &'a Fused,
        context: &'a Context,
        group: GroupId,
        point: Expr,
        next_buffer: usize,
    ) -> Builder<'a> {
        let (body, bindings, buffers, immediates, loads, sites, scratch, built, numbers) =
            Default::default();
        Builder {
            fused,
            context,
            group,
            point,
            body,
            bindings,
            buffers,
            immediates,
            loads,
            sites,
            scratch,
            next_buffer,
            built,
            numbers,
        }
    }

    pub fn space(&self) -> Space {
        self.fused.groups[self.group].space
    }

    /// The node's element at `flat`.
    pub fn value(&mut self, id: NodeId, flat: Expr) -> ValueId {
        let mut pending = Vec::new();
        loop {
            let Some(element) = pending.last().cloned() else {
                match self.operand(id, flat, &Vec::new()) {
                    Ok(value) => return value,
                    Err(element) => pending.push(element),
                }
                continue;
            };
            match self.build(&element) {
                Ok(value) => {
                    self.built.insert(element, value);
                    pending.pop();
                }
                Err(needed) => pending.push(needed),
            }
        }
    }

    /// What `build` makes, as a body of its own.
    pub fn apart(&mut self, build: impl FnOnce(&mut Self)) -> Vec<Value> {
        build(self);
        self.built.clear();
        self.numbers.clear();
        std::mem::take(&mut self.body)
    }

    /// A region whose arguments the skeleton supplies, apart from the body. That must still be empty.
    pub fn function(&mut self, region: &Region) -> Function {
        let mut results = Vec::new();
        let values = self.apart(|builder| {
            let argument =
                &mut |own: &mut Self, number, dtype| own.push(Scalar::Argument(number), dtype);
            results = builder.inline(region, argument);
        });
        Function { values, results }
    }

    pub fn inline(
        &mut self,
        region: &Region,
        argument: &mut dyn FnMut(&mut Self, usize, DType) -> ValueId,
    ) -> Vec<ValueId> {
        let mut made: Vec<ValueId> = Vec::new();
        for node in &region.0.nodes {
            let input = |number: usize| made[node.inputs[number]];
            let op = match node.op {
                Op::Input(number) => {
                    made.push(argument(self, number, node.dtype));
                    continue;
                }
                Op::Const(literal) => Scalar::Const(literal),
                Op::Unary(op) => Scalar::Unary(op, input(0)),
                Op::Binary(op) => Scalar::Binary(op, input(0), input(1)),
                Op::Select => Scalar::Select(input(0), input(1), input(2)),
                _ => Scalar::Cast(input(0)),
            };
            made.push(self.push(op, node.dtype));
        }
        region.0.outputs.iter().map(|&output| made[output]).collect()
    }

    fn bind(&mut self, buffer: usize, shift: Expr, dtype: DType, writes: bool) -> usize {
        let state = self.fused.laid.buffers.get(buffer).and_then(Buffer::state);
        let number =
            self.buffers.iter().position(|&own| own == (buffer, shift)).unwrap_or_else(|| {
                self.buffers.push((buffer, shift));
                let is_invariant =
                    state.is_some_and(|state| !self.context.written.contains(&state));
                self.bindings.push(Binding { dtype, access: Access::Read, is_invariant });
                self.buffers.len() - 1
            });
        if writes {
            self.bindings[number].access =
                if state.is_some() { Access::WriteState } else { Access::Write };
        }
        number
    }

    /// The binding of the whole buffer that a node is in, for a skeleton.
    pub fn bind_node(&mut self, id: NodeId, writes: bool) -> usize {
        if !writes {
            self.loads.entry(id).or_default();
        }
        self.bind(self.buffer_of(id), Expr::ZERO, self.node(id).dtype, writes)
    }

    /// The binding of new room for `count` elements.
    pub fn scratch(&mut self, dtype: DType, count: Expr) -> usize {
        let bytes = count * dtype.size() as i64;
        self.scratch = Some(Buffer { storage: Storage::Temporary, dtype, bytes });
        self.bind(self.next_buffer, Expr::ZERO, dtype, true)
    }

    fn placement(&self, id: NodeId) -> &'a Placement {
        self.fused.laid.placements[id].as_ref().expect("the node is in memory")
    }

    pub fn buffer_of(&self, id: NodeId) -> usize {
        self.context.actual[self.placement(id).buffer]
    }

    /// The binding and offset of an element of a node in memory.
    pub fn address(&mut self, id: NodeId, flat: Expr, writes: bool) -> (usize, Expr) {
        let (node, placement, buffer) = (self.node(id), self.placement(id), self.buffer_of(id));
        // Kernels that fill one slot each of a shared buffer then differ in their calls alone.
        if self.fused.laid.buffers[buffer].storage == Storage::Temporary
            && writes
            && node.count() == Expr::ONE
        {
            let shift = placement.offset * node.dtype.size() as i64;
            return (self.bind(buffer, shift, node.dtype, true), Expr::ZERO);
        }
        let mut offset = placement.offset_of(flat);
        if let Some(Start { node, extent, stride }) = placement.start {
            let (row, within) = match self.node(node).shape[..] {
                [] => (Expr::ZERO, offset),
                _ => (offset / stride, offset % stride),
            };
            let index = self.value(node, row);
            let position = self.push(Scalar::Position { index, extent }, DType::I64);
            offset = within + Expr::var(Var::Value(position), extent) * stride;
        }
        (self.bind(buffer, Expr::ZERO, node.dtype, writes), offset)
    }

    /// Where the rows of a matrix lie, if its element `flat` is in a row of `length` that is all in
    /// one stretch of memory, and is read as it is there.
    pub fn stored_rows(&mut self, id: NodeId, flat: Expr, length: Expr) -> Option<StoredRows> {
        let (base, flat) = follow(self.graph(), id, flat);
        let (node, col) = (self.node(base), Expr::var(Var::Col, length));
        match node.op {
            _ if self.fused.is_stored(base) => {
                self.row_start(base, flat, length).map(StoredRows::Dense)
            }
            Op::Cast if node.dtype == DType::F32 && self.node(node.inputs[0]).dtype.is_float() => {
                self.stored_rows(node.inputs[0], flat, length)
            }
            Op::Decode(format) if node.shape[1] == length => {
                let row = (flat - col).exact_div(length).filter(|row| !row.uses(Var::Col))?;
                let parts = format.encoding().places(0, 0).try_map(|Place { input, .. }| {
                    let length = self.node(node.inputs[input]).shape[1];
                    let flat = row * length + Expr::var(Var::Col, length);
                    let (base, flat) = follow(self.graph(), node.inputs[input], flat);
                    let is_stored = self.fused.is_stored(base);
                    is_stored.then(|| self.row_start(base, flat, length)).flatten().ok_or(())
                });
                Some(StoredRows::Quantized { format, parts: parts.ok()? })
            }
            _ => None,
        }
    }

    fn row_start(&mut self, id: NodeId, flat: Expr, length: Expr) -> Option<RowStart> {
        let (buffer, address) = self.address(id, flat, false);
        let offset = address - Expr::var(Var::Col, length);
        (!offset.uses(Var::Col)).then_some(RowStart { buffer, offset })
    }

    fn graph(&self) -> &'a Graph {
        &self.fused.laid.graph
    }

    fn node(&self, id: NodeId) -> &'a Node {
        self.fused.node(id)
    }

    pub fn push(&mut self, op: Scalar, dtype: DType) -> ValueId {
        *self.numbers.entry(Value { op, dtype }).or_insert_with_key(|value| {
            self.body.push(value.clone());
            self.body.len() as ValueId - 1
        })
    }

    fn operand(&self, id: NodeId, flat: Expr, guard: &Guard) -> Attempt {
        let (id, flat) = follow(self.graph(), id, flat);
        let count = self.node(id).count();
        // An input may be a loop's slot, whose gaps hold nothing.
        let has_gaps = matches!(self.node(id).op, Op::Input(_));
        let guard = if guard.is_empty() || has_gaps || !flat.is_within(count) {
            guard.clone()
        } else {
            // Ranges are reckoned as if no size were zero.
            Vec::from_iter(Some(count - 1).filter(|last| !last.is_non_negative()))
        };
        let element = (id, flat, guard);
        self.built.get(&element).copied().ok_or(element)
    }

    fn build(&mut self, &(id, flat, ref guard): &Element) -> Attempt {
        let node = self.node(id);
        if self.fused.is_stored(id) && self.fused.homes[id] != Some(self.group) {
            let (buffer, offset) = self.address(id, flat, false);
            self.loads.entry(id).or_default().push(offset);
            return Ok(self.push(Scalar::Load { buffer, offset, guard: guard.clone() }, node.dtype));
        }
        let space = self.space();
        if let (Kind::Row(_), true) = (space.kind, self.fused.homes[id] == Some(self.group))
            && let (Some(own), Some(rows)) =
                (space.position(node.count()), space.rows_away(node, flat))
            && (rows != 0 || !guard.is_empty())
        {
            let value = self.operand(id, own, &Vec::new())?;
            return Ok(if rows == 0 {
                value
            } else {
                self.push(Scalar::Shifted(value, rows), node.dtype)
            });
        }
        if self.fused.homes[id].is_some() {
            self.sites.insert(node.site.0);
        }
        let input = |number: usize| self.operand(node.inputs[number], flat, guard);
        let op = match node.op {
            Op::Const(literal) => Scalar::Const(literal),
            Op::Size(size) => Scalar::Index(size),
            Op::Iota => Scalar::Index(flat),
            Op::Unary(op) => Scalar::Unary(op, input(0)?),
            Op::Binary(op) => match self.contracted(node, op, flat, guard)? {
                Some(fused) => fused,
                None => {
                    let input = |number: usize| self.operand(node.inputs[number], flat, guard);
                    Scalar::Binary(op, input(0)?, input(1)?)
                }
            },
            Op::Cast => Scalar::Cast(input(0)?),
            Op::Select => Scalar::Select(input(0)?, input(1)?, input(2)?),
            Op::Copy => return input(0),
            Op::Concat { .. } => return self.selected(id, flat, guard),
            Op::Matmul { .. } | Op::GroupedMatmul { .. } | Op::Scatter { .. } => {
                let paired = self.fused.paired(self.group).iter().position(|&own| own == id);
                Scalar::Accumulator(paired.map_or(0, |number| number + 1))
            }
            Op::Result(number) => Scalar::Accumulator(number),
            Op::Matvec if let Kind::Matvec(product) = space.kind => {
                let [at_vector, at_matrix] = matvec_operands(product);
                let matrix = self.operand(node.inputs[1], at_matrix, &Vec::new())?;
                let vector = self.operand(node.inputs[0], at_vector, &Vec::new())?;
                Scalar::Dot {
                    matrix,
                    vector,
                    stored: self.stored_rows(node.inputs[1], at_matrix, product.k),
                }
            }
            Op::Decode(format) => self.decoded(node, format, flat, guard)?,
            Op::Reduce { op, .. } => {
                // One from another group is in a matvec's prologue.
                let length = lines_of(self.graph(), id).length;
                let line = if node.count() == Expr::ONE { Expr::ZERO } else { flat };
                let shared = line * length + Expr::var(Var::Col, length);
                let point =
                    if self.fused.homes[id] == Some(self.group) { self.point } else { shared };
                Scalar::RowReduce(op, self.operand(node.inputs[0], point, &Vec::new())?)
            }
            Op::Random { stream } => {
                let key = self.operand(node.inputs[0], Expr::ZERO, guard)?;
                let known = self.immediates.iter().position(|&own| own == stream);
                let number = known.unwrap_or(self.immediates.len());
                self.immediates.extend(known.is_none().then_some(stream));
                let stream = self.push(Scalar::Immediate(number), DType::I64);
                Scalar::Random(key, stream, self.push(Scalar::Index(flat), DType::I64))
            }
            Op::Gather => {
                let (table, mut at) =
                    (&self.node(node.inputs[0]).shape, flat.unflatten(&node.shape));
                let index = self.operand(node.inputs[1], flat / node.shape[2], guard)?;
                let position = self.push(Scalar::Position { index, extent: table[1] }, DType::I64);
                at[1] = Expr::var(Var::Value(position), table[1]);
                // Clamping finds no row in an empty table.
                let last = Some(table[1] - 1).filter(|last| !last.is_non_negative());
                let guard = guard.iter().copied().chain(last).collect();
                return self.operand(node.inputs[0], Expr::flatten(&at, table), &guard);
            }
            _ => unreachable!("{:?} is always in memory", node.op),
        };
        Ok(self.push(op, node.dtype))
    }

    /// An element of a quantised matrix.
    fn decoded(
        &mut self,
        node: &Node,
        format: Quantization,
        flat: Expr,
        guard: &Guard,
    ) -> Result<Scalar, Element> {
        let encoding = format.encoding();
        let places = encoding.places(flat, flat / node.shape[1]);
        let read = |own: &Self, at: Place<Expr>, next: i64| {
            own.operand(node.inputs[at.input], at.flat + next, guard)
        };
        let float = |own: &mut Self, value: ValueId| match own.body[value as usize].dtype {
            DType::F32 => value,
            _ => own.push(Scalar::Cast(value), DType::F32),
        };
        let scale = |own: &mut Self, next| -> Attempt {
            let scale = read(own, places.scales, next)?;
            let factor = places.factors.map(|at| read(own, at, next)).transpose()?;
            let (scale, factor) = (float(own, scale), factor.map(|factor| float(own, factor)));
            let product =
                |factor| own.push(Scalar::Binary(BinaryOp::Mul, scale, factor), DType::F32);
            Ok(factor.map_or(scale, product))
        };
        let field = |own: &mut Self, at: Place<Expr>, bits: usize, bias| -> Attempt {
            let (byte, shift, bits) = (read(own, at, 0)?, at.shift, bits as u8);
            Ok(own.push(Scalar::Field { byte, shift, bits, bias }, DType::F32))
        };
        let byte = read(self, places.codes, 0)?;
        let step = scale(self, 0)?;
        let mut code = match encoding.bits {
            8 => float(self, byte),
            _ => field(self, places.codes, 4, encoding.offset)?,
        };
        if let Some(at) = places.high {
            let high = field(self, at, encoding.high_bits(), 0)?;
            let sixteen = self.push(Scalar::Const(Literal::Float(16.0)), DType::F32);
            code = self.push(Scalar::MulAdd(high, sixteen, code), DType::F32);
        }
        if encoding.scales != Scales::WithMinimum {
            return Ok(Scalar::Binary(BinaryOp::Mul, code, step));
        }
        let minimum = scale(self, 1)?;
        let negated = self.push(Scalar::Unary(UnaryOp::Neg, minimum), DType::F32);
        Ok(Scalar::MulAdd(code, step, negated))
    }

    /// A sum or difference as one fused multiply-add, if it is the only use of a product.
    fn contracted(
        &mut self,
        node: &Node,
        op: BinaryOp,
        flat: Expr,
        guard: &Guard,
    ) -> Result<Option<Scalar>, Element> {
        let is_product = |&side: &usize| {
            let id = node.inputs[side];
            self.node(id).op == Op::Binary(BinaryOp::Mul)
                && self.context.uses[id] == 1
                && !self.fused.is_stored(id)
        };
        let side = [0, 1].into_iter().find(is_product);
        let (Some(side), BinaryOp::Add | BinaryOp::Sub, DType::F32) = (side, op, node.dtype) else {
            return Ok(None);
        };
        let factors = &self.node(node.inputs[side]).inputs;
        let [a, b, c] = [factors[0], factors[1], node.inputs[1 - side]];
        let [a, b, c] = [a, b, c].map(|id| self.operand(id, flat, guard));
        let mut values = [a?, b?, c?];
        if op == BinaryOp::Sub {
            let negated = &mut values[if side == 0 { 2 } else { 0 }];
            *negated = self.push(Scalar::Unary(UnaryOp::Neg, *negated), DType::F32);
        }
        Ok(Some(Scalar::MulAdd(values[0], values[1], values[2])))
    }

    /// An element of a concatenation, chosen among its parts.
    fn selected(&mut self, id: NodeId, flat: Expr, outer: &Guard) -> Attempt {
        let dtype = self.node(id).dtype;
        let is_view = |id: NodeId| !self.fused.is_stored(id);
        let padded = through_padding(self.graph(), id, flat, &is_view, &|_, flat| flat);
        if let (Some(fill), true) = (padded.fill, self.fused.homes[padded.base] != Some(self.group))
        {
            let value = self.operand(
                padded.base,
                padded.flat,
                &[outer.clone(), padded.guard.clone()].concat(),
            )?;
            if padded.guard.is_empty() {
                return Ok(value);
            }
            let holds = self.push(Scalar::Holds(padded.guard), DType::Bool);
            let fill = self.push(Scalar::Const(fill), dtype);
            return Ok(self.push(Scalar::Select(holds, value, fill), dtype));
        }
        let mut chosen = None;
        for (part, flat, own) in parts(self.graph(), id, flat).into_iter().rev() {
            let mut guard = [outer.clone(), own.clone()].concat();
            guard.sort();
            guard.dedup();
            let value = self.operand(part, flat, &guard)?;
            chosen = Some(match chosen {
                Some(otherwise) if !own.is_empty() => {
                    let holds = self.push(Scalar::Holds(own), DType::Bool);
                    self.push(Scalar::Select(holds, value, otherwise), dtype)
                }
                _ => value,
            });
        }
        Ok(chosen.unwrap_or_else(|| self.push(Scalar::Const(Literal::of(0.0, dtype)), dtype)))
    }
}
