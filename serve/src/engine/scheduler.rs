//! Decides what each call of the model holds.
//!
//! A turn reads some of the prompts, and then decodes a token for every other sequence. On a GPU its
//! results are read only after the next turn has been queued, so the GPU never waits for the host. Calls
//! run in order, so a page or a slot may be handed on while an earlier call has yet to use it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use tensorweld::{Download, Result};

use super::pages::Pages;
use super::sequence::Sequence;
use super::{Metrics, Scores};
use crate::network::{Drawn, Network, Rows};
use crate::step::Limits;

/// The most prompts that a turn reads. Even a short one costs as much as a step of decoding.
const MOST_PROMPTS: usize = 8;

pub struct Scheduler {
    network: Box<dyn Network>,
    limits: Limits,
    pages: Pages,
    free_slots: Vec<usize>,
    waiting: VecDeque<Sequence>,
    /// Oldest first. Only the last can have some of its prompt left to read.
    running: Vec<Sequence>,
    flights: VecDeque<Flight>,
    turn: u64,
    admissions: u64,
    metrics: Arc<Metrics>,
}

/// A call whose tokens the host has yet to read.
struct Flight {
    turn: u64,
    ids: Vec<u64>,
    tokens: Download<i64>,
    scores: Option<(Download<f32>, Download<i64>)>,
}

