//! Opening NVIDIA's driver library. cudarc panics on a missing library or symbol, so both are
//! looked for here before it is called.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, ptr};

use cudarc::driver::sys::{CUevent, CUresult};
use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// In the order in which cudarc tries them.
const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

const OLDEST: c_int = 12_040;
const INSTALL: &str = "install NVIDIA driver 550 or later";

macro_rules! functions {
    ($($name:ident)*) => {
        /// The only functions that may be called: those that were looked for.
        pub(super) mod api {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }

        const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

functions! {
    cuCtxSetCurrent cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetName
    cuDevicePrimaryCtxRetain cuDeviceTotalMem_v2 cuDriverGetVersion cuEventCreate
    cuEventDestroy_v2 cuEventRecord
    cuEventSynchronize cuFuncSetAttribute cuGetErrorName cuGetErrorString cuGraphAddDependencies_v2
    cuGraphAddKernelNode_v2 cuGraphCreate cuGraphDestroy cuGraphExecDestroy
    cuGraphExecKernelNodeSetParams_v2 cuGraphInstantiateWithFlags cuGraphKernelNodeSetAttribute
    cuGraphLaunch cuInit cuLaunchKernelEx cuMemAlloc_v2 cuMemFreeHost cuMemFree_v2 cuMemHostAlloc
    cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuModuleGetFunction cuModuleLoadData cuModuleUnload
    cuStreamBeginCaptureToGraph cuStreamEndCapture cuStreamGetCaptureInfo_v3
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuTensorMapEncodeTiled
}

/// Calls a function of the driver's, and names it if it fails.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::nvidia::library::check(
            $crate::cuda::nvidia::library::api::$name($($argument),*),
            stringify!($name),
        )
    };
}

pub(super) use call;

/// The driver, initialised.
pub(super) struct Loaded {
    pub gpus: usize,
    pub version: (u32, u32),
    /// What the system's loader found it as.
    pub name: &'static str,
    /// `cuEventElapsedTime`, of which cudarc has only the version that needs CUDA 12.8.
    pub elapsed: unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult,
    _library: Library,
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
    match load() {
        Ok(loaded) => loaded.gpus > 0,
        Err(_) if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|v| v.is_empty()) => false,
        Err(_) => {
            ["/dev/nvidiactl", "/proc/driver/nvidia/gpus"].map(Path::new).iter().any(|path| {
                fs::read_dir(path).map_or(path.exists(), |mut entries| entries.next().is_some())
            })
        }
    }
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
    let lacks = |name| too_old(format!("it lacks {name}"));
    // SAFETY: symbols are called only with the types that cuda.h gives them, and the library is
    // kept beside the one pointer that is taken from it.
    unsafe {
        if let Some(name) = SYMBOLS.iter().find(|&&name| library.get::<*const ()>(name).is_err()) {
            return Err(lacks(*name));
        }
        let elapsed =
            *library.get("cuEventElapsedTime").map_err(|_| lacks("cuEventElapsedTime"))?;
        let (mut version, mut gpus) = (0, 0);
        call!(cuDriverGetVersion(&mut version))?;
        let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
        if version < OLDEST {
            return Err(too_old(format!("it has CUDA {major}.{minor}")));
        }
        let status = api::cuInit(0);
        if status != CUresult::CUDA_ERROR_NO_DEVICE {
            check(status, "cuInit")?;
            call!(cuDeviceGetCount(&mut gpus))?;
        }
        Ok(Loaded {
            gpus: gpus as usize,
            version: (major, minor),
            name,
            elapsed,
            _library: library,
        })
    }
}

#[inline]
pub(super) fn check(status: CUresult, function: &str) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(status, function)) }
}

#[cold]
fn describe(status: CUresult, function: &str) -> Error {
    let text = |get: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or leaves the pointer null.
        unsafe {
            get(status, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    };
    let name = text(api::cuGetErrorName).unwrap_or_else(|| format!("error {}", status as u32));
    let meaning = text(api::cuGetErrorString).unwrap_or_else(|| "unknown error".to_owned());
    let kind = match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Device,
    };
    let fix = fix(status).map(|fix| format!("; {fix}")).unwrap_or_default();
    Error::new(kind, format!("{meaning} ({name} from {function}){fix}"))
}

/// What mends an error that comes from how the machine is set up.
fn fix(status: CUresult) -> Option<&'static str> {
    Some(match status {
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "take the toolkit's `stubs` folder off LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "libcuda and the kernel module are of different drivers: reboot after an update"
        }
        CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "take the `cuda-compat` package's folder off LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_SYSTEM_NOT_READY => {
            "start the driver's daemons, such as nvidia-fabricmanager"
        }
        CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => {
            "another process may hold the GPU exclusively: see `nvidia-smi --query --display=COMPUTE`"
        }
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "the PTX is from an NVRTC newer than the driver"
        }
        CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND => {
            "PTX needs the driver's libnvidia-ptxjitcompiler: install it, or embed a cubin"
        }
        _ => return None,
    })
}
