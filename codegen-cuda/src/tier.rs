//! The kinds of CUDA code that a model embeds.

use std::fmt;

/// A family of GPUs that run the same source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    /// `mma.sync` and `cp.async`: sm_80 and later.
    #[default]
    Portable,
    /// `wgmma`, the tensor memory accelerator and dependent launch.
    Sm90a,
}

impl Tier {
    pub const ALL: [Tier; 2] = [Tier::Portable, Tier::Sm90a];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Tier::Portable { "portable" } else { "sm_90a" })
    }
}
