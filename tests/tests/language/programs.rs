//! Short programs of different kinds, each of which must learn its task.

use tensorweld::{Device, model};

/// A generator learns a normal distribution with mean 3 and deviation 0.5 from a critic.
#[model]
mod gan {
    use tensorweld::{nn::Linear, optim::Adam, prelude::*};

    struct Nets {
        generator: Linear,
        critic: [Linear; 2],
    }

    struct Optimizers {
        generator: Adam,
        critic: Adam,
    }

    #[init]
    fn init() -> (Nets, Optimizers) {
        let nets =
            Nets { generator: Linear::new(1, 1), critic: [Linear::new(1, 16), Linear::new(16, 1)] };
        let adam = |params| Adam::new(params).betas(0.5, 0.99);
        let (generator, critic) = (adam(nets.generator.params()), adam(nets.critic.params()));
        (nets, Optimizers { generator, critic })
    }

    #[train]
    fn learn(nets: &Nets, optimizers: &Optimizers, lr: Tensor![f32]) {
        let judged = |x: Tensor, label: f64| {
            let logits = nets.critic[1].forward(nets.critic[0].forward(x - 3.0).tanh());
            logits.binary_cross_entropy_with_logits(Tensor::full((64, 1), label))
        };
        let (real, fake) =
            (Tensor::randn((64, 1)) * 0.5 + 3.0, nets.generator.forward(Tensor::randn((64, 1))));
        optimizers
            .critic
            .step((judged(real, 1.0) + judged(fake.detach(), 0.0)).backward(), lr * 4.0);
        optimizers.generator.step(judged(fake, 1.0).backward(), lr);
    }

    #[forward]
    fn moments(nets: &Nets) -> (Tensor, Tensor) {
        let samples = nets.generator.forward(Tensor::randn((4096, 1)));
        (samples.mean_all(), samples.std(0, 1))
    }
}

#[test]
fn a_gan_learns_a_distribution() -> tensorweld::Result<()> {
    let mut model = gan::Model::new(&Device::cpu())?;
    (0..1500).try_for_each(|step| model.learn(1e-2 * (1.0 - step as f32 / 1500.0)))?;
    let (mean, deviation) = model.moments()?;
    let (mean, deviation) = (mean.item()?, deviation.item()?);
    assert!((mean - 3.0).abs() < 0.15 && (deviation - 0.5).abs() < 0.15, "{mean} and {deviation}");
    Ok(())
}

/// Solves `u'' + u = 0` with `u(0) = 0` and `u'(0) = 1`, from the equation alone.
#[model]
mod oscillator {
    use tensorweld::{nn::Linear, optim::Adam, prelude::*};

    type Net = [Linear; 2];

    #[init]
    fn init() -> (Net, Adam) {
        let net = [Linear::new(1, 16), Linear::new(16, 1)];
        let optimizer = Adam::new(net.params());
        (net, optimizer)
    }

    /// The form meets the initial conditions whatever the network does.
    fn solution(net: &Net, t: Tensor) -> Tensor {
        t + t.square() * net[1].forward(net[0].forward(t).tanh())
    }

    #[train]
    fn learn(net: &Net, optimizer: &Adam) {
        let t = Tensor::linspace(0.0, 3.0, 32).unsqueeze(1);
        let u = solution(net, t);
        let acceleration = grad(grad(u.sum_all(), t).sum_all(), t);
        optimizer.step((acceleration + u).square().mean_all().backward(), 1e-2);
    }

    #[forward]
    fn at(net: &Net, t: Tensor![f32; 1, 1]) -> Tensor {
        solution(net, t)
    }
}

#[test]
fn second_derivatives_solve_a_differential_equation() -> tensorweld::Result<()> {
    let mut model = oscillator::Model::new(&Device::cpu())?;
    (0..1000).try_for_each(|_| model.learn())?;
    for t in [0.5_f32, 1.5, 2.2, 3.0] {
        let u = model.at(t)?.item()?;
        assert!((u - t.sin()).abs() < 0.02, "u({t}) is {u}");
    }
    Ok(())
}

/// Two sequence models learn to repeat the latest token that is not zero.
#[model]
mod memory {
    use tensorweld::nn::{CausalConv1d, Embedding, Layer, Linear, Lstm, RmsNorm};
    use tensorweld::{optim::AdamW, prelude::*};

    const B: Dim = Dim::up_to(8);
    const T: Dim = Dim::up_to(4096);
    const WIDTH: usize = 8;

    struct GatedLinearAttention {
        conv: CausalConv1d,
        mix: Linear,
        norm: RmsNorm,
    }

    impl Layer for GatedLinearAttention {
        fn forward(&self, x: Tensor) -> Tensor {
            let parts =
                self.mix.forward(x + self.conv.forward(x).silu()).transpose(0, 1).chunk(4, -1);
            let empty = Tensor::zeros((x.size(0), WIDTH, WIDTH));
            let (_, read) = scan(
                empty,
                [0, 1, 2, 3].map(|at| parts[at].unsqueeze(-1)),
                |held, [q, k, v, gate]| {
                    let held = held.lerp(k * v.t(), gate.sigmoid());
                    (held, (q * held).sum(1))
                },
            );
            self.norm.forward(read.transpose(0, 1))
        }
    }

