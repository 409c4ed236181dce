//! Loops whose work is hoisted, rotated or made a prefix scan, against the interpreter's plain ones.

use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(pointwise_loops, long_lines, loops_with_products, short_products);

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(19).named("T");

fn linear(h: Tensor, (keep, add): (Tensor, Tensor)) -> (Tensor, Tensor) {
    let h = keep * h + add;
    (h, h)
}

fn pointwise_loops(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, length, width) in [("wide", T * 9, 40), ("odd", T, 7), ("long", T * 500, 1)] {
        cases.add(&format!("linear, {name}"), |inputs| {
            let (x, first) = (inputs.floats((2, length, 2 * width)), inputs.floats((2, width)));
            let halves = x.transpose(0, 1).chunk(2, -1);
            let (last, all) = scan(first, (halves[0].sigmoid(), halves[1]), linear);
            with_gradients(all.transpose(0, 1) + last.unsqueeze(1), [x, first])
        });
    }
    cases.add("a rotation with a learned angle", |inputs| {
        let (x, angle) = (inputs.floats((T * 9, B, 4)), inputs.floats(4));
        let (cos, sin, blank) = (angle.cos() * 0.9, angle.sin() * 0.9, Tensor::zeros((B, 4)));
        let (_, all) = scan((blank, blank), x, |(re, im), x| {
            let (re, im) = (cos * re - sin * im + x, sin * re + cos * im);
            ((re, im), re)
        });
        with_gradients(all, [x, angle])
    });
    cases.add("resets drop what is not finite, and zero survives large gains", |inputs| {
        let (x, at) = (inputs.floats((T * 9, 5)), Tensor::arange(T * 9).unsqueeze(1));
        let spoiled = x.masked_fill((at % 50).eq(3), f64::NAN);
        let reset = scan(Tensor::zeros(5), (spoiled, (at % 50).eq(30)), |h, (x, resets)| {
            linear(h.masked_fill(resets, 0.0), (x.ones_like() * 0.5, x))
        });
        let late = (at.lt(150).where_cond(x * 1e30, 0.5), x.masked_fill(at.lt(150), 0.0));
        [reset.0, reset.1, scan(Tensor::zeros(5), late, linear).1]
    });
    cases.add("not linear, with a count and a delay", |inputs| {
        let (x, gain) = (inputs.floats((T * 2, B, 6)), inputs.floats(6));
        let first = (Tensor::zeros((B, 6)), Tensor::full((B, 6), 0), Tensor::ones((B, 6)));
        let ((last, count, before), all) = scan(first, x, |(h, count, before), x| {
            let h = (h * gain * 0.5 + x - before).tanh();
            ((h, count + x.gt(0.0).to_dtype(DType::I64), x), (h * x).sum(1))
        });
        [with_gradients(all.sum(0) + last.sum(1), [x, gain]), vec![count, before]].concat()
    });
    cases.add("only the last carry, in bf16", |inputs| {
        let first = inputs.of(DType::BF16, (T, 3));
        [scan(first, Tensor::arange(T), |h, _| ((h * 0.5).cos(), ())).0]
    });
    cases.add("logcumsumexp", |inputs| {
        let x = inputs.floats((T, 37));
        let hidden = (x * 9.0).masked_fill(x.lt(-1.0), f64::NEG_INFINITY);
        [with_gradients(x.logcumsumexp(0), [x]), vec![hidden.logcumsumexp(1)]].concat()
    });
    cases.check(backend);
}

/// A GPU cuts these into parts.
fn long_lines(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let carry = Buffer::new(Tensor::randn((1, 37)));
    cases.weights([carry.slot()]);
    cases.add("along", |inputs| {
        let (x, counts) = (inputs.floats(T * 1501), inputs.indices((B, T * 901), 9));
        [with_gradients(x.logcumsumexp(0), [x]), vec![counts.cumsum(1)]].concat()
    });
    cases.add("across, from state and back into it", |inputs| {
        let x = inputs.floats((T * 160, 1, 37));
        let (last, all) = scan(carry.get(), ((x + 7.0).sigmoid(), x * 0.01), linear);
        carry.set(last);
        [all]
    });
    cases.check(backend);
}

fn loops_with_products(backend: Backend) {
    for precision in [Precision::F32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        cases.add("gates", |inputs| {
            let (x, first) = (inputs.floats((T, B, 8)), inputs.floats((B, 8)));
            let (w, u, bias) = (inputs.floats((24, 8)), inputs.floats((24, 8)), inputs.floats(24));
            let ((last, cell), all) = scan((first, first * 0.5), x, |(h, cell), x| {
                let gates = x.linear(w * 0.2, None) + h.linear(u * 0.2, Some(bias));
                let gates = gates.to_dtype(DType::F32).chunk(3, -1);
                let cell = gates[0].sigmoid() * cell + gates[1].tanh();
                let h = gates[2].sigmoid() * cell.tanh();
                ((h, cell), h.linear(w, None))
            });
            let y = all.to_dtype(DType::F32).sum(0).narrow(1, 0, 8) + last + cell;
            with_gradients(y, [x, first, w, u, bias])
        });
        if precision == Precision::F32 {
            cases.add("a second derivative", |inputs| {
                let (x, u) = (inputs.floats((T, 2, 4)), inputs.floats((4, 4)));
                let (_, all) = scan(Tensor::zeros((2, 4)), x, |h, x| {
                    let h = h * 0.5 + (x + (u * 0.2).matmul(h.t()).t()).tanh();
                    (h, h)
                });
                with_gradients(grad(all.square().sum_all(), x), [x, u])
            });
        }
        cases.check(backend);
    }
}

/// The sizes are such that each tile is chosen, with and without a split and further loads.
fn short_products(backend: Backend) {
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        for (rows, n, k) in [
            (T + 1, 20, 1096),
            (T * 2, 776, 40),
            (T * 7, 420, 24),
            (T + 1, 8, 4104),
            (T + 1, 37, 50),
        ] {
            cases.add(&format!("{n} by {k}"), |inputs| {
                let (x, y) = (inputs.floats((rows, k)), inputs.floats((rows, n)));
                let (w, u) = (inputs.floats((n, k)), inputs.floats((k, n)));
                let (_, all) = scan(x, Tensor::arange(2), |x, _| {
                    let results = [x.linear(w, None) + y, x.matmul(u)];
                    // The next turn waits for both products, but gets none of their rounding.
                    let waits = results.map(|own| own.amax(1).unsqueeze(1).lt(1e9));
                    ((waits[0] & waits[1]).where_cond(-x, 0.0), results)
                });
                all
            });
        }
        for count in [2, 3, 4] {
            cases.add(&format!("{count} gates in the product's epilogue"), |inputs| {
                let (x, w) = (inputs.floats((3, T, 24 * count)), inputs.floats((24, 24 * count)));
                let (_, all) = scan(Tensor::ones((T, 24)), x, |h, x| {
                    let gates = (h.matmul(w * 0.1) + x).to_dtype(DType::F32).chunk(count, 1);
                    let h = gates.iter().fold(h, |h, gate| h * 0.5 + gate.sigmoid());
                    (h, h)
                });
                [all]
            });
        }
        cases.check(backend);
    }
}
