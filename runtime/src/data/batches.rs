//! Which samples each step gets.

use super::permutation::{derive, permuted};
use crate::{Error, Result};

/// The batches of a data set, epoch after epoch without end. [`take`](Iterator::take) ends them.
///
/// A batch depends only on these settings and on its position, on every machine and in every
/// release. So the number of steps taken is all that a checkpoint needs of it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batches {
    samples: usize,
    size: usize,
    seed: Option<u64>,
    rank: usize,
    ranks: usize,
    drops_last: bool,
    position: usize,
}

/// One step's samples.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// Their numbers in the data set.
    pub indices: Vec<usize>,
    /// How many epochs came before this batch's.
    pub epoch: usize,
    /// How many batches came before it, in all epochs.
    pub position: usize,
    /// For random crops and the like, so that those resume too. Each position and rank has its own.
    pub seed: u64,
}

impl Batches {
    /// The numbers `0..samples` in order, `size` at a time. An epoch's last batch may be smaller.
    pub fn new(samples: usize, size: usize) -> Result<Batches> {
        if samples == 0 || size == 0 {
            return Err(Error::input(format!(
                "cannot make batches of {size} from {samples} samples"
            )));
        }
        Ok(Batches { samples, size, seed: None, rank: 0, ranks: 1, drops_last: false, position: 0 })
    }

    /// Gives each epoch an order of its own. Every rank must use the same seed.
    pub fn shuffle(self, seed: u64) -> Batches {
        Batches { seed: Some(seed), ..self }
    }

    /// Keeps the share of one of `ranks` processes. Together they see the batches of one process
    /// with `ranks` times the size. All get equally many samples in each step, as `all_reduce`
    /// needs, so an epoch may end by repeating its first few samples.
    pub fn shard(self, rank: usize, ranks: usize) -> Result<Batches> {
        if rank >= ranks {
            return Err(Error::input(format!("there is no rank {rank} among {ranks}")));
        }
        Batches { rank, ranks, ..self }.checked()
    }

    /// Leaves out an epoch's last batch if it is smaller than the others.
    pub fn drop_last(self) -> Result<Batches> {
        Batches { drops_last: true, ..self }.checked()
    }

    /// Goes on after `position` batches, without making them.
    pub fn start_at(self, position: usize) -> Batches {
        Batches { position, ..self }
    }

    /// How many batches an epoch has, on each rank.
    pub fn per_epoch(&self) -> usize {
        match self.drops_last {
            true => self.samples / self.ranks / self.size,
            false => self.samples.div_ceil(self.ranks).div_ceil(self.size),
        }
    }

    fn checked(self) -> Result<Batches> {
        let Batches { samples, size, ranks, .. } = self;
        if self.per_epoch() == 0 {
            let each = if ranks > 1 { format!(" for each of {ranks} ranks") } else { "".into() };
            return Err(Error::input(format!(
                "{samples} samples do not fill a batch of {size}{each}, so `drop_last` leaves none"
            )));
        }
        Ok(self)
    }
}

impl Iterator for Batches {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let Batches { samples, size, seed, rank, ranks, position, .. } = *self;
        self.position = position.checked_add(1)?;
        let (epoch, first) = (position / self.per_epoch(), position % self.per_epoch() * size);
        // The epoch's order is dealt out to the ranks in turn.
        let turns = first..first.saturating_add(size).min(samples.div_ceil(ranks));
        let indices = turns.map(|turn| {
            let place = ((turn as u128 * ranks as u128 + rank as u128) % samples as u128) as usize;
            seed.map_or(place, |seed| permuted(place, samples, derive(seed, epoch as u64)))
        });
        let seed = derive(derive(!seed.unwrap_or(0), rank as u64), position as u64);
        Some(Batch { indices: indices.collect(), epoch, position, seed })
    }
}
