//! NVIDIA's driver. Only what CUDA 12.4 has is called.

mod graph;
mod library;
mod nccl;
mod survey;
mod sys;
mod watchdog;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use tensorweld_nvrtc::{Architecture, Cache, Nvrtc};

use self::library::call;
pub(crate) use self::library::{gpu_count, gpu_is_present};
use self::survey::Hardware;
pub(crate) use self::survey::survey;
use self::sys::{LaunchAttribute, MapElement, Swizzle};
use self::watchdog::Watched;
use super::driver::{
    Dispatch, Driver, EventId, FunctionId, Graph, ModuleId, StreamId, Tiling, Unit,
};
use crate::backend::Address;
use crate::report::Limits;
use crate::{Error, Ranks, Result, lock};

pub(super) struct Nvidia {
    pub hardware: Hardware,
    context: Context,
    /// By stream.
    communicators: Mutex<HashMap<usize, Arc<Watched>>>,
}

/// A GPU's primary context, which is kept until the process ends.
#[derive(Clone, Copy)]
struct Context(usize);

impl Context {
    /// Any thread may call, and another library may have changed its context since it last did.
    fn enter(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.0 as _)) }
    }
}

impl Nvidia {
    pub fn open(ordinal: usize) -> Result<Nvidia> {
        let hardware = Hardware::of(ordinal)?;
        hardware.check()?;
        let mut context = ptr::null_mut();
        // SAFETY: the device is one of the driver's.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, hardware.device)) }?;
        Ok(Nvidia { hardware, context: Context(context as usize), communicators: Mutex::default() })
    }

    fn communicator(&self, stream: StreamId) -> Result<Arc<Watched>> {
        let found = lock(&self.communicators).get(&stream.0).cloned();
        found.ok_or_else(|| Error::device("the model has joined no ranks"))
    }

    /// An average that was given up lets the stream go on, so the end of a wait proves nothing.
    fn check_averages(&self) -> Result<()> {
        lock(&self.communicators).values().try_for_each(|communicator| communicator.check())
    }
}

/// Calls the driver in this GPU's context, with arguments that the method's contract makes valid.
macro_rules! in_context {
    ($gpu:ident, $($call:tt)*) => {
        // SAFETY: handles are live, as `Driver` requires; pointers are to locals that outlive the
        // call, or to memory that the caller of an unsafe method vouches for.
        $gpu.context.enter().and_then(|()| unsafe { call!($($call)*) })
    };
}

// A handle fails to be destroyed only once its context has failed, which later calls report.
impl Driver for Nvidia {
    fn capability(&self) -> u32 {
        self.hardware.capability
    }

    fn processors(&self) -> i64 {
        self.hardware.processors
    }

    fn limits(&self) -> Option<Limits> {
        self.hardware.limits().ok().filter(|limits| limits.bytes > 0.0 && limits.f32 > 0.0)
    }

    fn runs(&self, architecture: Architecture) -> bool {
        architecture.runs_on(self.capability())
    }

    fn compile(&self, units: &[Unit], architecture: Architecture) -> Result<Vec<Vec<u8>>> {
        let sources: Vec<&str> = units.iter().map(|unit| unit.source).collect();
        let compiled = Nvrtc::find()
            .and_then(|nvrtc| nvrtc.compile_all(&sources, architecture, Cache::of_user().as_ref()))
            .map_err(|error| Error::device(error.to_string()))?;
        Ok(compiled.into_iter().map(|unit| unit.image).collect())
    }

    fn load_module(&self, image: &[u8]) -> Result<ModuleId> {
        // Embedded bytes have no alignment, but a cubin's headers need it and PTX must end in zero.
        let mut words = vec![0u64; image.len() / 8 + 1];
        // SAFETY: the words have room for the image.
        unsafe { image.as_ptr().copy_to(words.as_mut_ptr().cast(), image.len()) };
        let mut module = ptr::null_mut();
        in_context!(self, cuModuleLoadData(&mut module, words.as_ptr().cast()))?;
        Ok(ModuleId(module as usize))
    }

    fn unload_module(&self, module: ModuleId) {
        let _ = in_context!(self, cuModuleUnload(module.0 as _));
    }

