//! Seeded random loops, whose carries meet through pointwise operations, masks and products.

use fastrand::Rng;
use tensorweld_ir::graph::Module;
use tensorweld_ir::{DType, Dim, Precision, Recording, Tensor, grad, scan};

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(21).named("T");

/// A model with one loop, whose entry point returns some of its results and perhaps gradients.
pub fn random_recurrence(seed: u64) -> Module {
    let mut rng = Rng::with_seed(seed);
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("run", false);
    let (batch, width) = ([B, 1.into(), 2.into()][rng.usize(..3)], [1, 4, 5, 8][rng.usize(..4)]);
    let (length, time_axis) = ([T, T, 1.into(), 12.into()][rng.usize(..4)], rng.i64(0..3));
    let mut shape = vec![batch, width.into()];
    shape.insert(time_axis as usize, length);
    let x = recording.input("x", DType::F32, shape);
    let first = recording.input("first", DType::F32, (batch, width));
    let gains = recording.input("gains", DType::F32, width);
    let weights = recording.input("weights", DType::F32, (4 * width, width));

    let starts = [first, first.zeros_like(), first * 0.5];
    let carries = Vec::from_iter((0..rng.usize(..4)).map(|_| starts[rng.usize(..3)]));
    let sequence = x.movedim(time_axis, 0);
    let (last, all) = scan(carries, (sequence, sequence.flip(0)), |carries, (a, b)| {
        let mut turn = Turn { rng: &mut rng, pool: vec![a, b, gains.expand((batch, width))] };
        turn.pool.extend(&carries);
        for _ in 0..turn.rng.usize(..6) {
            let made = turn.value([a, b], weights * 0.2);
            turn.pool.push(made);
        }
        let next = carries.iter().map(|&carry| match turn.rng.usize(..6) {
            0 => turn.pick(),
            1 => carry + turn.pick() * 0.1,
            2 => a.gt(-0.5).where_cond(turn.pick(), carry),
            _ => carry * b.sigmoid() * 0.5 + turn.pick() * 0.5,
        });
        (Vec::from_iter(next), vec![turn.pick(), turn.pick()])
    });
    let mut outputs = Vec::from_iter(last.into_iter().chain(all));
    rng.shuffle(&mut outputs);
    outputs.truncate(rng.usize(1..=outputs.len()));
    if rng.bool() {
        let terms = outputs.iter().map(|&y| (y * 0.3).sin().sum_all());
        let loss = terms.fold(Tensor::zeros(()), |sum, term| sum + term);
        outputs.extend(grad(loss, [x, first, gains, weights]));
    }
    recording.end_entry(&outputs);
    recording.finish(Vec::new()).expect("the generator makes valid models")
}

struct Turn<'r> {
    rng: &'r mut Rng,
    /// Each has a carry's shape.
    pool: Vec<Tensor>,
}

impl Turn<'_> {
    /// Later values are likelier.
    fn pick(&mut self) -> Tensor {
        let count = self.pool.len();
        self.pool[self.rng.usize(..count).max(self.rng.usize(..count))]
    }

    /// No operation magnifies, so that rounding does not grow from turn to turn.
    fn value(&mut self, slices: [Tensor; 2], weights: Tensor) -> Tensor {
        let (x, y, given) = (self.pick(), self.pick(), slices[self.rng.usize(..2)]);
        let square = weights.chunk(4, 0)[self.rng.usize(..4)];
        match self.rng.usize(..11) {
            0 => (x - y) * 0.5,
            1 => x * given.tanh(),
            2 => -x / (given.square() + 1.0),
            3 => given.gt(0.0).where_cond(x, 0.25),
            4 => x.tanh() * y.sigmoid(),
            5 => x.linear(square, None) + given,
            6 => square.matmul(x.t()).t(),
            7 => (x.mean_keepdim(1) + y) * 0.5,
            8 => x.flip(1).cumsum(1) / x.size(1),
            9 => x.t().matmul(given).mean(0) * y.sigmoid() * 0.1,
            _ => {
                let gates = (x.linear(weights, None) + given.repeat((1, 4))).chunk(4, 1);
                gates[0].sigmoid() * y * 0.5
                    + gates[1].sigmoid() * gates[2].tanh() * gates[3].sigmoid()
            }
        }
    }
}
