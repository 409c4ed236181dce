//! What a GPU launches and stores for sorts and scatters.

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::plan::{Launch, Routine};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Precision};
use tensorweld_tests::{Cases, assert_close};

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

#[test]
fn a_write_to_state_stays_in_place_whatever_computes_its_index() {
    let choices: [fn(Tensor) -> Tensor; 4] = [
        |scores| scores.argmax(1),
        |scores| scores.topk(1, 1).1,
        |scores| scores.sum(1).argsort(0, false),
        |scores| scores.sum(1).gt(0.0).cumsum(0),
    ];
    for choose in choices {
        let mut cases = Cases::new(Precision::F32);
        let [table, cache] = [(); 2].map(|()| Buffer::new(Tensor::zeros((1_000_000, 16))));
        cases.weights([table.slot(), cache.slot()]);
        cases.add("write", |inputs| {
            let x = inputs.floats((100, 16));
            let rows = choose(x).reshape((100, 1));
            table.set(table.get().scatter(0, rows.expand((100, 16)), x));
            cache.set(cache.get().write_at(0, rows.amax(0), x));
            []
        });
        let routine = routine(&cases.module());
        let moved: i64 = routine.steps.iter().map(|launch| launch.cost.bytes.at_bounds()).sum();
        assert!(moved < 100_000, "{moved} bytes move");
    }
}

/// Of a table, indices for its rows, and as many rows of a source.
const ACCUMULATIONS: [fn(Tensor, Tensor, Tensor) -> Tensor; 5] = [
    |table, rows, x| table.index_add(0, rows, x),
    |table, rows, x| table.scatter_add(0, rows.unsqueeze(1).expand(x.shape()), x),
    |table, rows, x| table.scatter_add(0, rows.unsqueeze(1) + Tensor::arange(x.size(1)), x),
    |table, rows, x| table.scatter_max(0, rows.unsqueeze(1) + Tensor::arange(x.size(1)), x),
    |table, rows, x| table.scatter_mean(0, rows.unsqueeze(1).expand(x.shape()), x),
];

#[test]
fn accumulating_into_state_touches_only_what_is_named() {
    for (number, accumulate) in ACCUMULATIONS.into_iter().enumerate() {
        let mut cases = Cases::new(Precision::F32);
        let table = Buffer::new(Tensor::zeros((1_000_000, 16)));
        cases.weights([table.slot()]);
        cases.add("write", |inputs| {
            table.set(accumulate(table.get(), inputs.indices(100, 9), inputs.floats((100, 16))));
            []
        });
        let routine = routine(&cases.module());
        let moved: i64 = routine.steps.iter().map(|launch| launch.cost.bytes.at_bounds()).sum();
        assert!(moved < 1_000_000, "{number}: {moved} bytes move");
    }
}

#[test]
fn accumulating_into_state_gives_what_it_gives_elsewhere() {
    for (number, accumulate) in ACCUMULATIONS.into_iter().enumerate() {
        let mut cases = Cases::new(Precision::F32);
        let table = Buffer::new(Tensor::randn((60, 3)));
        cases.weights([table.slot()]);
        cases.add("both", |_| {
            let (rows, x) = (Tensor::arange(12) * 7 % 5, Tensor::randn((12, 3)));
            let with_gradients = |table: Tensor| {
                let result = accumulate(table, rows, x);
                let [d_table, dx] = grad(result.sin().sum_all(), [table, x]);
                [result, d_table, dx]
            };
            [table.get(), table.get().flip(0).flip(0)].map(with_gradients).concat()
        });
        let results = Interpreter::new(&cases.module(), 1).unwrap().call(0, &|_| 0, &[]).unwrap();
        let floats = |at: usize| Vec::from_iter(results[at].iter().map(|x| x.as_f32()));
        for at in 0..3 {
            assert_close(&format!("{number}, result {at}"), &floats(at), &floats(3 + at), 1e-6);
        }
    }
}

#[test]
fn a_scatter_of_single_elements_sorts_nothing() {
    for (count, slots, most) in [(4_000_000, 4_000_000, 5), (1 << 22, 100, 3), (1000, 1000, 2)] {
        let routine = routine(&module(Precision::F32, |inputs| {
            [inputs.floats(slots).scatter_add(
                0,
                inputs.indices(count, slots),
                inputs.floats(count),
            )]
        }));
        assert!(routine.steps.len() <= most, "{} launches", routine.steps.len());
    }
}

#[test]
fn narrow_scatters_take_a_sort_that_a_wide_one_needs() {
    let routine = routine(&module(Precision::F32, |inputs| {
        let to = inputs.indices(600_000, 50_000);
        [4, 128].map(|cols| {
            Tensor::zeros((50_000, cols)).index_add(0, to, inputs.floats((600_000, cols)))
        })
    }));
    assert_eq!((launches(&routine, "search"), launches(&routine, "scatter_peaks")), (1, 0));
}

#[test]
fn a_long_running_sum_takes_two_launches_and_no_copy() {
    let length = Dim::up_to(10_000_000).named("N");
    let routine = routine(&module(Precision::F32, |inputs| [inputs.floats(length).cumsum(0)]));
    assert_eq!((launches(&routine, "scan"), routine.steps.len()), (2, 2));
}

#[test]
fn a_loop_aligns_its_weights_once() {
    let routine = routine(&module(Precision::Tf32, |inputs| {
        let (weight, first) = (inputs.floats((650, 650)), inputs.floats((20, 650)));
        [scan(first, inputs.floats((35, 20, 650)), |h, x| {
            ((h.linear(weight, None) + x).tanh(), ())
        })
        .0]
    }));
    let each_turn = routine.repeats.iter().flat_map(|own| &routine.steps[own.steps.clone()]);
    let moved: i64 = each_turn.map(|launch| launch.cost.bytes.at_bounds()).sum();
    assert_eq!(moved / (650 * 650 * 4), 1);
}
