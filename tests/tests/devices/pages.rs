//! Caches with pages, as a server uses them.

use tensorweld::nn::{KvCache, Linear, Rope, merge_heads, split_heads};
use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::Precision;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::{Backend, Cases, Inputs, assert_close, on_each_device};

use crate::size_classes::keep;

on_each_device!(a_layer_over_pages, many_sequences_with_grouped_heads, sequences_come_and_go);

const B: Dim = Dim::up_to(3).named("B");
const T: Dim = Dim::up_to(70).named("T");

/// A layer with rotary positions, whose calls have `pages` of `size` for each sequence.
fn layer(precision: Precision, dtype: DType, [pages, size]: [i64; 2], total: i64) -> Cases {
    let mut cases = Cases::new(precision);
    let qkv = Linear::new(64, 128);
    let caches = [(); 2].map(|()| {
        let mut cache = KvCache::new((total, 1, size, 32));
        [cache.keys, cache.values] =
            [(); 2].map(|()| Buffer::new(Tensor::randn((total, 1, size, 32)).to_dtype(dtype)));
        cache
    });
    keep(&mut cases, &(qkv.clone(), caches));
    let step = |inputs: &mut Inputs, batch: Dim, length: Dim, is_plain: bool| {
        let parts = qkv.forward(inputs.floats((batch, length, 64))).split((64, 32, 32), -1);
        let [q, k, v] = [0, 1, 2].map(|at| split_heads(parts[at], if at == 0 { 2 } else { 1 }));
        let start = inputs.indices(batch, pages * size - 69);
        let own = Tensor::arange(pages).flip(0) * 3 + Tensor::arange(batch).unsqueeze(1);
        let table = (own + inputs.indices((), total)) % total;
        let positions = start.reshape((batch, 1, 1)) + Tensor::arange(length);
        let rope = Rope::new(positions, Rope::frequencies(32, 1e4));
        let (q, k, cache) = (rope.forward(q), rope.forward(k), caches[usize::from(is_plain)]);
        if is_plain {
            return [merge_heads(cache.attend_paged(table, start, q, k, v))];
        }
        cache.keys.set(cache.keys.get().write_paged(table, start, k));
        cache.values.set(cache.values.get().write_paged(table, start, v));
        let age = positions.unsqueeze(3) - Tensor::arange(pages * size);
        let score = |s: Tensor| (s * 0.2 - age * 0.01).masked_fill(age.ge(50), f64::NEG_INFINITY);
        [q.paged_attention(cache.keys.get(), cache.values.get(), table, start, None, score)]
    };
    for is_plain in [true, false] {
        cases.add(&format!("decode {is_plain}"), |inputs| step(inputs, B, 1.into(), is_plain));
        cases.add(&format!("prefill {is_plain}"), |inputs| step(inputs, 2.into(), T, is_plain));
    }
    cases
}

fn a_layer_over_pages(backend: Backend) {
    layer(Precision::F32, DType::F32, [1, 200], 5).check(backend);
    layer(Precision::Bf16, DType::BF16, [17, 12], 60).check(backend);
}

/// Enough of them for a GPU to take a group's heads together on tensor cores.
fn many_sequences_with_grouped_heads(backend: Backend) {
    const PAGES: i64 = 13;
    let mut cases = Cases::new(Precision::F32);
    for (dtype, group, width, is_plain) in [(DType::BF16, 3, 128, true), (DType::F16, 8, 64, false)]
    {
        cases.add(&format!("{group} heads of {width}"), |inputs| {
            let [k, v] = [(); 2].map(|()| inputs.of(dtype, (7, 2, 12, width)));
            let (q, table) =
                (inputs.of(dtype, (17, 2 * group, 1, width)), inputs.indices((17, PAGES), 7));
            let start = inputs.indices(17, PAGES * 12);
            let age = start.reshape((17, 1, 1, 1)) - Tensor::arange(PAGES * 12);
            let reach = Tensor::arange(2 * group).reshape((2 * group, 1, 1)) * 5 + 3;
            let score = |s: Tensor| match is_plain {
                true => s * 0.1,
                false => (s * 0.1 - age * 0.01).masked_fill(age.ge(reach), f64::NEG_INFINITY),
            };
            [q.paged_attention(k, v, table, start, None, score)]
        });
    }
    cases.check(backend);
}

