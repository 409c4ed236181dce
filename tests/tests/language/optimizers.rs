//! Parameters that sit out steps, and optimizer state in files. Expected values are PyTorch's.

use tempfile::TempDir;
use tensorweld::{Device, ErrorKind, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

on_each_device!(late_weight, sums_without_gradients, average_of_bf16_weights);

#[model]
mod heads {
    use tensorweld::optim::{Accumulator, AdamW};
    use tensorweld::prelude::*;

    #[init]
    fn init() -> ([Param; 2], AdamW, Accumulator) {
        let pair = [1, 1].map(|size| Param::new(Tensor::ones(size)));
        (pair, AdamW::new(pair).weight_decay(0.5), Accumulator::new([pair[0], pair[1], pair[0]]))
    }

    fn both(pair: &[Param; 2]) -> Tensor {
        Tensor::cat(pair.map(Param::get), 0)
    }

    /// Recorded before the entry points that add, and through a `Grads` that is put together anew.
    #[train]
    fn apply(pair: &[Param; 2], adam: &AdamW, sums: &Accumulator) -> Tensor {
        adam.step(sums.take().clip_norm(100.0).all_reduce().into_iter().collect(), 0.01);
        both(pair)
    }

    #[train]
    fn add_first(pair: &[Param; 2], sums: &Accumulator) {
        sums.add(pair[0].get().sum_all().backward());
    }

    #[train]
    fn add_both(pair: &[Param; 2], sums: &Accumulator) {
        sums.add(both(pair).sum_all().backward());
    }

    #[train]
    fn step_first(pair: &[Param; 2], adam: &AdamW) {
        adam.step(pair[0].get().sum_all().backward(), 0.01);
    }

    #[train]
    fn step_both(pair: &[Param; 2], adam: &AdamW) -> Tensor {
        adam.step(both(pair).sum_all().backward(), 0.01);
        both(pair)
    }
}

/// A weight of one after this many steps of its own with a constant gradient.
fn after(steps: usize) -> f32 {
    (0..steps).fold(1.0, |weight, _| weight * (1.0 - 0.01 * 0.5) - 0.01)
}

fn late_weight(backend: Backend) {
    let mut model = backend.build(heads::Model::builder());
    (0..50).for_each(|_| model.step_first().unwrap());
    let weights = [(); 10].map(|()| model.step_both().unwrap())[9].to_vec().unwrap();
    assert_close("the weights", &weights, &[after(60), after(10)], 1e-5);
}

fn sums_without_gradients(backend: Backend) {
    let mut model = backend.build(heads::Model::builder());
    for (adds_both, steps) in [(false, [1, 0]), (false, [2, 0]), (true, [3, 1]), (false, [4, 1])] {
        model.add_first().unwrap();
        if adds_both {
            model.add_both().unwrap();
        }
        let weights = model.apply().unwrap().to_vec().unwrap();
        assert_close("the weights", &weights, &steps.map(after), 1e-5);
    }
    let mean = model.get::<f32>("AdamW.groups.members[0].mean").unwrap().to_vec().unwrap();
    assert_close("a weight that is listed twice", &mean, &[1.0 - 0.9_f32.powi(4)], 1e-5);
}

#[model]
mod average {
    use tensorweld::{optim::WeightAverage, prelude::*};

    #[init]
    fn init() -> (Param, WeightAverage) {
        let weight = Param::new(Tensor::ones(()));
        let average = WeightAverage::new([weight, weight]).decay(0.999);
        (weight.to_dtype(DType::BF16), average)
    }

    #[train]
    fn update(weight: &Param, average: &WeightAverage, value: Tensor![f32]) -> Tensor {
        weight.set(value);
        average.update();
        average.averages[0].1.get()
    }

    #[train]
    fn swap(weight: &Param, average: &WeightAverage) -> Tensor {
        average.swap();
        weight.get().to_dtype(DType::F32)
    }
}

fn average_of_bf16_weights(backend: Backend) {
    let mut model = backend.build(average::Model::builder());
    model.update(1.0).unwrap();
    for step in 1..=30 {
        let wanted = 1.25 - 0.25 * 0.999_f32.powi(step);
        assert_close(
            "the average",
            &model.update(1.25).unwrap().to_vec().unwrap(),
            &[wanted],
            1e-6,
        );
        assert_close("swapped in", &model.swap().unwrap().to_vec().unwrap(), &[wanted], 4e-3);
        assert_eq!(model.swap().unwrap().item().unwrap(), 1.25);
    }
}

macro_rules! networks {
    ($($name:ident { $first:ident, $second:ident })*) => {$(
        #[model]
        mod $name {
            use tensorweld::optim::{Accumulator, AdamW, Sgd, WeightAverage};
            use tensorweld::{nn::Linear, prelude::*};

            struct Net {
                $first: Linear,
                $second: Linear,
            }

            struct Others {
                twins: [Sgd; 2],
                sums: Accumulator,
                average: WeightAverage,
            }

            #[init]
            fn init() -> (Net, AdamW, Others) {
                let net = Net { a: Linear::new(2, 2), b: Linear::new(2, 2) };
                let adam = AdamW::new(net.$first.params()).group(net.$second.params());
                let twins = [0.5, 0.9].map(|momentum| Sgd::new(net.params()).momentum(momentum));
                let (sums, average) = (Accumulator::new(net.params()), WeightAverage::new(net.params()));
                (net, adam, Others { twins, sums, average })
            }

            #[train]
            fn learn(net: &Net, adam: &AdamW, others: &Others, x: Tensor![f32; 2, 2]) -> Tensor {
                let loss = net.b.forward(net.a.forward(x * 3.0).tanh()).mse_loss(x);
                let grads = loss.backward();
                adam.step(others.sums.take(), 0.01);
                others.twins.iter().for_each(|sgd| sgd.step(grads.clone(), 0.01));
                others.sums.add(grads);
                others.average.update();
                others.average.swap();
                loss
            }
        }
    )*};
}

networks!(before { a, b } reordered { b, a });

const X: [f32; 4] = [0.1, 0.2, -0.3, 0.4];

/// The losses of the next steps.
macro_rules! losses {
    ($model:expr) => {
        [(); 5].map(|()| $model.learn(X).unwrap().item().unwrap())
    };
}

#[test]
fn state_follows_its_parameters_when_fields_move() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("state");
    let mut first = before::Model::new(&Device::cpu()).unwrap();
    let _ = losses!(first);
    first.save_state(&path).unwrap();
    let mut second = reordered::Model::new(&Device::cpu()).unwrap();
    second.load_state(&path).unwrap();
    assert_close("the losses", &losses!(second), &losses!(first), 1e-6);
}

