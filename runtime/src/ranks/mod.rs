//! The processes of a data-parallel job.

#[cfg(feature = "mpi")]
mod mpi;

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::{Device, Error, Result};

/// This process's place in a job that `mpirun` or Slurm started.
///
/// A model that is built with [`Builder::ranks`](crate::Builder::ranks) averages over the job
/// wherever it calls `all_reduce`. Every rank must build the same models and make the same calls
/// to their entry points, in the same order.
#[derive(Clone)]
pub struct Ranks(pub(crate) Arc<dyn Group>);

/// What carries a job's messages. Every rank makes each call.
pub trait Group: Send + Sync {
    fn rank(&self) -> usize;
    fn count(&self) -> usize;
    /// The rank's number among those on its machine.
    fn local_rank(&self) -> usize;
    /// Gives every rank the first one's bytes.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<()>;
    /// Gives every rank the same bits.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
    fn finish(&self) -> Result<()>;
}

impl Ranks {
    /// Joins the job, once in a process. Without a launcher, the job is this process alone.
    ///
    /// From here on, a process that exits without [`finish`](Self::finish) ends the whole job with
    /// an error, so that no rank is left waiting for it.
    #[cfg(feature = "mpi")]
    pub fn join() -> Result<Ranks> {
        Ok(Ranks(Arc::new(mpi::World::join()?)))
    }

    /// This process's number, from zero.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many processes there are.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// [`Device::auto`], but with a GPU of its own for each rank of a machine. Where the launcher
    /// shows each rank one GPU, it is that one. `TENSORWELD_DEVICE=cuda` means the same.
    pub fn device(&self) -> Result<Device> {
        Device::auto_for(self.0.local_rank())
    }

    /// Waits for the other ranks, and leaves the job.
    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }

    pub(crate) fn average(&self, values: &mut [f32]) -> Result<()> {
        self.0.sum(values)?;
        let share = 1.0 / self.count() as f32;
        values.iter_mut().for_each(|value| *value *= share);
        Ok(())
    }

    /// The first rank's seed, once it is known that all have built this model for this kind of
    /// device. Otherwise every rank fails.
    pub(crate) fn agree(&self, schema: &str, device: &Device, seed: u64) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        // GPUs of different kinds may have different plans, and so send buckets in another order.
        (schema, (*device != Device::cpu()).then(|| device.name())).hash(&mut hasher);
        let own = [hasher.finish(), seed].map(u64::to_le_bytes);
        let mut first = own;
        self.0.broadcast(first.as_flattened_mut())?;
        let mut strangers = [f32::from(first[0] != own[0])];
        self.0.sum(&mut strangers)?;
        if strangers[0] > 0.0 {
            return Err(Error::input(format!(
                "{} of the {} ranks built another model than rank 0 did, or for another kind of \
                 device; this is rank {}, on {device}",
                strangers[0],
                self.count(),
                self.rank()
            )));
        }
        Ok(u64::from_le_bytes(first[1]))
    }

    /// What sets this rank's random numbers apart. It is zero for the first.
    pub(crate) fn salt(&self) -> u64 {
        (self.rank() as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.count())
    }
}
