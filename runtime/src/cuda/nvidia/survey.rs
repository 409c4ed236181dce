//! Looking at GPUs without starting them.

use std::ffi::CStr;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use tensorweld_nvrtc::Nvrtc;

use super::library::{self, call, gpu_is_present};
use crate::{DeviceInfo, Error, Inventory, Result};

const OLDEST_CAPABILITY: u32 = 80;

pub(super) struct Hardware {
    pub device: CUdevice,
    pub name: String,
    pub capability: u32,
    memory: usize,
}

impl Hardware {
    pub fn of(ordinal: usize) -> Result<Hardware> {
        let gpus = library::load()?.gpus;
        if ordinal >= gpus {
            return Err(Error::device(match gpus {
                0 => "the NVIDIA driver sees no GPU".to_owned(),
                _ => format!("the last GPU that the driver sees is cuda:{}", gpus - 1),
            }));
        }
        let (mut device, mut major, mut minor, mut memory, mut name) = (0, 0, 0, 0, [0u8; 256]);
        // SAFETY: each pointer is to a local of the type and length that the driver writes.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            for (value, attribute) in [
                (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                call!(cuDeviceGetAttribute(value, attribute, device))?;
            }
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(Hardware { device, name, capability: (major * 10 + minor) as u32, memory })
    }

    pub fn check(&self) -> Result<()> {
        let (name, major, minor) = (&self.name, self.capability / 10, self.capability % 10);
        if self.capability < OLDEST_CAPABILITY {
            return Err(Error::device(format!(
                "{name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
            )));
        }
        Ok(())
    }
}

pub(crate) fn survey(inventory: &mut Inventory) {
    match Nvrtc::find().map(Nvrtc::version) {
        Ok((major, minor)) => inventory.nvrtc = Some((major as u32, minor as u32)),
        Err(error) => inventory.notes.push(error.to_string()),
    }
    let driver = match library::load() {
        Ok(driver) => driver,
        Err(error) if gpu_is_present() => return inventory.problems.push(error.to_string()),
        Err(error) => return inventory.notes.push(error.to_string()),
    };
    inventory.driver = Some(driver.version);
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
    if let Some((major, _)) =
        inventory.nvrtc.filter(|nvrtc| driver.gpus > 0 && nvrtc.0 > driver.version.0)
    {
        inventory.problems.push(format!(
            "this driver cannot load what NVRTC {major} compiles; update it, or build with NVRTC \
             {0}: `pip install --target DIR nvidia-cuda-nvrtc-cu{0}` and set CUDA_PATH=DIR",
            driver.version.0
        ));
    }
}
