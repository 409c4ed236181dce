//! Looking at GPUs without starting them.

use std::ffi::{CStr, c_int};

use tensorweld_nvrtc::Nvrtc;

use super::library::{self, call, gpu_is_present};
use super::sys::{self, DeviceAttribute as Attribute};
use crate::report::Limits;
use crate::{DeviceInfo, Error, Inventory, Result};

const OLDEST_CAPABILITY: u32 = 80;

pub(in crate::cuda) struct Hardware {
    pub device: c_int,
    pub name: String,
    pub capability: u32,
    pub processors: i64,
    memory: usize,
}

impl Hardware {
    pub fn of(ordinal: usize) -> Result<Hardware> {
        let gpus = library::load()?.gpus;
        if ordinal >= gpus {
            return Err(Error::device(match gpus {
                0 => no_gpu(),
                _ => format!("the last GPU that the driver sees is cuda:{}", gpus - 1),
            }));
        }
        let (mut device, mut memory, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: each pointer is to a local of the type and length that the driver writes.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        let major = attribute(device, Attribute::CapabilityMajor)?;
        let minor = attribute(device, Attribute::CapabilityMinor)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let processors = attribute(device, Attribute::MultiprocessorCount)?.into();
        Ok(Hardware { device, name, capability: (major * 10 + minor) as u32, processors, memory })
    }

    /// From its peak clocks, which a GPU under load does not hold for long.
    pub fn limits(&self) -> Result<Limits> {
        let value = |which| attribute(self.device, which).map(f64::from);
        let transfers = 2e3 * value(Attribute::MemoryClockRate)?;
        let bus_bits = value(Attribute::MemoryBusWidth)?;
        let cycles = 1e3 * value(Attribute::ClockRate)? * self.processors as f64;
        // A multiprocessor's operations in a cycle: plain, and dense on tensor cores in bf16.
        let (plain, tensor) = match self.capability {
            80 => (128.0, 2048.0),
            90 => (256.0, 4096.0),
            100..110 => (256.0, 8192.0),
            _ => (256.0, 1024.0),
        };
        let [f32, tf32, bf16] = [plain, tensor / 2.0, tensor].map(|each| each * cycles);
        Ok(Limits { bytes: transfers * bus_bits / 8.0, f32, tf32, bf16 })
    }

    pub fn check(&self) -> Result<()> {
        let (name, major, minor) = (&self.name, self.capability / 10, self.capability % 10);
        if self.capability < OLDEST_CAPABILITY {
            return Err(Error::device(format!(
                "{name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
            )));
        }
        // Opening such a GPU would fail with no more than "unknown error".
        let mode = attribute(self.device, Attribute::ComputeMode)?;
        if mode == sys::COMPUTE_MODE_PROHIBITED {
            return Err(Error::device(format!(
                "{name} is set to run nothing; allow it with `nvidia-smi --compute-mode=DEFAULT`"
            )));
        }
        Ok(())
    }
}

fn attribute(device: c_int, which: Attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value)
}

pub(crate) fn survey(inventory: &mut Inventory) {
    match Nvrtc::find() {
        Ok(nvrtc) => {
            let (major, minor) = nvrtc.version();
            inventory.nvrtc = Some((major as u32, minor as u32));
            inventory.nvrtc_library = Some(nvrtc.path().display().to_string());
        }
        Err(error) => inventory.notes.push(error.to_string()),
    }
    let driver = match library::load() {
        Ok(driver) => driver,
        Err(error) if gpu_is_present() => return inventory.problems.push(error.to_string()),
        Err(error) => return inventory.notes.push(error.to_string()),
    };
    inventory.driver = Some(driver.version);
    inventory.driver_library = Some(driver.name.to_owned());
    for ordinal in 0..driver.gpus {
        let usable = Hardware::of(ordinal).and_then(|gpu| {
            inventory.devices.push(DeviceInfo {
                id: format!("cuda:{ordinal}"),
                name: gpu.name.clone(),
                architecture: format!("sm_{}", gpu.capability),
                memory: Some(gpu.memory as u64),
            });
            gpu.check()
        });
        inventory.problems.extend(usable.err().map(|error| format!("cuda:{ordinal}: {error}")));
    }
    match driver.gpus {
        0 => inventory.notes.push(no_gpu()),
        _ => compare_versions(inventory, driver.version),
    }
}

fn no_gpu() -> String {
    let fix = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(visible) => format!("CUDA_VISIBLE_DEVICES is {visible:?}; unset it, or name one there"),
        Err(_) => "`nvidia-smi` lists what it has; a container needs `--gpus all`".to_owned(),
    };
    format!("the NVIDIA driver sees no GPU: {fix}")
}

/// A driver loads cubins of its own major version or older, and PTX of its own version or older.
fn compare_versions(inventory: &mut Inventory, driver @ (major, minor): (u32, u32)) {
    let package = if major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    let install =
        format!("`pip install --target DIR '{package}=={major}.{minor}.*'` and set CUDA_PATH=DIR");
    match inventory.nvrtc {
        Some((newer, _)) if newer > major => inventory.problems.push(format!(
            "this driver cannot load what NVRTC {newer} compiles; update it, or {install}"
        )),
        Some(nvrtc) if nvrtc > driver => inventory.notes.push(format!(
            "this driver cannot load the PTX of a newer NVRTC, so a GPU without an embedded cubin \
             compiles on its first run; name it in CUDA_COMPUTE_CAP, or {install}"
        )),
        Some(_) => {}
        None => inventory.notes.push(format!(
            "without NVRTC, a GPU runs only binaries that were built with it; to build here, {install}"
        )),
    }
}
