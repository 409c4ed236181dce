//! Builds a kernel's scalar body, on demand, from the values that it stores.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::group::{GroupId, Groups, Kind};
use super::index::{follow, holds_still, parts, through_padding};
use super::layout::{Layout, Placement, Start, Storage};
use crate::graph::{Node, NodeId, Op};
use crate::kernel::{Access, Binding, Guard, Scalar, Value, ValueId};
use crate::{BinaryOp, DType, Expr, Literal, UnaryOp, Var};

/// A node's element at a row-major position, which is in range wherever the guard holds.
type Element = (NodeId, Expr, Guard);

/// A value, or the element that must be built before it can be.
type Attempt = Result<ValueId, Element>;

pub(super) struct Builder<'a> {
    pub layout: &'a Layout,
    groups: &'a Groups<'a>,
    group: GroupId,
    /// How many uses each node has.
    uses: &'a [usize],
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
    built: FxHashMap<Element, ValueId>,
    numbers: FxHashMap<Value, ValueId>,
}

impl<'a> Builder<'a> {
    pub fn new(
        layout: &'a Layout,
        groups: &'a Groups<'a>,
        group: GroupId,
        uses: &'a [usize],
        point: Expr,
    ) -> Builder<'a> {
        let (body, bindings, buffers, immediates, loads, sites, built, numbers) =
            Default::default();
        Builder {
            layout,
            groups,
            group,
            uses,
            point,
            body,
            bindings,
            buffers,
            immediates,
            loads,
            sites,
            built,
            numbers,
        }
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

    /// The same as a body of its own, whose last value it is. It must be the first to be built.
    pub fn apart(&mut self, id: NodeId, flat: Expr) -> Vec<Value> {
        self.value(id, flat);
        self.built.clear();
        self.numbers.clear();
        std::mem::take(&mut self.body)
    }

    pub fn bind(&mut self, buffer: usize, shift: Expr, dtype: DType, writes: bool) -> usize {
        let number =
            self.buffers.iter().position(|&own| own == (buffer, shift)).unwrap_or_else(|| {
                self.buffers.push((buffer, shift));
                let state = self.layout.storage[buffer].state();
                let is_steady = state.is_some_and(|state| holds_still(&self.layout.graph, state));
                self.bindings.push(Binding { dtype, access: Access::Read, is_steady });
                self.buffers.len() - 1
            });
        if writes {
            let is_state = self.layout.storage[buffer].state().is_some();
            self.bindings[number].access =
                if is_state { Access::WriteState } else { Access::Write };
        }
        number
    }

    pub fn placement(&self, id: NodeId) -> &'a Placement {
        self.layout.placements[id].as_ref().expect("the node is in memory")
    }

    /// The binding and offset of an element of a node in memory.
    pub fn address(&mut self, id: NodeId, flat: Expr, writes: bool) -> (usize, Expr) {
        let (node, placement) = (self.node(id), self.placement(id));
        let is_temporary = matches!(self.layout.storage[placement.buffer], Storage::Temporary(_));
        // Kernels that fill one slot each of a shared buffer then differ in their calls alone.
        if is_temporary && writes && node.count() == Expr::ONE {
            let shift = placement.offset * node.dtype.size() as i64;
            return (self.bind(placement.buffer, shift, node.dtype, true), Expr::ZERO);
        }
        let shift = placement.start.map_or(Expr::ZERO, |Start { node, extent, stride }| {
            let index = self.value(node, Expr::ZERO);
            Expr::var(Var::Value(self.push(Scalar::Position { index, extent }, DType::I64)), extent)
                * stride
        });
        (
            self.bind(placement.buffer, Expr::ZERO, node.dtype, writes),
            placement.offset_of(flat) + shift,
        )
    }

    fn node(&self, id: NodeId) -> &'a Node {
        &self.layout.graph.nodes[id]
    }

    fn push(&mut self, op: Scalar, dtype: DType) -> ValueId {
        *self.numbers.entry(Value { op, dtype }).or_insert_with_key(|value| {
            self.body.push(value.clone());
            self.body.len() as ValueId - 1
        })
    }

    fn operand(&self, id: NodeId, flat: Expr, guard: &Guard) -> Attempt {
        let (id, flat) = follow(&self.layout.graph, id, flat);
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
        if self.layout.placements[id].is_some() && self.groups.homes[id] != Some(self.group) {
            let (buffer, offset) = self.address(id, flat, false);
            self.loads.entry(id).or_default().push(offset);
            return Ok(self.push(Scalar::Load { buffer, offset, guard: guard.clone() }, node.dtype));
        }
        let space = self.groups.all[self.group].space;
        if let (Kind::Row(_), true) = (space.kind, self.groups.homes[id] == Some(self.group))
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
        if self.groups.homes[id].is_some() {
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
            Op::Matmul { .. } | Op::ScatterAdd => {
                Scalar::Accumulator(usize::from(space.kind != Kind::Epilogue(id)))
            }
            Op::Reduce { op, .. } => {
                // One from another kernel is of a row that many of this one's share.
                let length = self.node(node.inputs[0]).shape[1];
                let line = if node.count() == Expr::ONE { Expr::ZERO } else { flat };
                let shared = line * length + Expr::var(Var::Col, length);
                let point =
                    if self.groups.homes[id] == Some(self.group) { self.point } else { shared };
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
                && self.uses[id] == 1
                && self.layout.placements[id].is_none()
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
        let is_view = |id: NodeId| self.layout.placements[id].is_none();
        let padded = through_padding(&self.layout.graph, id, flat, &is_view);
        if let (Some(fill), true) =
            (padded.fill, self.groups.homes[padded.base] != Some(self.group))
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
        for (part, flat, own) in parts(&self.layout.graph, id, flat).into_iter().rev() {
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
