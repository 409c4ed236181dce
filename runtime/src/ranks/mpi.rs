//! A job's ranks as MPI's world.
//!
//! MPI ends the job itself if a message cannot be delivered.

use std::ffi::c_int;
use std::sync::Mutex;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::Group;
use crate::{Error, Result, lock};

/// MPI counts elements in an `int`, and the copy that is sent need not be large.
const PIECE: usize = 1 << 20;

/// Held for every call, as [`Threading::Serialized`] asks. Dropping the universe waits for the other
/// ranks, so only `finish` does.
static JOB: Mutex<Option<Job>> = Mutex::new(None);

struct Job {
    universe: Universe,
    outgoing: Vec<f32>,
}

// SAFETY: MPI has agreed to calls from any thread, one at a time.
unsafe impl Send for Job {}

pub(super) struct World {
    rank: usize,
    count: usize,
    local_rank: usize,
}

impl World {
    pub fn join() -> Result<World> {
        let mut job = lock(&JOB);
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| {
                Error::input("MPI is already initialised: join a job once, and clone it")
            })?;
        if threading < Threading::Serialized {
            return Err(Error::device("this MPI library cannot be called from several threads"));
        }
        let world = universe.world();
        let local_rank = world.split_shared(world.rank()).rank() as usize;
        *job = Some(Job { universe, outgoing: Vec::new() });
        // SAFETY: the function is sound to call at any time.
        unsafe { atexit(end_unfinished_job) };
        Ok(World { rank: world.rank() as usize, count: world.size() as usize, local_rank })
    }
}

unsafe extern "C" {
    fn atexit(function: extern "C" fn()) -> c_int;
}

/// Not every launcher stops the other ranks when one leaves, and they would wait for it for ever.
extern "C" fn end_unfinished_job() {
    if let Ok(job) = JOB.try_lock()
        && let Some(world) = job.as_ref().map(|job| job.universe.world())
        && world.size() > 1
    {
        world.abort(1);
    }
}

fn in_job(call: impl FnOnce(SimpleCommunicator, &mut Vec<f32>)) -> Result<()> {
    let mut job = lock(&JOB);
    let job = job.as_mut().ok_or_else(|| Error::device("this rank has left its job"))?;
    call(job.universe.world(), &mut job.outgoing);
    Ok(())
}

impl Group for World {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        in_job(|world, _| world.process_at_rank(0).broadcast_into(bytes))
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        in_job(|world, outgoing| {
            for piece in values.chunks_mut(PIECE) {
                piece.clone_into(outgoing);
                world.all_reduce_into(&outgoing[..], piece, SystemOperation::sum());
            }
        })
    }

    fn finish(&self) -> Result<()> {
        in_job(|world, _| world.barrier())?;
        drop(lock(&JOB).take());
        Ok(())
    }
}
