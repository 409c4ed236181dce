//! NCCL, which is loaded when a model first joins other ranks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use crate::backend::Address;
use crate::cuda::driver::StreamId;
use crate::{Error, Ranks, Result};

const NAME: &str = "libnccl.so.2";
/// The first that can be captured into a graph from any thread, and averages.
const OLDEST: c_int = 21_500;
/// `ncclFloat32` and `ncclAvg`.
const FLOAT: c_int = 7;
const AVERAGE: c_int = 4;

#[repr(C)]
struct UniqueId([u8; 128]);

type Handle = *mut c_void;

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    join: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    all_reduce: unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, usize) -> c_int,
    async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Api {
    fn get() -> Result<&'static Api> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Api::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Api> {
        let unusable = |why: String| {
            Error::device(format!(
                "NCCL 2.15 or later is needed for ranks on GPUs ({why}); install it, and put the \
                 folder of {NAME} on LD_LIBRARY_PATH"
            ))
        };
        let missing = |error: libloading::Error| {
            unusable(std::error::Error::source(&error).unwrap_or(&error).to_string())
        };
        // SAFETY: NCCL is safe to initialise, the symbols have the types that nccl.h gives them,
        // and the library is kept beside them.
        unsafe {
            let (library, mut version) = (Library::new(NAME).map_err(missing)?, 0);
            let get_version = library.get::<unsafe extern "C" fn(*mut c_int)>("ncclGetVersion");
            get_version.map_err(missing)?(&mut version);
            if version < OLDEST {
                return Err(unusable(format!("this is version {version}")));
            }
            Ok(Api {
                unique_id: *library.get("ncclGetUniqueId").map_err(missing)?,
                join: *library.get("ncclCommInitRank").map_err(missing)?,
                abort: *library.get("ncclCommAbort").map_err(missing)?,
                all_reduce: *library.get("ncclAllReduce").map_err(missing)?,
                async_error: *library.get("ncclCommGetAsyncError").map_err(missing)?,
                error_text: *library.get("ncclGetErrorString").map_err(missing)?,
                _library: library,
            })
        }
    }

    fn check(&self, status: c_int, function: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL gives a static string for any number.
        let text = unsafe { CStr::from_ptr((self.error_text)(status)) }.to_string_lossy();
        Err(Error::device(format!("{text} (from {function}); NCCL_DEBUG=WARN says more")))
    }
}

/// A GPU's membership of a job. Its context must be current for each call.
pub(super) struct Communicator {
    api: &'static Api,
    handle: Handle,
}

// SAFETY: NCCL allows calls from any thread, one at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Waits for every rank.
    pub fn join(ranks: &Ranks) -> Result<Communicator> {
        let (api, mut id, mut handle) = (Api::get()?, UniqueId([0; 128]), ptr::null_mut());
        if ranks.rank() == 0 {
            // SAFETY: the pointer is to a local.
            api.check(unsafe { (api.unique_id)(&mut id) }, "ncclGetUniqueId")?;
        }
        ranks.0.broadcast(&mut id.0)?;
        let [count, rank] = [ranks.count(), ranks.rank()].map(|number| number as c_int);
        // SAFETY: likewise.
        api.check(unsafe { (api.join)(&mut handle, count, id, rank) }, "ncclCommInitRank")?;
        Ok(Communicator { api, handle })
    }

    /// Queues the replacement of some floats by their means over the ranks.
    ///
    /// # Safety
    /// They must stay allocated until the stream has done it.
    pub unsafe fn average(&self, stream: StreamId, first: Address, count: usize) -> Result<()> {
        // SAFETY: the handle is live, and the caller vouches for the memory.
        let status = unsafe {
            (self.api.all_reduce)(first, first, count, FLOAT, AVERAGE, self.handle, stream.0)
        };
        self.api.check(status, "ncclAllReduce")
    }

    /// Fails if a queued average has, as when a connection is lost.
    pub fn poll(&self) -> Result<()> {
        let mut queued = 0;
        // SAFETY: the handle is live, and the pointer is to a local.
        let status = unsafe { (self.api.async_error)(self.handle, &mut queued) };
        self.api.check(status, "ncclCommGetAsyncError")?;
        self.api.check(queued, "an average over the ranks")
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle is live. Unlike destroying it, this needs no other rank to be,
        // and it ends the kernels that wait for one.
        unsafe { (self.api.abort)(self.handle) };
    }
}
