//! Tensors outside a model.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorweld::nn::{Conv2d, Conv3d, ConvOptions, Embedding, GatedDeltaNet, Layer, Linear, Lstm};
use tensorweld::nn::{MixtureOfExperts, MultiheadAttention};
use tensorweld::optim::{Accumulator, AdamW};
use tensorweld::{Device, eager, model, prelude::*};

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32], tolerance: f32) {
    assert_eq!(got.len(), wanted.len());
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * b.abs().max(1.0);
    assert!(got.iter().zip(wanted).all(is_close), "{got:?} is not {wanted:?}");
}

#[track_caller]
fn assert_panics<T>(part: &str, mistake: impl FnOnce() -> T) {
    let cause = catch_unwind(AssertUnwindSafe(mistake)).map(drop).expect_err(part);
    let text = cause.downcast_ref::<String>().map(String::as_str);
    let text = text.or(cause.downcast_ref::<&str>().copied()).unwrap();
    assert!(text.contains(part), "`{part}` is not in: {text}");
}

#[test]
fn a_cubic_window_counts_what_it_covers() {
    let options = ConvOptions { stride: 2, padding: 1, bias: false, ..Default::default() };
    let layer = Conv3d::new(2, 1, 3, options);
    layer.weight.set(Tensor::ones([1, 2, 3, 3, 3]));
    let covered = layer.forward(Tensor::ones([1, 2, 4, 4, 4])).to_vec::<f32>();
    assert_eq!(covered, [16.0, 24.0, 24.0, 36.0, 24.0, 36.0, 36.0, 54.0]);
}

#[test]
fn a_layer_has_values_and_gradients() {
    let layer = Linear::new(2, 2);
    layer.weight.set(Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0], (2, 2)));
    layer.bias.unwrap().set(Tensor::from_values([0.5, -0.5]));
    let x = Tensor::from_slice(&[1.0_f32, -1.0], (1, 2));
    let y = layer.forward(x);
    assert_eq!(format!("{y:?}"), "f32 [1, 2] = [-0.5, -1.5]");
    let loss = y.square().sum_all();
    assert_eq!(loss.item::<f64>(), 2.5);
    assert_eq!(loss.backward().get(layer.weight).unwrap().to_vec::<f32>(), [-1.0, 1.0, -3.0, 3.0]);
    assert_eq!(grad(loss, x).to_vec::<f32>(), [-10.0, -14.0]);
}

#[test]
fn elements_keep_their_types() {
    let large = [i64::MAX, -(1 << 60) - 1];
    assert_eq!(Tensor::from_slice(&large, 2).to_vec::<i64>(), large);
    let bytes = Tensor::from_slice(&[0_u8, 255], 2);
    assert_eq!((bytes.dtype(), (bytes + 1).to_vec::<u8>()), (DType::U8, vec![1, 0]));
    assert_eq!(format!("{:?}", bytes.gt(0)), "bool [2] = [false, true]");
    assert_eq!(Tensor::from_slice(&[true], ()).tap("ignored").item::<f32>(), 1.0);
    assert_eq!(Tensor::from_slice::<f32>(&[], (0, 3)).sum(0).to_vec::<f32>(), [0.0; 3]);
    assert!(format!("{:?}", Tensor::arange(1000)).ends_with("30, 31, ..]"));
}

