//! The binding to NVRTC. It is made here, rather than by cudarc, because cudarc cannot be told
//! which of several installed copies to open.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use crate::{Architecture, Cache, Error, Result, on_all_cores, search};

/// Products are contracted only where the generated code says so. By default NVRTC raises the
/// whole process's stack limit and then puts it back, which threads that compile at once get wrong.
const OPTIONS: [&str; 4] =
    ["--fmad=false", "--std=c++17", "--ptxas-options=-v", "--modify-stack-limit=false"];

/// The first release that accepts kernel parameters of more than 4 KB.
const OLDEST: (i32, i32) = (12, 1);

type Handle = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Handle,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;

/// A loaded NVRTC.
pub struct Nvrtc {
    path: PathBuf,
    version: (i32, i32),
    error_name: unsafe extern "C" fn(c_int) -> *const c_char,
    create: Create,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    log: Output,
    cubin: Output,
    ptx: Output,
    /// Keeps the functions above mapped.
    _libraries: Vec<Library>,
}

/// The pair of functions that fetch one of a compilation's results.
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
    copy: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
}

/// One compiled translation unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    /// A cubin, or PTX that ends in a zero byte.
    pub image: Vec<u8>,
    /// Warnings and, for a cubin, each kernel's registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// Looks under `CUDA_PATH`, `CUDA_ROOT` and `CUDA_HOME`, on the loader's path, in Python's
    /// packages and in `/usr/local/cuda`, once per process.
    pub fn find() -> Result<&'static Nvrtc> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let search = || {
            let mut tried = String::new();
            for path in search::candidates() {
                match Nvrtc::open(&path) {
                    Ok(nvrtc) => return Ok(nvrtc),
                    Err(Error(why)) => tried += &format!("\n  {}: {why}", path.display()),
                }
            }
            Err(Error(format!(
                "NVRTC was not found. Set CUDA_PATH to a CUDA toolkit, or run \
                 `pip install nvidia-cuda-nvrtc-cu12`. Tried:{tried}\n\
                 Also searched: {}",
                search::PLACES
            )))
        };
        FOUND.get_or_init(search).as_ref().map_err(Error::clone)
    }

    fn open(path: &Path) -> Result<Nvrtc> {
        // SAFETY: NVIDIA's libraries are safe to initialise, and each symbol is given the type that
        // nvrtc.h declares for it. The libraries are stored beside the pointers into them.
        unsafe {
            let library = Library::new(path).map_err(describe)?;
            let output = |name: &str| -> Result<Output> {
                let (size, copy) = (format!("nvrtcGet{name}Size"), format!("nvrtcGet{name}"));
                Ok(Output { size: symbol(&library, &size)?, copy: symbol(&library, &copy)? })
            };
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                symbol(&library, "nvrtcVersion")?;
            let mut version = (0, 0);
            get_version(&mut version.0, &mut version.1);
            if version < OLDEST {
                let ((major, minor), (needed, point)) = (version, OLDEST);
                return Err(Error(format!(
                    "version {major}.{minor} is older than {needed}.{point}"
                )));
            }
            Ok(Nvrtc {
                path: path.to_owned(),
                version,
                error_name: symbol(&library, "nvrtcGetErrorString")?,
                create: symbol(&library, "nvrtcCreateProgram")?,
                compile: symbol(&library, "nvrtcCompileProgram")?,
                destroy: symbol(&library, "nvrtcDestroyProgram")?,
                log: output("ProgramLog")?,
                cubin: output("CUBIN")?,
                ptx: output("PTX")?,
                _libraries: (search::builtins(path).iter())
                    .filter_map(|builtins| Library::new(builtins.as_path()).ok())
                    .chain([library])
                    .collect(),
            })
        }
    }

    /// The major and minor release.
    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// The library. A bare name was found by the system's loader.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn describe(&self, status: c_int) -> String {
        // SAFETY: NVRTC gives a static string for any number.
        unsafe { CStr::from_ptr((self.error_name)(status)) }.to_string_lossy().into_owned()
    }

    /// Compiles, on all cores, those of the units that the cache lacks.
    pub fn compile_all(
        &self,
        units: &[impl AsRef<str> + Sync],
        architecture: Architecture,
        cache: Option<&Cache>,
    ) -> Result<Vec<Compiled>> {
        let settings = format!("nvrtc {:?} {architecture} {OPTIONS:?}", self.version);
        let compile = |unit: &str| {
            let Some(cache) = cache else { return self.compile(unit, architecture) };
            let key = Cache::key(&[settings.as_bytes(), unit.as_bytes()]);
            if let Some(compiled) = cache.get(&key).and_then(|entry| Compiled::from_entry(&entry)) {
                return Ok(compiled);
            }
            self.compile(unit, architecture)
                .inspect(|compiled| cache.put(&key, &compiled.to_entry()))
        };
        on_all_cores(units, |unit| compile(unit.as_ref())).into_iter().collect()
    }

    /// Compiles one translation unit.
    pub fn compile(&self, unit: &str, architecture: Architecture) -> Result<Compiled> {
        let c_string = |text: &str| CString::new(text).map_err(describe);
        let source = c_string(unit)?;
        let target = format!("--gpu-architecture={architecture}");
        let options: Vec<CString> =
            OPTIONS.into_iter().chain([target.as_str()]).map(c_string).collect::<Result<_>>()?;
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let output =
            if let Architecture::Compute(_) = architecture { &self.ptx } else { &self.cubin };

        // SAFETY: the strings end in zero bytes and outlive the calls, and the program is used only
        // between its creation and its destruction.
        let (status, log, image) = unsafe {
            let (mut program, name) = (ptr::null_mut(), c"kernels.cu".as_ptr());
            let status =
                (self.create)(&mut program, source.as_ptr(), name, 0, ptr::null(), ptr::null());
            if status != 0 {
                let why = self.describe(status);
                return Err(Error(format!("NVRTC could not create a program ({why})")));
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let results = (status, self.log.fetch(program), output.fetch(program));
            (self.destroy)(&mut program);
            results
        };
        let log = String::from_utf8_lossy(&log).replace('\0', "");
        if status != 0 || image.is_empty() {
            let ((major, minor), why) = (self.version, self.describe(status));
            return Err(Error(format!(
                "NVRTC {major}.{minor} could not compile for {architecture} ({why}):\n{log}"
            )));
        }
        Ok(Compiled { image, log })
    }
}

impl Output {
    /// Empty if there is no such result.
    ///
    /// # Safety
    /// `program` must be live.
    unsafe fn fetch(&self, program: Handle) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            if (self.size)(program, &mut size) != 0 || size == 0 {
                return Vec::new();
            }
            let mut bytes = vec![0; size];
            if (self.copy)(program, bytes.as_mut_ptr()) == 0 { bytes } else { Vec::new() }
        }
    }
}

impl Compiled {
    fn to_entry(&self) -> Vec<u8> {
        [self.log.as_bytes(), &[0], &self.image].concat()
    }

    fn from_entry(entry: &[u8]) -> Option<Compiled> {
        let end = entry.iter().position(|&byte| byte == 0)?;
        let log = str::from_utf8(&entry[..end]).ok()?.to_owned();
        Some(Compiled { image: entry[end + 1..].to_vec(), log })
    }
}

/// # Safety
/// `F` must be the symbol's type, and must not be called once the library is closed.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(describe)
}

fn describe(error: impl std::error::Error) -> Error {
    Error(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}
