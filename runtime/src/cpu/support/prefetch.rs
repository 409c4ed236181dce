//! Fetching memory ahead of its use. A prefetch never faults, whatever the address.

pub(super) const LINE: usize = 64;

/// Equally spaced addresses.
#[derive(Clone, Copy, Default)]
pub(super) struct Sweep {
    at: *const u8,
    step: isize,
    left: usize,
}

impl Sweep {
    /// Fetches the next one, if there is one.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.left > 0 {
            line(self.at);
            (self.at, self.left) = (self.at.wrapping_offset(self.step), self.left - 1);
        }
    }
}

/// Some sweeps, each `shift` bytes on from the last.
#[derive(Clone, Copy, Default)]
struct Block {
    sweep: Sweep,
    shift: isize,
    sweeps: usize,
}

/// Memory that will soon be wanted, for a loop that is busy with arithmetic to ask for a line at a
/// time. Asked for together, the lines would wait for each other.
#[derive(Default)]
pub(super) struct Wanted {
    blocks: [Block; 6],
    added: usize,
    done: usize,
    current: Sweep,
}

impl Wanted {
    /// Adds equally spaced runs of bytes, if there is room.
    pub fn add(&mut self, at: *const u8, runs: usize, pitch: isize, bytes: usize) {
        let along = (LINE as isize, (at.addr() % LINE + bytes).div_ceil(LINE));
        let [(step, left), (shift, sweeps)] =
            if runs > along.1 { [(pitch, runs), along] } else { [along, (pitch, runs)] };
        if let Some(block) = self.blocks.get_mut(self.added).filter(|_| sweeps > 0) {
            *block = Block { sweep: Sweep { at, step, left }, shift, sweeps };
            self.added += 1;
        }
    }

    /// The sweep that is under way, or else the next.
    #[inline(always)]
    pub fn sweep(&mut self) -> &mut Sweep {
        if self.current.left == 0 && self.done < self.added {
            let Block { sweep, shift, sweeps } = &mut self.blocks[self.done];
            self.current = *sweep;
            (sweep.at, *sweeps) = (sweep.at.wrapping_offset(*shift), *sweeps - 1);
            self.done += usize::from(*sweeps == 0);
        }
        &mut self.current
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
