//! `MixtureOfExperts` against transformers' blocks.

use tensorweld::model;
use tensorweld_tests::{Backend, on_each_device};

on_each_device!(blocks_of_experts);

pub const NAMES: &[&str] = &["experts_mixtral", "experts_granite", "experts_qwen2"];

#[model]
mod blocks {
    use tensorweld::nn::{Linear, MixtureOfExperts};
    use tensorweld::prelude::*;

    struct Blocks {
        mixtral: MixtureOfExperts,
        granite: MixtureOfExperts,
        qwen2: Qwen2,
    }

    /// Its shared expert has a gate of its own, so it lies outside the layer.
    struct Qwen2 {
        routed: MixtureOfExperts,
        up: Linear,
        down: Linear,
        gate: Linear,
    }

    #[init]
    fn init() -> Blocks {
        let layer = || MixtureOfExperts::new(8, 5, 6, 2);
        let [up, down, gate] = [(8, 14), (7, 8), (8, 1)].map(|(m, n)| Linear::without_bias(m, n));
        let mut qwen2 = Qwen2 { routed: layer(), up, down, gate };
        qwen2.routed.normalizes = false;
        Blocks { mixtral: layer(), granite: layer().with_shared(7), qwen2 }
    }

    fn gradients(product: Tensor, x: Tensor, weights: Vec<Param>) -> Tensor {
        let wrt: Vec<Tensor> = [x].into_iter().chain(weights.into_iter().map(Param::get)).collect();
        Tensor::cat(grad(product.sum_all(), wrt).iter().map(|part| part.reshape(-1)), 0)
    }

    #[forward]
    fn mixtral(
        blocks: &Blocks,
        x: Tensor![f32; 2, 9, 8],
        cotangent: Tensor![f32; 145],
    ) -> (Tensor, Tensor) {
        let own = &blocks.mixtral;
        let y = Tensor::cat([own.forward(x).reshape(-1), own.balancing_loss(x).reshape(1)], 0);
        (y, gradients(y * cotangent, x, own.params()))
    }

    #[forward]
    fn granite(
        blocks: &Blocks,
        x: Tensor![f32; 2, 9, 8],
        cotangent: Tensor![f32; 2, 9, 8],
    ) -> (Tensor, Tensor) {
        let y = blocks.granite.forward(x);
        (y, gradients(y * cotangent, x, blocks.granite.params()))
    }

    #[forward]
    fn qwen2(
        blocks: &Blocks,
        x: Tensor![f32; 2, 9, 8],
        cotangent: Tensor![f32; 2, 9, 8],
    ) -> (Tensor, Tensor) {
        let own = &blocks.qwen2;
        let halves = own.up.forward(x).chunk(2, -1);
        let shared = own.down.forward(halves[0].silu() * halves[1]);
        let y = own.routed.forward(x) + own.gate.forward(x).sigmoid() * shared;
        (y, gradients(y * cotangent, x, own.params()))
    }
}

fn blocks_of_experts(backend: Backend) {
    let mut model = backend.build(blocks::Model::builder());
    let routed = [("r", "gate.weight"), ("u", "experts.gate_up_proj"), ("d", "experts.down_proj")];
    let shared =
        [("s", "granite.shared_experts.gate_up_proj"), ("t", "granite.shared_experts.down_proj")];
    let gated = [("s", "qwen2.up.weight"), ("t", "qwen2.down.weight"), ("g", "qwen2.gate.weight")];
    for (layer, others, case) in [
        ("mixtral", &[][..], case!(experts_mixtral)),
        ("granite", &shared, case!(experts_granite)),
        ("qwen2.routed", &gated, case!(experts_qwen2)),
    ] {
        for (input, name) in routed {
            model.set::<f32>(&format!("{layer}.{name}"), case.input::<f32>(input)).unwrap();
        }
        for (input, name) in others {
            model.set::<f32>(name, case.input::<f32>(input)).unwrap();
        }
        let x = case.input::<f32>("x");
        let (result, gradients) = match layer {
            "mixtral" => model.mixtral(x, case.cotangent(&[145])),
            "granite" => model.granite(x, case.cotangent(&[2, 9, 8])),
            _ => model.qwen2(x, case.cotangent(&[2, 9, 8])),
        }
        .unwrap();
        case.check_result(&result).unwrap();
        case.check_gradients(&gradients.to_vec().unwrap()).unwrap();
    }
}
