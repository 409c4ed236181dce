//! Each skeleton, at awkward sizes, against the reference interpreter.

use tensorweld::nn::{Rope, split_heads};
use tensorweld::prelude::*;
use tensorweld_codegen_cuda::Tier;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, Recorded, on_each_device, program};

on_each_device!(
    maps,
    views,
    rows,
    windows,
    indexing,
    products_f32,
    products_tf32,
    products_bf16,
    attention,
    limited_attention,
    decoding,
    convolutions,
    narrow_convolutions,
    transposes,
    state
);

const B: Dim = Dim::up_to(37).named("B");
const FEW: Dim = Dim::up_to(5).named("FEW");
const T: Dim = Dim::up_to(70).named("T");

/// The value, and the gradient of its sum, with uneven weights, for each input.
pub fn with_gradients<const N: usize>(value: Tensor, inputs: [Tensor; N]) -> Vec<Tensor> {
    let count = value.shape().into_iter().fold(Dim::from(1), |count, size| count * size);
    let weights = (Tensor::arange(count) % 7 - 3).to_dtype(DType::F32).reshape(value.shape());
    let loss = (value * weights).sum_all();
    [value].into_iter().chain(inputs.map(|input| grad(loss, input))).collect()
}

fn maps(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("functions", |inputs| {
        let x = inputs.floats((B, 67));
        let size = x.abs();
        [
            x.exp(),
            x.log(),
            size.log1p(),
            x.sqrt(),
            size.rsqrt(),
            x.sin(),
            x.cos(),
            x.tanh(),
            x.sigmoid(),
            x.erf(),
            size.pow(x),
        ]
    });
    cases.add("rounding", |inputs| {
        let x = inputs.floats(1000) * 4.0;
        [x.floor(), x.ceil(), x.round(), x.trunc(), x % 1.5, x.clamp(-1.0, 0.5), x.log().maximum(x)]
    });
    cases.add("integers", |inputs| {
        let (a, b) = (inputs.of(DType::I32, 300) - 50, inputs.of(DType::I8, 300) % 5 - 2);
        let bytes = inputs.of(DType::U8, 300);
        [
            a.trunc_divide(b),
            a % b,
            (a * 1_000_000_007).abs(),
            bytes * bytes,
            a.minimum(b),
            -b,
            a ^ b,
        ]
    });
    cases.add("casts", |inputs| {
        let x = inputs.floats(260) * 100.0;
        let x = x.gt(190.0).where_cond((-x).sqrt(), x);
        [DType::Bool, DType::U8, DType::I8, DType::I32, DType::I64, DType::F16, DType::BF16]
            .map(|dtype| x.to_dtype(dtype))
    });
    cases.add("narrow types", |inputs| {
        let (a, b) = (inputs.of(DType::BF16, (B, 24)), inputs.of(DType::F16, 13));
        let keep = inputs.of(DType::Bool, (B, 1));
        [keep.where_cond(a * a + a, 0.5), b.silu(), !keep & a.lt(0.0)]
    });
    cases.add("broadcasts", |inputs| {
        let (x, row, column) = (inputs.floats((B, T, 5)), inputs.floats(5), inputs.floats((T, 1)));
        with_gradients((x * row + column).gelu(), [x, row, column])
    });
    cases.add("dropout", |inputs| {
        let x = inputs.floats((B, 50));
        with_gradients(x.dropout(0.3), [x])
    });
    cases.add("large", |inputs| [inputs.floats(100_003) * inputs.floats(()) + 1.0]);
    cases.check(backend);
}

