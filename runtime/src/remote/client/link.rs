//! The queue of commands on their way to a server.
//!
//! One batch is in flight at a time, and the commands that are queued meanwhile make up the next.
//! A thread that needs an answer sends batches itself; a background thread sends the rest.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::http::Http;
use crate::remote::wire::{self, Answer, Command, Id, Message, Tensor, VERSION, Welcome};
use crate::{Error, Result, lock};

/// A batch holds at most this many commands and, unless one alone has more, this many bytes. A
/// caller that gets further ahead than that waits.
const BATCH_COMMANDS: usize = 256;
const BATCH_BYTES: usize = 8 << 20;
/// A batch is at most twice the one before, and this much more. The server runs none of a batch
/// until all has come, so after a pause a large one would leave its GPU idle.
const GROWTH_BYTES: usize = 64 << 10;
/// More than the text that a command, or each of its arguments, adds to a batch.
const TEXT_BYTES: usize = 256;
const LONGEST_GREETING: Duration = Duration::from_secs(20);
const LONGEST_FAREWELL: Duration = Duration::from_secs(2);

/// Where a command's answer arrives.
pub(super) type Slot = Arc<OnceLock<Result<Message<Value>>>>;

/// A session on a server, which ends when this is dropped.
pub(crate) struct Connection {
    pub address: String,
    pub hardware: String,
    next_id: AtomicU64,
    link: Arc<Link>,
    /// Commands that were waited for in vain, each with the model that it is about. Their answers
    /// may hold errors that come only once.
    abandoned: Mutex<Vec<(Id, Slot)>>,
    /// Dropping it stops the heartbeat.
    _alive: mpsc::Sender<()>,
}

struct Link {
    http: Http,
    path: String,
    request_bytes: usize,
    outbox: Mutex<Outbox>,
    work: Condvar,
    /// Locked during a request, and before `outbox`.
    line: Mutex<Line>,
}

#[derive(Default)]
struct Outbox {
    commands: VecDeque<Queued>,
    bytes: usize,
    /// Some command should go without anyone waiting for it.
    is_urgent: bool,
    /// A request has failed. Nothing is sent in the background until a caller's gets through.
    is_stalled: bool,
    /// How many requests have failed, and why the last did.
    lapses: Option<(u64, Error)>,
    is_closed: bool,
}

struct Queued {
    message: Message<Command>,
    bytes: usize,
    slot: Slot,
}

#[derive(Default)]
struct Line {
    /// The number of the next batch.
    number: u64,
    /// That batch, if it has been sent. It stays the same until it is answered.
    sent: Vec<Queued>,
    /// Of the latest batch.
    bytes: usize,
}

