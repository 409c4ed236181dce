//! A request inside the engine.

use std::collections::BTreeMap;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use super::pages::Table;
use super::{Finish, Request, Sampling, Scores, Token};
use crate::network::Rows;

pub struct Sequence {
    /// Tells it from those that have had its slot. It changes when the sequence is recomputed.
    pub id: u64,
    /// The prompt, and then what the host has read of the answer.
    pub tokens: Vec<u32>,
    /// How many further tokens the queued steps draw.
    pub pending: usize,
    /// How many positions the cache holds once those steps have run.
    pub filled: usize,
    /// Its slot holds its newest token, which is all that the cache lacks.
    pub is_decoding: bool,
    pub slot: usize,
    pub table: Table,
    pub prompt_length: usize,
    /// How much of the prompt was in the cache when it first ran.
    pub cached: Option<usize>,
    pub sampling: Sampling,
    pub alternatives: Option<usize>,
    /// What is added to its logits: the biases, and the penalties so far.
    pub nudges: BTreeMap<u32, Nudge>,
    pub arrival: Instant,
    most_length: usize,
    ends: Vec<u32>,
    answer: UnboundedSender<Token>,
}

#[derive(Default)]
pub struct Nudge {
    pub amount: f32,
    is_seen: bool,
}

impl Sequence {
    pub fn new(request: Request, context: usize, answer: UnboundedSender<Token>) -> Sequence {
        let Request { prompt, most_tokens, ends, mut sampling, alternatives } = request;
        if sampling.top_p == 0.0 {
            (sampling.top_k, sampling.top_p) = (1, 1.0);
        }
        let bias = |&(id, amount): &(u32, f32)| (id, Nudge { amount, is_seen: false });
        Sequence {
            id: 0,
            pending: 0,
            filled: 0,
            is_decoding: false,
            slot: 0,
            table: Table::default(),
            prompt_length: prompt.len(),
            cached: None,
            nudges: sampling.biases.iter().map(bias).collect(),
            sampling,
            alternatives,
            arrival: Instant::now(),
            most_length: most_tokens.map_or(context, |most| prompt.len() + most),
            tokens: prompt,
            ends,
            answer,
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.answer.is_closed()
    }

    /// Whether it takes part in the next step of decoding.
    pub fn decodes(&self) -> bool {
        self.is_decoding && self.tokens.len() + self.pending < self.most_length
    }

    pub fn is_penalised(&self) -> bool {
        self.sampling.presence_penalty != 0.0 || self.sampling.frequency_penalty != 0.0
    }

    /// Whether its token must be drawn again, after the model's own plain draw.
    pub fn is_redrawn(&self) -> bool {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        !self.nudges.is_empty() || (temperature > 0.0 && (top_k > 0 || top_p < 1.0))
    }

    /// Adds its row to a call that reads this many more of its positions, and counts them as read.
    pub fn advance(&mut self, length: usize, table_width: usize, rows: &mut Rows) {
        rows.slots.push(self.slot as i64);
        rows.starts.push(self.filled as i64);
        rows.pages.extend(self.table.pages.iter().map(|&page| page as i32));
        rows.pages.resize(rows.slots.len() * table_width, 0);
        self.filled += length;
        let key = mixed(mixed(self.sampling.seed).wrapping_add(self.filled as u64));
        rows.keys.extend([key as i32, (key >> 32) as i32]);
        rows.temperatures.push(self.sampling.temperature);
    }

    /// Takes a pending token and passes it on. True if it is the last.
    pub fn receive(&mut self, id: u32, scores: Option<Scores>) -> bool {
        self.tokens.push(id);
        self.pending -= 1;
        if self.is_penalised() {
            let nudge = self.nudges.entry(id).or_default();
            let presence = if nudge.is_seen { 0.0 } else { self.sampling.presence_penalty };
            *nudge = Nudge {
                amount: nudge.amount - presence - self.sampling.frequency_penalty,
                is_seen: true,
            };
        }
        let finish = match self.ends.contains(&id) {
            true => Some(Finish::Stop),
            false => (self.tokens.len() == self.most_length).then_some(Finish::Length),
        };
        // If its client has left, the next turn finds that out.
        let _ = self.answer.send(Token { id, scores, finish, cached: self.cached.unwrap_or(0) });
        finish.is_some()
    }
}

fn mixed(word: u64) -> u64 {
    use tensorweld::__private::ir::scalar::{GOLDEN_GAMMA, mix};
    mix(word.wrapping_add(GOLDEN_GAMMA))
}