fn views(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("transpose", |inputs| [inputs.floats((B, 3, T)).permute([2, 0, 1]) * 2.0]);
    cases.add("heads", |inputs| [inputs.floats((B, 5, 48)).unflatten(-1, (3, 16)).transpose(1, 2)]);
    cases.add("rotation", |inputs| {
        let x = inputs.floats((T, 2, 16));
        let halves = x.chunk(2, -1);
        with_gradients(Tensor::cat([-halves[1], halves[0]], -1) * inputs.floats((T, 1, 16)), [x])
    });
    cases.add("shifts", |inputs| {
        let x = inputs.floats((2, T, 12));
        let padded = x.pad(1, 3, 0, 0.0);
        with_gradients(padded.narrow(1, 0, T) + padded.narrow(1, 2, T) * x.flip(1), [x])
    });
    cases.add("many parts", |inputs| {
        let x = inputs.floats((B, 7));
        with_gradients(Tensor::cat([x.exp(), x, x.sin(), x.narrow(1, 2, 3)], 1), [x])
    });
    cases.add("triangle", |inputs| [inputs.floats((T, T)).tril(-1)]);
    cases.check(backend);
}

fn rows(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for width in [3, 130, 2500] {
        cases.add(&format!("softmax {width}"), |inputs| {
            let x = inputs.floats((B, width));
            with_gradients(x.softmax(-1), [x])
        });
    }
    cases.add("layer norm", |inputs| {
        let (x, weight, bias) = (inputs.floats((3, T, 96)), inputs.floats(96), inputs.floats(96));
        with_gradients(x.layer_norm(Some(weight), Some(bias), 1e-5), [x, weight, bias])
    });
    cases.add("cross entropy", |inputs| {
        let x = inputs.floats((B, 1031));
        with_gradients(x.cross_entropy(inputs.indices(B, 1031)), [x])
    });
    cases.add("run-time length", |inputs| {
        let x = inputs.floats((5, T));
        [x.sum(1), x.log_softmax(1), x.mean(1)]
    });
    cases.add("a length that shrinks as a size grows", |inputs| {
        let x = inputs.floats((3, 700)).narrow(1, T * 10, Dim::from(700) - T * 10)
            + inputs.floats(T).sum_all();
        [x.sum(1), x.softmax(1)]
    });
    cases.add("down columns", |inputs| {
        let x = inputs.floats((B, 45, 33));
        [x.sum(0), x.softmax(1), x.amax(1), x.argmin(1), x.sum([0, 1])]
    });
    cases.add("everything", |inputs| {
        let x = inputs.floats((301, 333));
        [
            x.square().sum_all(),
            x.sum(0),
            x.flatten(0, 1).argmax(0),
            x.gt(0.0).sum_all(),
            x.log().amin(1),
        ]
    });
    cases.add("bf16", |inputs| [inputs.of(DType::BF16, (B, 200)).rms_norm(None, 1e-6)]);
    cases.check(backend);
}

/// Rows that use their neighbours, which a GPU keeps in registers as it walks.
fn windows(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("norm, filter and gate", |inputs| {
        let (x, gate) = (inputs.floats((3, T, 136)), inputs.floats((3, T, 136)));
        let (scale, taps) = (inputs.floats(136), inputs.floats((4, 136)));
        let mixed = x.rms_norm(Some(scale), 1e-5).causal_conv1d(taps);
        with_gradients(x + mixed.silu() * gate, [x, gate, scale, taps])
    });
    cases.add("both neighbours, odd width", |inputs| {
        let x = inputs.floats((B + 2, 1101));
        let padded = x.softmax(1).pad(0, 2, 1, 0.0);
        let change = padded.narrow(0, 3, B + 2) - padded.narrow(0, 0, B + 2);
        [change, change.abs().sum(1)]
    });
    cases.check(backend);
}

fn indexing(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (ids, width) in [(5, 3), (700, 40)] {
        cases.add(&format!("embedding {ids}"), |inputs| {
            let table = inputs.floats((ids, width));
            with_gradients(table.embedding(inputs.indices((4, T), ids)), [table])
        });
    }
    cases.add("gather", |inputs| {
        let x = inputs.floats((B, 9));
        with_gradients(x.gather(1, inputs.indices((B, 4), 9)), [x])
    });
    cases.add("scatter", |inputs| {
        [inputs.floats((6, 11)).scatter_add(0, inputs.indices((T, 11), 6), inputs.floats((T, 11)))]
    });
    cases.check(backend);
}

