//! Sorts, selection, searches and scatters, at sizes that reach each of their kernels.

use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(sorts, selections, scatters, sorted_scatters, overwrites, odd_shapes);
on_each_device!(narrow_scatters, computed_places);

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(19).named("T");

/// Keys with many ties, both zeros, infinities and NaN.
fn awkward(x: Tensor) -> Tensor {
    let coarse = (x * 40.0).round();
    (coarse / coarse.abs().gt(2.0).to_dtype(DType::F32)).masked_fill(coarse.eq(7.0), -0.0)
        * coarse.ne(9.0).to_dtype(DType::F32)
}

fn sorts(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, rows, length) in [
        ("in part of a warp", T, T + 2),
        ("in a warp", B, T * 13),
        ("in a block", B, T * 150),
        ("in tiles", B, T * 250),
    ] {
        cases.add(name, |inputs| {
            let (x, small) = (inputs.floats((rows, length)), inputs.indices((rows, length), 700));
            let wide = (small - 300) * (1_i64 << 33) + small % 3;
            [x.argsort(1, false), awkward(x).argsort(1, true), wide.argsort(1, true)]
        });
    }
    cases.add("many tiles, with digits to skip", |inputs| {
        [(inputs.indices(T * 7000, 200) * (1 << 16)).argsort(0, false)]
    });
    cases.add("integers of known ranges", |inputs| {
        let x = inputs.indices((B, 300), 90) - 20;
        let near = x.clamp(0, 31);
        let keys =
            [near, near - 1, near * 9 + near % 8, x.lt(9).where_cond(9, x), near * (1_i64 << 59)];
        keys.map(|keys| keys.argsort(1, true))
    });
    cases.add("narrow keys", |inputs| {
        let (x, small) = (inputs.of(DType::BF16, (B, 300)), inputs.of(DType::I32, (B, 300)) - 50);
        [
            x.argsort(1, true),
            x.gt(0.0).argsort(1, true),
            small.argsort(0, false),
            small.topk(2, 1).1,
        ]
    });
    cases.add("routing", |inputs| {
        let chosen = inputs.floats((T * 120, 32)).topk(2, 1).1;
        [chosen.reshape(-1).argsort(0, false), chosen.bincount(32)]
    });
    cases.add("searching", |inputs| {
        let (sorted, x) = (awkward(inputs.floats((B, T))).sort(1, false).0, inputs.floats((B, 40)));
        let steps = Tensor::arange(T) / 3;
        let among_integers = steps.searchsorted(inputs.indices((B, 5), 8), true);
        [
            sorted.searchsorted(awkward(x), false),
            sorted.searchsorted(awkward(x), true),
            among_integers,
        ]
    });
    cases.check(backend);
}

fn selections(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (count, length) in [(3, T + 3), (12, T + 12), (5, T * 500 + 5), (700, T * 500 + 700)] {
        cases.add(&format!("the largest {count}"), |inputs| {
            let x = inputs.floats((B, length));
            let of_integers = inputs.indices(length, 50).topk(count, 0).1;
            [
                with_gradients(x.topk(count, 1).0, [x]),
                vec![awkward(x).topk(count, 1).1, of_integers],
            ]
            .concat()
        });
    }
    for length in [T + 1, T * 900 + 1] {
        cases.add(&format!("thresholds among {length:?}"), |inputs| {
            let x = inputs.floats((B, length)) * 4.0;
            [
                x.keep_top_k(6),
                x.round().keep_top_k(900),
                x.keep_top_p(0.6, 0.1),
                x.round().keep_top_p(0.9, 2.0),
            ]
        });
    }
    cases.check(backend);
}

