//! What to compile for.

use std::fmt;

use crate::{Error, Result};

/// The oldest compute capability that has every instruction of the portable tier.
const OLDEST: u32 = 80;

/// A kind of GPU code. It displays as NVRTC names it: `sm_90a`, `sm_120`, `compute_80`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Architecture {
    /// A cubin of the Hopper tier, for compute capability 9.0 alone.
    Sm90a,
    /// A cubin of the portable tier. 86 stands for compute capability 8.6.
    Sm(u32),
    /// PTX of the portable tier, which the driver compiles for this or any later GPU.
    Compute(u32),
}

impl Architecture {
    /// What a value of `CUDA_COMPUTE_CAP` asks for.
    pub fn requested(setting: Option<&str>) -> Result<Vec<Architecture>> {
        let list = match setting.map(str::trim) {
            None | Some("") => return Ok(vec![Architecture::Sm90a, Architecture::Compute(OLDEST)]),
            Some("none") => return Ok(Vec::new()),
            Some(list) => list,
        };
        let mut architectures = Vec::new();
        for word in list.split([',', ';', ' ']).filter(|word| !word.is_empty()) {
            let architecture = Architecture::of_capability(word)?;
            if !architectures.contains(&architecture) {
                architectures.push(architecture);
            }
        }
        Ok(architectures)
    }

    fn of_capability(word: &str) -> Result<Architecture> {
        match word.trim_start_matches("sm_").replace('.', "").as_str() {
            "90" | "90a" => Ok(Architecture::Sm90a),
            digits => match digits.parse() {
                Ok(capability @ OLDEST..) => Ok(Architecture::Sm(capability)),
                Ok(_) => Err(Error(format!(
                    "CUDA_COMPUTE_CAP names {word}, but Tensorweld needs {OLDEST} (Ampere) or later"
                ))),
                Err(_) => Err(Error(format!(
                    "CUDA_COMPUTE_CAP holds `{word}`; write a list such as `90,120`, or `none`"
                ))),
            },
        }
    }

    /// The architecture that displays as `name`.
    pub fn from_name(name: &str) -> Option<Architecture> {
        match name.split_once('_')? {
            ("sm", "90a") => Some(Architecture::Sm90a),
            ("sm", digits) => digits.parse().ok().map(Architecture::Sm),
            ("compute", digits) => digits.parse().ok().map(Architecture::Compute),
            _ => None,
        }
    }

    /// Whether such code runs on a GPU of this compute capability.
    pub fn runs_on(self, capability: u32) -> bool {
        match self {
            Architecture::Sm90a => capability == 90,
            Architecture::Sm(built) => built / 10 == capability / 10 && built <= capability,
            Architecture::Compute(built) => built <= capability,
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Architecture::Sm90a => f.write_str("sm_90a"),
            Architecture::Sm(capability) => write!(f, "sm_{capability}"),
            Architecture::Compute(capability) => write!(f, "compute_{capability}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Architecture::{self, Compute, Sm, Sm90a};

    #[test]
    fn settings_are_parsed() {
        let parse = Architecture::requested;
        assert_eq!(parse(None), Ok(vec![Sm90a, Compute(80)]));
        assert_eq!(parse(Some("none")), Ok(vec![]));
        assert_eq!(parse(Some("9.0, 120,sm_90a")), Ok(vec![Sm90a, Sm(120)]));
        assert!(parse(Some("75")).unwrap_err().to_string().contains("Ampere"));
        assert!(parse(Some("hopper")).unwrap_err().to_string().contains("`hopper`"));
    }

    #[test]
    fn names_round_trip() {
        for architecture in [Sm90a, Sm(120), Compute(80)] {
            assert_eq!(Architecture::from_name(&architecture.to_string()), Some(architecture));
        }
    }

    #[test]
    fn cubins_stay_within_their_generation() {
        assert!(Sm(80).runs_on(89) && !Sm(86).runs_on(80) && !Sm(80).runs_on(90));
        assert!(Compute(80).runs_on(120) && !Sm90a.runs_on(100));
    }
}
