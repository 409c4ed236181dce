//! Models that are tuned, or planned for another GPU than the one that they run on.

use std::fs;

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Table, Tier, Tuning, compile_tuned};
use tensorweld_ir::plan::{Argument, Launch};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Precision};
use tensorweld_runtime::embed::{Program, tune};
use tensorweld_tests::{Backend, Cases, Recorded, cuda_code, on_each_cuda_device};

on_each_cuda_device!(a_tuned_model_follows_its_file, a_plan_runs_on_any_number_of_multiprocessors);

/// Two products of small integers, which every tile and split sums exactly, and their column sums.
fn products(rows: usize) -> Module {
    let mut cases = Cases::new(Precision::Bf16);
    cases.add("products", |_| {
        let numbers = |shape: [usize; 2], period: i64| {
            (Tensor::arange(shape[0] * shape[1]) % period - 1).to_dtype(DType::F32).reshape(shape)
        };
        let products =
            [3, 5].map(|period| numbers([rows, 64], 4).matmul(numbers([64, 72], period)));
        products.map(|product| product.to_dtype(DType::F32).sum(0))
    });
    cases.module()
}

fn tier(backend: Backend) -> Tier {
    if backend == Backend::Gpu { Tier::Sm90a } else { Tier::Portable }
}

fn rows(backend: Backend) -> usize {
    if backend == Backend::Emulated { 40 } else { 20_001 }
}

fn check(backend: Backend, module: &Module, table: Table) -> tensorweld_codegen_cuda::Compiled {
    let code =
        compile_tuned(&rewrite(module), tier(backend), &Tuning { table, ..Tuning::default() });
    let schema = serde_json::to_string(&module.schema).unwrap().leak();
    let mut program = Program { schema, ..Program::EMPTY };
    *(if backend == Backend::Gpu { &mut program.sm90a } else { &mut program.portable }) =
        cuda_code(&code.plan, code.units.clone());
    let mut model = backend.build(Recorded::builder(Box::leak(Box::new(program))));
    for (sums, period) in model.call(&module.schema, 0, &[]).unwrap().iter().zip([3, 5]) {
        let row =
            |col: i64| (0..64).map(|k| (k % 4 - 1) * ((k * 72 + col) % period - 1)).sum::<i64>();
        let wanted = (0..72).map(|col| (row(col) * rows(backend) as i64) as f32);
        assert!(sums.elements.iter().map(|sum| sum.as_f32()).eq(wanted));
    }
    code
}

fn a_tuned_model_follows_its_file(backend: Backend) {
    let (module, folder) = (products(rows(backend)), tempfile::tempdir().unwrap());
    let path = folder.path().join("net.tuning");
    tune(&module, &backend.device(), backend == Backend::GpuPortable, &path).unwrap();
    let table = Table::parse(&fs::read_to_string(&path).unwrap()).unwrap();
    assert!(table.processors.keys().eq([&tier(backend)]) && !table.choices.is_empty(), "{table}");
    let code = check(backend, &module, table.clone());
    assert!(code.products.iter().all(|choice| table.choices.contains(choice)));
}

fn a_plan_runs_on_any_number_of_multiprocessors(backend: Backend) {
    for count in [1, 36, 500] {
        let table = Table::parse(&format!("version 1\n{} processors {count}", tier(backend)));
        check(backend, &products(rows(backend)), table.unwrap());
    }
}

#[test]
fn persistent_launches_fill_the_gpu_that_they_find() {
    let code = tensorweld_codegen_cuda::compile(&rewrite(&products(200_000)), Tier::Sm90a);
    let is_persistent =
        |launch: &&Launch| launch.arguments.iter().any(|own| matches!(own, Argument::TensorMap(_)));
    let launches = Vec::from_iter(code.plan.entries[0].steps.iter().filter(is_persistent));
    assert!(!launches.is_empty());
    for (mut launch, count) in
        launches.iter().flat_map(|&own| [78, 114, 132, 144].map(|count| (own.clone(), count)))
    {
        launch.fill_processors(count);
        assert_eq!(launch.blocks.as_const(), Some(count));
    }
}

#[test]
fn what_cannot_be_tuned_is_refused_and_the_file_is_kept() {
    let (module, folder) = (products(8), tempfile::tempdir().unwrap());
    let path = folder.path().join("notes.txt");
    fs::write(&path, "my notes").unwrap();
    let error = |device| tune(&module, &device, false, &path).unwrap_err().to_string();
    assert!(error(Backend::Cpu.device()).contains("not a GPU"));
    if cfg!(emulator) {
        assert!(error(Backend::Emulated.device()).contains("notes.txt: it does not begin with"));
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "my notes");
}

#[tensorweld::model(precision = bf16, tuning = "tests/devices/tuning-1.txt")]
mod tuned {
    use tensorweld::prelude::*;

    #[forward]
    fn run(a: Tensor![bf16; 48, 512], b: Tensor![bf16; 512, 40]) -> Tensor {
        a.matmul(b)
    }
}

#[test]
#[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
fn a_build_reads_the_file_that_the_model_names() {
    let model = Backend::Emulated.build(tuned::Model::builder());
    assert!(model.explain().contains("48x40x512_in7"), "{}", model.explain());
}
