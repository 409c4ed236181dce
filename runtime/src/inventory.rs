//! What this machine can run models on, and what stands in the way.

use std::fmt;

use serde::Serialize;

use crate::Device;

/// The devices and NVIDIA software of this machine. It displays as a report for people.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inventory {
    /// The CPU, and then each GPU that the driver sees.
    pub devices: Vec<DeviceInfo>,
    /// The CUDA version of the NVIDIA driver, as major and minor.
    pub driver: Option<(u32, u32)>,
    /// The version of the NVRTC that a build, or a model with no embedded code, would use.
    pub nvrtc: Option<(u32, u32)>,
    /// What keeps a device that is present from being used, each with its fix.
    pub problems: Vec<String>,
    /// What is missing but may not be needed, and where it was looked for.
    pub notes: Vec<String>,
}

/// One device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What parses as this [`Device`], such as `cuda:1`.
    pub id: String,
    /// The hardware.
    pub name: String,
    /// The instruction set in use, such as `avx2` or `sm_90`.
    pub architecture: String,
    /// All of a GPU's memory, in bytes.
    pub memory: Option<u64>,
}

impl Device {
    /// Looks at this machine's devices, without starting any of them.
    pub fn list() -> Inventory {
        let mut inventory = Inventory::default();
        crate::cpu::Cpu::from_environment().survey(&mut inventory);
        #[cfg(feature = "cuda")]
        crate::cuda::survey(&mut inventory);
        #[cfg(not(feature = "cuda"))]
        inventory.notes.push("tensorweld was built without its `cuda` feature".to_owned());
        inventory
    }
}

impl Inventory {
    /// The same as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl fmt::Display for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for DeviceInfo { id, name, architecture, memory } in &self.devices {
            let memory = memory.map(|bytes| format!(", {} MiB", bytes >> 20)).unwrap_or_default();
            writeln!(f, "{id:<8}{name}, {architecture}{memory}")?;
        }
        for (label, version) in [("driver", self.driver), ("NVRTC", self.nvrtc)] {
            let version = version.map(|(major, minor)| format!("CUDA {major}.{minor}"));
            writeln!(f, "{label:<8}{}", version.as_deref().unwrap_or("none"))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\nnote: {note}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "\nproblem: {problem}"))?;
        if self.problems.is_empty() { write!(f, "\nNo problems.") } else { Ok(()) }
    }
}