fn products(backend: Backend, precision: Precision) {
    let mut cases = Cases::new(precision);
    let frozen = [(48, 40), (16, 40), (24, 40)].map(|shape| Buffer::new(Tensor::randn(shape)));
    let biases = [48, 16, 24].map(|outputs| Buffer::new(Tensor::randn(outputs)));
    cases.weights(frozen.iter().chain(&biases).map(|buffer| buffer.slot()));
    cases.add("linear", |inputs| {
        let (x, weight, bias) =
            (inputs.floats((B, 72)), inputs.floats((136, 72)), inputs.floats(136));
        with_gradients((x.linear(weight, Some(bias)) * 0.1).gelu_tanh(), [x, weight, bias])
    });
    cases.add("odd", |inputs| {
        let (a, b) = (inputs.floats((131, 19)), inputs.floats((19, 65)));
        with_gradients(a.matmul(b), [a, b])
    });
    cases.add("batched", |inputs| {
        let (a, b) = (inputs.floats((2, 3, T, 8)), inputs.floats((2, 1, T, 8)));
        with_gradients(a.matmul(b.transpose(2, 3)), [a, b])
    });
    cases.add("deep", |inputs| [inputs.floats((9000, 5)).t().matmul(inputs.floats((9000, 7)))]);
    cases.add("a sum of products that lie differently", |inputs| {
        let (x, h) = (inputs.floats((T + 100, 72)), inputs.floats((16, T + 100)));
        let (wide, thin) = (inputs.floats((96, 72)), inputs.floats((16, 96)));
        with_gradients(x.linear(wide, None) + h.t().matmul(thin), [x, h])
    });
    cases.add("frozen siblings", |inputs| {
        let x = inputs.floats((2, T, 40));
        [0, 1, 2].map(|i| split_heads(x.linear(frozen[i].get(), Some(biases[i].get())), 2))
    });
    cases.add("beside a few other columns", |inputs| {
        let y = inputs.floats((600, 40)).linear(inputs.floats((125, 40)), None);
        [Tensor::cat([y, inputs.of(y.dtype(), (600, 3))], 1)]
    });
    cases.add("siblings", |inputs| {
        let x = inputs.floats((700, 136));
        let [a, b, c] = [64, 520, 8].map(|outputs| x.linear(inputs.floats((outputs, 136)), None));
        with_gradients(Tensor::cat([a, b, c], 1), [x])
    });
    for (rows, hidden) in [(9, 21), (450, 72)] {
        cases.add(&format!("a gate and its partner of {hidden}"), |inputs| {
            let x = inputs.floats((T + rows, 72)) * 0.2;
            let [gate, up] = [(); 2].map(|()| inputs.floats((hidden, 72)));
            with_gradients(x.linear(gate, None).silu() * x.linear(up, None), [x, up])
        });
    }
    cases.add("twins that load and sum", |inputs| {
        let x = inputs.floats((520, 16)) * 0.2;
        let [a, b] = [(); 2].map(|()| x.matmul(inputs.floats((16, 136))));
        let y = a.sigmoid() * b + inputs.floats((520, 136));
        [y, y.to_dtype(DType::F32).abs().sum(0)]
    });
    cases.add("few rows", |inputs| {
        let (x, weight) = (inputs.floats((1, 300)), inputs.floats((70, 300)));
        [x.linear(weight, None), inputs.floats((2, 70)).matmul(weight), weight.matmul(x.t())]
    });
    cases.check(backend);
}

fn products_f32(backend: Backend) {
    products(backend, Precision::F32);
}

fn products_tf32(backend: Backend) {
    products(backend, Precision::Tf32);
}

fn products_bf16(backend: Backend) {
    products(backend, Precision::Bf16);
}

#[test]
fn a_gate_and_its_partner_are_one_launch() {
    let mut cases = Cases::new(Precision::Bf16);
    cases.add("gated", |inputs| {
        let x = inputs.of(DType::BF16, (600, 72));
        let [gate, up] = [(); 2].map(|()| x.linear(inputs.of(DType::BF16, (328, 72)), None));
        [gate.silu() * up]
    });
    let module = tensorweld_ir::rewrite::rewrite(&cases.module());
    for tier in [Tier::Portable, Tier::Sm90a] {
        let entry = &tensorweld_codegen_cuda::compile(&module, tier).plan.entries[0];
        assert_eq!((entry.steps.len(), entry.arena_bytes.upper_bound()), (1, 0), "{tier:?}");
    }
}

