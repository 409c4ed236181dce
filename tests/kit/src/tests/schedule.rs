use tensorweld_ir::graph::Module;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::schedule::schedule;

use crate::{Executor, TARGETS, compare, for_seeds, random_module};

fn check(module: &Module, is_rewritten: bool, target: usize, seed: u64) {
    let source = if is_rewritten { rewrite(module) } else { module.clone() };
    let scheduled = schedule(&source, &TARGETS[target % TARGETS.len()]);
    compare(module, &mut Executor::new(module, &scheduled), seed);
}

#[test]
fn random_models_keep_their_meaning() {
    for_seeds(160, |seed| check(&random_module(seed), seed % 3 > 0, seed as usize, seed));
}
