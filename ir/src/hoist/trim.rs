//! Drops the results of loops and calls that nothing uses, and all that only those need.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::Tensor;
use crate::graph::{Call, Graph, Loop, NodeId, Op};
use crate::record::{emit_results, rebuild};

pub(crate) fn trimmed(graph: &Graph) -> Graph {
    let mut is_live = vec![false; graph.nodes.len()];
    graph.roots().for_each(|root| is_live[root] = true);
    let mut trimmed = FxHashMap::default();
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let (body, carries) = match &node.op {
            _ if !is_live[id] => continue,
            Op::Loop(own) => (&own.body, own.carries),
            Op::Call(own) if own.kernel.is_none() => (&own.body, 0),
            _ => {
                node.inputs.iter().for_each(|&input| is_live[input] = true);
                continue;
            }
        };
        let wanted = (0..body.outputs.len()).filter(|number| is_live[id + 1 + number]).collect();
        let own = Trimmed::of(body, carries, wanted);
        own.operands.iter().for_each(|&number| is_live[node.inputs[number]] = true);
        trimmed.insert(id, own);
    }

    let replace = |id: NodeId, moved: &[Tensor]| {
        let Trimmed { body, operands: kept, results: wanted } = trimmed.remove(&id)?;
        let (node, results) = (&graph.nodes[id], &graph.nodes[graph.results(id)]);
        let op = match &node.op {
            Op::Loop(old) => {
                let carries = kept.range(..old.carries).count();
                let sequences = kept.range(old.carries..old.carries + old.sequences).count();
                Op::Loop(Loop { body, carries, sequences, ..**old }.into())
            }
            _ => Op::Call(Call { body, kernel: None }.into()),
        };
        let operands = Vec::from_iter(kept.iter().map(|&number| moved[node.inputs[number]]));
        let layouts = wanted.iter().map(|&own| (results[own].dtype, results[own].shape.clone()));
        let (own, made) = emit_results(op, &operands, &Vec::from_iter(layouts)).ok()?;
        let mut all =
            Vec::from_iter(results.iter().map(|old| Tensor::splat(0.0, old.dtype, &old.shape)));
        wanted.into_iter().zip(made).for_each(|(number, result)| all[number] = result);
        Some([vec![own], all].concat())
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// A body with some of its results, and the operands that it still has.
struct Trimmed {
    body: Graph,
    operands: BTreeSet<usize>,
    results: BTreeSet<usize>,
}

impl Trimmed {
    /// The carries that the `results` depend on are kept too.
    fn of(whole: &Graph, carries: usize, mut results: BTreeSet<usize>) -> Trimmed {
        loop {
            let outputs = results.iter().map(|&number| whole.outputs[number]).collect();
            let mut body = Graph { outputs, ..whole.clone() }.pruned();
            if body.nodes.iter().any(|node| node.op.body().is_some()) {
                body = trimmed(&body);
            }
            let inputs = body.nodes.iter().filter_map(|node| {
                if let Op::Input(number) = node.op { Some(number) } else { None }
            });
            let mut operands: BTreeSet<usize> = inputs.collect();
            let count = results.len();
            results.extend(operands.range(..carries));
            if results.len() > count {
                continue;
            }
            operands.extend(results.range(..carries));
            for node in &mut body.nodes {
                if let Op::Input(number) = &mut node.op {
                    *number = operands.range(..*number).count();
                }
            }
            return Trimmed { body, operands, results };
        }
    }
}
