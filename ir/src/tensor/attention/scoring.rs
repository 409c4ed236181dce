//! Takes apart the nodes that turn attention's products into its scores: into a scale, masks, and a
//! region for what is left.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeId, Op, Region, Site};
use crate::record::{can_bypass, recorded, tensor_at, with};
use crate::{BinaryOp, DType, Literal, Tensor};

/// A scale within this factor of one is applied after the largest product is found.
const LARGEST_SCALE: f32 = 1e6;
/// How far back an addend is searched for constants.
const MOST_STEPS: usize = 64;

pub(super) struct Scoring {
    pub products: NodeId,
    pub scale: f32,
    /// It computes in f32, whatever the types that it was written in.
    pub region: Option<Region>,
    /// The region's arguments after the first. These and the masks have as many elements as the scores.
    pub captured: Vec<Tensor>,
    /// A query sees a key where they all hold.
    pub masks: Vec<Tensor>,
    /// For each mask that was written as a `masked_fill`, its condition.
    pub hiding: Vec<Option<NodeId>>,
    /// The nodes that `captured` are made from.
    pub operands: Vec<NodeId>,
    /// The nodes that it stands for.
    pub bypassed: Vec<NodeId>,
}

/// The nodes on the way from the products to the scores, in order.
type Path = Vec<(NodeId, Node)>;

impl Scoring {
    /// An error says why the scores are no function of the products, element by element.
    pub fn of(products: NodeId, scores: NodeId) -> Result<Scoring, &'static str> {
        let path = path(products, scores)?;
        if !can_bypass(&[products]) {
            return Err("they are made outside the loop or the checkpoint that uses them");
        }
        let bypassed = Vec::from_iter([products].into_iter().chain(path.iter().map(|own| own.0)));
        let (region, captured, masks, hiding, operands) = Default::default();
        let mut scoring =
            Scoring { products, scale: 1.0, region, captured, masks, hiding, operands, bypassed };
        let kept = scoring.take_masks(&path);
        scoring.take_rest(&path, &kept, scores);
        Ok(scoring)
    }

    /// Takes out the steps that only hide keys, among the last ones, which keep minus infinity as it
    /// is. Gives the input that each of those passes on.
    fn take_masks(&mut self, path: &Path) -> FxHashMap<NodeId, NodeId> {
        let (mut kept, products) = (FxHashMap::default(), self.products);
        let is_on_path = |id: NodeId| id == products || path.iter().any(|own| own.0 == id);
        for (id, node) in path.iter().rev() {
            let sides = (0..node.inputs.len()).filter(|&side| is_on_path(node.inputs[side]));
            let [side] = Vec::from_iter(sides)[..] else { break };
            match node.op {
                _ if self.factor(node, side).is_some() => {}
                Op::Select if side > 0 => {
                    let fill = self.constant(node.inputs[3 - side]);
                    if fill.is_none_or(|fill| fill.as_f32() != f32::NEG_INFINITY) {
                        break;
                    }
                    let condition = tensor_at(node.inputs[0]);
                    self.masks.push(if side == 1 { condition } else { !condition });
                    self.hiding.push((side == 2).then_some(node.inputs[0]));
                    kept.insert(*id, node.inputs[side]);
                }
                Op::Binary(BinaryOp::Add) if node.dtype.is_float() => {
                    let addend = node.inputs[1 - side];
                    let (values, steps) = choices(addend);
                    if values.contains(&Some(f32::NEG_INFINITY)) {
                        self.masks.push(tensor_at(addend).ne(f64::NEG_INFINITY));
                        self.hiding.push(None);
                    }
                    let only_hides = |&own| matches!(own, Some(0.0 | f32::NEG_INFINITY));
                    if values.iter().all(only_hides) && can_bypass(&steps) {
                        kept.insert(*id, node.inputs[side]);
                        self.bypassed.extend(steps);
                    }
                }
                Op::Binary(BinaryOp::Sub) if node.dtype.is_float() && side == 0 => {}
                _ => break,
            }
        }
        kept
    }

    /// Finds the scale, and the region unless the scores are the scaled products.
    fn take_rest(&mut self, path: &Path, kept: &FxHashMap<NodeId, NodeId>, scores: NodeId) {
        let mut multiples = FxHashMap::from_iter([(self.products, 1.0)]);
        for (id, node) in path {
            let multiple = (0..node.inputs.len()).find_map(|side| {
                let own = multiples.get(&node.inputs[side])?;
                let product =
                    own * if kept.contains_key(id) { 1.0 } else { self.factor(node, side)? };
                (LARGEST_SCALE.recip()..LARGEST_SCALE).contains(&product).then_some(product)
            });
            multiples.extend(multiple.map(|multiple| (*id, multiple)));
        }
        let rest = Vec::from_iter(path.iter().filter(|own| !multiples.contains_key(&own.0)));
        let read = rest.iter().flat_map(|own| &own.1.inputs).chain([&scores]);
        self.scale = read.filter_map(|id| multiples.get(id).copied()).next().unwrap_or(1.0);
        if rest.is_empty() {
            return;
        }

        let mut region = Graph::default();
        let scaled = push(&mut region, Op::Input(0), &[], DType::F32);
        let mut made: FxHashMap<NodeId, NodeId> = FxHashMap::default();
        for (id, node) in rest {
            let read = kept.get(id).map_or(&node.inputs[..], std::slice::from_ref);
            let inputs = Vec::from_iter(read.iter().map(|&input| {
                *made.entry(input).or_insert_with(|| match multiples.get(&input) {
                    Some(&own) if own == self.scale => scaled,
                    Some(&own) => {
                        let ratio = Op::Const(Literal::Float(own / self.scale));
                        let ratio = push(&mut region, ratio, &[], DType::F32);
                        push(&mut region, Op::Binary(BinaryOp::Mul), &[scaled, ratio], DType::F32)
                    }
                    None => self.capture(&mut region, input),
                })
            }));
            let dtype = widened(node.dtype);
            let is_same = matches!(node.op, Op::Reshape | Op::Cast) || kept.contains_key(id);
            let own = match is_same && region.nodes[inputs[0]].dtype == dtype {
                true => inputs[0],
                false => push(&mut region, node.op.clone(), &inputs, dtype),
            };
            made.insert(*id, own);
        }
        region.outputs = vec![made[&scores]];
        self.region = Some(Region(region.pruned()));
    }

    /// The region's node for a value that does not depend on the products.
    fn capture(&mut self, region: &mut Graph, id: NodeId) -> NodeId {
        let dtype = widened(recorded(id).dtype);
        let op = self.constant(id).map(Op::Const).unwrap_or_else(|| {
            self.operands.extend(dtype.is_float().then_some(id));
            self.captured.push(tensor_at(id).to_dtype(dtype));
            Op::Input(self.captured.len())
        });
        push(region, op, &[], dtype)
    }

    /// The positive number that the node multiplies one of its inputs by, if that is all it does.
    fn factor(&mut self, node: &Node, side: usize) -> Option<f32> {
        let factor = match node.op {
            _ if !node.dtype.is_float() => return None,
            Op::Reshape | Op::Cast => 1.0,
            Op::Binary(BinaryOp::Mul) => self.constant(node.inputs[1 - side])?.as_f32(),
            Op::Binary(BinaryOp::Div) if side == 0 => {
                self.constant(node.inputs[1])?.as_f32().recip()
            }
            _ => return None,
        };
        (factor > 0.0 && factor.is_finite()).then_some(factor)
    }

    /// The value of all the node's elements, if the graph says it.
    fn constant(&mut self, id: NodeId) -> Option<Literal> {
        let mut steps = vec![id];
        let mut value = loop {
            let node = recorded(steps[steps.len() - 1]);
            match node.op {
                Op::Const(literal) => break literal,
                Op::Cast | Op::Unary(_) | Op::Reshape | Op::Broadcast => steps.push(node.inputs[0]),
                _ => return None,
            }
        };
        for node in steps.iter().rev().map(|&step| recorded(step)) {
            value = match node.op {
                Op::Unary(op) => op.apply(value, node.dtype),
                _ => value.cast(node.dtype),
            };
        }
        can_bypass(&steps).then(|| self.bypassed.extend(steps))?;
        Some(value)
    }
}

