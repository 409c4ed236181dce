//! Measures what the processor can do at best, since it does not say.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::{Isa, Pool};
use crate::report::Limits;

/// What all threads read together: more than a cache holds.
const STREAM_BYTES: usize = 256 << 20;
const PATIENCE: Duration = Duration::from_millis(100);
const TURNS: usize = 1 << 18;
/// Enough independent sums to hide a multiply-add's latency.
const CHAINS: usize = 10;

pub(super) fn measure(pool: &Pool, isa: Isa) -> Limits {
    let threads = pool.threads();
    let words = vec![1u64; STREAM_BYTES / size_of::<u64>()];
    let shares: Vec<&[u64]> = words.chunks(words.len().div_ceil(threads)).collect();
    let reading = best_seconds(|| {
        pool.for_each(shares.len(), &|share| {
            black_box(shares[share].iter().fold(0, |sum, word| sum ^ word));
        });
    });
    let (lanes, spin) = spinner(isa);
    // SAFETY: the processor has the instruction set.
    let spinning = best_seconds(|| pool.for_each(threads, &|_| unsafe { spin() }));
    let flops = (2 * threads * TURNS * CHAINS * lanes) as f64 / spinning;
    // Products of every type are computed in f32.
    Limits { bytes: STREAM_BYTES as f64 / reading, f32: flops, tf32: flops, bf16: flops }
}

fn best_seconds(work: impl Fn()) -> f64 {
    let (first, mut best) = (Instant::now(), Duration::MAX);
    while first.elapsed() < PATIENCE || best == Duration::MAX {
        let start = Instant::now();
        work();
        best = best.min(start.elapsed());
    }
    best.as_secs_f64()
}

/// The width of a vector, and a function that does nothing but multiply and add such vectors.
fn spinner(isa: Isa) -> (usize, unsafe fn()) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn avx2() {
        spin::<8>(f32::mul_add);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    fn avx512() {
        spin::<16>(f32::mul_add);
    }

    match isa {
        Isa::Baseline => (4, || spin::<4>(|a, b, c| a * b + c)),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => (8, avx2),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => (16, avx512),
    }
}

#[inline(always)]
fn spin<const LANES: usize>(mul_add: impl Fn(f32, f32, f32) -> f32) {
    let (mut sums, half) = black_box(([[1f32; LANES]; CHAINS], 0.5));
    for _ in 0..TURNS {
        for sum in &mut sums {
            for lane in sum {
                *lane = mul_add(*lane, half, half);
            }
        }
    }
    black_box(sums);
}