fn scatters(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, count) in [("few", Dim::from(3)), ("many", T * 40)] {
        cases.add(name, |inputs| {
            let (x, source) = (inputs.floats((9, 5)), inputs.floats((count, 5)));
            let (each, tied) =
                (inputs.indices((count, 5), 8), source + (source.round() - source).detach());
            let rows = inputs.indices((count, 1), 8).expand((count, 5));
            let all = [x.scatter_add(0, rows, source), x.scatter_max(0, rows, tied)];
            let all = Tensor::stack(
                [all, [x.scatter_mean(0, each, source), x.scatter_max(0, each, source)]].concat(),
                0,
            );
            with_gradients(all, [x, source])
        });
    }
    cases.add("counts", |inputs| {
        [inputs.indices((T, 300), 5000).bincount(5000), inputs.indices(T, 4).bincount(T + 4)]
    });
    cases.check(backend);
}

/// A GPU totals these in fixed point: in a block, in pieces of the rows, and in scratch space.
fn narrow_scatters(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, count, slots, cols) in [
        ("in blocks", T * 100, 5000, 1),
        ("in pieces", T * 500, 70, 3),
        ("in scratch space", T * 400, 17_000, 1),
        ("in scratch space, in rows", T * 100, 2100, 5),
    ] {
        cases.add(name, |inputs| {
            let (x, any) = (inputs.floats((2, count, cols)), inputs.indices((2, count, 1), slots));
            // Half of the rows go to three slots.
            let to = any.lt(slots / 2).where_cond(any % 3, any);
            let (index, zeros) = (to.expand(x.shape()), Tensor::zeros((2, slots, cols)));
            // Each slot's terms have a size of their own, from 2^-100 to 2^100.
            let size = |slot: Tensor| ((slot % 201) - 100).to_dtype(DType::F32).exp2();
            let scaled = zeros.scatter_add(1, index, x.abs() * size(to));
            [
                scaled / size(Tensor::arange(slots).unsqueeze(1)),
                zeros.scatter_add(1, index, awkward(x * 0.5)),
                zeros.scatter_max(1, index, awkward(x * 0.5)),
                zeros.scatter_mean(1, index, x),
            ]
        });
    }
    cases.check(backend);
}

/// Writes to state whose places come from kernels of other kinds.
fn computed_places(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let [table, cache] = [(); 2].map(|()| Buffer::new(Tensor::randn((50, 6))));
    let line = Buffer::new(Tensor::randn(50));
    cases.weights([table.slot(), cache.slot(), line.slot()]);
    type Choose = fn(Tensor) -> Tensor;
    let choices: [(&str, Choose); 5] = [
        ("a maximum", |x| x.argmax(1)),
        ("a count", |x| x.gt(0.0).sum(1)),
        ("a sort", |x| x.select(1, 0).argsort(0, false)),
        ("a scan", |x| x.select(1, 0).gt(0.0).cumsum(0)),
        ("a product", |x| x.sign().matmul(Tensor::ones((6, 1))).abs().to_dtype(DType::I64)),
    ];
    for (name, choose) in choices {
        for (kind, count) in [("many", T + 1), ("one", Dim::from(1))] {
            cases.add(&format!("{kind} by {name}"), |inputs| {
                let x = inputs.floats((count, 6));
                let rows = choose(x).reshape((count, 1));
                table.set(table.get().scatter(0, rows.expand((count, 6)), x));
                line.set(line.get().scatter(0, rows.squeeze(1), x.amax(1)));
                cache.set(cache.get().write_at(0, rows.amax(0), x));
                [table.get() + cache.get() + line.get().unsqueeze(1)]
            });
        }
    }
    cases.check(backend);
}

