//! Seeded random models: views, broadcasts, reductions, products, indices, loops, gradients and state,
//! over constant and run-time sizes.

use fastrand::Rng;
use tensorweld_ir::graph::Module;
use tensorweld_ir::record::mistakes;
use tensorweld_ir::{
    Buffer, DType, Dim, Param, Precision, Recording, Tensor, checkpoint, grad, scan,
};

const B: Dim = Dim::up_to(5).named("B");
const T: Dim = Dim::up_to(11).named("T");
/// Keeps the reference interpreter quick.
const MOST_ELEMENTS: usize = 1500;

/// A model with one entry point that returns several values and changes its state.
pub fn random_module(seed: u64) -> Module {
    let mut rng = Rng::with_seed(seed);
    let precision = if rng.usize(..5) == 0 { Precision::Bf16 } else { Precision::F32 };
    let mut recording = Recording::begin(precision);
    let codes =
        Buffer::new((Tensor::arange(144) * 37 % 23 - 11).to_dtype(DType::I8).reshape((12, 12)));
    let mut maker = Maker { rng, pool: Vec::new(), codes: Some(codes), is_smooth: false, depth: 0 };
    let params: Vec<Param> =
        (0..2).map(|_| Param::new(Tensor::randn(maker.shape(false)))).collect();
    let buffer = Buffer::new(Tensor::rand(params[0].shape()));
    let slots = params.iter().map(|param| param.slot()).chain([buffer.slot(), codes.slot()]);
    recording
        .name_state(vec![slots.enumerate().map(|(n, slot)| (format!("s{n}"), slot)).collect()]);

    recording.begin_entry("step", true);
    maker.pool.extend(params.iter().map(|param| param.get()).chain([buffer.get()]));
    let inputs = maker.inputs(&mut recording);
    let steps = maker.rng.usize(2..14);
    maker.grow(steps);
    let mut outputs: Vec<Tensor> = (0..maker.rng.usize(1..3)).map(|_| maker.pick()).collect();
    if maker.rng.bool() {
        let loss = maker.loss();
        outputs.push(grad(loss, inputs[0]));
        for (param, gradient) in loss.backward() {
            param.set(param.get() * 0.9 - gradient.tanh() * 0.1);
        }
    }
    match maker.rng.usize(..5) {
        0 => buffer.set(buffer.get().flip(0) + params[0].get()),
        1 => buffer.set(maker.shaped(&buffer.shape()).tanh()),
        2 => {
            let (first, second) = (params[0].get(), buffer.get());
            buffer.set(first);
            params[0].set(second);
        }
        3 => outputs.push(buffer.get()),
        _ => {}
    }
    finished(recording, &outputs)
}

/// A model with no state or kink, whose entry point returns a number and its gradient for each
/// input. With `second_order`, that number is itself made from a gradient.
pub fn random_smooth_module(seed: u64, second_order: bool) -> Module {
    let mut recording = Recording::begin(Precision::F32);
    let mut maker = Maker {
        rng: Rng::with_seed(seed),
        pool: Vec::new(),
        codes: None,
        is_smooth: true,
        depth: 0,
    };
    recording.begin_entry("slope", false);
    let inputs = maker.inputs(&mut recording);
    maker.grow(5);
    let mut loss = maker.loss();
    if second_order {
        loss = grad(loss, inputs[0]).sin().sum_all();
    }
    finished(recording, &[vec![loss], grad(loss, inputs)].concat())
}

fn finished(mut recording: Recording, outputs: &[Tensor]) -> Module {
    recording.end_entry(outputs);
    recording.finish(vec!["random".into()]).expect("the generator makes valid models")
}

struct Maker {
    rng: Rng,
    /// Floating tensors with at least one axis.
    pool: Vec<Tensor>,
    /// A square of bytes that nothing writes, as quantised weights are.
    codes: Option<Buffer>,
    is_smooth: bool,
    /// How many loops and checkpoints are open.
    depth: usize,
}

