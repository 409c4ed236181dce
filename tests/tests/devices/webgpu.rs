//! What WGSL lacks or leaves loose, WebGPU's limits, and kernels at the sizes that choose their larger forms.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tensorweld::prelude::*;
use tensorweld::{Device, ErrorKind};
use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::{Literal, Precision};
use tensorweld_tests::{
    Backend, Cases, Inputs, Recorded, Value, is_alone, on_each_adapter, on_each_device, program,
};

use crate::kernels::with_gradients;
use crate::models::{CLASSES, assert_mentions, examples, mlp};
use crate::size_classes::keep;

on_each_device!(downloads_can_be_awaited);
on_each_adapter!(
    integers_and_roundings_are_exact,
    functions_are_accurate_at_any_size,
    crowded_kernels_keep_their_state,
    single_elements_share_a_quad,
    one_of_two_narrow_writes_stays,
    generous_bounds_refuse_nothing,
    limits_are_named,
    long_loops_are_right_or_refused,
    attention_stores_no_scores,
    adapters_are_listed_and_parsed,
    large_forms,
);

/// Outside a browser, a future is ready when it is first polled.
fn ready<T>(future: impl IntoFuture<Output = T>) -> T {
    match pin!(future.into_future()).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it is pending"),
    }
}

fn downloads_can_be_awaited(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(8));
    let bad = model.learn(&x, vec![CLASSES; 8], 1e-2).and_then(|loss| ready(loss.download()?));
    assert_eq!(bad.unwrap_err().kind(), ErrorKind::Index);
    let loss = model.learn(&x, &y, 1e-2).unwrap();
    assert_eq!(ready(loss.download().unwrap()).unwrap(), loss.to_vec().unwrap());
    let doubled = ready(model.double(&x).unwrap().download().unwrap()).unwrap();
    assert_eq!(doubled, Vec::from_iter(x.iter().map(|x| 2.0 * x)));
}

const SAMPLES: usize = 1 << 14;

/// For each result of the case, its elements here and in the interpreter.
fn sampled<const N: usize>(
    backend: Backend,
    dtype: DType,
    mut sample: impl FnMut(&mut fastrand::Rng) -> Literal,
    case: impl FnOnce(Tensor, Tensor) -> [Tensor; N],
) -> Vec<Vec<[Literal; 2]>> {
    let mut cases = Cases::new(Precision::F32);
    cases.add("sampled", |inputs| case(inputs.of(dtype, SAMPLES), inputs.of(dtype, SAMPLES)));
    let (module, mut random) = (cases.module(), fastrand::Rng::with_seed(3));
    let elements = [(); 2].map(|()| Vec::from_iter((0..SAMPLES).map(|_| sample(&mut random))));
    let wanted = Interpreter::new(&module, 0).unwrap().call(0, &|_| 0, &elements).unwrap();
    let inputs = elements.map(|elements| Value { dtype, shape: vec![SAMPLES], elements });
    let mut model = backend.build(Recorded::builder(program(&module, backend)));
    let got = model.call(&module.schema, 0, &inputs).unwrap();
    let paired = |(got, wanted): (Value, Vec<Literal>)| {
        got.elements.into_iter().zip(wanted).map(<[_; 2]>::from).collect()
    };
    got.into_iter().zip(wanted).map(paired).collect()
}

/// Of either sign, with an exponent in this range and as few as no bits after the first.
fn float(random: &mut fastrand::Rng, exponents: std::ops::Range<i32>) -> Literal {
    let bits = random.u32(..) & 0x807F_FFFF & (u32::MAX << random.u32(0..40).saturating_sub(16));
    Literal::Float(f32::from_bits(bits | ((127 + random.i32(exponents)) as u32) << 23))
}

fn integers_and_roundings_are_exact(backend: Backend) {
    let long = |random: &mut fastrand::Rng| Literal::Int(random.i64(..) >> random.u32(0..64));
    let of_integers = sampled(backend, DType::I64, long, |a, b| {
        let [c, d] = [a, b].map(|own| own.to_dtype(DType::I32));
        let narrow = [DType::F32, DType::I8, DType::U8].map(|dtype| a.to_dtype(dtype));
        [
            a + b,
            a - b,
            a * b,
            a.floor_divide(b),
            a % b,
            a.lt(b),
            a.maximum(b).abs(),
            c.floor_divide(d),
            c % d,
            narrow[0],
            narrow[1],
            narrow[2],
        ]
    });
    let of_floats = sampled(
        backend,
        DType::F32,
        |random| float(random, -30..70),
        |a, b| {
            let narrow = [DType::I64, DType::F16, DType::BF16].map(|dtype| a.to_dtype(dtype));
            [a / b, a.abs().sqrt(), a % b, narrow[0], narrow[1], narrow[2]]
        },
    );
    for (number, pairs) in of_integers.into_iter().chain(of_floats).enumerate() {
        assert_eq!(pairs.into_iter().find(|[got, wanted]| got != wanted), None, "result {number}");
    }
}