impl Scheduler {
    pub fn new(network: Box<dyn Network>, metrics: Arc<Metrics>) -> Scheduler {
        let limits = network.limits();
        Scheduler {
            // A recurrent state is kept only for a sequence's end, so it cannot resume from a prefix.
            pages: Pages::new(limits.pages(), !network.config().is_recurrent()),
            network,
            limits,
            free_slots: (0..limits.sequences).rev().collect(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            flights: VecDeque::new(),
            turn: 0,
            admissions: 0,
            metrics,
        }
    }

    /// Allocates the cache, and on a GPU the room for the largest calls. On the CPU those take too long.
    pub fn warm_up(&mut self) -> Result<()> {
        let Limits { sequences, chunk, .. } = self.limits;
        let (count, length) =
            if self.network.is_asynchronous() { (sequences, chunk) } else { (1, 1) };
        let (table, pages) = (self.limits.table(), self.limits.pages());
        let rows = |count: usize| Rows {
            slots: (0..count as i64).collect(),
            starts: vec![0; count],
            pages: (0..count * table)
                .map(|at| ((at / table + at % table) % pages) as i32)
                .collect(),
            keys: vec![0; 2 * count],
            temperatures: vec![0.0; count],
        };
        self.network.prefill(&vec![0; length], &rows(1))?;
        let (tokens, logits) = self.network.decode(&rows(count))?;
        let (sampler, ones) = (self.network.sampler(), vec![1.0; count]);
        sampler.score(&logits, &tokens)?;
        let nudged = sampler.nudge(&logits, &[0], &[0.0])?;
        sampler.redraw(&nudged, &rows(count), &ones, &ones)?.to_vec().map(drop)
    }

    /// Returns when nothing can be submitted any more, or if the model fails.
    pub fn run(mut self, arrivals: &Receiver<Sequence>) -> Result<()> {
        loop {
            if self.running.is_empty() && self.waiting.is_empty() {
                self.land_all()?;
                let Ok(first) = arrivals.recv() else { return Ok(()) };
                self.waiting.push_back(first);
            }
            loop {
                match arrivals.try_recv() {
                    Ok(sequence) => self.waiting.push_back(sequence),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            self.waiting.retain(|sequence| !sequence.is_cancelled());
            while let Some(at) = self.running.iter().position(Sequence::is_cancelled) {
                self.release(at);
            }
            self.turn += 1;
            self.prefill()?;
            self.decode()?;
            self.land_before(self.turn)?;
            self.report();
        }
    }

    fn report(&self) {
        self.metrics.running.set(self.running.len() as i64);
        self.metrics.waiting.set(self.waiting.len() as i64);
        self.metrics.used_pages.set(self.pages.used() as i64);
    }

    /// Starts the first that waits, if there is room for its tokens and for the others to go on.
    fn admit(&mut self) -> Option<()> {
        let (first, &slot) = (self.waiting.front()?, self.free_slots.last()?);
        let (table, filled) = self.pages.open(&first.tokens, self.running.len())?;
        let mut sequence = self.waiting.pop_front()?;
        self.free_slots.pop();
        self.admissions += 1;
        (sequence.id, sequence.slot, sequence.table, sequence.filled) =
            (self.admissions, slot, table, filled);
        if sequence.cached.is_none() {
            sequence.cached = Some(filled);
            self.metrics.prompt_tokens.inc_by(sequence.prompt_length as u64);
            self.metrics.cached_tokens.inc_by(filled as u64);
        }
        self.running.push(sequence);
        self.report();
        Some(())
    }

    fn release(&mut self, at: usize) -> Sequence {
        let mut sequence = self.running.remove(at);
        self.pages.close(std::mem::take(&mut sequence.table));
        self.free_slots.push(sequence.slot);
        sequence.is_decoding = false;
        sequence
    }

    /// Reads up to a chunk of the prompts. They start one at a time, so each finds the pages of the last.
    fn prefill(&mut self) -> Result<()> {
        let mut budget = self.limits.chunk;
        for _ in 0..MOST_PROMPTS {
            if self.running.last().is_none_or(|last| last.is_decoding) && self.admit().is_none() {
                break;
            }
            let at = self.running.len() - 1;
            let sequence = &mut self.running[at];
            let rest = &sequence.tokens[sequence.filled..];
            let ids = rest[..rest.len().min(self.limits.chunk)].to_vec();
            let Some(left) = budget.checked_sub(ids.len()) else { break };
            budget = left;
            let mut rows = Rows::default();
            sequence.advance(ids.len(), self.limits.table(), &mut rows);
            let drawn = self.network.prefill(&ids, &rows)?;
            self.pages.publish(&mut sequence.table, &sequence.tokens[..sequence.filled]);
            if sequence.filled == sequence.tokens.len() {
                sequence.is_decoding = true;
                self.launch(&[at], &rows, drawn)?;
            }
        }
        Ok(())
    }

    fn decode(&mut self) -> Result<()> {
        // A penalty depends on the newest token.
        if self.running.iter().any(|own| own.decodes() && own.is_penalised()) {
            self.land_all()?;
        }
        self.make_room()?;
        let members =
            Vec::from_iter((0..self.running.len()).filter(|&at| self.running[at].decodes()));
        if members.is_empty() {
            return Ok(());
        }
        let mut rows = Rows::default();
        members.iter().for_each(|&at| self.running[at].advance(1, self.limits.table(), &mut rows));
        let drawn = self.network.decode(&rows)?;
        self.metrics.steps.inc();
        self.launch(&members, &rows, drawn)
    }

    /// Gives each sequence that decodes a place for its next position. If pages run out, the youngest
    /// gives its own up and waits to be recomputed. The oldest can always finish.
    fn make_room(&mut self) -> Result<()> {
        while !self
            .running
            .iter_mut()
            .all(|own| !own.decodes() || self.pages.grow(&mut own.table, own.filled + 1))
        {
            if self.flights.is_empty() {
                let youngest = self.release(self.running.len() - 1);
                self.waiting.push_front(youngest);
                self.metrics.preemptions.inc();
            }
            self.land_all()?;
        }
        Ok(())
    }

    /// Queues what these running sequences want beyond the plain draw, and notes that tokens are due.
    fn launch(
        &mut self,
        members: &[usize],
        rows: &Rows,
        (mut tokens, logits): Drawn,
    ) -> Result<()> {
        let own = || members.iter().map(|&at| &self.running[at]);
        let sampler = self.network.sampler();
        if own().any(Sequence::is_redrawn) {
            let vocab = logits.shape()[1] as i64;
            let nudges = (0..).zip(own()).flat_map(|(row, sequence)| {
                sequence
                    .nudges
                    .iter()
                    .map(move |(&id, nudge)| (row * vocab + i64::from(id), nudge.amount))
            });
            let (mut places, mut amounts): (Vec<i64>, Vec<f32>) = nudges.unzip();
            let mut nudged = logits.clone();
            if !places.is_empty() {
                // Each new size costs a CUDA graph.
                places.resize(places.len().next_power_of_two(), 0);
                amounts.resize(places.len(), 0.0);
                nudged = sampler.nudge(&logits, &places, &amounts)?;
            }
            let (top_k, top_p): (Vec<f32>, Vec<f32>) =
                own().map(|it| (it.sampling.top_k as f32, it.sampling.top_p)).unzip();
            tokens = sampler.redraw(&nudged, rows, &top_k, &top_p)?;
        }
        let mut scores = None;
        if own().any(|sequence| sequence.alternatives.is_some()) {
            let (values, ids) = sampler.score(&logits, &tokens)?;
            scores = Some((values.download()?, ids.download()?));
        }
        let ids = own().map(|sequence| sequence.id).collect();
        self.flights.push_back(Flight { turn: self.turn, ids, tokens: tokens.download()?, scores });
        members.iter().for_each(|&at| self.running[at].pending += 1);
        if self.network.is_asynchronous() { Ok(()) } else { self.land_all() }
    }

    fn land_all(&mut self) -> Result<()> {
        self.land_before(u64::MAX)
    }

    /// Reads the tokens of earlier turns, and passes them on.
    fn land_before(&mut self, turn: u64) -> Result<()> {
        while let Some(Flight { ids, tokens, scores, .. }) =
            self.flights.pop_front_if(|flight| flight.turn < turn)
        {
            let tokens = tokens.wait()?;
            let (values, best) = match scores {
                Some((values, best)) => (values.wait()?, best.wait()?),
                None => (Vec::new(), Vec::new()),
            };
            let width = best.len() / ids.len();
            for (row, id) in ids.into_iter().enumerate() {
                // It may have ended while this step was queued.
                let Some(at) = self.running.iter().position(|own| own.id == id) else { continue };
                let sequence = &mut self.running[at];
                let scores = sequence.alternatives.map(|count| {
                    let (values, best) =
                        (&values[row * (width + 1)..], &best[row * width..][..count.min(width)]);
                    let alternatives =
                        best.iter().zip(&values[1..]).map(|(&id, &value)| (id as u32, value));
                    Scores { own: values[0], alternatives: alternatives.collect() }
                });
                if sequence.tokens.len() == sequence.prompt_length {
                    self.metrics.first_token.observe(sequence.arrival.elapsed().as_secs_f64());
                }
                self.metrics.generated_tokens.inc();
                let is_last = sequence.receive(tokens[row] as u32, scores);
                let known = sequence.filled.min(sequence.tokens.len());
                self.pages.publish(&mut sequence.table, &sequence.tokens[..known]);
                if is_last {
                    self.release(at);
                    self.report();
                }
            }
        }
        Ok(())
    }
}
