//! Opening NVIDIA's driver library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, ptr};

use libloading::Library;

use super::sys::{
    self, DeviceAttribute, Edge, Handle, KernelNode, LaunchConfig, MapElement, Status, Swizzle,
    TensorMap,
};
use crate::{Error, ErrorKind, Result};

const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

const OLDEST: c_int = 12_040;
const INSTALL: &str = "install NVIDIA driver 550 or later";

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// The driver's functions.
        #[expect(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
            _library: Library,
        }

        impl Api {
            /// Fails with the name of a function that the library lacks.
            fn new(library: Library) -> std::result::Result<Api, &'static str> {
                Ok(Api {
                    // SAFETY: each has the type that cuda.h gives it, and the library is kept.
                    $($name: *unsafe { library.get(stringify!($name)) }.or(Err(stringify!($name)))?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    cuCtxSetCurrent(Handle);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, DeviceAttribute, c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventQuery(Handle);
    cuEventRecord(Handle, Handle);
    cuEventSynchronize(Handle);
    cuFuncSetAttribute(Handle, u32, c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuGetErrorString(Status, *mut *const c_char);
    cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const Edge, usize);
    cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphCreate(*mut Handle, u32);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuGraphExecKernelNodeSetParams_v2(Handle, Handle, *const KernelNode);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphKernelNodeSetAttribute(Handle, u32, *const [u32; 16]);
    cuGraphLaunch(Handle, Handle);
    cuInit(u32);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleUnload(Handle);
    cuStreamBeginCaptureToGraph(Handle, Handle, *const Handle, *const Edge, usize, u32);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v3(Handle, *mut u32, *mut u64, *mut Handle, *mut *const Handle, *mut *const Edge, *mut usize);
    cuStreamSynchronize(Handle);
    cuStreamUpdateCaptureDependencies_v2(Handle, *const Handle, *const Edge, usize, u32);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuTensorMapEncodeTiled(*mut TensorMap, MapElement, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32, u32, Swizzle, u32, u32);
}

/// Calls a function of the driver's, and names it if it fails.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::nvidia::library::load().and_then(|loaded| {
            loaded.api.check((loaded.api.$name)($($argument),*), stringify!($name))
        })
    };
}

pub(super) use call;

/// The driver, initialised.
pub(super) struct Loaded {
    pub api: Api,
    pub gpus: usize,
    pub version: (u32, u32),
    /// What the system's loader found it as.
    pub name: &'static str,
}

pub(super) fn load() -> Result<&'static Loaded> {
    static LOADED: OnceLock<Result<Loaded>> = OnceLock::new();
    LOADED.get_or_init(|| initialise(open()?)).as_ref().map_err(Error::clone)
}

/// How many GPUs the driver shows; none if it cannot be used.
pub(crate) fn gpu_count() -> usize {
    load().map_or(0, |loaded| loaded.gpus)
}

/// Whether there is a GPU that this process is meant to use, whether or not it can.
pub(crate) fn gpu_is_present() -> bool {
    let is_hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|v| v.is_empty() || v == "-1");
    let root =
        env::var_os("SystemRoot").filter(|_| cfg!(windows)).map_or("/".into(), PathBuf::from);
    match load() {
        Ok(loaded) if loaded.gpus > 0 => true,
        _ if is_hidden => false,
        // Under WSL2 a driver for Linux can hide that of Windows, and then sees no GPU.
        Ok(_) => has_wsl_driver(&root),
        Err(_) => has_driver(&root),
    }
}

/// Whether a GPU's driver has left its marks on the system at `root`: Linux, Windows or WSL2.
fn has_driver(root: &Path) -> bool {
    let has_content =
        |path: PathBuf| fs::read_dir(&path).map_or(path.exists(), |mut all| all.next().is_some());
    let marks = ["dev/nvidiactl", "proc/driver/nvidia/gpus", "System32/nvcuda.dll"];
    marks.iter().any(|mark| has_content(root.join(mark))) || has_wsl_driver(root)
}

/// Windows lends its driver's libraries: all in one folder, and to a container only in the store.
fn has_wsl_driver(root: &Path) -> bool {
    let store = fs::read_dir(root.join("usr/lib/wsl/drivers")).into_iter().flatten().flatten();
    let mut libraries = store.map(|driver| driver.path().join("libcuda.so.1.1"));
    root.join("dev/dxg").exists()
        && (root.join("usr/lib/wsl/lib/libcuda.so.1").exists() || libraries.any(|it| it.exists()))
}

