//! Hashes that are the same on every machine and toolchain.

use crate::scalar::{GOLDEN_GAMMA, mix};
use crate::{DType, Expr};

/// A hash in the making.
#[derive(Clone, Copy)]
pub(crate) struct Mixer(pub u64);

impl Mixer {
    pub fn of(text: &str) -> Mixer {
        Mixer(0).text(text)
    }

    #[inline(always)]
    pub fn word(self, word: u64) -> Mixer {
        Mixer(mix(self.0.wrapping_add(GOLDEN_GAMMA) ^ word))
    }

    pub fn count(self, count: usize) -> Mixer {
        self.word(count as u64)
    }

    pub fn text(self, text: &str) -> Mixer {
        text.bytes().fold(self.count(text.len()), |all, byte| all.word(byte.into()))
    }

    pub fn size(self, size: Expr) -> Mixer {
        self.word(size.portable_hash())
    }

    pub fn sizes(self, sizes: &[Expr]) -> Mixer {
        sizes.iter().fold(self.count(sizes.len()), |all, &size| all.size(size))
    }

    pub fn tensor(self, dtype: DType, shape: &[Expr]) -> Mixer {
        self.word(dtype as u64).sizes(shape)
    }
}