fn path(products: NodeId, scores: NodeId) -> Result<Path, &'static str> {
    let span = (scores + 1).saturating_sub(products);
    let (mut depends, mut is_needed) = (vec![false; span], vec![false; span]);
    let among = |flags: &[bool], id: NodeId| id >= products && flags[id - products];
    let mut path = with(|recorder| {
        let nodes = &recorder.graph.nodes[products..][..span];
        for (at, node) in nodes.iter().enumerate() {
            depends[at] = at == 0 || node.inputs.iter().any(|&input| among(&depends, input));
        }
        let mut path = Vec::new();
        for at in (1..span).rev() {
            if depends[at] && (at + 1 == span || is_needed[at]) {
                let inputs =
                    nodes[at].inputs.iter().filter_map(|input| input.checked_sub(products));
                inputs.for_each(|input| is_needed[input] = true);
                path.push((products + at, nodes[at].clone()));
            }
        }
        path
    });
    path.reverse();
    if !among(&depends, scores) {
        Err("they do not depend on the products")
    } else if path.iter().any(|own| own.1.is_mark()) {
        Err("they go through a function that has a gradient rule of its own")
    } else if path.iter().any(|(_, node)| !node.op.is_elementwise() && node.op != Op::Reshape) {
        Err("a score depends on other products than its own")
    } else {
        Ok(path)
    }
}

/// The terms that an element of the node may be a sum of, each a constant or unknown, and the nodes
/// that choose among them.
pub(super) fn choices(id: NodeId) -> (Vec<Option<f32>>, Vec<NodeId>) {
    let (mut values, mut steps, mut next) = (Vec::new(), vec![id], 0);
    while let Some(node) = steps.get(next).map(|&step| recorded(step)) {
        match node.op {
            _ if next >= MOST_STEPS || !node.dtype.is_float() => values.push(None),
            Op::Const(literal) => values.push(Some(literal.as_f32())),
            Op::Select => steps.extend(&node.inputs[1..]),
            Op::Cast | Op::Binary(BinaryOp::Add) => steps.extend(&node.inputs),
            ref op if op.is_view() => steps.extend(&node.inputs),
            _ => values.push(None),
        }
        next += 1;
    }
    (values, steps)
}

fn widened(dtype: DType) -> DType {
    if dtype.is_float() { DType::F32 } else { dtype }
}

fn push(region: &mut Graph, op: Op, inputs: &[NodeId], dtype: DType) -> NodeId {
    region.push(Node { op, inputs: inputs.to_vec(), dtype, shape: Vec::new(), site: Site(0) })
}
