//! What this machine can run models on, and what stands in the way.

use std::fmt;

use serde::Serialize;

use crate::Device;

/// The devices and NVIDIA software of this machine. It displays as a report for people.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inventory {
    /// The CPU, each GPU that NVIDIA's driver sees, and with the `wgpu` feature each adapter.
    pub devices: Vec<DeviceInfo>,
    /// The CPU's vector extensions.
    pub cpu_features: Vec<&'static str>,
    /// The CUDA version of the NVIDIA driver, as major and minor.
    pub driver: Option<(u32, u32)>,
    /// The name under which the system's loader found the driver.
    pub driver_library: Option<String>,
    /// The version of the NVRTC that a build, or a model with no embedded code, would use.
    pub nvrtc: Option<(u32, u32)>,
    /// That NVRTC's path, or the name under which the system's loader found it.
    pub nvrtc_library: Option<String>,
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
    /// All of its memory, in bytes.
    pub memory: Option<u64>,
}

impl Device {
    /// Looks at this machine's devices, without starting any of them.
    pub fn list() -> Inventory {
        let mut inventory = Inventory { cpu_features: cpu_features(), ..Inventory::default() };
        crate::cpu::Cpu::from_environment().survey(&mut inventory);
        inventory.devices[0].memory = host_memory();
        #[cfg(feature = "cuda")]
        crate::cuda::survey(&mut inventory);
        #[cfg(not(feature = "cuda"))]
        inventory.notes.push("tensorweld was built without its `cuda` feature".to_owned());
        #[cfg(feature = "wgpu")]
        crate::webgpu::survey(&mut inventory);
        inventory
    }
}

fn cpu_features() -> Vec<&'static str> {
    #[allow(unused_macros)]
    macro_rules! present {
        ($test:ident: $($name:tt)*) => { [$(std::arch::$test!($name).then_some($name)),*] };
    }
    let features = std::cfg_select! {
        target_arch = "x86_64" => {
            present!(is_x86_feature_detected: "sse4.2" "avx2" "fma" "f16c" "avx512f" "avx512bf16")
        }
        target_arch = "aarch64" => { present!(is_aarch64_feature_detected: "neon" "bf16" "sve") }
        _ => { [None] }
    };
    features.into_iter().flatten().collect()
}

/// Where Linux says.
fn host_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 = text.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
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
        writeln!(f, "{:<8}{}", "vectors", self.cpu_features.join(" "))?;
        for (label, version, library) in [
            ("driver", self.driver, &self.driver_library),
            ("NVRTC", self.nvrtc, &self.nvrtc_library),
        ] {
            match version.zip(library.as_ref()) {
                Some(((major, minor), at)) => writeln!(f, "{label:<8}CUDA {major}.{minor}, {at}")?,
                None => writeln!(f, "{label:<8}none")?,
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\nnote: {note}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "\nproblem: {problem}"))?;
        if self.problems.is_empty() { write!(f, "\nNo problems.") } else { Ok(()) }
    }
}
