//! Seeded random networks: real layers, with views between them, at sizes that reach the fast kernels.

use fastrand::Rng;
use tensorweld_ir::graph::Module;
use tensorweld_ir::{
    Buffer, DType, Dim, Param, Precision, Quantization, Recording, Slot, Tensor, checkpoint, grad,
    scan,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// As people's networks are.
    Real,
    /// Small enough for the reference interpreter.
    Small,
}

/// A network that either trains, and returns its loss and gradients, or serves.
pub fn random_network(seed: u64, scale: Scale) -> Module {
    // State is made before the entry point, so a rehearsal finds out what the layers need.
    let (_, wanted) = record(seed, scale, None);
    record(seed, scale, Some(wanted)).0
}

/// A weight or a cache.
#[derive(Clone)]
struct Wanted {
    shape: Vec<Dim>,
    format: Option<Quantization>,
    is_cache: bool,
}

#[derive(Clone, Copy)]
enum Made {
    Weight(Param),
    Cache(Buffer),
}

fn record(seed: u64, scale: Scale, wanted: Option<Vec<Wanted>>) -> (Module, Vec<Wanted>) {
    let mut rng = Rng::with_seed(seed);
    let precision =
        [Precision::F32, Precision::Tf32, Precision::Bf16, Precision::Bf16][rng.usize(..4)];
    let trains = rng.usize(..3) > 0;
    let stored = if precision == Precision::Bf16 && !trains { DType::BF16 } else { DType::F32 };
    let mut recording = Recording::begin(precision);
    let make = |Wanted { shape, format, is_cache }: &Wanted| {
        let values = Tensor::randn(shape.clone());
        let fan_in = shape[1..].iter().map(|size| size.bound()).product::<usize>() as f64;
        let weight = || Param::new((values / fan_in.sqrt()).to_dtype(stored));
        match format {
            _ if *is_cache => Made::Cache(Buffer::new(values.to_dtype(stored))),
            Some(format) => Made::Weight(weight().quantize(*format)),
            None => Made::Weight(weight()),
        }
    };
    let made = Vec::from_iter(wanted.iter().flatten().map(make));
    let slot = |made: &Made| -> Slot {
        match made {
            Made::Weight(own) => own.slot(),
            Made::Cache(own) => own.slot(),
        }
    };
    recording.name_state(vec![
        made.iter().enumerate().map(|(n, own)| (format!("w{n}"), slot(own))).collect(),
    ]);

    recording.begin_entry("step", trains);
    let has_kinks = scale == Scale::Real || precision == Precision::F32;
    let mut net = Network {
        rng,
        scale,
        trains,
        has_kinks,
        made,
        wanted: Vec::new(),
        weights: Vec::new(),
        start: None,
    };
    net.start = (!trains).then(|| recording.input("start", DType::I64, ()));
    let mut x = net.input(&mut recording);
    for _ in 0..net.rng.usize(2..if scale == Scale::Real { 8 } else { 5 }) {
        x = match x.rank() {
            4 => net.image_layer(x),
            3 => net.sequence_layer(x),
            _ => net.dense_layer(x),
        };
    }
    let outputs = if trains { net.train(x) } else { vec![x] };
    recording.end_entry(&outputs);
    (
        recording.finish(vec!["random".into()]).expect("the generator makes valid networks"),
        net.wanted,
    )
}

struct Network {
    rng: Rng,
    scale: Scale,
    trains: bool,
    /// With coarse rounding, either side of a kink is right, so results could not be compared.
    has_kinks: bool,
    /// Empty in the rehearsal.
    made: Vec<Made>,
    wanted: Vec<Wanted>,
    weights: Vec<Tensor>,
    /// The position of a server's first token.
    start: Option<Tensor>,
}

impl Network {
    fn choose<T: Copy>(&mut self, real: &[T], small: &[T]) -> T {
        let choices = if self.scale == Scale::Real { real } else { small };
        choices[self.rng.usize(..choices.len())]
    }

    fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        self.choose(choices, choices)
    }

    fn size(&mut self, name: &'static str, real: &[usize], small: &[usize]) -> Dim {
        let size = self.choose(real, small);
        if self.rng.usize(..3) == 0 { Dim::up_to(size).named(name) } else { size.into() }
    }

    fn width(&mut self) -> usize {
        self.choose(&[64, 96, 100, 128, 320, 384, 576, 768, 1000, 2048], &[8, 16, 20, 32])
    }

    fn channels(&mut self) -> usize {
        self.choose(&[3, 8, 24, 32, 64, 96, 100, 256], &[3, 4, 8, 16])
    }

    fn state(
        &mut self,
        shape: &[Dim],
        format: Option<Quantization>,
        is_cache: bool,
    ) -> Option<Made> {
        self.wanted.push(Wanted { shape: shape.to_vec(), format, is_cache });
        self.made.get(self.wanted.len() - 1).copied()
    }

    fn weight_as(&mut self, shape: &[Dim], format: Option<Quantization>) -> Tensor {
        let weight = match self.state(shape, format, false) {
            Some(Made::Weight(param)) => param.get(),
            _ => Tensor::zeros(shape.to_vec()),
        };
        self.weights.push(weight);
        weight
    }

    fn weight(&mut self, shape: &[Dim]) -> Tensor {
        self.weight_as(shape, None)
    }

    fn bias(&mut self, size: Dim) -> Option<Tensor> {
        self.rng.bool().then(|| self.weight(&[size]))
    }

    fn input(&mut self, recording: &mut Recording) -> Tensor {
        let batch = self.size("B", &[1, 1, 2, 8, 13, 32, 64], &[1, 2, 3]);
        let lengths: [&[usize]; 2] = if self.trains {
            [&[77, 128, 197, 512, 2048], &[5, 17]]
        } else {
            [&[1, 1, 100, 512], &[1, 1, 9]]
        };
        let (length, width) = (self.size("T", lengths[0], lengths[1]), Dim::from(self.width()));
        match self.rng.usize(..7) {
            0 => recording.input("x", DType::F32, (batch, width)),
            1 => recording.input("x", DType::F32, (batch, length, width)),
            2 | 3 => {
                let vocabulary = self.choose(&[300, 32000, 50257, 100_000], &[11]);
                let (table, ids) = (
                    self.weight(&[vocabulary.into(), width]),
                    recording.input("ids", DType::I64, (batch, 2, length)),
                );
                table.embedding(if self.rng.bool() { ids.select(1, 0) } else { ids.flatten(0, 1) })
            }
            kind => {
                let channels = self.channels();
                let (height, width) = (
                    self.size("H", &[7, 28, 56, 65, 224], &[5, 8]),
                    self.choose(&[7, 32, 56, 224], &[4, 7]),
                );
                match kind {
                    4 => recording
                        .input("x", DType::F32, (batch, height, width, channels))
                        .movedim(-1, 1),
                    _ => recording.input("x", DType::F32, (batch, channels, height, width)),
                }
            }
        }
    }

    /// The loss and each weight's gradient. A real network also takes a step.
    fn train(&mut self, x: Tensor) -> Vec<Tensor> {
        let logits =
            if x.rank() == 4 { x.movedim(1, -1) } else { x }.flatten(0, -2).to_dtype(DType::F32);
        let labels = Tensor::arange(logits.size(0)).fmod(logits.size(1));
        let loss = if self.rng.bool() {
            logits.cross_entropy_per_item(labels)
        } else {
            (logits - 0.5).square().mean(1)
        }
        .sum_all();
        let gradients = grad(loss, self.weights.clone());
        if self.scale == Scale::Small {
            return [vec![loss], gradients].concat();
        }
        for (made, gradient) in self.made.iter().zip(gradients) {
            if let Made::Weight(param) = made {
                param.set(param.get() * 0.99 - gradient / (gradient.abs() + 1e-8) * 1e-3);
            }
        }
        vec![loss]
    }

    fn activation(&mut self, x: Tensor) -> Tensor {
        match self.rng.usize(..5) {
            0 if self.has_kinks => x.relu(),
            1 => x.gelu(),
            2 if self.trains => x.tanh().dropout(0.1),
            _ => x.silu(),
        }
    }

    fn linear(&mut self, x: Tensor, outputs: impl Into<Dim>) -> Tensor {
        let (inputs, outputs) = (x.size(-1), outputs.into());
        let format =
            self.among(&[None, None, None, Some(Quantization::Int8), Some(Quantization::Int4)]);
        let weight = self.weight_as(
            &[outputs, inputs],
            format.filter(|_| !self.trains && inputs.bound() % 32 == 0),
        );
        x.linear(weight, self.bias(outputs))
    }

    fn norm(&mut self, x: Tensor) -> Tensor {
        let scale = Some(self.weight(&[x.size(-1)]));
        if self.rng.bool() {
            x.rms_norm(scale, 1e-2)
        } else {
            x.layer_norm(scale, self.bias(x.size(-1)), 1e-2)
        }
    }

    fn dense_layer(&mut self, x: Tensor) -> Tensor {
        let (width, hidden) = (x.size(-1), self.width());
        match self.rng.usize(..7) {
            0 => self.norm(x),
            1 => {
                let normed = self.norm(x);
                let gated = self.linear(normed, hidden).silu() * self.linear(normed, hidden);
                x + self.linear(gated, width)
            }
            2 => {
                let halves = self.linear(x, 2 * hidden).chunk(2, -1);
                halves[0] * halves[1].sigmoid()
            }
            3 => checkpoint(x, |x| {
                let wide = self.linear(x, hidden).gelu();
                x + self.linear(wide, width)
            }),
            4 if self.has_kinks && self.rng.bool() => self.routed(x, hidden),
            4 if self.has_kinks => {
                let (scores, chosen) = self.linear(x, 8).to_dtype(DType::F32).topk(2, -1);
                let gates = Tensor::zeros([&x.shape()[..x.rank() - 1], &[8.into()]].concat())
                    .scatter(-1, chosen, scores.softmax(-1));
                (self.linear(x, 8 * hidden).unflatten(-1, (8, hidden)) * gates.unsqueeze(-1))
                    .sum(-2)
            }
            5 => {
                let low_rank = self.linear(x, 8);
                self.linear(x, hidden) + self.linear(low_rank, hidden) * 0.5
            }
            _ => {
                let y = self.linear(x, hidden);
                self.activation(y)
            }
        }
    }

    /// Two of eight experts, as `nn::Routing` does them.
    fn routed(&mut self, x: Tensor, hidden: usize) -> Tensor {
        let (tokens, width) = (x.flatten(0, -2), x.size(-1));
        let (scores, chosen) = self.linear(tokens, 8).to_dtype(DType::F32).topk(2, -1);
        let [owners, choices, rows] = chosen.routes(8)[..] else { unreachable!("there are three") };
        let (blocks, choices, rows) = (choices.shape(), choices.flatten(0, 1), rows.flatten(0, 1));
        let copies = tokens.unsqueeze(1).expand((tokens.size(0), 2, width)).flatten(0, 1);
        let format = (!self.trains && self.rng.bool()).then_some(Quantization::Int8);
        let matrices = self.weight_as(&[8.into(), hidden.into(), width], format).t();
        let grouped = copies.moved_rows(choices, rows).reshape((blocks[0], blocks[1], width));
        let each = grouped.routed_matmul(matrices, owners).flatten(0, 1).moved_rows(rows, choices);
        let mixed = each.reshape((tokens.size(0), 2, hidden)) * scores.softmax(-1).unsqueeze(2);
        mixed.sum(1).reshape([&x.shape()[..x.rank() - 1], &[hidden.into()]].concat())
    }

    /// Of `[batch, length, width]`.
    fn sequence_layer(&mut self, x: Tensor) -> Tensor {
        let width = x.size(-1);
        match self.rng.usize(..12) {
            0..=3 => {
                let mixed = self.attention(x);
                x + self.linear(mixed, width)
            }
            4 => x.causal_conv1d(self.weight(&[4.into(), width])).silu(),
            5 => {
                let (recurrent, is_dense) = (self.weight(&[width, width]), self.rng.bool());
                let turn = |h: Tensor, x: Tensor| {
                    let h = if is_dense {
                        (h.linear(recurrent, None) + x).tanh()
                    } else {
                        h * x.sigmoid() + x
                    };
                    (h, h)
                };
                scan(Tensor::zeros((x.size(0), width)), x.transpose(0, 1), turn).1.transpose(0, 1)
            }
            6 => x.cumsum(1) / (Tensor::arange(x.size(1)) + 1).unsqueeze(1),
            7 if self.rng.bool() => x.pad(1, 1, 0, 0.5).mean(1),
            7 => x.pad(1, 0, 1, 0.0).select(1, 0),
            _ => self.dense_layer(x),
        }
    }

    fn attention(&mut self, x: Tensor) -> Tensor {
        let (batch, length, width) =
            (x.size(0), x.size(1), self.choose(&[32, 48, 64, 64, 80, 128], &[8, 16, 32]));
        let kv_heads = self.choose(&[1, 2, 3, 12], &[1, 2]);
        let heads = kv_heads * self.among(&[1, 1, 2]);
        let normed = self.norm(x);
        let sizes = [heads, kv_heads, kv_heads].map(|count| count * width);
        let parts = match self.rng.bool() {
            true => self.linear(normed, sizes.iter().sum::<usize>()).split(sizes, -1),
            false => sizes.map(|size| self.linear(normed, size)).into(),
        };
        let [mut q, mut k, v] =
            [0, 1, 2].map(|part| parts[part].unflatten(-1, (-1, width)).transpose(1, 2));
        if self.rng.bool() {
            let angles = Tensor::arange(length).unsqueeze(1) * (Tensor::arange(width) * -0.1).exp();
            let rotated = |x: Tensor| Tensor::cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1);
            [q, k] =
                [q, k].map(|x| (x * angles.cos() + rotated(x) * angles.sin()).to_dtype(v.dtype()));
        }
        let mixed = match (self.rng.usize(..8), self.start, batch.known()) {
            (0..=3, Some(start), Some(_)) => {
                let shape = [
                    batch,
                    kv_heads.into(),
                    (length.bound() + self.choose(&[24, 1024], &[6])).into(),
                    width.into(),
                ];
                let [k, v] = [k, v].map(|new| match self.state(&shape, None, true) {
                    Some(Made::Cache(cache)) => {
                        cache.set(cache.get().write_at(
                            2,
                            start,
                            new.to_dtype(cache.get().dtype()),
                        ));
                        cache.get()
                    }
                    _ => Tensor::zeros(shape.to_vec()),
                });
                q.to_dtype(k.dtype()).cached_attention(k, v, start)
            }
            (0, ..) => q.masked_attention(k, v, Tensor::arange(length).fmod(3).ne(1)),
            (1 | 2, ..) => q.attention(k, v),
            (4, ..) if self.rng.bool() => {
                let (sinks, dropout) = (self.weight(&[heads.into()]), self.among(&[0.0, 0.1]));
                let document =
                    Tensor::arange(length).floor_divide(self.choose(&[100, 512], &[3]) as i64);
                q.attention_with(k, v, Some(sinks), dropout, |products| {
                    document
                        .eq(document.unsqueeze(1))
                        .where_cond((products * 0.1).tanh(), f64::NEG_INFINITY)
                })
            }
            (4, ..) => q.sliding_attention(k, v, self.choose(&[64, 512], &[3])),
            (5, ..) => q.biased_attention(
                k,
                v,
                self.weight(&[heads.into(), 1.into(), 1.into()]) * Tensor::arange(length) * 0.1,
            ),
            (6, ..) if heads == kv_heads => {
                let scores = q.matmul(k.t()) / (width as f64).sqrt();
                let mask = Tensor::full((length, length), f64::NEG_INFINITY).triu(1);
                self.among(&[scores, scores + mask, scores.tanh() + mask]).softmax(-1).matmul(v)
            }
            _ => q.causal_attention(k, v),
        };
        mixed.transpose(1, 2).flatten(2, 3)
    }

    /// Of `[batch, channels, height, width]`.
    fn image_layer(&mut self, x: Tensor) -> Tensor {
        let (channels, may_grow) = (x.size(1), x.size(3).bound() <= self.choose(&[56], &[4]));
        match self.rng.usize(..16) {
            0 | 1 => {
                let centred = x.to_dtype(DType::F32) - x.mean_keepdim([0, 2, 3]);
                let normed = centred * (centred.square().mean_keepdim([0, 2, 3]) + 1e-2).rsqrt();
                let y = normed * self.weight(&[channels, 1.into(), 1.into()]);
                self.activation(y)
            }
            2 => {
                let groups = self.among(&[32, 4, channels.bound()]);
                let groups = if channels.bound() % groups == 0 { groups } else { 1 };
                x.group_norm(groups, self.bias(channels), self.bias(channels), 1e-2).silu()
            }
            3 if self.has_kinks => x.max_pool2d_with(3, 2, 1, 1, self.rng.bool()),
            4 => x.avg_pool2d_with(3, self.rng.usize(1..3), 1, false, self.rng.bool()),
            5 if may_grow && x.size(2).known().is_some() => {
                x.upsample_nearest2d((x.size(2) * 2, x.size(3) * 2))
            }
            6 if may_grow => {
                let outputs = Dim::from(self.channels());
                x.conv_transpose2d(
                    self.weight(&[channels, outputs, 4.into(), 4.into()]),
                    self.bias(outputs),
                    2,
                    1,
                    0,
                    1,
                )
            }
            7 => {
                let y = self.convolution(x, 1).to_dtype(x.dtype());
                Tensor::cat([y.narrow(3, 0, x.size(3)), x], 1)
            }
            8 => self.dense_layer(x.movedim(1, -1)).movedim(-1, 1),
            9 if x.size(3).bound() <= 56 => x.flatten(2, 3).transpose(1, 2),
            10 => x.mean([2, 3]),
            _ => {
                let stride = self.among(&[1, 1, 2]);
                let y = self.convolution(x, stride);
                self.activation(y)
            }
        }
    }

    fn convolution(&mut self, x: Tensor, stride: usize) -> Tensor {
        let (inputs, size) = (x.size(1).bound(), self.choose(&[1, 3, 3, 5, 7], &[1, 3, 3]));
        let (groups, dilation) =
            (self.among(&[1, 1, 1, 2, inputs.div_ceil(4), inputs]), self.among(&[1, 1, 1, 2]));
        let groups = if inputs % groups == 0 { groups } else { 1 };
        let outputs =
            if groups == inputs { inputs } else { self.channels().next_multiple_of(groups) };
        let filter = self.weight(&[outputs, inputs / groups, size, size].map(Dim::from));
        let x = if x.size(3).bound() > 2 && self.rng.usize(..6) == 0 {
            x.pad_reflect(3, 1, 2)
        } else {
            x
        };
        x.conv2d(filter, self.bias(outputs.into()), stride, size / 2 * dilation, dilation, groups)
    }
}