fn open() -> Result<(Library, &'static str)> {
    let mut tried = String::new();
    for name in NAMES {
        // SAFETY: NVIDIA's driver is safe to initialise.
        match unsafe { Library::new(*name) } {
            Ok(library) => return Ok((library, name)),
            Err(error) => {
                let why = std::error::Error::source(&error).unwrap_or(&error);
                tried += &format!("\n  {name}: {why}");
            }
        }
    }
    Err(Error::device(format!(
        "the NVIDIA driver was not found; {INSTALL}, and give a container the GPU with \
         `--gpus all`. Tried:{tried}"
    )))
}

fn initialise((library, name): (Library, &'static str)) -> Result<Loaded> {
    let too_old = |why| Error::device(format!("the NVIDIA driver is too old ({why}); {INSTALL}"));
    let api = Api::new(library).map_err(|name| too_old(format!("it lacks {name}")))?;
    let (mut version, mut gpus) = (0, 0);
    // SAFETY: the pointer is to a local.
    api.check(unsafe { (api.cuDriverGetVersion)(&mut version) }, "cuDriverGetVersion")?;
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    if version < OLDEST {
        return Err(too_old(format!("it has CUDA {major}.{minor}")));
    }
    // SAFETY: likewise.
    unsafe {
        let status = (api.cuInit)(0);
        if status != sys::NO_DEVICE {
            api.check(status, "cuInit")?;
            api.check((api.cuDeviceGetCount)(&mut gpus), "cuDeviceGetCount")?;
        }
    }
    Ok(Loaded { api, gpus: gpus as usize, version: (major, minor), name })
}

impl Api {
    #[inline]
    pub fn check(&self, status: Status, function: &str) -> Result<()> {
        if status == sys::SUCCESS { Ok(()) } else { Err(self.describe(status, function)) }
    }

    #[cold]
    fn describe(&self, status: Status, function: &str) -> Error {
        let text = |get: unsafe extern "C" fn(Status, *mut *const c_char) -> Status| {
            let mut text = ptr::null();
            // SAFETY: the driver gives a static string, or leaves the pointer null.
            unsafe {
                get(status, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
            }
        };
        let name = text(self.cuGetErrorName).unwrap_or_else(|| format!("error {status}"));
        let meaning = text(self.cuGetErrorString).unwrap_or_else(|| "unknown error".to_owned());
        let kind =
            if status == sys::OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        let fix = fix(status).map(|fix| format!("; {fix}")).unwrap_or_default();
        Error::new(kind, format!("{meaning} ({name} from {function}){fix}"))
    }
}

/// What mends an error that comes from how the machine is set up.
fn fix(status: Status) -> Option<&'static str> {
    Some(match status {
        sys::STUB_LIBRARY => "take the toolkit's `stubs` folder off LD_LIBRARY_PATH",
        sys::SYSTEM_DRIVER_MISMATCH => {
            "libcuda and the kernel module are of different drivers: reboot after an update"
        }
        sys::COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "take the `cuda-compat` package's folder off LD_LIBRARY_PATH"
        }
        sys::SYSTEM_NOT_READY => "start the driver's daemons, such as nvidia-fabricmanager",
        sys::DEVICE_UNAVAILABLE => {
            "another process may hold the GPU exclusively: see `nvidia-smi --query --display=COMPUTE`"
        }
        sys::UNSUPPORTED_PTX_VERSION => "the PTX is from an NVRTC newer than the driver",
        sys::JIT_COMPILER_NOT_FOUND => {
            "PTX needs the driver's libnvidia-ptxjitcompiler: install it, or embed a cubin"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_is_noticed_on_each_system() {
        for (files, is_present) in [
            (&["dev/nvidiactl"][..], true),
            (&["System32/nvcuda.dll"], true),
            (&["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], true),
            (&["dev/dxg", "usr/lib/wsl/drivers/nv_dispi.inf_amd64_1/libcuda.so.1.1"], true),
            (&["dev/dxg", "usr/lib/wsl/lib/libd3d12.so"], false),
        ] {
            let root = tempfile::tempdir().unwrap();
            for file in files.iter().map(|file| root.path().join(file)) {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, "").unwrap();
            }
            assert_eq!(has_driver(root.path()), is_present, "{files:?}");
        }
    }
}
