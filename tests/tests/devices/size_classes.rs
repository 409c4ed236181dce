//! Calls at the edges of size classes. Each network repeats its layers until a class pays on every
//! target.

use tensorweld::__private::named_slots;
use tensorweld::ErrorKind;
use tensorweld::nn::{KvCache, Linear, merge_heads, split_heads};
use tensorweld::prelude::*;
use tensorweld_ir::plan::{ClassRoutine, Plan};
use tensorweld_ir::{Literal, Precision, Schema};
use tensorweld_runtime::embed::Program;
use tensorweld_tests::{Backend, Cases, Recorded, Value, on_each_device, program};

on_each_device!(
    batches_of_sequences,
    prompts_that_fill_a_cache,
    training_keeps_narrowed_weights_current,
    loops_and_windows,
    checks_and_reports_follow_the_class,
);

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(9).named("T");
const ROWS: Dim = Dim::up_to(20).named("ROWS");
const WIDTH: usize = 64;
const DEPTH: usize = 64;

fn classes(program: &Program) -> Vec<ClassRoutine<serde_json::Value>> {
    let plans = [program.cpu.plan, program.portable.plan, program.sm90a.plan, program.wgpu.plan];
    serde_json::from_str::<Plan<serde_json::Value>>(&plans.concat()).unwrap().classes
}

/// The largest calls of each class, those with one size larger by one or zero, and the bounds.
fn edges(schema: &Schema, program: &Program, entry: usize) -> Vec<Vec<i64>> {
    let bounds = Vec::from_iter(schema.sizes.iter().map(|size| size.max));
    let mut calls = vec![bounds.clone()];
    for ClassRoutine { class, .. } in classes(program).iter().filter(|own| own.entry == entry) {
        let mut backwards = class.largest_call(schema.sizes.iter().rev());
        backwards.reverse();
        for largest in [class.largest_call(&schema.sizes), backwards] {
            let edge = Vec::from_iter(largest.iter().map(|size| size.max));
            let with = |size: usize, value| [&edge[..size], &[value], &edge[size + 1..]].concat();
            let beside =
                |size: usize| [with(size, bounds[size].min(edge[size] + 1)), with(size, 0)];
            for call in [edge.clone()].into_iter().chain((0..edge.len()).flat_map(beside)) {
                calls.extend((!calls.contains(&call)).then_some(call));
            }
        }
    }
    assert!(calls.len() > 1, "`{}` has no classes", schema.entries[entry].name);
    calls
}

pub fn keep(cases: &mut Cases, state: &impl State) {
    cases.weights(named_slots(0, "w", state).into_iter().map(|(_, slot)| slot));
}

/// Rounding errors do not grow with depth in it.
fn deep(layer: &Linear, x: Tensor) -> Tensor {
    (0..DEPTH).fold(x, |h, _| x + layer.forward(h).to_dtype(DType::F32).tanh() * 0.5)
}

fn batches_of_sequences(backend: Backend) {
    let mut cases = Cases::new(Precision::Bf16);
    let (table, layer) = (Param::new(Tensor::randn((50, WIDTH))), Linear::new(WIDTH, WIDTH));
    // A GPU keeps these side by side, which a matvec has no use for.
    let projections = [(); 3].map(|()| Linear::new(WIDTH, WIDTH));
    keep(&mut cases, &(table, layer.clone(), projections.clone()));
    cases.add("encode", |inputs| {
        let x = table.get().embedding(inputs.indices((B, T), 50));
        let hidden = deep(&layer, x + Tensor::arange(T).unsqueeze(1).to_dtype(DType::F32).cos());
        let [q, k, v] = projections.map(|own| split_heads(own.forward(hidden), 2));
        [merge_heads(q.causal_attention(k, v)), hidden.dropout(0.5), hidden.sum(1)]
    });
    cases.check_at(backend, edges);
}