fn attention(backend: Backend) {
    for precision in [Precision::F32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        cases.add("causal", |inputs| {
            let qkv = inputs.floats((2, T, 3, 2, 32));
            let [q, k, v] = [0, 1, 2].map(|part| qkv.select(2, part).transpose(1, 2));
            with_gradients(q.causal_attention(k, v), [qkv])
        });
        cases.add("grouped", |inputs| {
            let q = inputs.floats((1, 4, B, 64));
            let (k, v) = (inputs.floats((1, 2, 270, 64)), inputs.floats((1, 2, 270, 64)));
            with_gradients(q.attention(k, v), [q, k, v])
        });
        cases.add("wide, over several tiles", |inputs| {
            let [q, k, v] = [(); 3].map(|()| inputs.floats((1, 1, T + 90, 128)));
            let mut results = with_gradients(q.attention(k, v), [q, k, v]);
            // The first causal queries' own gradients are differences of nearly equal bf16 values.
            results.extend(with_gradients(q.causal_attention(k, v), [v]));
            results
        });
        cases.check(backend);
    }
}

fn limited_attention(backend: Backend) {
    let mut cases = Cases::new(Precision::Bf16);
    cases.add("key mask", |inputs| {
        let [q, k, v] = [(); 3].map(|()| inputs.floats((3, 2, T + 9, 48)));
        // The first batch keeps no key.
        let keep = inputs.of(DType::Bool, (3, 1, 1, T + 9))
            & Tensor::arange(3).gt(0).reshape((3, 1, 1, 1));
        with_gradients(q.masked_attention(k, v, keep), [q, k, v])
    });
    cases.add("many queries of a cache", |inputs| {
        let q = inputs.floats((1, 2, T, 64));
        let [k, v] = [(); 2].map(|()| inputs.floats((1, 1, 200, 64)));
        with_gradients(q.cached_attention(k, v, inputs.indices((), 130)), [q, k])
    });
    cases.check(backend);
}