fn functions_are_accurate_at_any_size(backend: Backend) {
    let anywhere = sampled(
        backend,
        DType::F32,
        |random| float(random, -60..128),
        |x, _| [x.sin(), x.cos(), x.log(), x.log1p(), x.tanh(), x.erf(), x.rsqrt()],
    );
    // The error of these grows with the result's exponent.
    let powers = sampled(
        backend,
        DType::F32,
        |random| float(random, -8..3),
        |x, y| [x.exp(), x.sigmoid(), x.pow(y)],
    );
    for (number, pairs) in anywhere.into_iter().chain(powers).enumerate() {
        let is_wrong = |&[got, wanted]: &[f32; 2]| {
            let is_close = wanted.is_finite() && (got - wanted).abs() <= 2e-6 * wanted.abs();
            !(is_close || got == wanted || got.is_nan() && wanted.is_nan())
        };
        let mut pairs = pairs.into_iter().map(|pair| pair.map(Literal::as_f32));
        assert_eq!(pairs.find(is_wrong), None, "result {number}");
    }
}

#[tensorweld::model(only = wgpu)]
mod crowd {
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Vec<Buffer> {
        (0..40).map(|at| Buffer::new(Tensor::ones(3) * at)).collect()
    }

    /// One kernel reads and writes them all.
    #[forward]
    fn add(totals: &Vec<Buffer>, table: Tensor![f32; 2, 3], row: Tensor![i64; 1]) -> Tensor {
        let mut sum = table.embedding(row).squeeze(0);
        for total in totals {
            sum += total.get();
            total.set(sum);
        }
        sum
    }
}