#[test]
fn a_mistake_panics_and_the_thread_goes_on() {
    const B: Dim = Dim::up_to(4);
    let (layer, x) = (Linear::new(4, 3), Tensor::ones((2, 4)));
    let before = layer.forward(x).to_vec::<f32>();
    assert_panics("999", || layer.forward(Tensor::ones((2, 999))));
    assert_panics("do not broadcast: 4 is not 3\nhelp: axes", || x + Tensor::ones(3));
    assert_panics("label 4 is out of range 0..4", || x.cross_entropy(Tensor::from_values([0, 4])));
    assert_panics("3 elements were given with the shape [2, 2]", || {
        Tensor::from_slice(&[1, 2, 3], (2, 2))
    });
    assert_panics("item: needs exactly one element", || x.item::<f32>());
    assert_panics("has no value outside a model", || Tensor::zeros((B, 4)));
    assert_panics("has no value outside a model", || x * B);
    assert_panics("at most 268435456", || Tensor::ones((1 << 20, 1 << 20)).sum_all().item::<f32>());
    assert_panics("has no values", || {
        scan(x, x, |sum, row| (sum + row.sum_all().item::<f64>(), ()))
    });
    let table = Embedding::new(2, 3);
    let look_up =
        |ids: [i64; 2]| scan((), Tensor::from_values(ids), |(), id| ((), table.forward(id)));
    assert_panics("2 is out of range 0..2", || look_up([1, 2]));

    look_up([1, 0]);
    layer.weight.set(layer.weight.get());
    assert_eq!(layer.forward(x).to_vec::<f32>(), before);
}

#[test]
fn what_is_gone_or_of_another_thread_is_refused() {
    let make = || (Tensor::ones(2), Param::new(Tensor::ones(2)));
    let (tensor, param) = std::thread::spawn(make).join().unwrap();
    let (own, _) = make();
    assert_panics("another thread", || tensor + 1);
    assert_panics("another thread", || param.get());

    let (inner, kept) = eager::scope(|| (own * 2.0, Buffer::new(eager::scope(|| own) * 3.0)));
    let later = Vec::from_iter((0..9).map(|step| own + step));
    assert_panics("a `scope` that has ended", || inner.to_vec::<f32>());
    assert_eq!((kept.get() + later[8]).to_vec::<f32>(), [12.0; 2]);
}

#[model]
mod normed {
    use tensorweld::nn::{BatchNorm, Linear};
    use tensorweld::{optim::Sgd, prelude::*};

    pub struct Net {
        pub linear: Linear,
        pub norm: BatchNorm,
    }

    #[init]
    pub fn init() -> (Net, Sgd) {
        let net = Net { linear: Linear::new(3, 2), norm: BatchNorm::new(2) };
        let sgd = Sgd::new(net.params()).momentum(0.9);
        (net, sgd)
    }

    #[forward]
    pub fn logits(net: &Net, x: Tensor![f32; 4, 3]) -> Tensor {
        net.norm.forward(net.linear.forward(x))
    }

    #[train]
    pub fn learn(net: &Net, sgd: &Sgd, x: Tensor![f32; 4, 3], y: Tensor![i64; 4]) -> Tensor {
        let loss = logits(net, x).cross_entropy(y);
        sgd.step(loss.backward(), 0.1);
        loss
    }
}

#[test]
fn training_follows_the_compiled_model() {
    let (values, labels) = (Vec::from_iter((0..12).map(|at| (at as f32).sin())), [0_i64, 1, 1, 0]);
    let mut model = normed::Model::builder().seed(5).build(&Device::cpu()).unwrap();
    eager::seed(5);
    let (net, sgd) = normed::init();
    let (x, y) = (Tensor::from_slice(&values, (4, 3)), Tensor::from_values(labels));
    eager::set_training(true);
    for step in 0..8 {
        let learn = || normed::learn(&net, &sgd, x, y).item::<f32>();
        let loss = if step % 3 == 0 { learn() } else { eager::scope(learn) };
        assert_close(&[loss], &model.learn(&values, labels).unwrap().to_vec().unwrap(), 1e-5);
    }
    eager::set_training(false);
    let wanted = model.logits(&values).unwrap().to_vec().unwrap();
    assert_close(&normed::logits(&net, x).to_vec(), &wanted, 1e-5);
    assert_eq!(net.norm.num_batches_tracked.get().item::<i64>(), 8);
}