fn prompts_that_fill_a_cache(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let (layer, cache) = (Linear::new(WIDTH, WIDTH), KvCache::new((1, 2, 30, WIDTH / 2)));
    keep(&mut cases, &(layer.clone(), cache));
    cases.add("extend", |inputs| {
        let heads = split_heads(deep(&layer, inputs.floats((1, ROWS, WIDTH))), 2);
        let mixed = merge_heads(cache.attend(inputs.indices((), 10), heads * 0.1, heads, heads));
        [mixed, mixed.select(1, -1)]
    });
    cases.check_at(backend, edges);
}

/// Each step changes the weights by far more than the tolerance, and the next is in another class.
fn training_keeps_narrowed_weights_current(backend: Backend) {
    let mut cases = Cases::new(Precision::Bf16);
    let layer = Linear::new(WIDTH, WIDTH);
    keep(&mut cases, &layer);
    cases.add("learn", |inputs| {
        let hidden = deep(&layer, inputs.floats((ROWS, WIDTH))).dropout(0.25);
        for (param, gradient) in (hidden.square().sum_all() / 1e4).backward() {
            param.set(param.get().flip(0) - gradient * 0.01);
        }
        [hidden]
    });
    cases.check_at(backend, edges);
}

fn loops_and_windows(backend: Backend) {
    const STEPS: Dim = Dim::up_to(3).named("STEPS");
    let mut cases = Cases::new(Precision::F32);
    let (layer, taps) = (Linear::new(WIDTH, WIDTH), Param::new(Tensor::randn((4, WIDTH))));
    keep(&mut cases, &(layer.clone(), taps));
    cases.add("recur", |inputs| {
        let x = inputs.floats((B, STEPS, WIDTH)).causal_conv1d(taps.get()).transpose(0, 1);
        let (last, all) = scan(Tensor::zeros((B, WIDTH)), x, |state: Tensor, x: Tensor| {
            let next = x + deep(&layer, state.tanh()) * 0.5;
            (next, next)
        });
        [last, all.cumsum(0)]
    });
    cases.check_at(backend, edges);
}

fn checks_and_reports_follow_the_class(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let (table, layer) = (Param::new(Tensor::randn((50, WIDTH))), Linear::new(WIDTH, WIDTH));
    let total = Buffer::new(Tensor::zeros(()));
    keep(&mut cases, &(total, table, layer.clone()));
    cases.add("run", |inputs| {
        let hidden = deep(&layer, table.get().embedding(inputs.indices(ROWS, 50))).tap("hidden");
        total.set(total.get() + 1.0);
        [(hidden.square() + inputs.floats(())).sqrt()]
    });
    let module = cases.module();
    let (schema, program) = (&module.schema, program(&module, backend));
    let mut model = backend.build(Recorded::builder(program));
    let call = |model: &mut Recorded, id: i64, shift: f32| {
        let ids = Value { dtype: DType::I64, shape: vec![1], elements: vec![Literal::Int(id)] };
        let shift =
            Value { dtype: DType::F32, shape: vec![], elements: vec![Literal::Float(shift)] };
        model.call(schema, 0, &[ids, shift]).map_err(|error| error.kind())
    };

    let smallest = format!("run where {}: ", classes(program)[0].class);
    let explained = model.explain();
    let (_, section) = explained.split_once(&smallest).expect(&explained);
    let section = section.split("\n\n").next().unwrap();
    model.start_profile();
    let usual = call(&mut model, 3, 0.0).unwrap();
    let profile = model.finish_profile();
    assert!(section.starts_with(&format!("{} kernels", profile.launches().len())), "{section}");
    assert!(profile.launches().iter().all(|launch| section.contains(&launch.function)));
    assert_eq!(model.kernel_count("run"), Some(profile.launches().len()));
    assert_eq!(model.tapped::<f32>("hidden").unwrap().shape(), [1, WIDTH]);

    assert_eq!(call(&mut model, 50, 0.0), Err(ErrorKind::Index));
    assert_eq!(call(&mut model, 3, 0.0).unwrap(), usual);
    model.check_finite(true);
    assert_eq!(call(&mut model, 3, 0.0).unwrap(), usual);
    assert_eq!(call(&mut model, 3, -1e6), Err(ErrorKind::NotANumber));
    assert_eq!(model.get::<f32>("w0").unwrap().item().unwrap(), 3.0);
}