fn crowded_kernels_keep_their_state(backend: Backend) {
    let (mut model, table) =
        (backend.build(crowd::Model::builder()), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let error = model.add(table, [2]).and_then(|sum| sum.to_vec()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert_eq!(model.add(table, [1]).unwrap().to_vec().unwrap(), [783.0, 784.0, 785.0]);
    let again = [0.0, 1.0, 2.0].map(|first| first + 40.0 * (first + 3.0) + 10660.0);
    assert_eq!(model.add(table, [0]).unwrap().to_vec().unwrap(), again);
}

/// Such a kernel's binding starts at its element.
fn single_elements_share_a_quad(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for dtype in [DType::F32, DType::BF16, DType::U8, DType::I64] {
        cases.add(&format!("{dtype}"), |inputs| {
            let peaks = [300, 400, 500, 600, 700]
                .map(|length| inputs.indices(length, length / 10).amax(0).to_dtype(dtype));
            [Tensor::stack(peaks, 0).index_select(0, inputs.indices(20, 5))]
        });
    }
    cases.check(backend);
}

fn one_of_two_narrow_writes_stays(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let cache = Buffer::new(Tensor::zeros((2, 1, 4, 3)).to_dtype(DType::BF16));
    keep(&mut cases, &cache);
    cases.add("write", |_| {
        let [pages, starts] =
            [Tensor::zeros((2, 1)), Tensor::zeros(2)].map(|own| own.to_dtype(DType::I64));
        let values = (Tensor::arange(2) + 1).reshape((2, 1, 1, 1)).expand((2, 1, 1, 3));
        cache.set(cache.get().write_paged(pages, starts, values.to_dtype(DType::BF16)));
        []
    });
    let module = cases.module();
    let mut model = backend.build(Recorded::builder(program(&module, backend)));
    model.call(&module.schema, 0, &[]).unwrap();
    let held = model.get::<tensorweld::bf16>("w0").unwrap().to_vec().unwrap();
    assert!(held[..3].iter().all(|x| [1.0, 2.0].contains(&x.to_f32())), "{held:?}");
}

fn generous_bounds_refuse_nothing(backend: Backend) {
    const N: Dim = Dim::up_to(1 << 24).named("N");
    let mut cases = Cases::new(Precision::F32);
    cases.add("scatter", |inputs| {
        [Tensor::zeros((30, 512)).index_add(0, inputs.indices(N, 30), inputs.floats((N, 512)))]
    });
    cases.add("scan", |inputs| [inputs.floats(N).abs().cumsum(0)]);
    cases.check_at(backend, |_, _, _| vec![vec![0], vec![3], vec![2100]]);
}

fn limits_are_named(backend: Backend) {
    const N: Dim = Dim::up_to(1 << 17).named("N");
    let mut cases = Cases::new(Precision::F32);
    let calls = Buffer::new(Tensor::zeros(1));
    keep(&mut cases, &calls);
    cases.add("a large result", |inputs| [inputs.floats(N).unsqueeze(1) + Tensor::arange(N)]);
    cases.add("many points", |inputs| {
        let x = inputs.floats(N);
        calls.set(calls.get() + 1.0);
        [(x.unsqueeze(1) * x).abs().sum_all()]
    });
    let module = cases.module();
    let mut model = backend.build(Recorded::builder(program(&module, backend)));
    // Steps are then submitted one by one.
    model.start_profile();
    let mut call = |entry: usize, length: usize| {
        let ones = Value {
            dtype: DType::F32,
            shape: vec![length],
            elements: vec![Literal::Float(1.0); length],
        };
        model.call(&module.schema, entry, &[ones])
    };
    let error = call(0, 1 << 15).unwrap_err();
    assert_mentions(error, ErrorKind::OutOfMemory, &["4294967296 bytes", "can have at most"]);
    assert_mentions(call(1, 1 << 17).unwrap_err(), ErrorKind::Input, &["32-bit"]);
    assert_eq!(call(1, 30).unwrap()[0].elements, [Literal::Float(900.0)]);
    assert_eq!(model.get::<f32>("w0").unwrap().item().unwrap(), 1.0);
}

/// A refusal ends the device.
fn long_loops_are_right_or_refused(backend: Backend) {
    if !is_alone() {
        return;
    }
    let mut cases = Cases::new(Precision::F32);
    cases.add("count", |_| {
        let step = |count: Tensor, x: Tensor| (count.abs() + x, ());
        [scan(
            Tensor::zeros(1),
            Tensor::arange(70_000).ge(0).to_dtype(DType::F32).unsqueeze(1),
            step,
        )
        .0]
    });
    let module = cases.module();
    match backend.build(Recorded::builder(program(&module, backend))).call(&module.schema, 0, &[]) {
        Ok(results) => assert_eq!(results[0].elements, [Literal::Float(70_000.0)]),
        Err(error) => assert_mentions(error, ErrorKind::Device, &["lavapipe", "65,535"]),
    }
}

fn attention_stores_no_scores(backend: Backend) {
    const LENGTH: usize = 512;
    let mut cases = Cases::new(Precision::F32);
    cases.add("attend", |inputs| {
        let x = inputs.floats((1, 1, LENGTH, 4));
        with_gradients(x.causal_attention(x, x), [x])
    });
    let module = cases.module();
    let mut model = backend.build(Recorded::builder(program(&module, backend)));
    let elements = vec![Literal::Float(0.5); 4 * LENGTH];
    model
        .call(
            &module.schema,
            0,
            &[Value { dtype: DType::F32, shape: vec![1, 1, LENGTH, 4], elements }],
        )
        .unwrap();
    assert!(model.peak_bytes() < LENGTH * LENGTH, "{} bytes", model.peak_bytes());
}

fn adapters_are_listed_and_parsed(backend: Backend) {
    let device = backend.device();
    assert_eq!(
        ["wgpu", "wgpu:0"].map(|text| text.parse::<Device>().unwrap()),
        [device.clone(), device.clone()]
    );
    assert_mentions(
        "wgpu:99".parse::<Device>().unwrap_err(),
        ErrorKind::Device,
        &["wgpu:99", "the adapters are wgpu:0"],
    );
    let devices = Device::list().devices;
    let listed = devices.iter().find(|own| own.id == "wgpu:0").unwrap();
    assert_eq!(listed.name, device.name());
    if std::env::var_os("TENSORWELD_DEVICE").is_none() {
        let has_cuda = devices.iter().any(|own| own.id == "cuda:0");
        let is_taken = !has_cuda && !listed.architecture.contains("software");
        assert_eq!(ready(Device::auto_async()).unwrap() == device, is_taken);
    }
}

/// Too large for the interpreter. CUDA is the reference where there is a card, and otherwise the CPU.
fn large_forms(backend: Backend) {
    for (precision, dtype) in
        [(Precision::F32, DType::F32), (Precision::Bf16, DType::BF16), (Precision::F32, DType::F16)]
    {
        let mut cases = Cases::new(precision);
        let small = |inputs: &mut Inputs, shape: [usize; 2]| inputs.of(dtype, shape) * 0.25;
        for [m, k, n] in [[1030, 40, 1100], [700, 72, 777], [130, 3000, 70]] {
            cases.add(&format!("{m} by {k} by {n}"), |inputs| {
                let (a, b) = (small(inputs, [m, k]), small(inputs, [k, n]));
                with_gradients(a.matmul(b), [a, b])
            });
        }
        cases.add("quads", |inputs| {
            let x = inputs.of(dtype, (520, 264));
            [x * inputs.of(dtype, 264), x.gt(0.0), x.softmax(1), x.to_dtype(DType::F32).sum(0)]
        });
        if dtype == DType::F32 {
            cases.add("a folded grid", |_| {
                [(Tensor::arange(65_536 * 128 + 1) % 251).to_dtype(DType::I32)]
            });
            cases.add("sorted scatter", |inputs| {
                [inputs.floats((3000, 9)).index_add(
                    0,
                    inputs.indices(5000, 3000),
                    inputs.floats((5000, 9)),
                )]
            });
            cases.add("long lines", |inputs| {
                let x = inputs.floats((2, 70_001));
                [x.abs().cumsum(1), x.abs().sum(1), x.argsort(1, true)]
            });
        }
        cases.compare([backend, if Device::cuda(0).is_ok() { Backend::Gpu } else { Backend::Cpu }]);
    }
}
