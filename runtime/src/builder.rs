//! Options for making a model.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::backend::Options;
use crate::embed::Program;
use crate::machine::Machine;
use crate::{Device, Instance, Mapping, Ranks, Result};

/// Makes a model `M` with options. `Model::builder()` returns one.
#[must_use]
pub struct Builder<M> {
    program: &'static Program,
    wrap: fn(Instance<M>) -> M,
    seed: u64,
    checkpoint: Option<(PathBuf, Mapping)>,
    options: Options,
    exchanges_alone: bool,
}

impl<M> Builder<M> {
    pub(crate) fn new(program: &'static Program, wrap: fn(Instance<M>) -> M) -> Self {
        Builder {
            program,
            wrap,
            seed: 0,
            checkpoint: None,
            options: Options::default(),
            exchanges_alone: false,
        }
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
        self.checkpoint = Some((path.as_ref().to_owned(), mapping.clone()));
        self
    }

    /// Makes the model one of a job's, whose `all_reduce` averages over `ranks`. Building then
    /// waits for the others.
    ///
    /// Every rank takes the first one's seed, and so starts from the same weights, but draws its
    /// own random numbers after that. A state file that any rank saves resumes them all.
    #[cfg_attr(not(feature = "mpi"), doc(hidden))]
    pub fn ranks(mut self, ranks: &Ranks) -> Self {
        self.options.ranks = Some(ranks.clone());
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
        self.options.plain_launches = plain;
        self
    }

    /// Uses the portable CUDA tier even where a faster one would run.
    #[doc(hidden)]
    pub fn portable_tier(mut self, portable: bool) -> Self {
        self.options.portable_tier = portable;
        self
    }

    /// Compiles the CUDA source with NVRTC as if no embedded code would load.
    #[doc(hidden)]
    pub fn compile_at_run_time(mut self, compile: bool) -> Self {
        self.options.compile_at_run_time = compile;
        self
    }

    /// Makes the model on `device`.
    pub fn build(mut self, device: &Device) -> Result<M> {
        self.options.ranks.take_if(|ranks| ranks.count() == 1 && !self.exchanges_alone);
        if let Some(ranks) = &self.options.ranks {
            self.seed = ranks.agree(self.program.schema, device, self.seed)?;
        }
        let machine = Machine::new(self.program, device, self.seed, self.options)?;
        let mut instance = Instance { machine, wrap: self.wrap };
        if let Some((path, mapping)) = self.checkpoint {
            instance.load_with(path, &mapping)?;
        }
        Ok((self.wrap)(instance))
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields
            .field("seed", &self.seed)
            .field("checkpoint", &self.checkpoint)
            .finish_non_exhaustive()
    }
}