/// Enough rows and slots for a GPU to sort them, and for the CPU to have several tiles.
fn sorted_scatters(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("messages, most of them to a few nodes", |inputs| {
        let (x, from) = (inputs.floats((40, 66)), inputs.indices(T * 1000, 40));
        let any = inputs.indices(T * 1000, 8200);
        let to = any.lt(1000).where_cond(any * 8, any.lt(7000).where_cond(any % 2 + 5, 8199));
        let nodes = Tensor::zeros((8200, 66));
        let messages = (x.index_select(0, from) * 4.0).round();
        let largest = nodes.scatter_max(0, to.unsqueeze(1).expand((T * 1000, 66)), messages);
        [nodes.index_add(0, to, messages) + largest]
    });
    cases.add("narrow ones that share a sort", |inputs| {
        let (x, to) = (inputs.floats((T * 300, 6)), inputs.indices(T * 300, 17_000));
        let sums =
            |cols: usize| Tensor::zeros((17_000, cols)).index_add(0, to, x.narrow(1, 0, cols));
        [sums(1), sums(2), sums(3), sums(6)]
    });
    cases.check(backend);
}

fn overwrites(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let table = Buffer::new(Tensor::randn((50, 6)));
    cases.weights([table.slot()]);
    for (name, count) in [("few", Dim::from(3)), ("many", T * 200)] {
        cases.add(name, |inputs| {
            let (x, source) = (inputs.floats((2500, 3)), inputs.floats((count, 3)));
            let (each, rows) = (inputs.indices((count, 3), 2500), inputs.indices((count, 1), 4));
            let both = x.scatter(0, each, source) + x.scatter(0, rows.expand((count, 3)), source);
            [with_gradients(both, [x, source]), vec![x.gt(0.0).scatter(0, each, source.gt(0.0))]]
                .concat()
        });
    }
    cases.add("into state", |inputs| {
        table.set(table.get().scatter(0, inputs.indices((T, 6), 50), inputs.floats((T, 6))));
        []
    });
    cases.add("sums into state", |inputs| {
        table.set(table.get().index_add(0, inputs.indices(12, 5), inputs.floats((12, 6))));
        []
    });
    cases.add("from state", |inputs| {
        [table.get().scatter(1, inputs.indices((50, T), 6), inputs.floats((50, T)))]
    });
    cases.check(backend);
}

fn odd_shapes(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let (line, cube) = (Buffer::new(Tensor::randn(7)), Buffer::new(Tensor::randn((2, 5, 3))));
    cases.weights([line.slot(), cube.slot()]);
    for length in [0, 1] {
        cases.add(&format!("axes of {length}"), |inputs| {
            let (x, y) = (inputs.floats((B, length)), inputs.floats((B, 4)));
            let index = inputs.indices((B, length), 4);
            let scatters =
                [y.scatter(1, index, x), y.scatter_max(1, index, x), y.scatter_mean(1, index, x)];
            let searches = [x.searchsorted(y, true), y.sort(1, false).0.searchsorted(x, false)];
            [&scatters[..], &searches, &[x.argsort(1, true), index.bincount(4), x.keep_top_k(2)]]
                .concat()
        });
    }
    cases.add("no axes", |inputs| {
        let index = inputs.indices((), 5);
        [index.bincount(5), Tensor::arange(5).searchsorted(inputs.floats(()), false)]
    });
    cases.add("into states, which are read afterwards", |inputs| {
        line.set(line.get().scatter(0, inputs.indices(1, 7), 3.0));
        let rows = inputs.indices((2, T, 1), 5).expand((2, T, 3));
        cube.set(cube.get().scatter(1, rows, inputs.floats((2, T, 3))));
        [line.get() * 2.0, cube.get().sum(1)]
    });
    cases.add("in a loop", |inputs| {
        let xs = inputs.floats((B, 2, 12));
        let step = |h: Tensor, x: Tensor| {
            let (sorted, order) = (h + x).sort(1, true);
            (h.scatter_add(1, order % 6, sorted).tanh(), sorted)
        };
        with_gradients(scan(Tensor::zeros((2, 12)), xs, step).1, [xs])
    });
    cases.add("a source with dropout", |inputs| {
        let messages = inputs.of(DType::BF16, (2, T, 9)).dropout(0.5);
        [inputs.floats((2, 6, 9)).index_add(1, inputs.indices(T, 6), messages)]
    });
    cases.check(backend);
}