/// A Llama's layer for one token, and what it is made of.
fn decoding(backend: Backend) {
    for (dtype, width) in [(DType::F32, 24), (DType::BF16, 64)] {
        let mut cases = Cases::new(Precision::F32);
        let weight = |rows: usize, cols: usize| {
            Buffer::new((Tensor::randn((rows, cols)) / (cols as f64).sqrt()).to_dtype(dtype))
        };
        let [q, k, v] = [4, 2, 2].map(|heads| weight(heads * width, 200));
        let (gated, long, longer) = (weight(70, 200), weight(270, 2500), weight(67, 2504));
        let [keys, values] =
            [(); 2].map(|()| Buffer::new(Tensor::randn((1, 2, 1100, width)).to_dtype(dtype)));
        let stacked = Buffer::new((Tensor::randn((2, 64, 4096)) / 64.0).to_dtype(dtype));
        cases.weights(
            [q, k, v, gated, long, longer, stacked, keys, values].map(|buffer| buffer.slot()),
        );
        let cache = |start, q: Tensor, k, v| {
            keys.set(keys.get().write_at(2, start, k));
            values.set(values.get().write_at(2, start, v));
            q.cached_attention(keys.get(), values.get(), start)
        };
        for (name, length) in
            [("one token", Dim::from(1)), ("three", 3.into()), ("a prompt", B + 1)]
        {
            cases.add(name, |inputs| {
                let x = inputs.of(dtype, (1, length, 200)).rms_norm(None, 1e-5);
                let start = inputs.indices((), 1000);
                let rope =
                    Rope::new(Tensor::arange(length) + start % 7, Rope::frequencies(width, 100.0));
                let heads = |layer: Buffer, count| split_heads(x.linear(layer.get(), None), count);
                [cache(start, rope.forward(heads(q, 4)), rope.forward(heads(k, 2)), heads(v, 2))]
            });
        }
        cases.add("gate", |inputs| {
            let x = inputs.of(dtype, 200).layer_norm(None, None, 1e-5);
            let halves = x.linear(gated.get(), None).chunk(2, 0);
            [halves[0].silu() * halves[1] + inputs.of(dtype, 35)]
        });
        cases.add("long rows", |inputs| [inputs.of(dtype, 2500).linear(long.get(), None)]);
        for (name, batch) in [("two", Dim::from(2)), ("eight", 8.into()), ("a few", FEW)] {
            cases.add(&format!("{name} gates"), |inputs| {
                let x = inputs.of(dtype, (batch, 200)).layer_norm(None, None, 1e-5);
                let halves = x.linear(gated.get(), None).chunk(2, 1);
                [halves[0].silu() * halves[1] + inputs.of(dtype, (batch, 35))]
            });
            cases.add(&format!("{name} long rows"), |inputs| {
                let x = inputs.of(dtype, (batch, 2504)).rms_norm(None, 1e-5);
                [x.linear(longer.get(), None)]
            });
        }
        cases.add("more rows as a size shrinks", |inputs| {
            let x = inputs.of(dtype, (FEW + 12, 200));
            [x.narrow(0, 0, Dim::from(12) - FEW).linear(q.get(), None)]
        });
        cases.add("a weight that is a sum", |inputs| {
            let weight = stacked.get().sum(0).to_dtype(dtype);
            [inputs.of(dtype, (4, 4096)).linear(weight, None)]
        });
        cases.add("norms that are read across a row", |inputs| {
            let (x, norms) = (inputs.of(dtype, (4, 200)), inputs.floats((4, 200)).amax(1));
            [(x * norms.repeat(50)).to_dtype(dtype).linear(q.get(), None)]
        });
        cases.add("the old cache is still wanted", |inputs| {
            let old = keys.get();
            keys.set(old.write_at(2, inputs.indices((), 1000), inputs.of(dtype, (1, 2, 5, width))));
            [old.amax(2)]
        });
        cases.check(backend);
    }
}

/// Channels last and in whole vectors, so that a GPU gathers the patches as it multiplies.
fn convolutions(backend: Backend) {
    for precision in [Precision::F32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        for (name, batch, height, stride) in
            [("overlapping", Dim::from(2), 9, 1), ("strided", B, 3, 2)]
        {
            cases.add(name, |inputs| {
                let (x, filter) =
                    (inputs.floats((batch, height, 6, 16)), inputs.floats((20, 16, 3, 3)));
                [x.permute([0, 3, 1, 2]).conv2d(filter * 0.1, None, stride, 1, 1, 1).relu()]
            });
        }
        for (name, stride, dilation, groups) in
            [("gradients", 1, 2, 1), ("strided gradients", 2, 1, 1), ("grouped gradients", 3, 2, 2)]
        {
            cases.add(name, |inputs| {
                let (x, filter) =
                    (inputs.floats((3, 9, 8, 16)), inputs.floats((24, 16 / groups, 3, 2)));
                let y = x.permute([0, 3, 1, 2]).conv2d(filter, None, stride, 1, dilation, groups);
                with_gradients(y, [x, filter])
            });
        }
        for (channels, stride, dilation) in [(3, 2, 1), (4, 1, 2)] {
            cases.add(&format!("{channels} channels"), |inputs| {
                let (x, filter) =
                    (inputs.floats((FEW, channels, 9, 8)), inputs.floats((8, channels, 5, 3)));
                with_gradients(x.conv2d(filter, None, stride, 1, dilation, 1), [x, filter])
            });
        }
        cases.check(backend);
    }
}

