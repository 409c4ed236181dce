use tensorweld_ir::graph::{Call, Graph, Module, Node, Op};
use tensorweld_ir::rewrite::{Rules, choose, rewrite};
use tensorweld_ir::schedule::schedule;
use tensorweld_ir::{DType, Dim, Precision, Recording, checkpoint};

use crate::{Executor, TARGETS, compare, for_seeds, random_module, random_recurrence};

fn check(module: &Module, is_rewritten: bool, target: usize, seed: u64) {
    let target = &TARGETS[target % TARGETS.len()];
    let source =
        if is_rewritten { choose(&rewrite(module), target, &Rules::ALL) } else { module.clone() };
    let scheduled = schedule(&source, target);
    compare(module, &mut Executor::new(module, &scheduled), seed);
}

#[test]
fn random_models_keep_their_meaning() {
    for_seeds(160, |seed| check(&random_module(seed), seed % 3 > 0, seed as usize, seed));
}

#[test]
fn random_loops_keep_their_meaning() {
    for_seeds(120, |seed| check(&random_recurrence(seed), seed % 3 > 0, seed as usize, seed));
}

/// The graph with each operation in a call of its own, across which nothing is ever fused.
fn unfused(graph: &Graph) -> Graph {
    let (mut nodes, mut moved) = (Vec::new(), Vec::new());
    for node in &graph.nodes {
        let inputs: Vec<usize> = node.inputs.iter().map(|&input| moved[input]).collect();
        let stands_alone =
            node.op.results().is_some() || matches!(node.op, Op::Result(_) | Op::Check { .. });
        if stands_alone || inputs.is_empty() || node.op.is_view() {
            nodes.push(Node { inputs, ..node.clone() });
        } else {
            let count = inputs.len();
            let given = |(number, &input): (usize, &usize)| Node {
                op: Op::Input(number),
                inputs: Vec::new(),
                ..graph.nodes[input].clone()
            };
            let own = Node { inputs: (0..count).collect(), ..node.clone() };
            let body = node.inputs.iter().enumerate().map(given).chain([own]).collect();
            let body = Graph { nodes: body, outputs: vec![count], ..Graph::default() };
            let (op, first) = (Op::Call(Call { body, kernel: None }.into()), nodes.len());
            nodes.extend([
                Node { op, inputs, dtype: DType::Bool, shape: Vec::new(), site: node.site },
                Node { op: Op::Result(0), inputs: vec![first], ..node.clone() },
            ]);
        }
        moved.push(nodes.len() - 1);
    }
    graph.with_nodes(nodes, |id| moved[id])
}

#[test]
fn random_models_keep_their_meaning_without_fusion() {
    for_seeds(40, |seed| {
        let module = random_module(seed);
        let mut source = if seed % 2 == 0 { rewrite(&module) } else { module.clone() };
        source.entries[0] = unfused(&source.entries[0]);
        let scheduled = schedule(&source, &TARGETS[seed as usize / 2 % TARGETS.len()]);
        compare(&module, &mut Executor::new(&module, &scheduled), seed);
    });
}

#[test]
fn the_arena_of_many_loops_has_a_short_formula() {
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("run", false);
    // Which block needs the most is known only at run time.
    let results = ["A", "B", "C", "D", "E", "F", "G", "H"].map(|size| {
        let x = recording.input("x", DType::F32, (Dim::up_to(1000).named(size), 4));
        checkpoint(x, |x| x.matmul(x.t()).matmul(x))
    });
    recording.end_entry(&results);
    let plan = schedule(&recording.finish(Vec::new()).unwrap(), &TARGETS[0]).plan;
    let formula = plan.entries[0].arena_bytes.to_string();
    let choices = formula.matches("min(").count();
    assert!((7..16).contains(&choices), "{choices}");
}
