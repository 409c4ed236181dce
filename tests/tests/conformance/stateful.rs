//! The cases that need state: optimizers, running statistics and recurrent layers.

use tensorweld::{Array, model};
use tensorweld_tests::{Backend, on_each_device};

use crate::case::Case;

on_each_device!(optimizers, running_statistics, recurrent_layers, stacked_layers);

pub const NAMES: &[&str] = &[
    "sgd_momentum_clipped",
    "sgd_nesterov_clip_idle",
    "adam_clipped",
    "adamw_scheduled_clipped",
    "muon",
    "batch_norm_running_stats",
    "lstm",
    "gru",
    "stacked_lstm",
    "stacked_gru",
];

#[model]
mod fits {
    use tensorweld::nn::Linear;
    use tensorweld::optim::{Adam, AdamW, Muon, Sgd};
    use tensorweld::prelude::*;

    struct Nets {
        fit: Linear,
        tall: Linear,
    }

    struct Optimizers {
        momentum: Sgd,
        nesterov: Sgd,
        adam: Adam,
        adamw: AdamW,
        muon: Muon,
    }

    #[init]
    fn init() -> (Nets, Optimizers) {
        let (fit, tall) = (Linear::new(5, 3), Linear::without_bias(3, 5));
        let optimizers = Optimizers {
            momentum: Sgd::new(fit.params()).momentum(0.9).weight_decay(0.01),
            nesterov: Sgd::new([fit.weight]).nesterov(0.8).group(fit.bias),
            adam: Adam::new(fit.params()).eps(1e-3).weight_decay(0.05),
            adamw: AdamW::new(fit.params()).betas(0.9, 0.95).weight_decay(0.1),
            muon: Muon::new(tall.params()),
        };
        (Nets { fit, tall }, optimizers)
    }

    /// The parameters, end to end, after one step.
    fn after(net: &Linear, x: Tensor, y: Tensor, step: impl FnOnce(Grads)) -> Tensor {
        step(net.forward(x).tanh().mse_loss(y).backward());
        Tensor::cat(net.params().iter().map(|param| param.get().reshape(-1)), 0)
    }

    #[train]
    fn momentum(
        nets: &Nets,
        all: &Optimizers,
        x: Tensor![f32; 12, 5],
        y: Tensor![f32; 12, 3],
    ) -> Tensor {
        after(&nets.fit, x, y, |grads| all.momentum.step(grads.clip_norm(0.25), 0.3))
    }

    #[train]
    fn nesterov(
        nets: &Nets,
        all: &Optimizers,
        x: Tensor![f32; 12, 5],
        y: Tensor![f32; 12, 3],
    ) -> Tensor {
        after(&nets.fit, x, y, |grads| all.nesterov.step(grads.clip_norm(100.0), 0.1))
    }

    #[train]
    fn adam(
        nets: &Nets,
        all: &Optimizers,
        x: Tensor![f32; 12, 5],
        y: Tensor![f32; 12, 3],
    ) -> Tensor {
        after(&nets.fit, x, y, |grads| all.adam.step(grads.clip_norm(0.25), 0.05))
    }

    #[train]
    fn adamw(
        nets: &Nets,
        all: &Optimizers,
        x: Tensor![f32; 12, 5],
        y: Tensor![f32; 12, 3],
        lr: Tensor![f32],
    ) -> Tensor {
        after(&nets.fit, x, y, |grads| all.adamw.step(grads.clip_norm(0.25), lr))
    }

    #[train]
    fn muon(
        nets: &Nets,
        all: &Optimizers,
        x: Tensor![f32; 12, 3],
        y: Tensor![f32; 12, 5],
    ) -> Tensor {
        after(&nets.tall, x, y, |grads| all.muon.step(grads, 0.02))
    }
}

