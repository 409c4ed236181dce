//! Layers of linear attention against transformers', which `tests/cases/mixers.py` recorded.

use safetensors::SafeTensors;
use tensorweld::model;
use tensorweld_tests::{Backend, assert_close, on_each_device};

use crate::case::Stored;

on_each_device!(layers_match_transformers);

#[model]
mod mixers {
    use tensorweld::nn::{GatedDeltaNet, Mamba2};
    use tensorweld::prelude::*;

    const T: Dim = Dim::up_to(70);

    struct Layers {
        mamba: Mamba2,
        delta: GatedDeltaNet,
        states: Vec<(Buffer, Buffer)>,
    }

    #[init]
    fn init() -> Layers {
        let (mamba, delta) = (Mamba2::new(8, 4, 4, 8, 2), GatedDeltaNet::new(8, 4, 4, 8, 2));
        let kept =
            |(recent, matrices): (Tensor, Tensor)| (Buffer::new(recent), Buffer::new(matrices));
        Layers { states: vec![kept(mamba.blank(2)), kept(delta.blank(2))], mamba, delta }
    }

    /// Each has a row for each layer.
    #[forward]
    fn learn(
        net: &Layers,
        x: Tensor![f32; 2, 2, 70, 8],
        cot: Tensor![f32; 2, 2, 70, 8],
    ) -> (Tensor, Tensor) {
        let (mamba, delta, inputs) = (&net.mamba, &net.delta, [x.select(0, 0), x.select(0, 1)]);
        let out = Tensor::stack([mamba.forward(inputs[0]), delta.forward(inputs[1])], 0);
        let sources = [
            inputs[0],
            mamba.A_log.get(),
            mamba.dt_bias.get(),
            mamba.conv1d.weight.get(),
            inputs[1],
            delta.A_log.get(),
            delta.dt_bias.get(),
            delta.conv1d.weight.get(),
        ];
        (out, Tensor::cat(grad((out * cot).sum_all(), sources).map(|own| own.reshape(-1)), 0))
    }

    fn resume(net: &Layers, x: Tensor) -> Tensor {
        let state = |layer: usize| (net.states[layer].0.get(), net.states[layer].1.get());
        let results = [
            net.mamba.resume(x.select(0, 0), state(0)),
            net.delta.resume(x.select(0, 1), state(1)),
        ];
        for (kept, (_, last)) in net.states.iter().zip(results) {
            kept.0.set(last.0);
            kept.1.set(last.1);
        }
        Tensor::stack(results.map(|own| own.0), 0)
    }

    #[forward]
    fn prefill(net: &Layers, x: Tensor![f32; 2, 2, T, 8]) -> Tensor {
        resume(net, x)
    }

    #[forward]
    fn decode(net: &Layers, x: Tensor![f32; 2, 2, 1, 8]) -> Tensor {
        resume(net, x)
    }
}

fn layers_match_transformers(backend: Backend) {
    let file = SafeTensors::deserialize(include_bytes!("../../cases/mixers.safetensors")).unwrap();
    let read = |name: &str| {
        Vec::from_iter(file.tensor(name).unwrap().data().chunks(4).map(f32::decode_one))
    };
    let recorded = ["x", "cot", "out", "gradients"];
    let [x, cot, out, gradients] = recorded
        .map(|name| [read(&format!("mamba.{name}")), read(&format!("delta.{name}"))].concat());
    let mut model = backend.build(mixers::Model::builder());
    for name in file.names().into_iter().filter(|name| !recorded.contains(&&name[6..])) {
        model.set::<f32>(name, read(name)).unwrap();
    }
    let (result, flows) = model.learn(&x, cot).unwrap();
    assert_close("the results", &result.to_vec().unwrap(), &out, 2e-5);
    assert_close("the gradients", &flows.to_vec().unwrap(), &gradients, 1e-4);

    // The second prompt is shorter than the convolution's reach.
    for positions in [0..65, 65..66, 66..68, 68..69, 69..70] {
        let cut = |all: &[f32]| {
            Vec::from_iter(
                all.chunks(70 * 8)
                    .flat_map(|own| own[positions.start * 8..positions.end * 8].to_vec()),
            )
        };
        let result =
            if positions.len() == 1 { model.decode(cut(&x)) } else { model.prefill(cut(&x)) };
        assert_close(
            &format!("{positions:?}"),
            &result.unwrap().to_vec().unwrap(),
            &cut(&out),
            2e-5,
        );
    }
}