/// Channels first, or too few of them for a tile.
fn narrow_convolutions(backend: Backend) {
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        cases.add("a stem", |inputs| {
            let (x, filter) = (inputs.floats((1, 3, 24, 22)), inputs.floats((16, 3, 7, 7)));
            with_gradients(x.conv2d(filter, None, 2, 3, 1, 1), [filter])
        });
        for (name, channels, outputs, groups, stride, dilation) in [
            ("groups of four", 32, 32, 8, 1, 1),
            ("strided groups of two", 16, 24, 8, 2, 1),
            ("two filters for each channel", 8, 16, 8, 1, 2),
            ("three outputs", 32, 3, 1, 1, 2),
            ("three channels", 3, 8, 1, 2, 1),
        ] {
            cases.add(name, |inputs| {
                let x = inputs.floats((2, channels, 7, 6));
                let filter = inputs.floats((outputs, channels / groups, 3, 3));
                with_gradients(x.conv2d(filter, None, stride, 1, dilation, groups), [x, filter])
            });
        }
        cases.add("transposed and normalised", |inputs| {
            let (x, filter) = (inputs.floats((2, 8, 5, 4)), inputs.floats((8, 8, 4, 4)));
            let y = x.conv_transpose2d(filter, None, 2, 1, 0, 1).to_dtype(DType::F32);
            [y.group_norm(8, None, None, 1e-5).tanh()]
        });
        cases.check(backend);
    }
}

/// Large enough for threads to be dealt out in tiles.
fn transposes(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for dtype in [DType::F32, DType::BF16] {
        cases.add(&format!("{dtype} matrices"), |inputs| {
            [inputs.of(dtype, (2, 72, T)).transpose(1, 2) * inputs.of(dtype, (2, T, 72))]
        });
    }
    cases.add("ragged", |inputs| [inputs.floats((45, 67)).t() + 1.0]);
    cases.add("outer axes", |inputs| [inputs.floats((36, 3, 40)).permute([2, 1, 0]) + 1.0]);
    cases.add("rows", |inputs| {
        let (x, turned, scale) =
            (inputs.floats((B, 256)), inputs.floats((256, B)), inputs.floats(256));
        with_gradients((x + turned.t()).layer_norm(Some(scale), None, 1e-5), [x, scale])
    });
    cases.check(backend);
}

fn state(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let [a, b] = [(); 2].map(|()| Buffer::new(Tensor::randn((150, 150))));
    cases.weights([a.slot(), b.slot()]);
    cases.add("in place", |inputs| {
        let old = a.get();
        a.set(old * 0.5 + inputs.floats(150));
        [old.sum(0)]
    });
    cases.add("transposed in place", |_| {
        a.set(a.get() + a.get().t() * 0.25);
        []
    });
    cases.add("flipped in place", |_| {
        b.set(b.get().flip(0).softmax(1) - b.get());
        []
    });
    cases.add("swapped", |_| {
        let (first, second) = (a.get(), b.get());
        a.set(second);
        b.set(first.matmul(second) * 0.01);
        [a.get()]
    });
    cases.check(backend);
}

/// Too large for the interpreter and the emulator, so the answers are worked out here.
fn past_2_to_the_31(backend: Backend) {
    const SIDE: i64 = 46_400;
    let mut cases = Cases::new(Precision::F32);
    let bytes =
        Buffer::new((Tensor::arange(SIDE * SIDE) % 251).to_dtype(DType::U8).reshape((SIDE, SIDE)));
    cases.weights([bytes.slot()]);
    cases.add("ends", |_| [bytes.get().select(0, SIDE - 1), bytes.get().select(1, SIDE - 1)]);
    let module = cases.module();
    let ends = backend
        .build(Recorded::builder(program(&module, backend)))
        .call(&module.schema, 0, &[])
        .unwrap();
    for (end, (first, step)) in ends.iter().zip([(SIDE * (SIDE - 1), 1), (SIDE - 1, SIDE)]) {
        assert!(
            end.elements.iter().map(|x| x.as_i64()).eq((0..SIDE).map(|i| (first + i * step) % 251))
        );
    }
}

#[test]
fn huge_tensors_on_the_cpu() {
    past_2_to_the_31(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_on_a_gpu() {
    past_2_to_the_31(Backend::Gpu);
}