impl Maker {
    fn size(&mut self, may_vary: bool) -> Dim {
        match self.rng.usize(..8) {
            0 if may_vary => B,
            1 if may_vary => T,
            _ => [1, 2, 3, 4, 4, 5, 7, 8, 12][self.rng.usize(..9)].into(),
        }
    }

    fn shape(&mut self, may_vary: bool) -> Vec<Dim> {
        (0..self.rng.usize(1..4)).map(|_| self.size(may_vary)).collect()
    }

    fn inputs(&mut self, recording: &mut Recording) -> Vec<Tensor> {
        let shapes = [self.shape(true), vec![B, T, self.size(false)], self.shape(true)];
        let inputs = shapes.map(|shape| recording.input("x", DType::F32, shape));
        self.pool.extend(inputs);
        inputs.into()
    }

    fn grow(&mut self, steps: usize) {
        for _ in 0..steps {
            let x = self.pick();
            let y = match self.rng.usize(..if self.depth == 2 { 10 } else { 11 }) {
                10 => self.looped(x),
                0..=2 => self.elementwise(x),
                3..=5 => self.view(x),
                6 | 7 => self.reduction(x),
                _ => self.heavy(x),
            };
            assert_eq!(mistakes(), 0, "the generator made a mistake on {:?}", x.shape());
            let y = if y.rank() == 0 { y.unsqueeze(0) } else { y };
            if y.rank() < 6
                && y.shape().iter().map(|size| size.bound()).product::<usize>() <= MOST_ELEMENTS
            {
                self.pool.push(y);
            }
        }
    }

    /// Most often one of the latest.
    fn pick(&mut self) -> Tensor {
        let reach = if self.rng.usize(..4) == 0 { self.pool.len() } else { self.pool.len().min(2) };
        self.pool[self.pool.len() - 1 - self.rng.usize(..reach)]
    }

    fn axis(&mut self, x: Tensor) -> i64 {
        self.rng.i64(0..x.rank() as i64)
    }

    fn loss(&mut self) -> Tensor {
        let term = |x: Tensor| (x.to_dtype(DType::F32) * ramp(&x.shape())).sum_all();
        term(self.pool[self.pool.len() - 1]) + term(self.pick().sin())
    }

    /// A tensor of this shape that depends on one of the pool.
    fn shaped(&mut self, shape: &[Dim]) -> Tensor {
        let same: Vec<Tensor> = self.pool.iter().copied().filter(|x| x.shape() == shape).collect();
        if !same.is_empty() && self.rng.usize(..4) > 0 {
            return same[self.rng.usize(..same.len())];
        }
        let (flat, count) =
            (self.pick().reshape(-1), shape.iter().fold(Dim::from(1), |n, &size| n * size));
        let padded = flat.pad(0, 0, count, 0.25).narrow(0, 0, count).reshape(shape.to_vec());
        padded + ramp(shape)
    }

    fn elementwise(&mut self, x: Tensor) -> Tensor {
        let mut shape = x.shape();
        if self.rng.bool() {
            shape[self.rng.usize(..x.rank())] = 1.into();
            shape.drain(..self.rng.usize(..x.rank()));
        }
        match self.rng.usize(..if self.is_smooth { 9 } else { 16 }) {
            0 => x + self.shaped(&shape),
            1 => x * self.shaped(&shape).tanh(),
            2 => self.shaped(&shape) - x,
            3 => x / (self.shaped(&shape).square() + 1.0),
            4 => x.gelu_tanh(),
            5 => (x.tanh() * 1.0).exp() / 4.0,
            6 => x.silu() + -x.cos(),
            7 => (x.square() + 0.5).pow(-0.5).atan(),
            8 => x.sigmoid().log1p().expm1(),
            9 => x.relu(),
            10 => x.gt(0.3).where_cond(self.shaped(&shape), x * 0.5),
            11 => x.dropout(0.4),
            12 => x.to_dtype(DType::BF16),
            13 => x.to_dtype(DType::F32).unsqueeze(0).tril(1),
            14 => x + x.size(0),
            _ => x * (ramp(&shape) * 5.0).to_dtype(DType::I32).fmod(3).to_dtype(DType::I8),
        }
    }

