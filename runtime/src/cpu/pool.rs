//! Threads that outlive kernels.
//!
//! A step is hundreds of kernels of a few microseconds each, so an idle worker spins for a while
//! before it sleeps. The caller works too, and never waits for a worker that has not started.
//!
//! Each thread starts on its own stretch of a job's tasks, and only then helps with the others'. It
//! therefore meets the same rows in kernel after kernel, and finds them in its own cache.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::{hint, ptr};

/// How often a waiting thread looks before it starts yielding, and before it sleeps.
const SPINS: u32 = 200;
const PATIENCE: u32 = 1000;

pub(crate) struct Pool {
    threads: usize,
    board: Arc<Board>,
    /// Started by the first job that can use them.
    workers: OnceLock<Vec<Thread>>,
    /// One for each thread, held by whoever has a job posted.
    cursors: Mutex<Vec<Cursor>>,
}

/// Where a job is posted.
#[derive(Default)]
struct Board {
    /// A `Job` on the poster's stack, or null.
    job: AtomicPtr<()>,
    posts: AtomicUsize,
    /// How many workers may be holding the pointer to the job.
    readers: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    cursors: &'a [Cursor],
    count: usize,
    task: &'a (dyn Fn(usize) + Sync),
    /// What a task panicked with on a worker, for the poster to carry on.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The next task of a stretch, alone in the cache lines that a processor moves together.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Takes a job down, even if a task panics.
struct Posted<'a>(&'a Board);

impl Pool {
    pub fn new(threads: usize) -> Pool {
        Pool {
            threads: threads.max(1),
            board: Arc::default(),
            workers: OnceLock::new(),
            cursors: Mutex::new((0..threads).map(|_| Cursor::default()).collect()),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` with each of `0..count`. While another thread has the pool, this one does all
    /// of its tasks itself.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let stretches = count.min(self.threads);
        let cursors = match (stretches > 1).then(|| self.cursors.try_lock()) {
            Some(Ok(cursors)) => cursors,
            Some(Err(TryLockError::Poisoned(cursors))) => cursors.into_inner(),
            Some(Err(TryLockError::WouldBlock)) | None => return (0..count).for_each(task),
        };
        let job = Job { cursors: &cursors[..stretches], count, task, panic: Mutex::default() };
        for (stretch, cursor) in job.cursors.iter().enumerate() {
            cursor.0.store(job.start_of(stretch), Relaxed);
        }
        let posted = Posted(&self.board);
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.posts.fetch_add(1, SeqCst);
        self.workers
            .get_or_init(|| self.start())
            .iter()
            .take(stretches - 1)
            .for_each(Thread::unpark);
        job.work(0);
        drop(posted);
        if let Some(cause) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(cause);
        }
    }

    /// Threads that cannot start leave their share to the others.
    fn start(&self) -> Vec<Thread> {
        let spawn = |index| {
            let board = self.board.clone();
            let worker = thread::Builder::new()
                .name(format!("tensorweld-{index}"))
                .spawn(move || board.serve(index));
            Some(worker.ok()?.thread().clone())
        };
        (1..self.threads).map_while(spawn).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.workers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

impl Board {
    fn serve(&self, index: usize) {
        let (mut seen, mut looks) = (0, 0);
        while !self.closed.load(SeqCst) {
            let posts = self.posts.load(SeqCst);
            if posts != seen {
                (seen, looks) = (posts, 0);
                self.readers.fetch_add(1, SeqCst);
                // SAFETY: the poster clears the pointer, and then waits for `readers` to be zero,
                // before its job goes out of scope.
                if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() }
                    && let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| job.work(index)))
                {
                    *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
                }
                self.readers.fetch_sub(1, SeqCst);
            } else if looks < PATIENCE {
                pause(&mut looks);
            } else {
                thread::park();
            }
        }
    }
}

impl Job<'_> {
    fn start_of(&self, stretch: usize) -> usize {
        (self.count as u64 * stretch as u64).div_ceil(self.cursors.len() as u64) as usize
    }

    fn work(&self, thread: usize) {
        if thread >= self.cursors.len() {
            return;
        }
        for stretch in (thread..self.cursors.len()).chain(0..thread) {
            let (Cursor(cursor), end) = (&self.cursors[stretch], self.start_of(stretch + 1));
            while cursor.load(Relaxed) < end {
                match cursor.fetch_add(1, Relaxed) {
                    index if index < end => (self.task)(index),
                    _ => break,
                }
            }
        }
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.0.job.store(ptr::null_mut(), SeqCst);
        let mut looks = 0;
        while self.0.readers.load(SeqCst) != 0 {
            pause(&mut looks);
        }
    }
}

fn pause(looks: &mut u32) {
    *looks = looks.saturating_add(1);
    if *looks < SPINS { hint::spin_loop() } else { thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn an_idle_worker_sleeps() {
        use std::time::Duration;

        let (pool, both, worker) = (Pool::new(2), Barrier::new(2), OnceLock::new());
        let caller = thread::current().id();
        pool.for_each(2, &|_| {
            both.wait();
            if thread::current().id() != caller {
                worker.set(std::fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
            }
        });
        let is_asleep = |_| {
            thread::sleep(Duration::from_millis(10));
            std::fs::read_to_string(worker.get().unwrap()).unwrap().contains(") S ")
        };
        assert!((0..6000).any(is_asleep), "the worker is still spinning");
    }

    /// The barrier needs both threads each time.
    #[test]
    fn a_panic_on_either_thread_reaches_the_caller_and_spares_the_pool() {
        let (pool, both, caller) = (Pool::new(2), Barrier::new(2), thread::current().id());
        for is_caller in [true, false, true, false] {
            let task = |_| {
                both.wait();
                assert!((thread::current().id() == caller) != is_caller, "as planned");
            };
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| pool.for_each(2, &task)));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"as planned"));
        }
    }

    #[test]
    fn every_task_runs_once_even_when_callers_compete() {
        let pool = Pool::new(4);
        let call = || {
            for count in 0..300 {
                let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.for_each(count, &|index| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(call);
            call();
        });
    }
}
