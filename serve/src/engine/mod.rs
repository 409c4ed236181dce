//! Continuous batching: a thread that steps all requests together, and what others hold of it.

mod metrics;
mod pages;
mod scheduler;
mod sequence;

use std::fmt;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

pub(crate) use metrics::Metrics;
use scheduler::Scheduler;
use sequence::Sequence;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::network::Network;
use crate::step::{Limits, MOST_ALTERNATIVES, MOST_BIASES};

/// How a request's tokens are drawn. The default draws from the model's own distribution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: f32,
    /// Draws among this many of the likeliest tokens. Zero is all of them.
    pub top_k: u32,
    /// Then among the fewest whose probabilities add up to this.
    pub top_p: f32,
    /// With the position, it decides the noise, so the batch does not.
    pub seed: u64,
    /// Lowers the logit of each token that the answer already has.
    pub presence_penalty: f32,
    /// The same, for each time that it has it.
    pub frequency_penalty: f32,
    /// Tokens, and what is added to their logits.
    pub biases: Vec<(u32, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        let (presence_penalty, frequency_penalty) = (0.0, 0.0);
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            seed: 0,
            presence_penalty,
            frequency_penalty,
            biases: Vec::new(),
        }
    }
}

/// A prompt to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Its tokens.
    pub prompt: Vec<u32>,
    /// The most tokens to write. Without it, the context is the limit.
    pub most_tokens: Option<usize>,
    /// The tokens that end the answer.
    pub ends: Vec<u32>,
    /// How each is drawn.
    pub sampling: Sampling,
    /// Asks for each token's [`Scores`], with this many alternatives.
    pub alternatives: Option<usize>,
}

impl Request {
    /// A request that only the context ends.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            most_tokens: None,
            ends: Vec::new(),
            sampling: Sampling::default(),
            alternatives: None,
        }
    }
}

/// One token of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number.
    pub id: u32,
    /// If the request asked for them.
    pub scores: Option<Scores>,
    /// Why it is the last, if it is.
    pub finish: Option<Finish>,
    /// How many of the prompt's tokens were found in the cache.
    pub cached: usize,
}

/// Log-probabilities as the model gives them, before any of the [`Sampling`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The drawn token's.
    pub own: f32,
    /// The likeliest tokens, each with its own.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// With one of the request's `ends`.
    Stop,
    /// At its `most_tokens`.
    Length,
}

/// Why requests were not taken.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Refusal {
    /// The name of a setting, and what is wrong with it.
    Invalid(&'static str, String),
    /// The context has no room for the prompt and its answer.
    TooLong(String),
    /// The queue is full.
    Busy,
    /// The model has failed.
    Stopped,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Refusal::Invalid(name, why) => write!(f, "`{name}` {why}"),
            Refusal::TooLong(why) => f.write_str(why),
            Refusal::Busy => f.write_str("the queue is full; try again shortly"),
            Refusal::Stopped => f.write_str("the model has failed"),
        }
    }
}

impl std::error::Error for Refusal {}

/// A request's tokens as they come. Dropping it cancels the request, and frees its pages.
pub struct Answer {
    tokens: UnboundedReceiver<Token>,
    metrics: Arc<Metrics>,
    is_complete: bool,
    _seat: OwnedSemaphorePermit,
}

impl Answer {
    /// The next token. After the last there is none, nor once the model has failed.
    pub async fn next(&mut self) -> Option<Token> {
        let token = self.tokens.recv().await;
        token.inspect(|token| self.is_complete = token.finish.is_some())
    }

    /// [`next`](Self::next) outside async code.
    pub fn wait(&mut self) -> Option<Token> {
        self.tokens.blocking_recv().inspect(|token| self.is_complete = token.finish.is_some())
    }

    /// Drops an answer that has said enough, which is no cancellation.
    pub(crate) fn close(mut self) {
        self.is_complete = true;
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.metrics.cancelled.inc_by(u64::from(!self.is_complete));
    }
}

/// Runs a [`Network`] for many requests at once, on a thread of its own. Dropping it ends them all.
pub struct Engine {
    submissions: Option<mpsc::Sender<Sequence>>,
    thread: Option<JoinHandle<()>>,
    /// One for each request that may run or wait.
    seats: Arc<Semaphore>,
    seat_count: usize,
    failure: watch::Receiver<Option<String>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) limits: Limits,
    vocab: usize,
}

