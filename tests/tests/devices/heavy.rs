//! Stencils, prefix scans, tables, attention's regions and nested loops, against the interpreter.

use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(stencils, prefix_scans, tables, nested_loops, bounds_of_zero);

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(19).named("T");

fn stencils(backend: Backend) {
    for (precision, dtype) in [(Precision::F32, DType::F32), (Precision::Bf16, DType::BF16)] {
        let mut cases = Cases::new(precision);
        for (channels, size, stride, dilation) in
            [(24, 7, 1, 1), (16, 3, 2, 1), (5, 3, 1, 2), (136, 2, 3, 1)]
        {
            cases.add(&format!("depthwise, {channels} channels"), |inputs| {
                let (x, filter) = (
                    inputs.of(dtype, (2, T + 1, 11, channels)),
                    inputs.floats((channels, 1, size, size)),
                );
                let y = x.movedim(-1, 1).conv2d(
                    filter,
                    None,
                    stride,
                    size / 2 * dilation,
                    dilation,
                    channels,
                );
                with_gradients(y, [x, filter])
            });
        }
        cases.add("padded unevenly, and by more than a window", |inputs| {
            let (x, filter) = (inputs.of(dtype, (2, 8, T, 9)), inputs.floats((8, 1, 3, 3)));
            let padded = x.pad(2, 5, 0, 0.0).pad(3, 0, 4, 0.0);
            with_gradients(padded.conv2d(filter, None, (1, 2), 1, 1, 8), [x, filter])
        });
        cases.add("along one axis", |inputs| {
            let (x, filter) = (inputs.of(dtype, (B, 12, 70)), inputs.floats((12, 1, 5)));
            with_gradients(x.conv1d(filter, None, 1, 2, 1, 12), [x, filter])
        });
        for ceil_mode in [false, true] {
            cases.add(&format!("pools, ceil_mode {ceil_mode}"), |inputs| {
                let x = inputs.of(dtype, (B, 8, T + 2, 10));
                let largest = with_gradients(x.max_pool2d_with(3, 2, 1, 1, ceil_mode), [x]);
                [largest, with_gradients(x.avg_pool2d_with((3, 2), 2, 1, ceil_mode, false), [x])]
                    .concat()
            });
        }
        cases.check(backend);
    }
}

fn prefix_scans(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, shape, axis) in [
        ("rows", [B, T, 37.into()], 2),
        ("columns", [B, T, 37.into()], 1),
        ("long", [1.into(), 2.into(), T * 600], 2),
    ] {
        cases.add(name, |inputs| {
            let x = inputs.floats(shape);
            let near_one = x * 0.01 + 1.0;
            let counts = x.gt(0.0).to_dtype(DType::I32).cumsum(axis);
            [
                with_gradients(x.abs().cumsum(axis), [x]),
                vec![counts, near_one.cumprod(axis), near_one.prod(axis)],
            ]
            .concat()
        });
    }
    cases.add("products with zeros", |inputs| {
        let x = (inputs.floats((40, 6)) * 2.0).round();
        [with_gradients(x.prod(1), [x]), with_gradients(x.cumprod(1), [x])].concat()
    });
    cases.check(backend);
}

fn tables(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("looked up", |inputs| {
        let at = inputs.indices(T, 1001);
        let sines = Tensor::from_values((0..1001).map(|at| f64::from(at).sin()));
        let squares = Tensor::from_values((0..1001_i64).map(|at| at * at * 1_000_003));
        [sines.index_select(0, at), squares.index_select(0, at), sines]
    });
    cases.add("multiplied", |inputs| {
        let matrix =
            Tensor::from_values((0..24 * 40).map(|at| f64::from(at).cos())).reshape((24, 40));
        [inputs.floats((T, 24)).matmul(matrix)]
    });
    cases.check(backend);
}

fn nested_loops(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("a scan in a scan in a checkpoint", |inputs| {
        let (x, weight) = (inputs.floats((B, T, 8)), inputs.floats((8, 8)));
        let cell = |h: Tensor, x: Tensor| {
            let h = checkpoint(h, |h| (h.matmul(weight) * 0.2 + x).tanh());
            (h, h)
        };
        let y = checkpoint(x, |x| scan(Tensor::zeros(8), x, |h, row| scan(h * 0.5, row, cell)).1);
        with_gradients(y, [x, weight])
    });
    cases.check(backend);
}

fn bounds_of_zero(backend: Backend) {
    const Z: Dim = Dim::up_to(0).named("Z");
    let mut cases = Cases::new(Precision::F32);
    cases.add("product", |inputs| {
        let (a, b) = (inputs.floats((T, Z)), inputs.floats((3, Z)));
        with_gradients(a.matmul(b.t()), [a, b])
    });
    cases.check(backend);
}
