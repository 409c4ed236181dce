//! The CUDA backend: each model has a stream, and each call replays a graph on it.

mod code;
mod dispatch;
mod driver;
#[cfg(feature = "emulation")]
mod emulation;
mod executor;
mod nvidia;
mod replay;
mod staging;
mod stream;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex};

use self::code::Code;
use self::driver::Driver;
#[cfg(feature = "emulation")]
pub(crate) use self::emulation::open as open_emulated;
use self::executor::CudaExecutor;
use self::nvidia::Nvidia;
pub(crate) use self::nvidia::{gpu_count, gpu_is_present, survey};
use self::stream::Stream;
use crate::backend::{Backend, Loaded, Options};
use crate::embed::Program;
use crate::memory::Memory;
use crate::report::Limits;
use crate::{Result, lock};

struct Gpu {
    id: String,
    name: String,
    driver: Arc<dyn Driver>,
    memory: Arc<Memory>,
    programs: Mutex<HashMap<CodeKey, Arc<Code>>>,
}

/// A program's address and the options that choose its code.
type CodeKey = (usize, [bool; 3]);

/// The GPU with this number. It is opened once, and stays open.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    static GPUS: LazyLock<Mutex<HashMap<usize, Arc<Gpu>>>> = LazyLock::new(Mutex::default);
    Ok(match lock(&GPUS).entry(ordinal) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(slot) => {
            let driver = Nvidia::open(ordinal)?;
            let name = driver.hardware.name.clone();
            slot.insert(Gpu::new(format!("cuda:{ordinal}"), name, Arc::new(driver))?).clone()
        }
    })
}

impl Gpu {
    fn new(id: String, name: String, driver: Arc<dyn Driver>) -> Result<Arc<Gpu>> {
        let memory = Memory::new(Stream::new(&driver)?);
        Ok(Arc::new(Gpu { id, name, driver, memory, programs: Mutex::default() }))
    }

    fn code(&self, program: &'static Program, options: &Options) -> Result<Arc<Code>> {
        let address = std::ptr::from_ref(program).addr();
        let key = (
            address,
            [options.portable_tier, options.compile_at_run_time, options.ranks.is_some()],
        );
        if let Some(code) = lock(&self.programs).get(&key) {
            return Ok(code.clone());
        }
        // Compiling can take minutes, during which other models may load.
        let code = Arc::new(Code::load(&self.driver, program, options)?);
        Ok(lock(&self.programs).entry(key).or_insert(code).clone())
    }
}

impl Backend for Gpu {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    fn limits(&self) -> Option<Limits> {
        self.driver.limits()
    }

    #[cfg(feature = "tune")]
    fn card(&self) -> Option<crate::backend::Card> {
        let is_hopper = self.driver.runs(tensorweld_nvrtc::Architecture::Sm90a);
        Some(crate::backend::Card { is_hopper, processors: self.driver.processors() })
    }

    fn load(&self, program: &'static Program, options: &Options) -> Result<Loaded> {
        let (code, stream) = (self.code(program, options)?, Stream::new(&self.driver)?);
        options.ranks.iter().try_for_each(|ranks| self.driver.join(stream.id, ranks))?;
        let (outline, memory) = (code.outline.clone(), Memory::new(stream.clone()));
        let executor = CudaExecutor::new(code, stream, memory.clone(), !options.plain_launches);
        Ok(Loaded { executor: Box::new(executor), memory, outline })
    }
}
