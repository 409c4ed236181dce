//! A driver that runs generated CUDA C on the host, so that tests find kernel faults with no GPU.
//!
//! g++ compiles each unit against `cuda.h`; `block.cpp` runs a block's threads as fibres and checks
//! each of their memory accesses. Work is done as it is queued.

mod compile;

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{ptr, slice};

use libloading::Library;
use tensorweld_ir::plan::ALIGNMENT;
use tensorweld_nvrtc::Architecture;

use super::Gpu;
use super::driver::{
    Dispatch, Driver, EventId, FunctionId, Graph, ModuleId, StreamId, Tiling, Unit,
};
use crate::backend::{Address, Backend};
use crate::{Error, ErrorKind, Ranks, Result, lock};

/// What the smallest of the portable tier's GPUs gives a block.
const MOST_SHARED_BYTES: u32 = 101_376;

/// Fresh memory is NaN as any float, and -1 as any integer.
const POISON: u8 = 0xFF;

/// An emulated GPU of its own, with this much memory.
pub(crate) fn open(capacity: usize) -> Result<Arc<dyn Backend>> {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    compile::block_runner()?;
    let id = format!("emulated:{}", OPENED.fetch_add(1, Relaxed));
    let emulator = Emulator(Arc::new(Shared { capacity, state: Mutex::default() }));
    Ok(Gpu::new(id, "CUDA emulated on the host".to_owned(), Arc::new(emulator))?)
}

#[derive(Clone)]
struct Emulator(Arc<Shared>);

struct Shared {
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The length of each allocation, by its start.
    device: BTreeMap<Address, usize>,
    pinned: BTreeMap<Address, usize>,
    events: BTreeMap<usize, Instant>,
    modules: BTreeMap<usize, Library>,
    functions: Vec<Function>,
    /// By stream.
    ranks: BTreeMap<usize, Ranks>,
    handles: usize,
}

#[derive(Clone)]
struct Function {
    name: String,
    /// Gives null, or a message that lasts until the thread's next launch.
    run: unsafe extern "C" fn(&Grid) -> *const c_char,
    most_shared_bytes: u32,
}

/// `tw::Grid` of `block.h`.
#[repr(C)]
struct Grid {
    blocks: u32,
    threads: u32,
    shared_bytes: usize,
    parameter: *const u8,
    parameter_bytes: usize,
    /// Sorted pairs of a start and an end.
    allocations: *const [Address; 2],
    allocation_count: usize,
}

struct Recorded(Emulator, Vec<Dispatch>);

impl Emulator {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    fn handle(&self) -> usize {
        let mut state = self.state();
        state.handles += 1;
        state.handles
    }
}

fn obtain(table: &mut BTreeMap<Address, usize>, bytes: usize, capacity: usize) -> Result<Address> {
    let fits = bytes.saturating_add(table.values().sum()) <= capacity;
    // SAFETY: the layout is not empty, and only a successful allocation is filled.
    let pointer = layout(bytes).filter(|_| fits).map(|layout| unsafe { alloc::alloc(layout) });
    let pointer = (pointer.filter(|pointer| !pointer.is_null()))
        .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "out of memory"))?;
    // SAFETY: the allocation has that many bytes.
    unsafe { pointer.write_bytes(POISON, bytes) };
    table.insert(pointer.expose_provenance(), bytes);
    Ok(pointer.addr())
}

/// # Safety
/// The memory must not be used again.
unsafe fn release(table: &mut BTreeMap<Address, usize>, address: Address) {
    if let Some(layout) = table.remove(&address).and_then(layout) {
        // SAFETY: `obtain` made this address with this layout.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout) };
    }
}

/// With a gap at the end, so that an overrun never lands in a neighbour.
fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.checked_add(ALIGNMENT as usize)?, ALIGNMENT as usize).ok()
}

/// A pointer to bytes that lie within one of the table's allocations.
fn within(table: &BTreeMap<Address, usize>, address: Address, bytes: usize) -> Result<*mut u8> {
    match table.range(..=address).next_back() {
        Some((start, length)) if address + bytes <= start + length => {
            Ok(ptr::with_exposed_provenance_mut(address))
        }
        _ => Err(Error::device(format!("a copy of {bytes} bytes is outside every allocation"))),
    }
}

impl Driver for Emulator {
    fn capability(&self) -> u32 {
        80
    }

    fn processors(&self) -> i64 {
        6
    }

    fn runs(&self, _: Architecture) -> bool {
        false
    }

    fn compile(&self, units: &[Unit], _: Architecture) -> Result<Vec<Vec<u8>>> {
        let paths = tensorweld_nvrtc::on_all_cores(units, compile::unit);
        paths.into_iter().map(|path| path.map(String::into_bytes)).collect()
    }

    /// An image is the path of a library.
    fn load_module(&self, image: &[u8]) -> Result<ModuleId> {
        // SAFETY: the library is one that `compile` made, and runs nothing when it is opened.
        let library =
            unsafe { Library::new(&*String::from_utf8_lossy(image)) }.map_err(compile::describe)?;
        let module = self.handle();
        self.state().modules.insert(module, library);
        Ok(ModuleId(module))
    }

    fn unload_module(&self, module: ModuleId) {
        self.state().modules.remove(&module.0);
    }