    type Nets = [Vec<Box<dyn Layer>>; 2];

    #[init]
    fn init() -> (Nets, AdamW) {
        let (conv, mix) = (CausalConv1d::new(WIDTH, 3), Linear::new(WIDTH, 4 * WIDTH));
        let attention = GatedLinearAttention { conv, mix, norm: RmsNorm::new(WIDTH) };
        let cores: [Box<dyn Layer>; 2] = [Box::new(Lstm::new(WIDTH, WIDTH)), Box::new(attention)];
        let nets: Nets = cores.map(|core| -> Vec<Box<dyn Layer>> {
            vec![Box::new(Embedding::new(4, WIDTH)), core, Box::new(Linear::new(WIDTH, 4))]
        });
        let optimizer = AdamW::new(nets.params());
        (nets, optimizer)
    }

    /// Gives each network's share of right answers, from before the step.
    #[train]
    fn learn(
        nets: &Nets,
        optimizer: &AdamW,
        ids: Tensor![i64; B, T],
        labels: Tensor![i64; B, T],
    ) -> Tensor {
        let logits: Vec<Tensor> = nets.iter().map(|net| net.forward(ids).flatten(0, 1)).collect();
        let labels = labels.flatten(0, 1);
        let loss: Tensor = logits.iter().map(|logits| logits.cross_entropy(labels)).sum();
        optimizer.step(loss.backward().clip_norm(1.0), 2e-2);
        Tensor::stack(logits, 0).argmax(-1).eq(labels).mean(1)
    }
}

#[test]
fn recurrent_models_learn_at_one_length_and_work_at_any() -> tensorweld::Result<()> {
    let (mut model, mut rng) = (memory::Model::new(&Device::cpu())?, fastrand::Rng::with_seed(1));
    let mut learn = |batch: usize, length: usize| {
        let ids: Vec<i64> = (0..batch * length).map(|_| rng.i64(-3..4).max(0)).collect();
        let latest = |held: &mut i64, &id: &i64| {
            *held = if id > 0 { id } else { *held };
            Some(*held)
        };
        let labels: Vec<i64> =
            ids.chunks(length).flat_map(|row| row.iter().scan(0, latest)).collect();
        model.learn((&ids, [batch, length]), &labels)?.to_vec()
    };
    (0..150).try_for_each(|step| learn(8, 9 + step % 8).map(drop))?;
    let shares = learn(1, 4096)?;
    assert!(shares.iter().all(|&share| share > 0.97), "{shares:?}");
    Ok(())
}

/// Tells a horizontal line from a vertical one, in noise.
#[model]
mod lines {
    use tensorweld::nn::{Activation, BatchNorm, Conv2d, ConvOptions, Layer, Linear, Pool2d};
    use tensorweld::{optim::Sgd, prelude::*};

    const B: Dim = Dim::up_to(200);

    type Net = Vec<Box<dyn Layer>>;

    #[init]
    fn init() -> (Net, Sgd) {
        let net: Net = vec![
            Box::new(Conv2d::new(
                1,
                4,
                3,
                ConvOptions { padding: 1, bias: false, ..Default::default() },
            )),
            Box::new(BatchNorm::new(4)),
            Box::new(Activation::Relu),
            Box::new(Pool2d::Max(2)),
            Box::new(Pool2d::Global),
            Box::new(Linear::new(4, 2)),
        ];
        let optimizer = Sgd::new(net.params()).nesterov(0.9);
        (net, optimizer)
    }

    fn images(labels: Tensor) -> Tensor {
        let line = Tensor::randint(0, 6, (labels.size(0), 1, 1, 1))
            .eq(Tensor::arange(6))
            .expand((-1, 1, 6, 6));
        labels.eq(1).reshape((-1, 1, 1, 1)).where_cond(line, line.t()) * 5.0
            + Tensor::randn(line.shape())
            + 7.0
    }

    #[train]
    fn learn(net: &Net, optimizer: &Sgd, labels: Tensor![i64; B]) {
        optimizer.step(net.forward(images(labels)).cross_entropy(labels).backward(), 0.1);
    }

    #[forward]
    fn accuracy(net: &Net, labels: Tensor![i64; B]) -> Tensor {
        net.forward(images(labels)).argmax(1).eq(labels).mean_all()
    }
}

#[test]
fn a_cnn_with_batch_norm_classifies() -> tensorweld::Result<()> {
    let mut model = lines::Model::new(&Device::cpu())?;
    let labels: Vec<i64> = (0..200).map(|at| at % 2).collect();
    (0..150).try_for_each(|_| model.learn(&labels[..16]))?;
    // With one class in the batch, only the running statistics give the right answers.
    for labels in [labels, vec![1; 200]] {
        let accuracy = model.accuracy(labels)?.item()?;
        assert!(accuracy > 0.95, "{accuracy}");
    }
    Ok(())
}
