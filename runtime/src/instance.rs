//! The methods that every model has.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use tensorweld_ir::{DType, Role, StateSpec};

use crate::array::Untyped;
use crate::checkpoint::{self, Contents, Mapping, convert};
use crate::engine::Engine;
use crate::state::{shape_of, with_role};
use crate::{Array, Device, Element, Error, ErrorKind, Input, Profile, Result};

/// The state of a model `M` on a device. Each `Model` dereferences to one.
///
/// State is allocated and initialised when it is first used.
pub struct Instance<M> {
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) wrap: fn(Instance<M>) -> M,
}

impl<M> Instance<M> {
    /// The device that the model runs on.
    pub fn device(&self) -> &Device {
        self.engine.device()
    }

    /// Waits for every call so far, and reports an index out of range that any of them met.
    pub fn sync(&self) -> Result<()> {
        let outcome = self.engine.sync();
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Connection) {
            self.engine.resume();
        }
        outcome
    }

    /// Writes the weights as a safetensors file. An old file is replaced only by a complete one,
    /// which takes its permissions. A symbolic link is followed.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Mapping::new())
    }

    /// Like [`save`](Self::save), with weights left out, renamed or transposed.
    pub fn save_with(&mut self, path: impl AsRef<Path>, mapping: &Mapping) -> Result<()> {
        checkpoint::save(&mut *self.engine, path.as_ref(), Contents::Weights, mapping)
    }

    /// Reads the weights from a safetensors file, which may be one that `save_state` wrote, from an
    /// index of shards, or from a folder that holds either. It also reads a state dict that
    /// `torch.save` wrote, and runs no code in it.
    ///
    /// Floating types are converted by value. If the file does not fit, nothing changes, and the
    /// error lists every tensor that is missing, unexpected or misshapen.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path, &Mapping::new())
    }

    /// Like [`load`](Self::load), for a checkpoint that is named or laid out differently.
    pub fn load_with(&mut self, path: impl AsRef<Path>, mapping: &Mapping) -> Result<()> {
        checkpoint::load(&mut *self.engine, path.as_ref(), Contents::Weights, mapping)
    }

    /// The names of the weights that loading with this mapping leaves as they are.
    pub fn left_fresh(&self, mapping: &Mapping) -> Vec<&str> {
        checkpoint::left_fresh(self.engine.schema(), mapping)
    }

    /// Like [`save`](Self::save), but with all that it takes to resume bit for bit: the weights,
    /// the other state, the seed and the count of random draws.
    pub fn save_state(&mut self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::save(&mut *self.engine, path.as_ref(), Contents::Everything, &Mapping::new())
    }

    /// Resumes from a file that [`save_state`](Self::save_state) wrote, on any device.
    pub fn load_state(&mut self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::load(&mut *self.engine, path.as_ref(), Contents::Everything, &Mapping::new())
    }

    /// Takes the weights of `source`, on any device, as if it had saved them and this had loaded
    /// them. It may be another model with the same weights, such as one that only infers.
    pub fn copy_weights_from<N>(&mut self, source: &mut Instance<N>) -> Result<()> {
        checkpoint::copy(&mut *source.engine, &mut *self.engine)
    }

    /// The name of each tensor of the weights and of the other state.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let states = self.engine.schema().states.iter();
        states.filter(|state| matches!(state.role, Role::Group(_))).map(|state| &*state.tensor.name)
    }

    /// A copy of the tensor with this name, converted by value to `T`.
    pub fn get<T: Element>(&mut self, name: &str) -> Result<Array<T>> {
        let state = self.find(name)?;
        let bytes = self.engine.read(state)?;
        let spec = &self.engine.schema().states[state].tensor;
        self.converted(name, spec.dtype, &bytes, &shape_of(spec))
    }

    /// What `x.tap(name)` held in the last call that passed it, converted by value to `T`.
    pub fn tapped<T: Element>(&self, name: &str) -> Result<Array<T>> {
        let taps = self.engine.schema().entries.iter().flat_map(|entry| &entry.taps);
        match self.engine.tap(name) {
            Some((dtype, array)) if *dtype == T::DTYPE => Ok(array.clone().typed()),
            Some((dtype, array)) => self.converted(name, *dtype, &array.read()?, &array.shape),
            None if taps.clone().any(|tap| tap.name == name) => Err(Error::input(format!(
                "no call has passed the tap `{name}`, or the last one failed"
            ))),
            None => {
                let known = BTreeSet::from_iter(taps.map(|tap| &*tap.name));
                Err(Error::input(format!("the model has no tap `{name}`; it has {known:?}")))
            }
        }
    }

    fn converted<T: Element>(
        &self,
        name: &str,
        dtype: DType,
        bytes: &[u8],
        shape: &[usize],
    ) -> Result<Array<T>> {
        let from = convert::stored(dtype);
        convert::check(from, T::DTYPE, bytes)
            .map_err(|why| Error::input(format!("`{name}` {why}")))?;
        let bytes = convert::apply(from, T::DTYPE, bytes)?;
        Ok(Untyped::upload(self.device(), T::DTYPE, &bytes, shape)?.typed())
    }

    /// Replaces the tensor with this name, converting `values` to its type by value.
    pub fn set<T: Element>(&mut self, name: &str, values: impl Input<T>) -> Result<()> {
        let state = self.find(name)?;
        let spec = &self.engine.schema().states[state].tensor;
        let (shape, dtype, argument) = (shape_of(spec), spec.dtype, values.argument());
        argument.check_length()?;
        let misfit =
            |given| Error::input(format!("`{name}` has the shape {shape:?} but was given {given}"));
        match argument.shape {
            Some(given) if given != shape => return Err(misfit(format!("the shape {given:?}"))),
            None if argument.length != shape.iter().product::<usize>() => {
                return Err(misfit(format!("{} elements", argument.length)));
            }
            _ => {}
        }
        let (from, bytes) = (convert::stored(T::DTYPE), argument.bytes()?);
        convert::check(from, dtype, &bytes)
            .map_err(|why| Error::input(format!("the value for `{name}` {why}")))?;
        self.engine.set(state, &convert::apply(from, dtype, &bytes)?)
    }

    /// Makes later calls draw the random numbers of a new model with this seed.
    pub fn reseed(&mut self, seed: u64) -> Result<()> {
        for (role, value) in [(Role::Seed, seed), (Role::Draws, 0)] {
            let states = with_role(self.engine.schema(), role);
            self.engine.write(&states, &|_, sink| sink(&value.to_ne_bytes()))?;
        }
        Ok(())
    }

    /// Another model that shares these weights, for use on another thread. Its other state, and
    /// its random numbers, are those of a new model with the seed that this one was built with.
    ///
    /// While weights are shared, changing them through either model is an error.
    pub fn fork(&mut self) -> Result<M> {
        Ok((self.wrap)(Instance { engine: self.engine.fork()?, wrap: self.wrap }))
    }

    fn find(&self, name: &str) -> Result<usize> {
        let is_named = |state: &StateSpec| {
            state.tensor.name == name || state.aliases.iter().chain(&state.keys).any(|a| a == name)
        };
        self.engine.schema().states.iter().position(is_named).ok_or_else(|| {
            Error::input(format!("the model has no tensor named `{name}`; `names()` lists them"))
        })
    }

    /// Describes each entry point on this device, with run-time sizes at their bounds: its peak
    /// memory, and each kernel's bytes moved, floating-point operations and source lines.
    pub fn explain(&self) -> String {
        self.engine.explain()
    }

    /// While this is on, a call that meets a NaN fails, changes no state, and names the argument,
    /// the state, or the first kernel and its source line that it came from. Infinities, such as
    /// those of a mask, are allowed.
    ///
    /// The kernels are the usual ones, but the host reads all that each stores, which is slow.
    pub fn check_finite(&mut self, on: bool) {
        self.engine.check_finite(on);
    }

    /// Makes later calls launch their kernels one by one, and time them. Results do not change.
    pub fn start_profile(&mut self) {
        self.engine.start_profile();
    }

    /// Stops timing, and gives the launches since [`start_profile`](Self::start_profile).
    pub fn finish_profile(&mut self) -> Profile {
        let launches = self.engine.finish_profile();
        Profile { device: Some(self.device().clone()), launches }
    }

    /// The most device memory that this model has held at once.
    #[doc(hidden)]
    pub fn peak_bytes(&self) -> usize {
        self.engine.peak_bytes()
    }

    /// How many launches the entry point with this name is made of.
    #[doc(hidden)]
    pub fn kernel_count(&self, entry: &str) -> Option<usize> {
        let entry = self.engine.schema().entries.iter().position(|e| e.name == entry)?;
        Some(self.engine.kernel_count(entry))
    }
}

impl<M> fmt::Debug for Instance<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Instance").field("device", self.device()).finish_non_exhaustive()
    }
}