#[test]
fn random_numbers_are_fresh_and_repeat_with_their_seed() {
    let draw = || Tensor::ones(64).dropout(0.5).to_vec::<f32>();
    assert_eq!(draw(), [1.0; 64]);
    eager::set_training(true);
    let [first, again, other] = [1, 1, 2].map(|seed| {
        eager::seed(seed);
        [draw(), eager::scope(draw), draw()]
    });
    assert!(first[0] != first[1] && first[1] != first[2] && first[0].contains(&2.0));
    assert!(first == again && first != other);
}

/// Holds the gradient of each of `params` to the slope of the loss along it.
#[track_caller]
fn assert_slopes(params: Vec<Param>, output: impl Fn() -> Tensor) {
    let mix = Tensor::randn(output().shape());
    let loss = || (output() * mix).sum_all();
    let grads = loss().backward();
    for param in params {
        let (start, gradient) = (param.get(), grads.get(param).unwrap());
        let length = gradient.square().sum_all().sqrt().item::<f64>();
        let [above, below] = [1e-2, -1e-2].map(|step| {
            param.set(start + gradient * (step / length.max(1e-3)));
            loss().item::<f32>()
        });
        param.set(start);
        assert_close(&[(above - below) / 2e-2], &[length as f32], 2e-3);
    }
}

#[test]
fn heavy_layers_and_loops_have_gradients() {
    let x = Tensor::randn((2, 5, 4));
    let layers: [Box<dyn Layer>; 3] = [
        Box::new(Lstm::new(4, 3)),
        Box::new(MultiheadAttention::new(4, 2)),
        Box::new(MixtureOfExperts::new(4, 3, 2, 2)),
    ];
    for layer in &layers {
        assert_slopes(layer.params(), || checkpoint(x, |x| layer.forward(x)));
    }
    let conv = Conv2d::new(2, 3, 3, ConvOptions::default());
    assert_slopes(conv.params(), || conv.forward(x.unsqueeze(0)).avg_pool2d(2, 1, 0));
    let mixer = GatedDeltaNet::new(4, 1, 4, 4, 1);
    assert_slopes(mixer.params(), || mixer.forward(x));
}

#[test]
fn a_parameter_is_never_taken_for_a_constant() {
    let x = Tensor::randn((2, 5, 4));
    let [scale, power] = [0.5, 2.0].map(|value| Param::new(Tensor::full((), value)));
    assert_slopes(vec![scale, power], || {
        (x.matmul(x.t()) * scale.get()).softmax(-1).matmul((x.abs() + 1.0).pow(power.get()))
    });
}

#[test]
fn a_weight_without_a_gradient_sits_a_later_step_out() {
    let [used, rare] = [(); 2].map(|()| Param::new(Tensor::ones(1)));
    let (adam, sums) = (AdamW::new([used, rare]), Accumulator::new([used, rare]));
    let step = |loss: Tensor| {
        sums.add(loss.backward());
        adam.step(sums.take(), 0.1);
        [used, rare].map(|param| param.get().item::<f32>())
    };
    let first = step(used.get() + rare.get());
    let second = step(used.get());
    let third = step(rare.get());
    assert!(first[1] < 1.0 && second[0] < first[0] && second[1] == first[1]);
    assert!(third[0] == second[0] && third[1] < second[1]);
}

#[test]
fn a_spectrogram_that_cannot_be_taken_is_refused() {
    let x = Tensor::ones(8);
    assert_panics("1 to 8192 samples, not 0", || x.stft(0, 1, None, false));
    assert_panics("not 8193", || x.stft(8193, 1, None, false));
    assert_panics("stft", || x.stft(4, 0, None, false));
    assert_panics("stft", || x.stft(9, 1, None, false));
    assert_panics("too short to reflect 8", || x.stft(16, 1, None, true));
    assert_panics("the window is [8] but a frame has 4", || x.stft(4, 1, Some(x), false));
    assert_panics("needs floats", || Tensor::arange(8).stft(4, 1, None, false));
    assert_eq!(x.stft(4, 3, None, false).0.to_vec::<f32>()[..2], [4.0; 2]);
}
