//! Which instructions kernels may use.

use crate::{Error, Result};

pub(crate) const SETTING: &str = "TENSORWELD_CPU_ISA";

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Isa {
    /// What the program was built for: SSE2 on x86-64, NEON on AArch64.
    Baseline,
    /// With FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// The best there is, up to the one that `cap` names. An empty name is no limit.
    pub fn best(cap: &str) -> Result<Isa> {
        let most = match cap {
            "baseline" => 0,
            "avx2" => 1,
            "avx512" | "" => 2,
            _ => {
                let message = format!("{SETTING} is `{cap}`, not `baseline`, `avx2` or `avx512`");
                return Err(Error::device(message));
            }
        };
        let available = Isa::available();
        Ok(available[most.min(available.len() - 1)])
    }

    /// Worst first.
    pub fn available() -> &'static [Isa] {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            let count = 2 + usize::from(is_x86_feature_detected!("avx512f"));
            return &[Isa::Baseline, Isa::Avx2, Isa::Avx512][..count];
        }
        &[Isa::Baseline]
    }
}
