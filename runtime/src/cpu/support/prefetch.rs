//! Fetching memory ahead of its use. A prefetch never faults, whatever the address.

pub(super) const LINE: usize = 64;

/// How many lines are asked for at once. More would wait for each other.
const BURST: usize = 12;

/// What remains to be fetched of some equally spaced runs of bytes.
#[derive(Default)]
pub(super) struct Prefetch {
    run: *const u8,
    runs: usize,
    pitch: isize,
    length: usize,
    done: usize,
}

impl Prefetch {
    pub fn new(start: *const u8, runs: usize, pitch: isize, length: usize) -> Prefetch {
        Prefetch { run: start, runs, pitch, length, done: 0 }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        for _ in 0..BURST {
            if self.runs == 0 {
                return;
            }
            line(self.run.wrapping_add(self.done));
            self.done += LINE;
            if self.done >= self.length + self.run.addr() % LINE {
                (self.run, self.runs, self.done) =
                    (self.run.wrapping_offset(self.pitch), self.runs - 1, 0);
            }
        }
    }
}

#[inline(always)]
#[cfg_attr(not(any(target_arch = "aarch64", target_arch = "x86_64")), expect(unused_variables))]
pub(super) fn line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it reads nothing.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it reads nothing.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}