    fn function(&self, module: ModuleId, name: &str, shared_bytes: u32) -> Result<FunctionId> {
        if shared_bytes > MOST_SHARED_BYTES {
            return Err(Error::device(format!(
                "{shared_bytes} bytes of shared memory are too many"
            )));
        }
        let mut state = self.state();
        // SAFETY: `TW_EXPORT` defines the symbol with this type.
        let run = *unsafe { state.modules[&module.0].get(&*format!("tw_launch_{name}")) }
            .map_err(compile::describe)?;
        state.functions.push(Function {
            name: name.to_owned(),
            run,
            most_shared_bytes: shared_bytes,
        });
        Ok(FunctionId(state.functions.len() - 1))
    }

    fn tensor_map(&self, _: &Tiling) -> Result<[u8; 128]> {
        Err(Error::device("tensor maps are not emulated"))
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        obtain(&mut self.state().device, bytes, self.0.capacity)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        obtain(&mut self.state().pinned, bytes, usize::MAX)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the contract is the same.
        unsafe { release(&mut self.state().device, address) }
    }

    unsafe fn free_pinned(&self, address: Address) {
        // SAFETY: the contract is the same.
        unsafe { release(&mut self.state().pinned, address) }
    }

    fn create_stream(&self) -> Result<StreamId> {
        Ok(StreamId(self.handle()))
    }

    fn join(&self, stream: StreamId, ranks: &Ranks) -> Result<()> {
        self.state().ranks.insert(stream.0, ranks.clone());
        Ok(())
    }

    fn destroy_stream(&self, stream: StreamId) {
        self.state().ranks.remove(&stream.0);
    }

    fn synchronize(&self, _: StreamId) -> Result<()> {
        Ok(())
    }

    fn create_event(&self, _: bool) -> Result<EventId> {
        Ok(EventId(self.handle()))
    }

    fn destroy_event(&self, event: EventId) {
        self.state().events.remove(&event.0);
    }

    fn record(&self, event: EventId, _: StreamId) -> Result<()> {
        self.state().events.insert(event.0, Instant::now());
        Ok(())
    }

    fn hold(&self, _: StreamId, _: EventId) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: EventId) -> Result<()> {
        Ok(())
    }

    fn microseconds_between(&self, start: EventId, end: EventId) -> Result<f64> {
        let events = &self.state().events;
        Ok((events[&end.0] - events[&start.0]).as_secs_f64() * 1e6)
    }

    unsafe fn upload(&self, _: StreamId, to: Address, from: &[u8]) -> Result<()> {
        let state = self.state();
        within(&state.pinned, from.as_ptr().addr(), from.len())?;
        // SAFETY: the destination is allocated.
        unsafe { from.as_ptr().copy_to(within(&state.device, to, from.len())?, from.len()) };
        Ok(())
    }

    unsafe fn download(&self, _: StreamId, to: &mut [u8], from: Address) -> Result<()> {
        let source = within(&self.state().device, from, to.len())?;
        // SAFETY: the source is allocated.
        to.copy_from_slice(unsafe { slice::from_raw_parts(source, to.len()) });
        Ok(())
    }

    unsafe fn launch(&self, stream: StreamId, dispatch: &Dispatch) -> Result<()> {
        if let Some((first, count)) = dispatch.average {
            let (ranks, first) = (self.state().ranks[&stream.0].clone(), first as *mut f32);
            // SAFETY: the caller vouches for the launch's buffers.
            return ranks.average(unsafe { std::slice::from_raw_parts_mut(first, count) });
        }
        let state = self.state();
        let function = state.functions[dispatch.function.0].clone();
        let allocations: Vec<_> =
            state.device.iter().map(|(&at, bytes)| [at, at + bytes]).collect();
        drop(state);
        if dispatch.cluster > 1 || dispatch.shared_bytes > function.most_shared_bytes {
            return Err(Error::device(format!(
                "`{}` asks for more than it is allowed",
                function.name
            )));
        }
        let grid = Grid {
            blocks: dispatch.blocks,
            threads: dispatch.threads,
            shared_bytes: dispatch.shared_bytes as usize,
            parameter: dispatch.parameter.as_ptr(),
            parameter_bytes: dispatch.parameter.len(),
            allocations: allocations.as_ptr(),
            allocation_count: allocations.len(),
        };
        // SAFETY: the grid's pointers outlive the call, which checks each access that it makes.
        match unsafe { (function.run)(&grid).as_ref().map(|text| CStr::from_ptr(text)) } {
            None => Ok(()),
            Some(why) => {
                Err(Error::device(format!("`{}`, {}", function.name, why.to_string_lossy())))
            }
        }
    }

    fn graph(&self, _: StreamId, dispatches: &[Dispatch]) -> Result<Box<dyn Graph>> {
        Ok(Box::new(Recorded(self.clone(), dispatches.to_vec())))
    }
}

impl Graph for Recorded {
    fn update(&mut self, index: usize, dispatch: &Dispatch) -> Result<()> {
        self.1[index] = dispatch.clone();
        Ok(())
    }

    unsafe fn replay(&mut self, stream: StreamId) -> Result<()> {
        // SAFETY: the contract is the same.
        self.1.iter().try_for_each(|dispatch| unsafe { self.0.launch(stream, dispatch) })
    }
}