fn optimizers(backend: Backend) {
    type Step =
        fn(&mut fits::Model, &[f32], &[f32], f32) -> tensorweld::Result<tensorweld::Array<f32>>;
    let fit = [("fit.weight", "w"), ("fit.bias", "b")].as_slice();
    let runs: [(Case, _, Step); 5] = [
        (case!(sgd_momentum_clipped), fit, |model, x, y, _| model.momentum(x, y)),
        (case!(sgd_nesterov_clip_idle), fit, |model, x, y, _| model.nesterov(x, y)),
        (case!(adam_clipped), fit, |model, x, y, _| model.adam(x, y)),
        (case!(adamw_scheduled_clipped), fit, |model, x, y, lr| model.adamw(x, y, lr)),
        (case!(muon), &[("tall.weight", "w")], |model, x, y, _| model.muon(x, y)),
    ];
    for (case, weights, step) in runs {
        let mut model = backend.build(fits::Model::builder());
        for (name, input) in weights {
            model.set::<f32>(name, case.input::<f32>(input)).unwrap();
        }
        let (x, y) = (case.input("x"), case.input("y"));
        let rows = [0.02, 0.06, 0.1, 0.05, 0.01].map(|lr| step(&mut model, &x, &y, lr).unwrap());
        case.check("out", &rows.map(|row| row.to_vec().unwrap()).concat()).unwrap();
    }
}

#[model]
mod layers {
    use tensorweld::nn::{BatchNorm, Gru, Layer, Lstm};
    use tensorweld::prelude::*;

    const T: Dim = Dim::up_to(4096);

    struct Layers {
        norm: BatchNorm,
        lstm: Lstm,
        gru: Gru,
    }

    #[init]
    fn init() -> Layers {
        Layers { norm: BatchNorm::new(4), lstm: Lstm::new(4, 3), gru: Gru::new(4, 3) }
    }

    #[train]
    fn statistics(layers: &Layers, x: Tensor![f32; 3, 4, 2]) -> Tensor {
        layers.norm.forward(x);
        Tensor::stack([layers.norm.running_mean.get(), layers.norm.running_var.get()], 0)
    }

    fn with_gradients(layer: &impl Layer, x: Tensor, cotangent: Tensor) -> (Tensor, Tensor) {
        let result = layer.forward(x);
        let weights: Vec<Tensor> = layer.params().into_iter().map(Param::get).collect();
        let gradients = grad((result * cotangent).sum_all(), [vec![x], weights].concat());
        (result, Tensor::cat(gradients.iter().map(|gradient| gradient.reshape(-1)), 0))
    }

    #[forward]
    fn lstm(
        layers: &Layers,
        x: Tensor![f32; 2, T, 4],
        cotangent: Tensor![f32; 2, T, 3],
    ) -> (Tensor, Tensor) {
        with_gradients(&layers.lstm, x, cotangent)
    }

    #[forward]
    fn gru(
        layers: &Layers,
        x: Tensor![f32; 2, T, 4],
        cotangent: Tensor![f32; 2, T, 3],
    ) -> (Tensor, Tensor) {
        with_gradients(&layers.gru, x, cotangent)
    }
}

fn running_statistics(backend: Backend) {
    let (case, mut model) =
        (case!(batch_norm_running_stats), backend.build(layers::Model::builder()));
    model.set::<f32>("norm.running_mean", case.input::<f32>("m")).unwrap();
    model.set::<f32>("norm.running_var", case.input::<f32>("v")).unwrap();
    case.check_result(&model.statistics(case.input::<f32>("x")).unwrap()).unwrap();
}

fn recurrent_layers(backend: Backend) {
    let mut model = backend.build(layers::Model::builder());
    for (layer, case) in [("lstm", case!(lstm)), ("gru", case!(gru))] {
        for (name, input) in
            [("weight_ih", "w"), ("weight_hh", "u"), ("bias_ih", "b"), ("bias_hh", "c")]
        {
            model.set::<f32>(&format!("{layer}.gates.{name}"), case.input::<f32>(input)).unwrap();
        }
        let (x, cotangent) = (case.input::<f32>("x"), case.cotangent(&[2, 9, 3]));
        let results =
            if layer == "lstm" { model.lstm(x, cotangent) } else { model.gru(x, cotangent) };
        let (result, gradients) = results.unwrap();
        case.check_result(&result).unwrap();
        case.check_gradients(&gradients.to_vec().unwrap()).unwrap();
    }
}