    fn function(&self, module: ModuleId, name: &str, shared_bytes: u32) -> Result<FunctionId> {
        let name = CString::new(name).map_err(|error| Error::device(error.to_string()))?;
        let mut function = ptr::null_mut();
        in_context!(self, cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr()))?;
        // Static shared memory counts towards the 48 KB that need no asking, so always ask.
        if shared_bytes > 0 {
            let limit = sys::FUNCTION_MAX_DYNAMIC_SHARED_BYTES;
            in_context!(self, cuFuncSetAttribute(function, limit, shared_bytes as i32)).map_err(
                |error| error.during(format_args!("{shared_bytes} bytes of shared memory")),
            )?;
        }
        Ok(FunctionId(function as usize))
    }

    fn tensor_map(&self, tiling: &Tiling) -> Result<[u8; 128]> {
        let rank = tiling.sizes.len();
        if !(1..=5).contains(&rank)
            || (tiling.tile.len(), tiling.stride_bytes.len() + 1) != (rank, rank)
        {
            return Err(Error::device("a tensor map's sizes, strides and tile disagree"));
        }
        // Tensor cores would truncate an f32. Other elements are only copied, so their size is all that matters.
        let element = match tiling.dtype.size() {
            _ if tiling.dtype == tensorweld_ir::DType::F32 => MapElement::RoundedToTf32,
            1 => MapElement::U8,
            2 => MapElement::U16,
            4 => MapElement::U32,
            _ => MapElement::U64,
        };
        let swizzle = match tiling.swizzle_bytes {
            32 => Swizzle::Bytes32,
            64 => Swizzle::Bytes64,
            128 => Swizzle::Bytes128,
            _ => Swizzle::None,
        };
        let mut map = sys::TensorMap([0; 128]);
        in_context!(
            self,
            cuTensorMapEncodeTiled(
                &mut map,
                element,
                rank as u32,
                tiling.address as *mut c_void,
                tiling.sizes.as_ptr(),
                tiling.stride_bytes.as_ptr(),
                tiling.tile.as_ptr(),
                [1; 5].as_ptr(),
                sys::TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::TENSOR_MAP_L2_PROMOTION_256B,
                sys::TENSOR_MAP_FILL_ZEROS,
            )
        )?;
        Ok(map.0)
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        in_context!(self, cuMemAlloc_v2(&mut address, bytes))?;
        Ok(address as Address)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        let mut pointer = ptr::null_mut();
        in_context!(self, cuMemHostAlloc(&mut pointer, bytes, 0))?;
        Ok(pointer.expose_provenance())
    }

    unsafe fn free(&self, address: Address) {
        let _ = in_context!(self, cuMemFree_v2(address as u64));
    }

    unsafe fn free_pinned(&self, address: Address) {
        let _ = in_context!(self, cuMemFreeHost(address as *mut c_void));
    }

    fn create_stream(&self) -> Result<StreamId> {
        let mut stream = ptr::null_mut();
        in_context!(self, cuStreamCreate(&mut stream, sys::STREAM_NON_BLOCKING))?;
        Ok(StreamId(stream as usize))
    }

    fn join(&self, stream: StreamId, ranks: &Ranks) -> Result<()> {
        if !cfg!(feature = "nccl") {
            return Err(Error::device("ranks on GPUs need Tensorweld's `nccl` feature"));
        }
        self.context.enter()?;
        let communicator = Arc::new(Watched::join(self.context, ranks)?);
        lock(&self.communicators).insert(stream.0, communicator);
        Ok(())
    }

    fn destroy_stream(&self, stream: StreamId) {
        let _communicator = lock(&self.communicators).remove(&stream.0);
        let _ = in_context!(self, cuStreamDestroy_v2(stream.0 as _));
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        in_context!(self, cuStreamSynchronize(stream.0 as _))?;
        self.check_averages()
    }

    fn create_event(&self, timed: bool) -> Result<EventId> {
        let flags = if timed { 0 } else { sys::EVENT_DISABLE_TIMING };
        let mut event = ptr::null_mut();
        in_context!(self, cuEventCreate(&mut event, flags))?;
        Ok(EventId(event as usize))
    }

    fn destroy_event(&self, event: EventId) {
        let _ = in_context!(self, cuEventDestroy_v2(event.0 as _));
    }

    fn record(&self, event: EventId, stream: StreamId) -> Result<()> {
        in_context!(self, cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn hold(&self, stream: StreamId, event: EventId) -> Result<()> {
        in_context!(self, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn wait(&self, event: EventId) -> Result<()> {
        in_context!(self, cuEventSynchronize(event.0 as _))?;
        self.check_averages()
    }

    fn microseconds_between(&self, start: EventId, end: EventId) -> Result<f64> {
        let mut milliseconds = 0.0;
        in_context!(self, cuEventElapsedTime(&mut milliseconds, start.0 as _, end.0 as _))?;
        Ok(f64::from(milliseconds) * 1e3)
    }

    unsafe fn upload(&self, stream: StreamId, to: Address, from: &[u8]) -> Result<()> {
        let (source, bytes) = (from.as_ptr().cast(), from.len());
        in_context!(self, cuMemcpyHtoDAsync_v2(to as u64, source, bytes, stream.0 as _))
    }

    unsafe fn download(&self, stream: StreamId, to: &mut [u8], from: Address) -> Result<()> {
        let (target, bytes) = (to.as_mut_ptr().cast(), to.len());
        in_context!(self, cuMemcpyDtoHAsync_v2(target, from as u64, bytes, stream.0 as _))?;
        self.synchronize(stream)
    }

    unsafe fn launch(&self, stream: StreamId, dispatch: &Dispatch) -> Result<()> {
        if let Some((first, count)) = dispatch.average {
            self.context.enter()?;
            let communicator = self.communicator(stream)?;
            // SAFETY: the caller vouches for the launch's buffers.
            return communicator
                .launch(stream, || unsafe { communicator.average(stream, first, count) });
        }
        let early = dispatch.early.then(LaunchAttribute::early);
        let attributes: Vec<_> = cluster(dispatch).into_iter().chain(early).collect();
        let config = sys::LaunchConfig {
            grid: [dispatch.blocks, 1, 1],
            block: [dispatch.threads, 1, 1],
            shared_bytes: dispatch.shared_bytes,
            stream: stream.0 as _,
            attributes: if attributes.is_empty() { ptr::null() } else { attributes.as_ptr() },
            attribute_count: attributes.len() as u32,
        };
        let (function, mut parameter) = (dispatch.function.0 as _, parameter(dispatch));
        in_context!(self, cuLaunchKernelEx(&config, function, &mut parameter, ptr::null_mut()))
    }

    fn graph(&self, stream: StreamId, dispatches: &[Dispatch]) -> Result<Box<dyn Graph>> {
        Ok(Box::new(graph::Chain::new(self, stream, dispatches)?))
    }
}

/// The driver only reads through this.
fn parameter(dispatch: &Dispatch) -> *mut c_void {
    dispatch.parameter.as_ptr().cast_mut().cast()
}

fn cluster(dispatch: &Dispatch) -> Option<LaunchAttribute> {
    (dispatch.cluster > 1).then(|| LaunchAttribute::cluster(dispatch.cluster))
}
