//! Looking into a model: taps, the search for a NaN, explanations and profiles.

use tensorweld::{ErrorKind, bf16, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

use crate::models::{assert_mentions, examples, gpt_bf16, mlp, snapshot};

on_each_device!(
    taps_give_intermediate_values,
    a_nan_is_traced_to_its_line,
    checked_steps_are_the_usual_ones,
    each_launch_is_explained_and_profiled,
    reports_speak_of_layers_and_real_work,
);

#[model]
mod probed {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(8);
    /// A name that is no identifier in C.
    const GRÖẞE: Dim = Dim::up_to(8);

    #[init]
    fn init() -> Buffer {
        Buffer::new(Tensor::zeros(()))
    }

    #[forward]
    fn layers(x: Tensor![f32; B, 3]) -> Tensor {
        let mut y = x.tap("input");
        for _ in 0..2 {
            y = (y * 2.0).tap("doubled") + 1.0;
        }
        y.to_dtype(DType::BF16).tap("<narrow>\"\n");
        let total = y.sum_all().tap("total");
        grad(total, x).tap("gradient");
        total
    }

    #[forward]
    fn masked(calls: &Buffer, x: Tensor![f32; B, 3]) -> Tensor {
        calls.set(calls.get() + 1.0);
        let scores = x.masked_fill(x.gt(10.0), f64::NEG_INFINITY).tap("scores");
        let mixed = scores.softmax(-1).matmul(Tensor::ones((3, 5)));
        let shifted = mixed + x.amin_keepdim(-1);
        let logs = shifted.log(); // the logarithm
        (logs * 3.0).matmul(Tensor::ones((5, 2)))
    }

    #[forward]
    fn storing(kept: &Buffer, x: Tensor![f32]) {
        kept.set(x.log());
    }

    #[forward]
    fn overflowing(x: Tensor![f32; B, 3]) -> Tensor {
        let large = x.exp(); // the overflow
        large.matmul(Tensor::eye(3)) // the product
    }

    #[forward]
    fn descending(x: Tensor![f32; GRÖẞE]) -> Tensor {
        scan(Tensor::full(2, 4.0), x, |rest, step| {
            let rest = rest.flip(0) - step;
            (rest, rest.sqrt()) // the root
        })
        .1
    }
}

/// The place of the model's line that ends in this comment.
fn line(comment: &str) -> String {
    let mut lines = include_str!("inspection.rs").lines();
    let before = lines.position(|line| line.ends_with(&format!("// {comment}"))).unwrap();
    format!("at {}:{}", file!(), before + 1)
}

fn taps_give_intermediate_values(backend: Backend) {
    let mut model = backend.build(probed::Model::builder());
    assert_mentions(model.tapped::<f32>("total").unwrap_err(), ErrorKind::Input, &["no call"]);
    assert_eq!(model.layers([1.0, 2.0, 3.0]).unwrap().item().unwrap(), 33.0);
    let earlier = model.tapped::<f32>("doubled.1").unwrap();
    for (name, wanted) in [
        ("input", &[1.0, 2.0, 3.0][..]),
        ("doubled.0", &[2.0, 4.0, 6.0]),
        ("<narrow>\"\n", &[7.0, 11.0, 15.0]),
        ("total", &[33.0]),
        ("gradient", &[4.0; 3]),
    ] {
        assert_eq!(model.tapped::<f32>(name).unwrap().to_vec().unwrap(), wanted, "{name}");
    }

    for _ in 0..3 {
        model.layers([0.0; 6]).unwrap();
    }
    assert_eq!(model.tapped::<bf16>("<narrow>\"\n").unwrap().shape(), [2, 3]);
    assert_eq!(model.tapped::<f32>("doubled.1").unwrap().to_vec().unwrap(), [2.0; 6]);
    assert_eq!(earlier.to_vec().unwrap(), [6.0, 10.0, 14.0]);
    assert_mentions(model.tapped::<f32>("doubled").unwrap_err(), ErrorKind::Input, &["doubled.0"]);
    assert_mentions(model.tapped::<i64>("total").unwrap_err(), ErrorKind::Input, &["to i64"]);
}

fn a_nan_is_traced_to_its_line(backend: Backend) {
    let mut model = backend.build(probed::Model::builder());
    let (sound, negative) = ([1.0, 11.0, 2.0], [-3.0, 11.0, 2.0]);
    assert!(model.masked(negative).unwrap().to_vec().unwrap()[0].is_nan());
    model.check_finite(true);
    let result = model.masked(sound).unwrap().to_vec().unwrap();
    assert_close("masked", &result, &[15.0 * 2f32.ln(); 2], 1e-5);
    assert_eq!(model.tapped::<f32>("scores").unwrap().to_vec().unwrap()[1], f32::NEG_INFINITY);

    let fails = |error, parts: &[&str]| assert_mentions(error, ErrorKind::NotANumber, parts);
    // The second call meets what the first left in memory.
    for _ in 0..2 {
        let blamed = format!("made a NaN in a logarithm {}", line("the logarithm"));
        fails(model.masked(negative).unwrap_err(), &["`masked`: kernel `", "log", &blamed]);
    }
    assert_mentions(model.tapped::<f32>("scores").unwrap_err(), ErrorKind::Input, &["failed"]);
    assert_eq!(model.get::<f32>("Buffer").unwrap().item().unwrap(), 2.0);
    fails(model.masked([0.0, f32::NAN, 0.0]).unwrap_err(), &["element 1 of `x`"]);
    let parts = [&*line("the product"), "first +inf", &line("the overflow")];
    fails(model.overflowing([1.0, 100.0, 1.0]).unwrap_err(), &parts);
    fails(model.descending([1.0, 2.0, 2.0]).unwrap_err(), &["on turn 2", &line("the root")]);
    model.set("Buffer", f32::NAN).unwrap();
    fails(model.masked(sound).unwrap_err(), &["`Buffer` is NaN"]);

    model.check_finite(false);
    model.storing(-1.0).unwrap();
    model.check_finite(true);
    fails(model.storing(-1.0).unwrap_err(), &["made a NaN in a logarithm"]);
}

/// Padded and narrow buffers, and attention's scratch, raise no false alarm.
fn checked_steps_are_the_usual_ones(backend: Backend) {
    let tokens: Vec<i64> = (0..2 * 19).map(|at| at * 7 % 37).collect();
    let ids = (&tokens, [2, 19]);
    let [usual, checked] = [false, true].map(|checks| {
        let mut model = backend.build(gpt_bf16::Model::builder());
        model.check_finite(checks);
        let losses = [(); 2].map(|()| model.learn(ids, ids, 1e-2).unwrap().item().unwrap());
        (losses, snapshot(&mut model))
    });
    assert!(usual == checked);

    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(4));
    model.check_finite(true);
    let before = snapshot(&mut model);
    let error = model.learn(&x, &y, f32::INFINITY).unwrap_err();
    assert_mentions(error, ErrorKind::NotANumber, &["adam.rs:"]);
    assert!(snapshot(&mut model) == before);
}

