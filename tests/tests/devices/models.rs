//! The models that these tests share, and data for them.

use std::collections::BTreeMap;

use tensorweld::{Instance, model};

pub const INPUTS: usize = 12;
pub const CLASSES: i64 = 5;

#[model]
pub mod mlp {
    use tensorweld::{nn::Linear, optim::AdamW, prelude::*};

    const B: Dim = Dim::up_to(30_000);

    struct Net {
        hidden: Linear,
        out: Linear,
    }

    #[init]
    fn init() -> (Net, AdamW) {
        let net = Net { hidden: Linear::new(12, 40), out: Linear::new(40, 5) };
        let optimizer = AdamW::new(net.params());
        (net, optimizer)
    }

    #[forward]
    fn logits(net: &Net, x: Tensor![f32; B, 12]) -> Tensor {
        net.out.forward(net.hidden.forward(x).gelu())
    }

    #[train]
    fn learn(
        net: &Net,
        optimizer: &AdamW,
        x: Tensor![f32; B, 12],
        y: Tensor![i64; B],
        lr: Tensor![f32],
    ) -> Tensor {
        let loss = net.out.forward(net.hidden.forward(x).gelu().dropout(0.25)).cross_entropy(y);
        optimizer.step(loss.backward().clip_norm(1.0), lr);
        loss
    }

    /// The dropped values, and the gradient of their sum.
    #[train]
    fn thin(x: Tensor![f32; B, 12]) -> (Tensor, Tensor) {
        let dropped = x.dropout(0.5);
        (dropped, grad(dropped.sum_all(), x))
    }

    #[forward]
    fn double(x: Tensor![f32; B, 12]) -> Tensor {
        x * 2.0
    }
}

macro_rules! gpt {
    ($name:ident, $precision:ident) => {
        #[model(precision = $precision)]
        pub mod $name {
            use tensorweld::models::gpt::{Config, Gpt};
            use tensorweld::{optim::AdamW, prelude::*};

            const B: Dim = Dim::up_to(8);
            const T: Dim = Dim::up_to(48);

            #[init]
            fn init() -> (Gpt, AdamW) {
                let gpt = Gpt::new(Config {
                    vocab: 37,
                    context: 48,
                    layers: 1,
                    heads: 2,
                    width: 64,
                    dropout: 0.1,
                });
                let optimizer = AdamW::new(gpt.params());
                (gpt, optimizer)
            }

            #[train]
            fn learn(
                gpt: &Gpt,
                optimizer: &AdamW,
        ids: Tensor![i64; B, T],
        targets: Tensor![i64; B, T],
                lr: Tensor![f32],
            ) -> Tensor {
                let loss = gpt.loss(ids, targets);
                optimizer.step(loss.backward().clip_norm(1.0), lr);
                loss
            }
        }
    };
}

gpt!(gpt_f32, f32);
gpt!(gpt_bf16, bf16);

/// Rows that a network can learn to classify, and their labels.
pub fn examples(rows: usize) -> (Vec<f32>, Vec<i64>) {
    let mut random = fastrand::Rng::with_seed(rows as u64);
    let labels: Vec<i64> = (0..rows).map(|_| random.i64(0..CLASSES)).collect();
    let feature = |i| f32::from(labels[i / INPUTS] as usize == i % INPUTS) + random.f32() * 0.3;
    ((0..rows * INPUTS).map(feature).collect(), labels)
}

/// Every floating-point tensor of the weights and other state.
pub fn snapshot<M>(model: &mut Instance<M>) -> BTreeMap<String, Vec<f32>> {
    let names: Vec<String> =
        model.names().filter(|name| !name.ends_with("steps")).map(str::to_owned).collect();
    let read = |name: String| (name.clone(), model.get::<f32>(&name).unwrap().to_vec().unwrap());
    names.into_iter().map(read).collect()
}

#[track_caller]
pub fn assert_mentions(error: tensorweld::Error, kind: tensorweld::ErrorKind, parts: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "`{part}` is not in: {error}");
    }
}
