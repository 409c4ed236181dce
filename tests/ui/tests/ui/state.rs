#[tensorweld::model]
mod starved {
    use tensorweld::{nn::Linear, optim::AdamW, prelude::*};

    struct Net {
        used: Linear,
        forgotten: Linear,
    }

    #[init]
    fn init() -> (Net, AdamW) {
        let net = Net { used: Linear::new(4, 1), forgotten: Linear::without_bias(4, 1) };
        let optimizer = AdamW::new(net.params());
        (net, optimizer)
    }

    #[train]
    fn learn(net: &Net, optimizer: &AdamW, x: Tensor![f32; 4]) {
        let loss = net.used.forward(x) + net.forgotten.forward(x).detach();
        optimizer.step(loss.backward(), 1e-3);
    }
}

#[tensorweld::model]
mod misused {
    use tensorweld::prelude::*;

    struct Net {
        count: Buffer,
        table: Tensor,
    }

    #[init]
    fn init() -> Net {
        let nameless = Param::new(Tensor::ones(3));
        Net { count: Buffer::new(Tensor::zeros(3)), table: nameless.get() }
    }

    #[train]
    fn run(net: &Net, x: Tensor![f32; 4]) {
        net.count.set(x);
        net.count.set(Tensor::arange(3));
        let _ = net.table + 1.0;
        let _ = checkpoint(x, |x| net.count.set(x.narrow(0, 0, 3)));
        let _ = Param::new(x);
    }
}

#[tensorweld::model]
mod twice {
    use tensorweld::{optim::Sgd, prelude::*};

    #[init]
    fn init() -> (Param, Sgd) {
        let weight = Param::new(Tensor::ones(3));
        (weight, Sgd::new([weight]).group([weight]))
    }

    #[forward]
    fn run() {}
}

#[tensorweld::model]
mod quantised {
    use tensorweld::{nn::Linear, prelude::*};

    #[init]
    fn init() -> Linear {
        let net = Linear::new(40, 2);
        net.quantize(Quantization::Int4);
        net.quantize(Quantization::Int8);
        net
    }

    #[train]
    fn run(net: &Linear) {
        net.weight.set(net.weight.get() * 0.5);
    }
}

fn main() {}
