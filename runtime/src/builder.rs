//! Options for making a model.

use std::path::{Path, PathBuf};
use std::{env, fmt};

use crate::backend::Options;
use crate::checkpoint::{self, Contents};
use crate::device::Place;
use crate::embed::Program;
use crate::engine::Engine;
use crate::machine::Machine;
use crate::{Device, Error, Instance, Mapping, Ranks, Result};

/// Names the file that a model is tuned into when it is built.
const TUNE: &str = "TENSORWELD_TUNE";

/// Makes a model `M` with options. `Model::builder()` returns one.
#[must_use]
pub struct Builder<M> {
    pub(crate) recipe: Recipe,
    wrap: fn(Instance<M>) -> M,
    seed: u64,
    exchanges_alone: bool,
}

/// What a server needs of a builder, to make a model for each client.
pub(crate) struct Recipe {
    pub program: &'static Program,
    pub options: Options,
    checkpoint: Option<(PathBuf, Mapping)>,
    checks_source: bool,
}

impl<M> Builder<M> {
    pub(crate) fn new(program: &'static Program, wrap: fn(Instance<M>) -> M) -> Self {
        let recipe =
            Recipe { program, options: Options::default(), checkpoint: None, checks_source: true };
        Builder { recipe, wrap, seed: 0, exchanges_alone: false }
    }

    /// Decides the initial weights and every later random number. The default is zero.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Takes the weights as [`Instance::load`] does, without initialising them first.
    pub fn checkpoint(self, path: impl AsRef<Path>) -> Self {
        self.checkpoint_with(path, &Mapping::new())
    }

    /// Takes the weights as [`Instance::load_with`] does.
    pub fn checkpoint_with(mut self, path: impl AsRef<Path>, mapping: &Mapping) -> Self {
        self.recipe.checkpoint = Some((path.as_ref().to_owned(), mapping.clone()));
        self
    }

    /// Whether to hold the model to rustc, which is the default.
    ///
    /// The first build of a model in a process runs the module as ordinary Rust, and fails with
    /// [`ErrorKind::Miscompiled`](crate::ErrorKind::Miscompiled) if that records another graph than
    /// `#[model]` did. WebAssembly has no thread to run it on, so nothing is checked there.
    pub fn check_source(mut self, check: bool) -> Self {
        self.recipe.checks_source = check;
        self
    }

    /// Makes the model one of a job's, whose `all_reduce` averages over `ranks`. Building then
    /// waits for the others.
    ///
    /// Every rank takes the first one's seed, and so starts from the same weights, but draws its
    /// own random numbers after that. A state file that any rank saves resumes them all.
    #[cfg_attr(not(feature = "mpi"), doc(hidden))]
    pub fn ranks(mut self, ranks: &Ranks) -> Self {
        self.recipe.options.ranks = Some(ranks.clone());
        self
    }

    /// Has a job of one rank average as a larger one does.
    #[doc(hidden)]
    pub fn exchanges_alone(mut self, exchanges: bool) -> Self {
        self.exchanges_alone = exchanges;
        self
    }

    /// Launches kernels one by one rather than as a CUDA graph.
    #[doc(hidden)]
    pub fn plain_launches(mut self, plain: bool) -> Self {
        self.recipe.options.plain_launches = plain;
        self
    }

    /// Uses the portable CUDA tier even where a faster one would run.
    #[doc(hidden)]
    pub fn portable_tier(mut self, portable: bool) -> Self {
        self.recipe.options.portable_tier = portable;
        self
    }

    /// Compiles the CUDA source with NVRTC as if no embedded code would load.
    #[doc(hidden)]
    pub fn compile_at_run_time(mut self, compile: bool) -> Self {
        self.recipe.options.compile_at_run_time = compile;
        self
    }

    /// Makes the model on `device`.
    pub fn build(mut self, device: &Device) -> Result<M> {
        self.recipe.options.ranks.take_if(|ranks| ranks.count() == 1 && !self.exchanges_alone);
        if let Some(ranks) = &self.recipe.options.ranks {
            self.seed = ranks.agree(self.recipe.program.schema, device, self.seed)?;
        }
        self.recipe.tune_if_asked(device)?;
        let engine = self.recipe.engine(device, self.seed)?;
        Ok((self.wrap)(Instance { engine, wrap: self.wrap }))
    }
}

impl Recipe {
    #[cfg_attr(not(feature = "tune"), expect(unused_variables))]
    fn tune_if_asked(&self, device: &Device) -> Result<()> {
        let Some(path) = env::var_os(TUNE).filter(|path| !path.is_empty()) else { return Ok(()) };
        #[cfg(feature = "tune")]
        let tuned = crate::tuner::tune_once(self.program, device, &self.options, Path::new(&path));
        #[cfg(not(feature = "tune"))]
        let tuned = Err(Error::input("build the program with `--features tensorweld/tune`"));
        tuned.map_err(|error: Error| error.during(TUNE))
    }

    fn engine(&self, device: &Device, seed: u64) -> Result<Box<dyn Engine>> {
        Ok(match &device.0 {
            Place::Local(_) => Box::new(self.machine(device, seed)?),
            #[cfg(feature = "remote")]
            Place::Remote(_) if self.options.ranks.is_some() => {
                return Err(Error::input("a rank of a job needs a device of its machine"));
            }
            #[cfg(feature = "remote")]
            Place::Remote(connection) => {
                let build = || crate::remote::RemoteModel::build(connection, self.program, seed);
                Box::new(self.checked(|| self.loaded(build()?))?)
            }
        })
    }

    pub fn machine(&self, device: &Device, seed: u64) -> Result<Machine> {
        self.checked(|| {
            self.loaded(Machine::new(self.program, device, seed, self.options.clone())?)
        })
    }

    fn checked<E>(&self, build: impl FnOnce() -> Result<E>) -> Result<E> {
        // The check needs a thread, for its own recorder and a deep stack.
        let is_checked = self.checks_source && cfg!(not(target_family = "wasm"));
        match self.program.source.filter(|_| is_checked) {
            Some(source) => source.check_during(self.program.schema, build),
            None => build(),
        }
    }

    fn loaded<E: Engine>(&self, mut engine: E) -> Result<E> {
        if let Some((path, mapping)) = &self.checkpoint {
            checkpoint::load(&mut engine, path, Contents::Weights, mapping)?;
        }
        Ok(engine)
    }
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Recipe").field("checkpoint", &self.checkpoint).finish_non_exhaustive()
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields
            .field("seed", &self.seed)
            .field("checkpoint", &self.recipe.checkpoint)
            .finish_non_exhaustive()
    }
}
