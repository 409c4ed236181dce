//! The workloads without gradients. Projections of one input are one matrix.

use burn::nn::{LayerNorm, LayerNormConfig, RmsNorm};
use burn::tensor::activation::{gelu, silu, softmax};
use burn::tensor::module::{attention, embedding, linear};
use burn::tensor::{Bool, DType, Device, Tensor, s};

use crate::Step;
use crate::data::Data;

/// Takes queries, keys and values, and which keys are hidden.
type Attend = fn([Tensor<4>; 3], Option<Tensor<4, Bool>>) -> Tensor<4>;

pub fn fused([q, k, v]: [Tensor<4>; 3], hidden: Option<Tensor<4, Bool>>) -> Tensor<4> {
    attention(q, k, v, hidden, None, Default::default())
}

pub fn composed([q, k, v]: [Tensor<4>; 3], hidden: Option<Tensor<4, Bool>>) -> Tensor<4> {
    let scale = (q.dims()[3] as f32).sqrt().recip();
    let mut scores = q.matmul(k.transpose()) * scale;
    if let Some(hidden) = hidden {
        scores = scores.mask_fill(hidden, f32::NEG_INFINITY);
    }
    softmax(scores, 3).matmul(v)
}

/// MiniLM's shape.
pub fn encoder(device: &Device, dtype: DType, attend: Attend, batch: usize) -> Step {
    const LENGTH: usize = 128;
    let mut data = Data::new(device, dtype);
    let [tokens, positions, segments] =
        [30522, LENGTH, 2].map(|rows| data.normal([rows, 384], 0.02));
    let block = |_| {
        let attention = (data.linear(384, &[384; 3]), data.linear(384, &[384]));
        (attention, data.linear(384, &[1536]), data.linear(1536, &[384]))
    };
    let blocks = Vec::from_iter((0..6).map(block));
    let mut norm: LayerNorm = LayerNormConfig::new(384).with_epsilon(1e-5).init(device);
    (norm.gamma, norm.beta) = (data.filled(1.0, 384), Some(data.filled(0.0, 384)));
    let (ids, padding) = (data.ids([batch, LENGTH], 30522), data.padding([batch, LENGTH]));
    let places = (positions + segments.narrow(0, 0, 1)).unsqueeze::<3>();
    Box::new(move || {
        let embedded = embedding(tokens.clone(), ids.clone()) + places.clone();
        let mut x = norm.forward(embedded.reshape([batch * LENGTH, 384]));
        let hidden =
            padding.clone().reshape([batch, 1, 1, LENGTH]).expand([batch, 12, LENGTH, LENGTH]);
        for ((qkv, out), up, down) in &blocks {
            let heads = qkv.forward(x.clone()).reshape([batch, LENGTH, 36, 32]).swap_dims(1, 2);
            let parts = [0, 12, 24].map(|first| heads.clone().narrow(1, first, 12));
            let mixed = attend(parts, Some(hidden.clone())).swap_dims(1, 2);
            x = norm.forward(out.forward(mixed.reshape([batch * LENGTH, 384])) + x);
            x = norm.forward(down.forward(gelu(up.forward(x.clone()))) + x);
        }
        // The squares would overflow f16.
        let x = x.cast(DType::F32).reshape([batch, LENGTH, 384]);
        let skipped = padding.clone().reshape([batch, LENGTH, 1]).expand([batch, LENGTH, 384]);
        let pooled = x.mask_fill(skipped, 0.0).sum_dim(1).reshape([batch, 384]);
        pooled.clone() / pooled.square().sum_dim(1).sqrt()
    })
}

/// One token of SmolLM2-135M's shape, which is the next step's input. The position is known on the
/// host, where ours is a tensor.
pub fn decode(device: &Device, dtype: DType, attend: Attend) -> Step {
    const POSITION: usize = 512;
    let mut data = Data::new(device, dtype);
    let table = data.normal([49152, 576], 0.02);
    let block = |_| {
        let attention = (data.projection(576, &[576, 192, 192]), data.projection(576, &[576]));
        (attention, data.projection(576, &[1536; 2]), data.projection(1536, &[576]))
    };
    let blocks = Vec::from_iter((0..30).map(block));
    let mut caches =
        Vec::from_iter((0..30).map(|_| [(); 2].map(|()| data.normal([1, 3, 1024, 64], 1.0))));
    let norm = RmsNorm { gamma: data.filled(1.0, 576), epsilon: 1e-5 };
    let mut token = data.ids([1, 1], 49152);

    // burn's `RotaryEncoding` pairs neighbours, and takes a matrix product. This form fuses.
    let angle = |at: usize| POSITION as f32 / 1e5f32.powf((at % 32) as f32 / 32.0);
    let signed_sine = |at: usize| if at < 32 { -angle(at).sin() } else { angle(at).sin() };
    let cos = data.tensor((0..64).map(|at| angle(at).cos()).collect(), [1, 1, 1, 64]);
    let sin = data.tensor((0..64).map(signed_sine).collect(), [1, 1, 1, 64]);
    let partners = data.indices((32..64).chain(0..32).collect(), [64]);
    Box::new(move || {
        let mut x = embedding(table.clone(), token.clone()).reshape([1, 576]);
        for (((qkv, out), gate_up, down), cache) in blocks.iter().zip(&mut caches) {
            let heads = qkv.forward(norm.forward(x.clone())).reshape([1, 15, 1, 64]);
            let partnered = heads.clone().select(3, partners.clone());
            let turned = heads.clone() * cos.clone() + partnered * sin.clone();
            let news = [turned.clone().narrow(1, 9, 3), heads.narrow(1, 12, 3)];
            for (old, new) in cache.iter_mut().zip(news) {
                old.inplace(|old| old.slice_assign(s![.., .., POSITION..POSITION + 1, ..], new));
            }
            // The three heads that share keys are three queries of one head.
            let q = turned.narrow(1, 0, 9).reshape([1, 3, 3, 64]);
            let [k, v] = cache.clone().map(|all| all.narrow(2, 0, POSITION + 1));
            x = out.forward(attend([q, k, v], None).reshape([1, 576])) + x;
            let both = gate_up.forward(norm.forward(x.clone()));
            x = down.forward(silu(both.clone().narrow(1, 0, 1536)) * both.narrow(1, 1536, 1536))
                + x;
        }
        let logits = linear(norm.forward(x), table.clone().transpose(), None);
        // In place, so that a replay reads it too.
        token.inplace(|old| old.slice_assign(s![.., ..], logits.clone().argmax(1)));
        logits
    })
}
