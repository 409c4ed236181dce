//! Each benchmark's launches, bytes moved and arena, against `benches/budgets.txt`. These need no
//! device and have no noise. `TENSORWELD_UPDATE_BUDGETS=1` rewrites the file.

use std::{env, fs};

use tensorweld::__private::named_slots;
use tensorweld::models::{bert::Bert, gpt::Config, llama};
use tensorweld::optim::AdamW;
use tensorweld::prelude::*;
use tensorweld_benches::{model, serving, with_zoo, zoo};
use tensorweld_codegen_cuda::Tier;
use tensorweld_ir::plan::{Cost, Routine};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Module, Precision, Recording};
use tensorweld_nvrtc::{Architecture, Cache, Nvrtc};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/budgets.txt");

fn training<Net: State>(
    precision: Precision,
    net: impl FnOnce() -> Net,
    step: fn(&Net, &AdamW, Tensor, Tensor) -> Tensor,
    dtype: DType,
    shapes: [[usize; 2]; 2],
) -> Module {
    let mut recording = Recording::begin(precision);
    let (net, optimizer) = model::trainable(net());
    recording.name_state(vec![named_slots(0, "Net", &net), named_slots(1, "AdamW", &optimizer)]);
    recording.begin_entry("step", true);
    let [x, y] = shapes.map(|[rows, cols]| recording.input("input", dtype, (rows, cols)));
    recording.end_entry(&[step(&net, &optimizer, x, y)]);
    recording.finish(Vec::new()).unwrap()
}

fn head() -> Module {
    training(Precision::Tf32, model::head, model::head_step, DType::F32, [[64, 768], [64, 1]])
}

fn gpt(precision: Precision, config: Config, batch: usize) -> Module {
    training(
        precision,
        || model::gpt(config),
        model::gpt_step,
        DType::I64,
        [[batch, config.context]; 2],
    )
}

fn mixer(dtype: DType, shape: (usize, usize, usize)) -> Module {
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("step", false);
    let [x, gate, upstream] = [(); 3].map(|()| recording.input("input", dtype, shape));
    let scale = recording.input("scale", DType::F32, shape.2);
    let taps = recording.input("taps", DType::F32, (4, shape.2));
    recording.end_entry(&<[Tensor; 5]>::from(model::mixer(x, gate, scale, taps, upstream)));
    recording.finish(Vec::new()).unwrap()
}

/// A model whose one entry point changes no weight.
fn inference<Net: State>(
    net: impl FnOnce() -> Net,
    step: impl FnOnce(&Net, &mut Recording) -> Tensor,
) -> Module {
    let mut recording = Recording::begin(Precision::F32);
    let net = net();
    recording.name_state(vec![named_slots(0, "Net", &net)]);
    recording.begin_entry("step", false);
    let result = step(&net, &mut recording);
    recording.end_entry(&[result]);
    recording.finish(Vec::new()).unwrap()
}

fn lora() -> Module {
    training(
        Precision::Bf16,
        || serving::adapted(DType::BF16),
        |net, optimizer, ids, targets| model::descend(net.loss(ids, targets), optimizer),
        DType::I64,
        [[4, 512]; 2],
    )
}

fn decode(config: llama::Config, batch: usize) -> Module {
    inference(
        || serving::Decoder::new(config, DType::BF16, batch, 1024),
        |decoder, inputs| {
            let ids = inputs.input("ids", DType::I64, (batch, 1));
            decoder.next(ids, inputs.input("start", DType::I64, ())).0
        },
    )
}

fn encoder() -> Module {
    inference(
        || serving::stored_as(DType::BF16, Bert::new(serving::MINILM)),
        |net, inputs| {
            let ids = inputs.input("ids", DType::I64, (32, 128));
            net.embed(ids, inputs.input("keep", DType::Bool, (32, 128)))
        },
    )
}

fn resnet() -> Module {
    inference(
        || serving::resnet18(DType::BF16),
        |net, inputs| {
            let images = inputs.input("images", DType::BF16, (32, 224, 224, 3));
            net.forward(images.permute([0, 3, 1, 2]))
        },
    )
}

macro_rules! zoo_modules {
    ($($name:ident: $precision:ident, $library:ident::$net:ident $arguments:tt, [$x:ident; $($xs:tt),*], [$y:ident; $($ys:tt),*], $below:tt;)*) => {
        [$((stringify!($name), {
            let dtype = |name| if name == "i64" { DType::I64 } else { DType::F32 };
            let mut recording = Recording::begin(match stringify!($precision) {
                "bf16" => Precision::Bf16,
                "tf32" => Precision::Tf32,
                _ => Precision::F32,
            });
            let (net, optimizer) = model::trainable(zoo::$library::$net::new $arguments);
            recording.name_state(vec![named_slots(0, "Net", &net), named_slots(1, "AdamW", &optimizer)]);
            recording.begin_entry("step", true);
            let x = recording.input("x", dtype(stringify!($x)), [$($xs),*]);
            let loss = net.loss(x, recording.input("y", dtype(stringify!($y)), [$($ys),*]));
            optimizer.step(loss.backward(), 3e-4);
            recording.end_entry(&[loss]);
            recording.finish(Vec::new()).unwrap()
        })),*]
    };
}

fn serve() -> Module {
    let llama = || zoo::transformers::Llama::new(8, 3072, 8, 8192, 128256);
    inference(
        || zoo::transformers::Server::new(llama(), DType::BF16, 32, 2048),
        |server, inputs| {
            let ids = inputs.input("ids", DType::I64, (32, 1));
            server.next(ids, inputs.input("position", DType::I64, ())).0
        },
    )
}