    fn view(&mut self, x: Tensor) -> Tensor {
        let axis = self.axis(x);
        let size = x.size(axis);
        match self.rng.usize(..13) {
            0 => x.transpose(axis, self.axis(x)),
            1 => x.movedim(axis, self.axis(x)),
            2 => x.flatten(axis, -1),
            3 if size.known().is_some_and(|size| size % 2 == 0) => x.unflatten(axis, (2, -1)),
            3 | 4 => x.narrow(axis, size / 3, size / 2 + size.min(1) - size.min(2) / 2),
            5 => x.flip(axis),
            6 => x.pad(axis, self.rng.i64(0..3), self.rng.i64(0..3), 0.5),
            7 => {
                let parts: Vec<Tensor> =
                    (0..self.rng.usize(1..4)).map(|_| self.shaped(&x.shape())).collect();
                Tensor::cat([x].into_iter().chain(parts), axis)
            }
            8 => x.repeat_interleave(2, axis),
            9 => x.slice(axis, 0, size, self.rng.usize(2..4)),
            10 => x.pad(axis, 2, 1, 0.0).unfold(axis, 3, self.rng.usize(1..4)),
            11 => x.roll(self.rng.i64(-2..3), axis),
            _ => Tensor::stack([x, x.sin()], axis),
        }
    }

    fn reduction(&mut self, x: Tensor) -> Tensor {
        let axis = self.axis(x);
        let filled = x.pad(axis, 0, i64::from(x.size(axis).known().is_none()), 0.1);
        match self.rng.usize(..if self.is_smooth { 10 } else { 13 }) {
            0 => x.sum(axis) * 0.3,
            1 => x - filled.mean_keepdim(axis),
            2 => x.softmax(axis),
            3 => x.layer_norm(Some(self.shaped(&[x.size(-1)])), Some(ramp(&[x.size(-1)])), 0.1),
            4 => filled.logsumexp(axis),
            5 => x.cumsum(axis) * 0.3,
            6 => x.sum(if x.rank() > 2 { vec![0, 2] } else { vec![0] }).tanh(),
            7 => x * x.square().sum_all().tanh(),
            8 => (x.tanh() * 0.2 + 1.0).cumprod(axis),
            9 => (x.tanh() * 0.2 + 1.0).prod(axis),
            // The ramp breaks ties, which rounding would otherwise decide.
            10 => (filled + ramp(&filled.shape())).amax(axis),
            11 => (filled + ramp(&filled.shape())).min(axis).0,
            _ => (x + ramp(&x.shape())).sort(axis, self.rng.bool()).0,
        }
    }

    fn looped(&mut self, x: Tensor) -> Tensor {
        let (outside, first) = (self.pool.len(), self.pick());
        self.depth += 1;
        let (kind, axis) = (self.rng.usize(..4), self.axis(x));
        let mut body = |inputs: &[Tensor]| {
            self.pool.extend(inputs);
            self.grow(2);
            let results = (self.shaped(&first.shape()).tanh(), self.pool[self.pool.len() - 1]);
            self.pool.truncate(outside);
            results
        };
        let result = if kind == 0 {
            checkpoint(x, |x| body(&[x]).1)
        } else {
            let (last, all) = scan(first, x.movedim(axis, 0), |carry, x| {
                let (next, y) = body(&[carry, x.unsqueeze(0)]);
                (next + carry * 0.5, y + carry.sum_all().tanh())
            });
            if kind == 1 { last } else { all }
        };
        self.depth -= 1;
        result
    }