#[model]
mod stacks {
    use tensorweld::nn::{StackedGru, StackedLstm};
    use tensorweld::prelude::*;

    struct Stacks {
        lstm: StackedLstm,
        gru: StackedGru,
    }

    #[init]
    fn init() -> Stacks {
        let lstm = StackedLstm::new(6, 3, 2, true).dropout(0.5);
        Stacks { lstm, gru: StackedGru::new(6, 3, 2, true) }
    }

    fn joined(parts: Vec<Tensor>) -> Tensor {
        Tensor::cat(parts.iter().map(|part| part.reshape(-1)), 0)
    }

    fn gradients(product: Tensor, mut wrt: Vec<Tensor>, weights: Vec<Param>) -> Tensor {
        wrt.extend(weights.into_iter().map(Param::get));
        joined(grad(product.sum_all(), wrt))
    }

    #[forward]
    fn lstm(
        stacks: &Stacks,
        x: Tensor![f32; 3, 7, 6],
        h: Tensor![f32; 4, 3, 3],
        lengths: Tensor![i64; 3],
        cotangent: Tensor![f32; 198],
    ) -> (Tensor, Tensor) {
        let (all, (hidden, cell)) = stacks.lstm.resume(x, Some((h, h * 0.5)), Some(lengths));
        let result = joined(vec![all, hidden, cell]);
        (result, gradients(result * cotangent, vec![x, h], stacks.lstm.params()))
    }

    #[forward]
    fn gru(
        stacks: &Stacks,
        x: Tensor![f32; 3, 7, 6],
        h: Tensor![f32; 4, 3, 3],
        lengths: Tensor![i64; 3],
        cotangent: Tensor![f32; 162],
    ) -> (Tensor, Tensor) {
        let (all, hidden) = stacks.gru.resume(x, Some(h), Some(lengths));
        let result = joined(vec![all, hidden]);
        (result, gradients(result * cotangent, vec![x, h], stacks.gru.params()))
    }
}

fn stacked_layers(backend: Backend) {
    let mut model = backend.build(stacks::Model::builder());
    for (kind, gates, count, case) in
        [("lstm", 12, 198, case!(stacked_lstm)), ("gru", 9, 162, case!(stacked_gru))]
    {
        let mut weights = case.input::<f32>("w").into_iter();
        for layer in ["0.0", "0.1", "1.0", "1.1"] {
            for (name, cols) in [("weight_ih", 6), ("weight_hh", 3), ("bias_ih", 1), ("bias_hh", 1)]
            {
                let values = Vec::from_iter(weights.by_ref().take(gates * cols));
                model.set::<f32>(&format!("{kind}.layers.{layer}.gates.{name}"), values).unwrap();
            }
        }
        let (mut x, h) = (case.input::<f32>("x"), case.input::<f32>("h"));
        // The last sequence has one position.
        x[15 * 6..].fill(f32::NAN);
        let mut call = |lengths: [i64; 3]| -> tensorweld::Result<(Array<f32>, Vec<f32>)> {
            let cotangent = case.cotangent(&[count]);
            let (result, gradients) = match kind {
                "lstm" => model.lstm(&x, &h, lengths, cotangent),
                _ => model.gru(&x, &h, lengths, cotangent),
            }?;
            Ok((result, gradients.to_vec()?))
        };
        let (result, gradients) = call([7, 4, 1]).unwrap();
        case.check_result(&result).unwrap();
        case.check_gradients(&gradients).unwrap();
        for length in [8, -1] {
            let error = call([7, length, 1]).unwrap_err().to_string();
            let cause = format!("resume: sequence length {length} is out of range 0..8");
            assert!(error.contains(&cause), "{error}");
        }
    }
}
