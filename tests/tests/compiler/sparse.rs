//! What a GPU launches and stores for sorts and scatters.

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::plan::{Launch, Routine};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Precision};
use tensorweld_tests::Cases;

use crate::module;

fn routine(module: &Module) -> Routine<Launch> {
    compile(&rewrite(module), Tier::Sm90a).plan.entries.remove(0)
}

fn launches(routine: &Routine<Launch>, name: &str) -> usize {
    routine.steps.iter().filter(|launch| launch.function.starts_with(name)).count()
}

#[test]
fn layers_of_messages_share_a_sort_and_store_none() {
    const EDGES: i64 = 600_000;
    let routine = routine(&module(Precision::F32, |inputs| {
        let (x, weights) = (inputs.floats((20_000, 64)), inputs.floats((EDGES, 1)));
        let [from, to] = [(); 2].map(|()| inputs.indices(EDGES, 20_000));
        let layer = |h: Tensor| {
            let messages = h.gather(0, from.unsqueeze(1).expand((EDGES, 64))) * weights;
            h.scatter_add(0, to.unsqueeze(1).expand((EDGES, 64)), messages).tanh()
        };
        [layer(layer(layer(x)))]
    }));
    assert_eq!(launches(&routine, "search"), 1);
    assert!(routine.arena_bytes.at_bounds() < EDGES * 64 * 4 / 4, "{}", routine.arena_bytes);
}

#[test]
fn routing_takes_one_pass_of_a_radix_sort() {
    let routine = routine(&module(Precision::F32, |inputs| {
        [inputs.floats((16384, 32)).topk(2, 1).1.reshape(-1).argsort(0, false)]
    }));
    assert_eq!((launches(&routine, "move_by_digit"), routine.steps.len()), (1, 3));
}

#[test]
fn clamped_integers_take_a_pass_for_each_of_their_bytes() {
    for (largest, passes) in [(31, 1), (255, 1), (256, 2), (100_000, 3)] {
        let routine = routine(&module(Precision::F32, |inputs| {
            [inputs.indices(32768, 32).clamp(0, largest).argsort(0, false)]
        }));
        assert_eq!(launches(&routine, "move_by_digit"), passes);
    }
}

#[test]
fn a_scatter_into_state_moves_only_what_it_names() {
    let mut cases = Cases::new(Precision::F32);
    let table = Buffer::new(Tensor::zeros((1_000_000, 16)));
    cases.weights([table.slot()]);
    cases.add("write", |inputs| {
        let rows = inputs.indices((100, 1), 1_000_000).expand((100, 16));
        table.set(table.get().scatter(0, rows, inputs.floats((100, 16))));
        []
    });
    let routine = routine(&cases.module());
    let moved: i64 = routine.steps.iter().map(|launch| launch.cost.bytes.at_bounds()).sum();
    assert!(moved < 50_000 && routine.arena_bytes.at_bounds() < 50_000, "{moved} bytes move");
}
