//! Which size classes there are, and that they have the kernels of constant sizes.

use tensorweld::__private::named_slots;
use tensorweld::nn::Linear;
use tensorweld::prelude::*;
use tensorweld_benches::zoo::transformers::Llama;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::plan::{Exchange, Launch, Plan};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Name, Precision, SizeClass, Var};
use tensorweld_tests::{Cases, Inputs};

const B: Dim = Dim::up_to(64).named("B");
const T: Dim = Dim::up_to(2048).named("T");

fn module<Net: State>(
    precision: Precision,
    net: impl FnOnce() -> Net,
    run: impl FnOnce(&Net, &mut Inputs) -> Tensor,
) -> Module {
    let (mut cases, net) = (Cases::new(precision), net());
    cases.weights(named_slots(0, "Net", &net).into_iter().map(|(_, slot)| slot));
    cases.add("run", |inputs| [run(&net, inputs)]);
    rewrite(&cases.module())
}

fn llama(precision: Precision, width: usize, shape: impl Into<Shape>) -> Module {
    let net = || Llama::new(2, width, 2, width * 11 / 4, 1000);
    module(precision, net, |llama, inputs| llama.net.hidden(inputs.indices(shape, 1000)))
}

/// The names and the blocks of a call's launches.
fn launches(plan: &Plan<Launch>, batch: i64, length: i64) -> Vec<(&str, i64)> {
    let size = |name: &str| if name == "B" { batch } else { length };
    let steps = plan.routine(0, plan.class_of(0, &size)).steps.iter();
    let blocks = |own: &Launch| own.blocks.with(Var::Processors, 132.into()).eval_sizes(&size);
    steps.map(|own| (own.function.rsplit_once('_').unwrap().0, blocks(own))).collect()
}

#[test]
fn a_class_bounds_the_product_of_its_sizes() {
    let [b, s, t] = ["B", "S", "T"].map(Name::new);
    let class = SizeClass { ones: vec![s], products: vec![vec![b, t]], rows: 8 };
    let contains =
        |[b, s, t]: [i64; 3]| class.contains(&|name| [b, s, t]["BST".find(name).unwrap()]);
    assert!([[1, 1, 8], [8, 1, 1], [2, 1, 4], [0, 1, 8], [0, 1, 0]].into_iter().all(contains));
    assert!(![[1, 1, 9], [3, 1, 3], [0, 1, 9], [1, 0, 1], [1, 2, 1]].into_iter().any(contains));
    assert_eq!(class.to_string(), "S = 1, B * T <= 8");
}

#[test]
fn a_small_call_gets_the_kernels_of_constant_sizes() {
    for tier in [Tier::Portable, Tier::Sm90a] {
        let bounded = compile(&llama(Precision::Bf16, 2048, (B, T)), tier).plan;
        let fixed = |batch: i64, length: i64| {
            compile(&llama(Precision::Bf16, 2048, (batch, length)), tier).plan
        };
        for [batch, length] in [[1, 1], [1, 8]] {
            assert_eq!(
                launches(&bounded, batch, length),
                launches(&fixed(batch, length), batch, length)
            );
        }
        // Tiles for the bounds would leave most of the device idle.
        for [batch, length] in [[1, 30], [1, 100], [25, 4], [1, 300]] {
            let mut products = launches(&bounded, batch, length);
            products.retain(|(name, _)| name.starts_with("matmul"));
            let is_filled = products.iter().all(|&(_, blocks)| blocks >= 48);
            assert!(
                is_filled && !products.is_empty(),
                "{batch} x {length} on {tier:?}: {products:?}"
            );
        }
    }
}

#[test]
fn one_row_gets_matvecs_on_the_cpu() {
    let steps = |module: &Module| {
        let compiled = tensorweld_codegen_cpu::compile(module);
        let routine = compiled.plan.routine(0, compiled.plan.class_of(0, &|_| 1));
        Vec::from_iter(routine.steps.iter().flatten().map(|call| call.cost.bytes))
    };
    assert_eq!(
        steps(&llama(Precision::F32, 512, (B, T))),
        steps(&llama(Precision::F32, 512, (1, 1)))
    );
}

#[test]
fn a_roomy_cache_does_not_hide_what_one_row_gains() {
    let module = module(
        Precision::F32,
        || (Linear::new(512, 2048), Linear::new(2048, 512), Param::new(Tensor::zeros((16384, 64)))),
        |(up, down, cache), inputs| {
            let queries = down.forward(up.forward(inputs.floats((B, 512))).relu());
            let cache = cache.get().expand((B, 1, 16384, 64));
            queries.reshape((B, 8, 1, 64)).cached_attention(cache, cache, inputs.indices(1, 100))
        },
    );
    assert!(tensorweld_codegen_cpu::compile(&module).plan.class_of(0, &|_| 1).is_some());
}

/// At this width the bounds' plan keeps three projections side by side, and a matvec would not.
#[test]
fn classes_add_no_derived_state() {
    let [bounded, largest] =
        [Shape::from((B, T)), (64, 2048).into()].map(|shape| llama(Precision::Bf16, 512, shape));
    let on_cpu = [&bounded, &largest].map(|module| tensorweld_codegen_cpu::compile(module).plan);
    assert!(!on_cpu[0].classes.is_empty());
    assert_eq!(on_cpu[0].derived, on_cpu[1].derived);
    let on_gpu = [&bounded, &largest].map(|module| compile(module, Tier::Sm90a).plan);
    assert!(!on_gpu[0].classes.is_empty());
    assert_eq!(on_gpu[0].derived, on_gpu[1].derived);
    assert!(on_cpu[1].classes.is_empty() && on_gpu[1].classes.is_empty());
}

/// Ranks whose sizes differ must make the same exchanges.
#[test]
fn a_routine_that_averages_over_ranks_has_no_classes() {
    let averaged = module(
        Precision::F32,
        || Linear::new(1024, 1024),
        |layer, inputs| layer.forward(inputs.floats((T, 1024))).sum(0).all_reduce(),
    );
    let plan = tensorweld_codegen_cpu::compile(&averaged).plan;
    assert!(plan.clone().settled(true).classes.is_empty());
    let alone = plan.settled(false);
    let mut calls = alone.routines().flat_map(|routine| routine.steps.iter().flatten());
    assert!(!alone.classes.is_empty() && calls.all(|call| call.exchange == Exchange::None));
}

#[test]
fn a_network_with_nothing_to_gain_has_no_classes() {
    let net = || (Linear::new(64, 128), Linear::new(128, 10));
    let small = module(Precision::F32, net, |(first, second), inputs| {
        second.forward(first.forward(inputs.floats((B, 64))).gelu())
    });
    assert!(tensorweld_codegen_cpu::compile(&small).plan.classes.is_empty());
    assert!(compile(&small, Tier::Sm90a).plan.classes.is_empty());
}
