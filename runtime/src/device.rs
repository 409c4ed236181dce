//! Choosing where a model runs.

use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::{env, fmt};

use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::{Error, Result};

const SETTING: &str = "TENSORWELD_DEVICE";

/// The CPU or a GPU. It parses from `cpu`, `cuda`, `cuda:1`, `wgpu`, `wgpu:1` or `auto`, and displays
/// likewise. With the `remote` feature, `remote://host:port` connects to a server's.
#[derive(Clone)]
pub struct Device(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    Local(Arc<dyn Backend>),
    #[cfg(feature = "remote")]
    Remote(Arc<crate::remote::Connection>),
}

impl Device {
    /// The CPU, with a thread for each core, or as many as `TENSORWELD_THREADS` says.
    pub fn cpu() -> Device {
        static CPU: LazyLock<Device> =
            LazyLock::new(|| Device::local(Arc::new(Cpu::from_environment())));
        CPU.clone()
    }

    /// The NVIDIA GPU with this number, counting from zero.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        #[cfg(feature = "cuda")]
        let backend = crate::cuda::open(ordinal).map(Device::local);
        #[cfg(not(feature = "cuda"))]
        let backend = Err(Error::device("tensorweld was built without its `cuda` feature"));
        backend.map_err(|error| error.during(format_args!("cuda:{ordinal} cannot be used")))
    }

    /// The WebGPU adapter with this number. Discrete cards come first, and software last.
    pub fn wgpu(ordinal: usize) -> Result<Device> {
        #[cfg(feature = "wgpu")]
        let backend = crate::webgpu::open(ordinal).map(Device::local);
        #[cfg(not(feature = "wgpu"))]
        let backend = Err(Error::device("tensorweld was built without its `wgpu` feature"));
        backend.map_err(|error| error.during(format_args!("wgpu:{ordinal} cannot be used")))
    }

    /// [`auto`](Self::auto) for a browser too, which hands out its adapter asynchronously.
    pub async fn auto_async() -> Result<Device> {
        #[cfg(feature = "wgpu")]
        crate::webgpu::open_in_browser().await?;
        Device::auto()
    }

    /// The device that `TENSORWELD_DEVICE` names; failing that, the first NVIDIA GPU, the first
    /// hardware adapter with the `wgpu` feature, or the CPU. A GPU that is present but unusable is an
    /// error that says why.
    pub fn auto() -> Result<Device> {
        Device::auto_for(0)
    }

    /// [`auto`](Self::auto) for one of a machine's ranks. It opens no other rank's GPU.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn auto_for(local_rank: usize) -> Result<Device> {
        let setting = env::var_os(SETTING).unwrap_or_default();
        match setting.to_string_lossy().trim() {
            "" | "auto" => {}
            #[cfg(feature = "cuda")]
            "cuda" => {
                return Device::cuda(own_gpu(local_rank)).map_err(|error| error.during(SETTING));
            }
            name => return name.parse().map_err(|error: Error| error.during(SETTING)),
        }
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        let with_way_out = |error: Error| {
            Error::new(error.kind(), format!("{error}\nTo run on the CPU, set {SETTING}=cpu."))
        };
        #[cfg(feature = "cuda")]
        if crate::cuda::gpu_is_present() {
            return Device::cuda(own_gpu(local_rank)).map_err(with_way_out);
        }
        #[cfg(feature = "wgpu")]
        if crate::webgpu::hardware_is_present() {
            return Device::wgpu(0).map_err(with_way_out);
        }
        Ok(Device::cpu())
    }

    /// The hardware, such as "NVIDIA H100 80GB HBM3" or "CPU (8 threads)".
    pub fn name(&self) -> &str {
        match &self.0 {
            Place::Local(backend) => backend.name(),
            #[cfg(feature = "remote")]
            Place::Remote(connection) => &connection.hardware,
        }
    }

    /// The CPU with a pool of its own, and `isa_cap` in place of `TENSORWELD_CPU_ISA`.
    #[doc(hidden)]
    pub fn cpu_with(threads: usize, isa_cap: &str) -> Device {
        Device::local(Arc::new(Cpu::new(Ok(threads), isa_cap)))
    }

    /// A new stand-in for a GPU with this much memory. It runs the portable tier on the host.
    #[cfg(feature = "emulation")]
    #[doc(hidden)]
    pub fn emulated_cuda(memory_bytes: usize) -> Result<Device> {
        crate::cuda::open_emulated(memory_bytes).map(Device::local)
    }

    fn local(backend: Arc<dyn Backend>) -> Device {
        Device(Place::Local(backend))
    }

    pub(crate) fn backend(&self) -> Result<&dyn Backend> {
        match &self.0 {
            Place::Local(backend) => Ok(&**backend),
            #[cfg(feature = "remote")]
            Place::Remote(_) => {
                Err(Error::input(format!("{self} is not a device of this machine")))
            }
        }
    }
}

/// A launcher may show each rank only its own GPU.
#[cfg(feature = "cuda")]
fn own_gpu(local_rank: usize) -> usize {
    if crate::cuda::gpu_count() > 1 { local_rank } else { 0 }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device> {
        let numbered = text.split_once(':').and_then(|(kind, n)| Some((kind, n.parse().ok()?)));
        match numbered.unwrap_or((text, 0)) {
            _ if text == "auto" => Device::auto(),
            _ if text == "cpu" => Ok(Device::cpu()),
            ("cuda", ordinal) => Device::cuda(ordinal),
            ("wgpu", ordinal) => Device::wgpu(ordinal),
            #[cfg(feature = "remote")]
            _ if text.starts_with("remote") => crate::remote::Client::new(text).connect(),
            #[cfg(not(feature = "remote"))]
            _ if text.starts_with("remote") => {
                Err(Error::device("tensorweld was built without its `remote` feature"))
            }
            _ => Err(Error::input(format!(
                "`{text}` is not a device; write `cpu`, `cuda`, `cuda:1`, `wgpu`, `wgpu:1` or `auto`"
            ))),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        match (&self.0, &other.0) {
            (Place::Local(ours), Place::Local(theirs)) => ours.id() == theirs.id(),
            // Each connection has arrays of its own.
            #[cfg(feature = "remote")]
            (Place::Remote(ours), Place::Remote(theirs)) => Arc::ptr_eq(ours, theirs),
            #[cfg(feature = "remote")]
            _ => false,
        }
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match &self.0 {
            Place::Local(backend) => backend.id(),
            #[cfg(feature = "remote")]
            Place::Remote(connection) => &connection.address,
        })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self} ({})", self.name())
    }
}