fn nucleus() -> Module {
    inference(
        || Param::new(Tensor::zeros(128256)),
        |bias, inputs| {
            let logits = inputs.input("logits", DType::F32, (32, 128256)) * 4.0 + bias.get();
            logits.keep_top_p(0.9, 1.0).sample(1.0)
        },
    )
}

/// Launches, KiB moved and KiB of arena.
fn figures<'a, S>(
    routine: &Routine<S>,
    costs: impl Iterator<Item = (usize, &'a Cost)>,
) -> [i64; 3] {
    let (launches, bytes) = costs.fold((0, 0), |(n, bytes), (step, cost)| {
        let turns = routine.turns(step).at_bounds();
        (n + turns, bytes + turns * cost.bytes.at_bounds())
    });
    [launches, bytes >> 10, routine.arena_bytes.at_bounds() >> 10]
}

fn measure(module: &Module, tier: Option<Tier>) -> [i64; 3] {
    let module = rewrite(module);
    let Some(tier) = tier else {
        let routine = &tensorweld_codegen_cpu::compile(&module).plan.entries[0];
        let waves = routine.steps.iter().enumerate();
        return figures(
            routine,
            waves.flat_map(|(step, wave)| wave.iter().map(move |call| (step, &call.cost))),
        );
    };
    let routine = &tensorweld_codegen_cuda::compile(&module, tier).plan.entries[0];
    figures(routine, routine.steps.iter().map(|launch| &launch.cost).enumerate())
}

#[test]
fn workloads_keep_to_their_budgets() {
    let hopper = Some(Tier::Sm90a);
    let measured = [
        ("head cpu", measure(&head(), None)),
        ("gpt-mini cpu", measure(&gpt(Precision::F32, model::GPT_MINI, 2), None)),
        ("mixer cpu", measure(&mixer(DType::F32, (1, 1024, 1024)), None)),
        ("head sm_90a", measure(&head(), hopper)),
        ("gpt-mini sm_90a", measure(&gpt(Precision::Bf16, model::GPT_MINI, 64), hopper)),
        (
            "gpt-mini portable",
            measure(&gpt(Precision::Bf16, model::GPT_MINI, 64), Some(Tier::Portable)),
        ),
        ("gpt2 sm_90a", measure(&gpt(Precision::Bf16, model::GPT2, 16), hopper)),
        ("mixer sm_90a", measure(&mixer(DType::BF16, (8, 2048, 2048)), hopper)),
        ("lora sm_90a", measure(&lora(), hopper)),
        ("decode-135m sm_90a", measure(&decode(serving::SMOL_135M, 1), hopper)),
        ("decode-1b sm_90a", measure(&decode(serving::LLAMA_1B, 1), hopper)),
        ("decode-batch sm_90a", measure(&decode(serving::SMOL_135M, 8), hopper)),
        ("encoder sm_90a", measure(&encoder(), hopper)),
        ("resnet18 sm_90a", measure(&resnet(), hopper)),
        ("serve sm_90a", measure(&serve(), hopper)),
        ("nucleus sm_90a", measure(&nucleus(), hopper)),
    ];
    let mut measured = Vec::from(measured.map(|(name, figures)| (name.to_owned(), figures)));
    let row = |(name, module): (&str, Module), device, tier| {
        (format!("{name} {device}"), measure(&module, tier))
    };
    measured.extend(with_zoo!(gpu, zoo_modules).map(|own| row(own, "sm_90a", hopper)));
    measured.extend(with_zoo!(cpu, zoo_modules).map(|own| row(own, "cpu", None)));
    let mut table = format!("{:<20}{:>10}{:>12}{:>12}\n", "", "launches", "KiB moved", "KiB arena");
    for (name, [launches, moved, arena]) in &measured {
        table += &format!("{name:<20}{launches:>10}{moved:>12}{arena:>12}\n");
    }
    if env::var_os("TENSORWELD_UPDATE_BUDGETS").is_some() {
        fs::write(FILE, &table).unwrap();
    }

    let budgets = fs::read_to_string(FILE).unwrap();
    for (name, figures) in measured {
        let line = budgets.lines().find_map(|line| line.strip_prefix(&name)).expect(&name);
        let budget: Vec<i64> = line.split_whitespace().map(|word| word.parse().unwrap()).collect();
        let is_within = (0..3).all(|column| figures[column] <= budget[column]);
        assert!(is_within, "{name} is over its budget of {budget:?}:\n{table}");
    }
}

/// Between them these have every kind of hot kernel.
#[test]
#[cfg_attr(not(nvrtc), ignore = "needs NVRTC")]
fn kernels_compile_for_each_architecture_without_spills() {
    let one_layer = Config { layers: 1, ..model::GPT2 };
    let modules =
        [head(), gpt(Precision::Bf16, one_layer, 16), mixer(DType::BF16, (8, 2048, 2048))];
    let (nvrtc, cache) =
        (Nvrtc::find().unwrap(), Cache::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/nvrtc")));
    let mut faults = Vec::new();
    for module in modules.iter().map(rewrite) {
        for architecture in [Architecture::Sm(80), Architecture::Sm90a, Architecture::Sm(120)] {
            let tier =
                if architecture == Architecture::Sm90a { Tier::Sm90a } else { Tier::Portable };
            let units = tensorweld_codegen_cuda::compile(&module, tier).units;
            let compiled = nvrtc.compile_all(&units, architecture, Some(&cache)).unwrap();
            let log: Vec<&str> = compiled.iter().flat_map(|unit| unit.log.lines()).collect();
            assert!(
                log.iter().any(|line| line.contains("spill stores")),
                "the log has changed: {log:?}"
            );
            for pair in log.windows(2) {
                let spills =
                    pair[1].contains("spill stores") && !pair[1].contains(" 0 bytes spill stores");
                if spills || pair[1].contains("serialized") {
                    faults.push(format!("{architecture}: {}", pair.join(" ")));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