impl Engine {
    /// Runs the network once, so that a lack of memory shows now. `queue` requests may wait beside
    /// those that run.
    pub fn start(network: Box<dyn Network>, queue: usize) -> crate::Result<Engine> {
        let (limits, vocab) = (network.limits(), network.config().vocab);
        let metrics = Arc::new(Metrics::new(limits.pages()));
        let mut scheduler = Scheduler::new(network, metrics.clone());
        scheduler.warm_up()?;
        let ((submissions, arrivals), (report, failure)) = (mpsc::channel(), watch::channel(None));
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            report.send_replace(scheduler.run(&arrivals).err().map(|error| error.to_string()));
        })?;
        let seat_count = limits.sequences.saturating_add(queue).min(Semaphore::MAX_PERMITS);
        let seats = Arc::new(Semaphore::new(seat_count));
        Ok(Engine {
            submissions: Some(submissions),
            thread: Some(thread),
            seats,
            seat_count,
            failure,
            metrics,
            limits,
            vocab,
        })
    }

    /// Takes all of the requests, or none.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Vec<Answer>, Refusal> {
        self.check_count(requests.len())?;
        requests.iter().try_for_each(|request| self.check(request))?;
        let seats = requests.iter().map(|_| self.seats.clone().try_acquire_owned());
        let seats = seats.collect::<Result<Vec<_>, _>>().map_err(|_| self.busy())?;
        let submit = |(request, seat)| {
            let (sender, tokens) = unbounded_channel();
            let sequence = Sequence::new(request, self.limits.context, sender);
            self.submissions
                .as_ref()
                .and_then(|own| own.send(sequence).ok())
                .ok_or(Refusal::Stopped)?;
            self.metrics.requests.inc();
            Ok(Answer { tokens, metrics: self.metrics.clone(), is_complete: false, _seat: seat })
        };
        requests.into_iter().zip(seats).map(submit).collect()
    }

    /// The counters and gauges, in Prometheus's format.
    pub fn metrics(&self) -> String {
        self.metrics.to_string()
    }

    /// Refuses this many requests if there is no room for them now.
    pub(crate) fn check_count(&self, count: usize) -> Result<(), Refusal> {
        if count > self.seat_count {
            let most = self.seat_count;
            return Err(Refusal::Invalid(
                "n",
                format!("and the prompts make {count} answers, but the limit is {most}"),
            ));
        }
        if count > self.seats.available_permits() { Err(self.busy()) } else { Ok(()) }
    }

    fn busy(&self) -> Refusal {
        self.metrics.refused.inc();
        Refusal::Busy
    }

    /// Waits until the model fails, and says why.
    pub(crate) async fn failure(&self) -> String {
        let mut failure = self.failure.clone();
        let why = failure.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        why.unwrap_or("the engine has stopped".into())
    }

    pub(crate) fn check(
        &self,
        Request { prompt, most_tokens, sampling, alternatives, .. }: &Request,
    ) -> Result<(), Refusal> {
        let require = |holds: bool, name, why: String| {
            if holds { Ok(()) } else { Err(Refusal::Invalid(name, why)) }
        };
        let within = |name, value: f32, low: f32, high: f32| {
            require(
                (low..=high).contains(&value),
                name,
                format!("is {value}, but must be from {low} to {high}"),
            )
        };
        let known = |name, id: u32| {
            require(
                (id as usize) < self.vocab,
                name,
                format!("has the token {id}, but the model has only {}", self.vocab),
            )
        };
        within("temperature", sampling.temperature, 0.0, 2.0)?;
        within("top_p", sampling.top_p, 0.0, 1.0)?;
        within("presence_penalty", sampling.presence_penalty, -2.0, 2.0)?;
        within("frequency_penalty", sampling.frequency_penalty, -2.0, 2.0)?;
        within("logprobs", alternatives.unwrap_or(0) as f32, 0.0, MOST_ALTERNATIVES as f32)?;
        require(
            sampling.biases.len() <= MOST_BIASES,
            "logit_bias",
            format!("may have at most {MOST_BIASES} tokens"),
        )?;
        for &(id, bias) in &sampling.biases {
            known("logit_bias", id).and(within("logit_bias", bias, -100.0, 100.0))?;
        }
        require(*most_tokens != Some(0), "max_tokens", "must be at least 1".into())?;
        require(!prompt.is_empty(), "prompt", "has no tokens".into())?;
        let (length, wanted, context) =
            (prompt.len(), most_tokens.unwrap_or(1), self.limits.context);
        if length.saturating_add(wanted) > context {
            return Err(Refusal::TooLong(format!(
                "the prompt's {length} tokens and the answer's {wanted} are more than the context of {context}"
            )));
        }
        prompt.iter().max().map_or(Ok(()), |&id| known("prompt", id))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.submissions = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