fn each_launch_is_explained_and_profiled(backend: Backend) {
    let (mut model, (x, _)) = (backend.build(mlp::Model::builder()), examples(10));
    let wanted = model.logits(&x).unwrap().to_vec().unwrap();
    model.start_profile();
    assert_eq!(model.logits(&x).unwrap().to_vec().unwrap(), wanted);
    let profile = model.finish_profile();
    let launches = profile.launches();
    assert_eq!(Some(launches.len()), model.kernel_count("logits"));
    assert_eq!(
        launches.iter().map(|launch| launch.flops).sum::<i64>(),
        2 * 10 * (12 * 40 + 40 * 5)
    );
    assert!(launches.iter().all(|launch| !launch.sites.is_empty()));

    // The weights, the argument and the result, and then at least the hidden layer.
    assert!(launches.iter().all(|own| own.resident_bytes == 4 * (13 * 40 + 41 * 5 + 10 * 17)));
    let temporaries = launches.iter().map(|launch| launch.temporary_bytes).max().unwrap();
    assert!((4 * 10 * 40..=3 * 4 * 10 * 64).contains(&temporaries), "{temporaries}");
    let page = profile.html();
    assert_eq!(page.contains("against the device's limits"), knows_its_limits(backend));

    let trace: serde_json::Value = serde_json::from_str(&profile.chrome_trace()).unwrap();
    let (explanation, events) = (model.explain(), trace["traceEvents"].as_array().unwrap());
    assert_eq!(events.len(), launches.len());
    for text in [&explanation, &profile.to_string(), &page] {
        assert!(launches.iter().all(|launch| text.contains(&launch.function)), "{text}");
    }
    for part in ["B at 30000", "models.rs:", "28.8 MFLOP", "double: 1 kernels, 2.88 MB at its peak"]
    {
        assert!(explanation.contains(part), "`{part}` is not in:\n{explanation}");
    }
}

#[model]
mod stacked {
    use tensorweld::nn::Linear;
    use tensorweld::prelude::*;

    struct Net {
        layers: Vec<Linear>,
        cache: Buffer,
    }

    #[init]
    fn init() -> Net {
        Net {
            layers: (0..5).map(|_| Linear::without_bias(64, 64)).collect(),
            cache: Buffer::new(Tensor::zeros((1, 1, 512, 64)).to_dtype(DType::BF16)),
        }
    }

    #[forward]
    fn deep(net: &Net, x: Tensor![f32; 1, 64]) -> Tensor {
        net.layers.iter().fold(x, |x, layer| layer.forward(x).tanh()) // the stack
    }

    #[forward]
    fn decode(net: &Net, x: Tensor![bf16; 1, 1, 1, 64], start: Tensor![i64]) -> Tensor {
        x.cached_attention(net.cache.get(), net.cache.get(), start)
    }

    #[forward]
    fn uneven(x: Tensor![f32; 1, 1, 2048, 8]) -> Tensor {
        x.attention(x, x.narrow(3, 0, 3)) // the cliff
    }
}

fn reports_speak_of_layers_and_real_work(backend: Backend) {
    let mut model = backend.build(stacked::Model::builder());
    let explanation = model.explain();
    let short = |comment| line(comment).replace("tests/tests/devices/", "");
    let stack = format!("layers.0-4 {} (in linear.rs:", short("the stack"));
    let cliff = format!("slow: {}, attention stores all its scores", line("the cliff"));
    for part in ["5 times:", &stack] {
        assert!(explanation.contains(part), "`{part}` is not in:\n{explanation}");
    }
    // The CPU has a kernel for any width.
    assert_eq!(explanation.contains(&cliff), backend != Backend::Cpu, "{explanation}");

    let mut flops = |start: i64| {
        model.start_profile();
        model.deep([0.5; 64]).unwrap();
        model.decode([bf16::ONE; 64], start).unwrap();
        let profile = model.finish_profile();
        let table = profile.to_string();
        assert!(
            table.contains("roofline  deep\n") && table.contains("roofline  decode\n"),
            "{table}"
        );
        assert_eq!(table.contains('%'), knows_its_limits(backend), "{table}");
        profile.launches().iter().map(|launch| launch.flops).sum::<i64>()
    };
    assert_eq!([flops(9), flops(511)], [10, 512].map(|filled| 5 * 2 * 64 * 64 + 4 * 64 * filled));
}

fn knows_its_limits(backend: Backend) -> bool {
    backend != Backend::Emulated && !backend.is_wgpu()
}
