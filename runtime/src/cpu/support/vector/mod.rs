//! A vector of f32s for each instruction set, and functions that are compiled once for each.

/// Methods that are one expression of intrinsics each.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the trait's contract is that of the intrinsics.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(super) use neon::Pair as Baseline;
#[cfg(not(target_arch = "aarch64"))]
pub(super) use portable::Portable as Baseline;

/// Whether the instructions that the program was built for include a fused multiply-add.
pub const BASELINE_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

/// # Safety
/// Every method needs the processor to have the vector's instructions, and any pointer to be valid
/// for as many elements as are read or written. `load` needs no alignment.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn load_i8(from: *const i8) -> Self;
    /// An f16 for each four lanes.
    unsafe fn load_scales(from: *const u16) -> Self;
    /// The integers that the lanes' bits make under a mask.
    unsafe fn masked(self, mask: i32) -> Self;
    /// Each lane's upper sixteen bits, moved down.
    unsafe fn high_halves(self) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// Either, if one is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// Transposes eight rows of eight.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) {
        for row in 0..8 {
            for col in 0..8 {
                // SAFETY: both squares are valid.
                unsafe {
                    *to.add(col * to_pitch + row) = *from.offset(row as isize * from_pitch).add(col)
                };
            }
        }
    }

    unsafe fn sum(self) -> f32;
    unsafe fn largest(self) -> f32;
}

/// Defines an unsafe function that takes an `Isa` first, and whose body is compiled for each of
/// them with `V` as its [`Vector`] and `FMA` as in [`math`](super::math). Whatever the body calls
/// must be inlined, or it is compiled for the baseline.
macro_rules! vectorised {
    ($(#[$doc:meta])* $visibility:vis unsafe fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        $(#[$doc])*
        #[allow(clippy::too_many_arguments)]
        $visibility unsafe fn $name(isa: $crate::cpu::Isa, $($argument: $type),*) $(-> $result)? {
            use $crate::cpu::Isa;
            use $crate::cpu::support::vector::{BASELINE_FMA, Baseline, Vector};

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            unsafe fn generic<V: Vector, const FMA: bool>($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2($($argument: $type),*) $(-> $result)? {
                // SAFETY: the contract is the same.
                unsafe { generic::<std::arch::x86_64::__m256, true>($($argument),*) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            unsafe fn avx512($($argument: $type),*) $(-> $result)? {
                // SAFETY: the contract is the same.
                unsafe { generic::<std::arch::x86_64::__m512, true>($($argument),*) }
            }

            // SAFETY: an `Isa` is only ever one that the processor has.
            unsafe {
                match isa {
                    Isa::Baseline => generic::<Baseline, BASELINE_FMA>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => avx2($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => avx512($($argument),*),
                }
            }
        }
    };
}

pub(super) use vectorised;