/// Each file was saved by the release that brought its format, which then went on to these losses.
#[test]
fn optimizers_of_every_format_resume() {
    let wanted = [0.0076492755, 0.0071951956, 0.007022244, 0.006966568, 0.006905322];
    let files: [&[u8]; 2] =
        [include_bytes!("optimizers-1.safetensors"), include_bytes!("optimizers-2.safetensors")];
    for bytes in files {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("state");
        std::fs::write(&path, bytes).unwrap();
        let mut model = before::Model::new(&Device::cpu()).unwrap();
        model.learn(X).unwrap();
        model.load_state(&path).unwrap();
        assert_close("the losses", &losses!(model), &wanted, 1e-5);
    }
}

macro_rules! zipped {
    ($($name:ident { $first:ident, $second:ident })*) => {$(
        #[model]
        mod $name {
            use tensorweld::prelude::*;

            struct Net {
                $first: Param,
                $second: Param,
            }

            struct Totals(Vec<Buffer>);

            #[init]
            fn init() -> (Net, Totals) {
                let net = Net { a: Param::new(Tensor::ones(2)), b: Param::new(Tensor::zeros(2)) };
                let totals = net.params().iter().map(|param| Buffer::new(param.get())).collect();
                (net, Totals(totals))
            }

            #[train]
            fn add(net: &Net, totals: &Totals) {
                for (param, total) in net.params().iter().zip(&totals.0) {
                    total.set(total.get() + param.get());
                }
            }
        }
    )*};
}

zipped!(zipped_before { a, b } zipped_reordered { b, a });

#[test]
fn state_that_cannot_follow_its_parameters_is_refused() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("state");
    let mut first = zipped_before::Model::new(&Device::cpu()).unwrap();
    first.save_state(&path).unwrap();
    first.load_state(&path).unwrap();
    let mut second = zipped_reordered::Model::new(&Device::cpu()).unwrap();
    second.load(&path).unwrap();
    let error = second.load_state(&path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint);
    assert!(error.to_string().contains("`b` now comes where `a` did"), "{error}");
}
