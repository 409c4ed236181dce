//! What the backend asks of a GPU's driver. The emulator answers in the same terms.

use tensorweld_ir::DType;
use tensorweld_nvrtc::Architecture;

use crate::backend::Address;
use crate::report::Limits;
use crate::{Ranks, Result};

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) struct $name(pub usize);
    )*};
}

handles!(StreamId, EventId, ModuleId, FunctionId);

/// A translation unit, and the kernels that are wanted from it.
pub(super) struct Unit<'a> {
    pub source: &'a str,
    #[cfg_attr(not(feature = "emulation"), expect(dead_code))]
    pub functions: Vec<&'a str>,
}

/// A launch with every size and address filled in.
#[derive(Clone, PartialEq)]
pub(super) struct Dispatch {
    pub function: FunctionId,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    /// It may start before the launch ahead of it has finished.
    pub early: bool,
    /// The kernel's one parameter.
    pub parameter: Vec<u8>,
    /// In place of the kernel, the stream's ranks average this many floats at this address. Later
    /// launches of a graph go on meanwhile, until one `awaits`.
    pub average: Option<(Address, usize)>,
    pub awaits: bool,
}

/// A [`TensorMap`](tensorweld_ir::plan::TensorMap) with its sizes and address filled in.
pub(super) struct Tiling<'a> {
    pub address: Address,
    pub dtype: DType,
    pub sizes: Vec<u64>,
    pub stride_bytes: Vec<u64>,
    pub tile: &'a [u32],
    pub swizzle_bytes: u32,
}

/// One GPU. A handle must come from this driver, and not be used once it is destroyed.
pub(super) trait Driver: Send + Sync {
    /// 86 stands for compute capability 8.6.
    fn capability(&self) -> u32;
    /// How many multiprocessors it has.
    fn processors(&self) -> i64;

    fn limits(&self) -> Option<Limits> {
        None
    }

    /// Whether code that was compiled for `architecture` runs here.
    fn runs(&self, architecture: Architecture) -> bool;
    /// An image of each unit.
    fn compile(&self, units: &[Unit], architecture: Architecture) -> Result<Vec<Vec<u8>>>;
    fn load_module(&self, image: &[u8]) -> Result<ModuleId>;
    fn unload_module(&self, module: ModuleId);
    /// A kernel, allowed to use this much dynamic shared memory.
    fn function(&self, module: ModuleId, name: &str, shared_bytes: u32) -> Result<FunctionId>;
    fn tensor_map(&self, tiling: &Tiling) -> Result<[u8; 128]>;

    fn allocate(&self, bytes: usize) -> Result<Address>;
    /// Host memory that the device can copy from while the host goes on.
    fn allocate_pinned(&self, bytes: usize) -> Result<Address>;

    /// # Safety
    /// It must be a live allocation that no queued work uses.
    unsafe fn free(&self, address: Address);

    /// # Safety
    /// It must be a live pinned allocation that no queued work uses.
    unsafe fn free_pinned(&self, address: Address);

    fn create_stream(&self) -> Result<StreamId>;
    /// Lets the stream average with the other ranks' streams, and waits for those.
    fn join(&self, stream: StreamId, ranks: &Ranks) -> Result<()>;
    fn destroy_stream(&self, stream: StreamId);
    fn synchronize(&self, stream: StreamId) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<EventId>;
    fn destroy_event(&self, event: EventId);
    fn record(&self, event: EventId, stream: StreamId) -> Result<()>;
    /// Makes the stream's later work wait for the event.
    fn hold(&self, stream: StreamId, event: EventId) -> Result<()>;
    /// Makes the host wait for the event.
    fn wait(&self, event: EventId) -> Result<()>;
    fn microseconds_between(&self, start: EventId, end: EventId) -> Result<f64>;

    /// Queues a copy from pinned memory.
    ///
    /// # Safety
    /// Both ranges must be allocated, and `from` must not change, until the stream has done it.
    unsafe fn upload(&self, stream: StreamId, to: Address, from: &[u8]) -> Result<()>;

    /// Copies after the stream's work, and waits.
    ///
    /// # Safety
    /// The source must be allocated.
    unsafe fn download(&self, stream: StreamId, to: &mut [u8], from: Address) -> Result<()>;

    /// # Safety
    /// The parameter must be the kernel's, and its buffers must outlive the launch.
    unsafe fn launch(&self, stream: StreamId, dispatch: &Dispatch) -> Result<()>;

    /// A graph that makes these launches in order, for this stream. There is at least one.
    fn graph(&self, stream: StreamId, dispatches: &[Dispatch]) -> Result<Box<dyn Graph>>;
}

pub(super) trait Graph: Send {
    /// Gives one launch another parameter, from the next replay on.
    fn update(&mut self, index: usize, dispatch: &Dispatch) -> Result<()>;

    /// # Safety
    /// As for [`Driver::launch`], for each launch.
    unsafe fn replay(&mut self, stream: StreamId) -> Result<()>;
}