    /// A pool or a depthwise convolution.
    fn stencil(&mut self, size: Dim) -> Tensor {
        let channels = self.rng.usize(1..5);
        let sizes = if self.rng.bool() { [size, 6.into()] } else { [2.into(), size + 3] };
        let shape = [sizes[0], channels.into(), sizes[1], 5.into()];
        let image = self.shaped(&shape) + ramp(&shape);
        let [stride, padding, dilation] = [1..4, 0..2, 1..3].map(|range| self.rng.usize(range));
        let [ceil_mode, counts_padding] = [self.rng.bool(), self.rng.bool()];
        match self.rng.usize(..if self.is_smooth { 2 } else { 3 }) {
            0 => {
                let filter = self.shaped(&[channels, 1, 2, 3].map(Dim::from));
                image.conv2d(filter, None, stride, padding, dilation, channels).tanh()
            }
            1 => image.avg_pool2d_with((3, 2), stride, padding, ceil_mode, counts_padding),
            _ => image.max_pool2d_with((2, 3), stride, padding, dilation, ceil_mode),
        }
    }

    fn heavy(&mut self, x: Tensor) -> Tensor {
        let (axis, width, other) = (self.axis(x), x.size(-1), self.size(true));
        let scramble = |count: Dim, bound: Dim| (Tensor::arange(count) * 5 + 3).fmod(bound);
        match self.rng.usize(..12) {
            9 | 10 => self.stencil(other),
            11 => {
                let table =
                    Tensor::from_values((0..self.rng.i32(1..20)).map(|i| f64::from(i).cos()));
                x * table.index_select(0, scramble(width, table.size(0)))
            }
            0 if let Some(codes) =
                self.codes.filter(|_| width.bound() <= 12 && self.rng.bool()) =>
            {
                let weights = codes.get().to_dtype(DType::F32) * 0.03;
                let weights = if self.rng.bool() { weights.t() } else { weights };
                x.matmul(weights.narrow(0, 0, width).narrow(1, 0, 12 - self.rng.usize(..5)))
            }
            0 => x.matmul(self.shaped(&[width, other])) * 0.3,
            1 if self.rng.bool() => {
                let [gate, up] = [(); 2].map(|()| x.linear(self.shaped(&[other, width]), None));
                gate.sigmoid() * up * 0.3
            }
            1 | 2 => x.linear(self.shaped(&[other, width]), Some(self.shaped(&[other]))).tanh(),
            3 if x.rank() > 1 => x.matmul(self.shaped(&x.shape()).t()) * 0.3,
            3 | 4 => x.index_select(axis, scramble(other, x.size(axis))),
            5 => {
                let index = scramble(x.size(axis), other);
                let mut shape = x.shape();
                shape[axis as usize] = other;
                self.shaped(&shape).index_add(axis, index, x)
            }
            6 => {
                let logits = x.unsqueeze(0).flatten(0, -2);
                logits.cross_entropy_per_item(scramble(logits.size(0), width))
            }
            7 => {
                let (length, heads) = (self.size(true), self.rng.usize(1..3));
                let parts = self.shaped(&[2.into(), length, Dim::from(8 * (2 + 2 * heads))]);
                let parts = parts.tanh().split((16, 8 * heads, 8 * heads), -1);
                let [q, k, v] =
                    [0, 1, 2].map(|at| parts[at].unflatten(-1, (-1, 8)).transpose(1, 2));
                let mixed = match self.rng.usize(..6) {
                    0 => q.sliding_attention(k, v, 3),
                    1 => q.biased_attention(k, v, self.shaped(&[length, length])),
                    2 | 3 => q.causal_attention(k, v),
                    _ => q.attention(k, v),
                };
                mixed.transpose(1, 2).flatten(2, 3)
            }
            _ => {
                let image = self.shaped(&[other, 2.into(), 5.into(), 4.into()]);
                let (groups, stride) = (self.rng.usize(1..3), self.rng.usize(1..3));
                let filter = self.shaped(&[2, 2 / groups, 3, 2].map(Dim::from));
                image.conv2d(filter, None, stride, 1, 1, groups).tanh()
            }
        }
    }
}

/// Distinct numbers within ±1.
fn ramp(shape: &[Dim]) -> Tensor {
    let count = shape.iter().fold(Dim::from(1), |count, &size| count * size);
    (Tensor::arange(count) * 0.7).sin().reshape(shape.to_vec())
}