#[test]
fn a_cache_is_neither_gathered_nor_copied() {
    for pages in [[1, 4096], [256, 16]] {
        let module = rewrite(&layer(Precision::Bf16, DType::BF16, pages, 8 * pages[0]).module());
        let on_gpu = Tier::ALL.map(|tier| compile(&module, tier).plan.entries);
        let arenas = on_gpu.iter().flatten().map(|own| own.arena_bytes);
        let on_cpu = tensorweld_codegen_cpu::compile(&module).plan.entries;
        for arena in arenas.chain(on_cpu.iter().map(|own| own.arena_bytes)) {
            assert!(arena.at_bounds() < 4096 * 32 * 2, "{pages:?}: {arena}");
        }
    }
}

#[tensorweld::model]
mod server {
    use tensorweld::{nn::KvCache, prelude::*};

    const B: Dim = Dim::up_to(3);
    const T: Dim = Dim::up_to(20);

    #[init]
    fn init() -> KvCache {
        let mut cache = KvCache::new((9, 1, 8, 8));
        cache.keys = Buffer::new(Tensor::full((9, 1, 8, 8), f64::NAN));
        cache.values = Buffer::new(Tensor::full((9, 1, 8, 8), f64::NAN));
        cache
    }

    #[forward]
    fn prefill(cache: &KvCache, x: Tensor![f32; 1, 1, T, 8], pages: Tensor![i64; 1, 3]) -> Tensor {
        cache.attend_paged(pages, Tensor::arange(1), x, x.sin(), x.cos())
    }

    #[forward]
    fn decode(
        cache: &KvCache,
        x: Tensor![f32; B, 1, 1, 8],
        pages: Tensor![i64; B, 3],
        start: Tensor![i64; B],
    ) -> Tensor {
        cache.attend_paged(pages, start, x, x.sin(), x.cos())
    }

    #[forward]
    fn whole(x: Tensor![f32; 1, 1, T, 8]) -> Tensor {
        x.causal_attention(x.sin(), x.cos())
    }
}

fn sequences_come_and_go(backend: Backend) {
    let mut model = backend.build(server::Model::builder());
    let tokens = |seed: usize, count: usize| {
        Vec::from_iter((0..8 * count).map(|at| ((at * 7 + seed) % 19) as f32 / 9.0))
    };
    let (long, short) = (tokens(0, 18), tokens(5, 4));
    let wanted = [&long, &short].map(|x| model.whole(x).unwrap().to_vec().unwrap());
    let (long_pages, short_pages) = ([7i64, 2, 4], [5i64, -1, 99]);

    let first = model.prefill(&long[..8 * 16], long_pages).unwrap().to_vec().unwrap();
    assert_close("a prompt", &first, &wanted[0][..8 * 16], 1e-5);
    let next = model.decode(&long[8 * 16..8 * 17], long_pages, [16i64]).unwrap().to_vec().unwrap();
    assert_close("a token", &next, &wanted[0][8 * 16..8 * 17], 1e-5);
    model.prefill(&short[..8 * 3], short_pages).unwrap();

    let x = [&short[8 * 3..], &long[8 * 17..]].concat();
    let mut beside = |other: [i64; 3], start: i64| {
        model.decode(&x, [short_pages, other].concat(), [3, start]).and_then(|y| y.to_vec())
    };
    let both = beside(long_pages, 17).unwrap();
    assert_close("two tokens", &both, &[&wanted[1][8 * 3..], &wanted[0][8 * 17..]].concat(), 1e-5);
    assert_eq!(beside([0, 0, 0], 0).unwrap()[..8], both[..8], "a neighbour changes no bit");

    for (pages, start, cause) in
        [([7, 2, 9], 17, "page"), ([7, -1, 4], 17, "page"), (long_pages, 24, "start")]
    {
        let error = beside(pages, start).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(beside(long_pages, 17).unwrap(), both);
}