impl Connection {
    pub(super) fn open(address: String, http: Http) -> Result<Connection> {
        let reply = http.brief("POST", "/v1/sessions", LONGEST_GREETING)?;
        let welcome: Welcome = serde_json::from_slice(&reply).map_err(wire::malformed)?;
        let link = Arc::new(Link {
            http,
            path: format!("/v1/sessions/{}", welcome.session),
            request_bytes: welcome.request_bytes,
            outbox: Mutex::default(),
            work: Condvar::new(),
            line: Mutex::default(),
        });
        let (alive, dropped) = mpsc::channel();
        let (sender, heart) = (link.clone(), link.clone());
        let connection = Connection {
            address,
            hardware: welcome.hardware,
            next_id: 0.into(),
            link,
            abandoned: Mutex::default(),
            _alive: alive,
        };
        if welcome.version != VERSION {
            let theirs = welcome.version;
            return Err(Error::input(format!(
                "it runs Tensorweld {theirs}, and this is {VERSION}"
            )));
        }
        let pause = Duration::from_millis(welcome.lease_milliseconds) / 4;
        let beat = move || {
            while dropped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                // A lasting failure shows in the next batch.
                let _ = heart.http.brief("PUT", &heart.path, pause);
            }
        };
        let named = |name: &str| thread::Builder::new().name(format!("tensorweld-{name}"));
        (named("send").spawn(move || sender.send_urgent()))
            .and_then(|_| named("beat").spawn(beat))
            .map_err(|error| Error::device(format!("cannot start a thread: {error}")))?;
        Ok(connection)
    }

    /// The first of `count` unused ids in a row.
    pub(super) fn ids(&self, count: usize) -> Id {
        self.next_id.fetch_add(count as u64, Relaxed)
    }

    /// The most bytes that several commands may share a batch with.
    pub(super) fn batch_bytes(&self) -> usize {
        self.link.batch_bytes()
    }

    /// Queues a command and has it sent. After an error it has not been queued.
    pub(super) fn post(&self, command: Command, tensors: Vec<Tensor>) -> Result<Slot> {
        let (queued, limit) = (Queued::new(command, tensors), self.link.request_bytes);
        if queued.bytes > limit {
            return Err(Error::input(format!(
                "this needs a request of {} bytes, and the server takes at most {limit}",
                queued.bytes
            )));
        }
        let has_room = || {
            let outbox = lock(&self.link.outbox);
            let is_full = outbox.commands.len() >= BATCH_COMMANDS || outbox.bytes >= BATCH_BYTES;
            !is_full || outbox.is_stalled
        };
        // A failure is reported below.
        let _ = self.link.send_until(has_room);
        let mut outbox = lock(&self.link.outbox);
        if let Some((_, error)) = outbox.lapses.as_ref().filter(|_| outbox.is_stalled) {
            return Err(self.refusal(error));
        }
        let slot = outbox.push(queued);
        outbox.is_urgent = true;
        drop(outbox);
        self.link.work.notify_one();
        Ok(slot)
    }

    /// Queues a command that cannot fail, to go with the next batch.
    pub(super) fn note(&self, command: Command) -> Slot {
        lock(&self.link.outbox).push(Queued::new(command, Vec::new()))
    }

    /// Has what is queued sent, without waiting for it.
    pub(super) fn hurry(&self) {
        lock(&self.link.outbox).is_urgent = true;
        self.link.work.notify_one();
    }

    /// How many requests have failed.
    pub(super) fn lapses(&self) -> u64 {
        lock(&self.link.outbox).lapses.as_ref().map_or(0, |(count, _)| *count)
    }

    /// Refuses work if more requests have failed than the caller knows of.
    pub(super) fn check_lapses(&self, known: u64) -> Result<()> {
        match &lock(&self.link.outbox).lapses {
            Some((count, error)) if *count > known => Err(self.refusal(error)),
            _ => Ok(()),
        }
    }

    fn refusal(&self, cause: &Error) -> Error {
        Error::connection(format!(
            "{}: {cause}. This call was not made; `sync()` reconnects and finishes the earlier ones",
            self.address
        ))
    }

    /// Reports an error that has come for a command of this model's, which nobody waits for any more.
    pub(super) fn check_abandoned(&self, model: Id) -> Result<()> {
        let mut abandoned = lock(&self.abandoned);
        let mut answered =
            abandoned.extract_if(.., |(own, slot)| *own == model && slot.get().is_some());
        answered.find_map(|(_, slot)| slot.get()?.as_ref().err().cloned()).map_or(Ok(()), Err)
    }

    /// Sends batches until the slot is filled or `is_needless`. That ends a stall.
    pub(super) fn wait_unless(
        &self,
        model: Option<Id>,
        slot: &Slot,
        is_needless: impl Fn() -> bool,
    ) -> Result<()> {
        if let Err(error) = self.link.send_until(|| slot.get().is_some() || is_needless()) {
            lock(&self.abandoned).extend(model.map(|model| (model, slot.clone())));
            return Err(error.during(&self.address));
        }
        if std::mem::take(&mut lock(&self.link.outbox).is_stalled) {
            self.hurry();
        }
        Ok(())
    }

    pub(super) fn wait(&self, model: Option<Id>, slot: Slot) -> Result<Message<Value>> {
        self.wait_unless(model, &slot, || false)?;
        // The sender lets go of a slot just after it has filled it.
        let answer = Arc::try_unwrap(slot).unwrap_or_else(|shared| (*shared).clone()).into_inner();
        answer.unwrap_or_else(|| Err(wire::malformed("an answer is missing")))
    }

    /// Waits for the answer to a command that has no tensors.
    pub(super) fn ask(&self, command: Command) -> Result<Message<Value>> {
        // Settled first, so that commands which fail here do not pile up.
        if lock(&self.link.outbox).is_stalled {
            let settled = self.link.send_until(|| lock(&self.link.outbox).commands.is_empty());
            settled.map_err(|error| error.during(&self.address))?;
        }
        let model = if let Command::Model(model, _) = command { Some(model) } else { None };
        self.wait(model, self.note(command))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&self.link.outbox).is_closed = true;
        self.link.work.notify_one();
        // If this is lost, the lease runs out.
        let _ = self.link.http.brief("DELETE", &self.link.path, LONGEST_FAREWELL);
    }
}

