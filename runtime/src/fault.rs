//! Bad indices, which a device finds long after the call that held them has returned.

use std::sync::{Arc, Mutex, OnceLock};

use tensorweld_ir::{Schema, decode_fault};

use crate::backend::{Address, Mark, Sizes};
use crate::memory::{Buffer, Memory};
use crate::{Error, ErrorKind, Result, lock};

const CLEARED: [u8; 16] = [0; 16];

/// A model's fault word, and after it a counter that kernels deal out work by and leave at zero.
pub(crate) struct Faults {
    word: Buffer,
    schema: Arc<Schema>,
    /// Locked while work is queued or the word is read, so that each call has the right outcome.
    unchecked: Mutex<Unchecked>,
}

/// The calls since the word was last read.
#[derive(Default)]
struct Unchecked {
    calls: usize,
    outcome: Arc<OnceLock<Result<()>>>,
    /// Their sizes, if they all had the same.
    sizes: Option<Vec<i64>>,
}

/// Whether a call's results can be trusted. Calls that were checked together share their fate,
/// because the word does not say which of them set it.
#[derive(Clone)]
pub(crate) struct Verdict {
    faults: Arc<Faults>,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl Faults {
    pub fn new(memory: &Arc<Memory>, schema: Arc<Schema>) -> Result<Arc<Faults>> {
        let word = memory.allocate(CLEARED.len())?;
        word.write(&CLEARED)?;
        Ok(Arc::new(Faults { word, schema, unchecked: Mutex::default() }))
    }

    pub fn address(&self) -> Address {
        self.word.address()
    }

    /// Runs `queue`, which queues work that may set the word.
    pub fn watch(
        self: &Arc<Self>,
        sizes: &[i64],
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<Verdict> {
        let mut unchecked = lock(&self.unchecked);
        if unchecked.calls == 0 {
            unchecked.sizes = Some(sizes.to_vec());
        } else if unchecked.sizes.as_deref() != Some(sizes) {
            unchecked.sizes = None;
        }
        unchecked.calls += 1;
        queue()?;
        Ok(Verdict { faults: self.clone(), outcome: unchecked.outcome.clone() })
    }

    /// Waits for the calls so far, reports the first bad index that they met, and clears it.
    pub fn check(&self) -> Result<()> {
        let mut unchecked = lock(&self.unchecked);
        if unchecked.calls == 0 || self.schema.checks.is_empty() {
            return Ok(());
        }
        self.conclude(&mut unchecked, &self.word.read()?)
    }

    /// Gives the unchecked calls the outcome that the word has for them.
    fn conclude(&self, unchecked: &mut Unchecked, word: &[u8]) -> Result<()> {
        let word = word.first_chunk().copied().map_or(0, u64::from_ne_bytes);
        let outcome = match decode_fault(word) {
            None => Ok(()),
            Some((check, index)) => {
                self.word.write(&CLEARED)?;
                Err(self.describe(check, index, unchecked.sizes.as_deref()))
            }
        };
        std::mem::take(unchecked).outcome.get_or_init(|| outcome).clone()
    }

    fn describe(&self, check: usize, index: i64, sizes: Option<&[i64]>) -> Error {
        let schema = &*self.schema;
        let Some(check) = schema.checks.get(check) else {
            return Error::device("a kernel overwrote the fault word");
        };
        let bound =
            sizes.map_or(check.bound, |values| Sizes { schema, values }.eval(check.bound).into());
        let (subject, site) = (&check.subject, at_site(schema, check.site));
        Error::new(ErrorKind::Index, format!("{subject} {index} is out of range 0..{bound}{site}"))
    }
}

impl Verdict {
    /// [`wait`](Self::wait) for a call that was queued before `mark`. Unless there has been a fault,
    /// it does not wait for later calls.
    pub fn wait_until(&self, mark: &dyn Mark) -> Result<()> {
        let unchecked = lock(&self.faults.unchecked);
        // Only a check clears the word, and that gives the outcome.
        if self.outcome.get().is_none() && self.faults.word.read_after(mark)?[..8] == CLEARED[..8] {
            return Ok(());
        }
        drop(unchecked);
        self.wait()
    }

    /// [`wait_until`](Self::wait_until) for a queue that may be unable to wait.
    pub async fn arrival(&self) -> Result<()> {
        let Some(word) = self.faults.word.fetch()? else { return self.wait() };
        let word = word.await?;
        let mut unchecked = lock(&self.faults.unchecked);
        match self.outcome.get() {
            Some(outcome) => outcome.clone(),
            None if word[..8] == CLEARED[..8] => Ok(()),
            None => self.faults.conclude(&mut unchecked, &word),
        }
    }

    pub fn wait(&self) -> Result<()> {
        let checked = if self.outcome.get().is_none() { self.faults.check() } else { Ok(()) };
        self.outcome.get().cloned().unwrap_or(checked)
    }
}

/// The end of a message about this source line.
pub(crate) fn at_site(schema: &Schema, site: u32) -> String {
    schema.sites.get(site as usize).map_or_else(String::new, |line| format!(", at {line}"))
}
