//! The workload with gradients.

use burn::module::Module;
use burn::nn::Linear;
use burn::nn::loss::{MseLoss, Reduction};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::activation::gelu;
use burn::tensor::{DType, Device};

use crate::Step;
use crate::data::Data;

#[derive(Module, Debug)]
struct Head {
    first: Linear,
    second: Linear,
    out: Linear,
}

pub fn head(device: &Device) -> Step {
    let mut data = Data::new(&device.clone().autodiff(), DType::F32);
    let mut head = Some(Head {
        first: data.linear(768, &[256]),
        second: data.linear(256, &[256]),
        out: data.linear(256, &[1]),
    });
    let (x, y) = (data.input([64, 768]), data.input([64, 1]));
    let mut optimizer = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01).init();
    Box::new(move || {
        // Taken, and not cloned, so that the weights can be updated in place.
        let net = head.take().expect("each step puts it back");
        let hidden = gelu(net.second.forward(gelu(net.first.forward(x.clone()))));
        let loss = MseLoss::new().forward(net.out.forward(hidden), y.clone(), Reduction::Mean);
        let grads = GradientsParams::from_grads(loss.backward(), &net);
        head = Some(optimizer.step(3e-4, net, grads));
        loss.inner().unsqueeze()
    })
}