impl Link {
    fn batch_bytes(&self) -> usize {
        BATCH_BYTES.min(self.request_bytes)
    }

    fn send_urgent(&self) {
        let is_due = |outbox: &Outbox| outbox.is_urgent && !outbox.is_stalled;
        loop {
            let is_idle = |outbox: &mut Outbox| !is_due(outbox) && !outbox.is_closed;
            let woken = self.work.wait_while(lock(&self.outbox), is_idle);
            if woken.unwrap_or_else(PoisonError::into_inner).is_closed {
                return;
            }
            let mut line = lock(&self.line);
            if is_due(&lock(&self.outbox)) {
                // The outbox keeps the error for the next caller.
                let _ = self.send(&mut line);
            }
        }
    }

    fn send_until(&self, is_done: impl Fn() -> bool) -> Result<()> {
        while !is_done() {
            let mut line = lock(&self.line);
            if !is_done() {
                self.send(&mut line)?;
            }
        }
        Ok(())
    }

    /// Sends a batch, and hands out its answers.
    fn send(&self, line: &mut Line) -> Result<()> {
        if line.sent.is_empty() {
            let limit = self.batch_bytes().min(2 * line.bytes + GROWTH_BYTES);
            line.sent = lock(&self.outbox).take(limit);
            line.bytes = line.sent.iter().map(|queued| queued.bytes).sum();
        }
        if line.sent.is_empty() {
            return Ok(());
        }
        let answers: Vec<Message<Answer>> = wire::encode(line.sent.iter().map(|own| &own.message))
            .and_then(|batch| self.http.put(&format!("{}/{}", self.path, line.number), batch))
            .and_then(|reply| wire::decode(&reply))
            .inspect_err(|error| lock(&self.outbox).stall(error))?;
        line.number += 1;
        let mut sent = line.sent.drain(..);
        for ((answer, tensors), queued) in answers.into_iter().zip(sent.by_ref()) {
            queued.slot.get_or_init(|| Ok((answer?, tensors)));
        }
        // The server answers part of a slow batch, and has not run the rest.
        let mut outbox = lock(&self.outbox);
        for queued in sent.rev() {
            outbox.bytes += queued.bytes;
            outbox.commands.push_front(queued);
            outbox.is_urgent = true;
            self.work.notify_one();
        }
        Ok(())
    }
}

impl Outbox {
    fn stall(&mut self, error: &Error) {
        let before = self.lapses.take().map_or(0, |(count, _)| count);
        (self.is_stalled, self.lapses) = (true, Some((before + 1, error.clone())));
    }

    fn push(&mut self, queued: Queued) -> Slot {
        let slot = queued.slot.clone();
        self.bytes += queued.bytes;
        self.commands.push_back(queued);
        slot
    }

    fn take(&mut self, limit: usize) -> Vec<Queued> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(queued) = self.commands.pop_front_if(|next| {
            batch.is_empty() || (batch.len() < BATCH_COMMANDS && bytes + next.bytes <= limit)
        }) {
            bytes += queued.bytes;
            batch.push(queued);
        }
        self.bytes -= bytes;
        self.is_urgent &= !self.commands.is_empty();
        batch
    }
}

impl Queued {
    fn new(command: Command, tensors: Vec<Tensor>) -> Queued {
        let text = match &command {
            Command::Model(_, wire::Action::Call { arguments, .. }) => arguments.len() * TEXT_BYTES,
            // Each is a number and a comma.
            Command::Model(_, wire::Action::Commit(states)) => states.len() * 8,
            _ => tensors.len() * TEXT_BYTES,
        };
        let data: usize = tensors.iter().map(|tensor| tensor.bytes.len()).sum();
        Queued {
            message: (command, tensors),
            bytes: TEXT_BYTES + text + data,
            slot: Slot::default(),
        }
    }
}
