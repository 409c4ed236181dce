//! Random networks. `language/random.rs` also runs the small ones on each device.

use tensorweld_ir::rewrite::{Rules, choose, rewrite};
use tensorweld_ir::schedule::schedule;
use tensorweld_testkit::{Executor, Scale, TARGETS, compare, for_seeds, random_network};

use crate::compile_everywhere;

#[test]
fn real_networks_compile_for_every_target() {
    for_seeds(150, |seed| assert!(compile_everywhere(&random_network(seed, Scale::Real)) > 0));
}

#[test]
fn small_networks_keep_their_meaning() {
    for_seeds(24, |seed| {
        let (module, target) =
            (random_network(seed, Scale::Small), &TARGETS[seed as usize % TARGETS.len()]);
        let scheduled = schedule(&choose(&rewrite(&module), target, &Rules::ALL), target);
        compare(&module, &mut Executor::new(&module, &scheduled), seed);
    });
}
