//! What `/metrics` reports.

use std::fmt;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub struct Metrics {
    pub requests: Counter,
    pub refused: Counter,
    pub cancelled: Counter,
    pub preemptions: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub steps: Counter,
    pub running: Gauge,
    pub waiting: Gauge,
    pub used_pages: Gauge,
    pub first_token: Histogram,
    registry: Registry,
}

impl Metrics {
    pub fn new(pages: usize) -> Metrics {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("tensorweld");
        let own = &mut registry;
        let (counter, gauge) = (<Counter>::default, <Gauge>::default);
        add(own, "pages", "Pages in the cache", gauge()).set(pages as i64);
        let seconds = Histogram::new(exponential_buckets(0.005, 2.0, 16));
        Metrics {
            requests: add(
                own,
                "requests",
                "Requests that were taken, one for each choice",
                counter(),
            ),
            refused: add(own, "requests_refused", "Requests that found the queue full", counter()),
            cancelled: add(own, "requests_cancelled", "Requests whose clients left", counter()),
            preemptions: add(
                own,
                "preemptions",
                "Times that a request gave up its pages, to be recomputed",
                counter(),
            ),
            prompt_tokens: add(own, "prompt_tokens", "Tokens of prompts", counter()),
            cached_tokens: add(
                own,
                "cached_tokens",
                "Tokens of prompts that were found in the cache",
                counter(),
            ),
            generated_tokens: add(own, "generated_tokens", "Tokens of answers", counter()),
            steps: add(own, "steps", "Steps of decoding, each for a batch", counter()),
            running: add(own, "requests_running", "Requests that hold pages", gauge()),
            waiting: add(own, "requests_waiting", "Requests in the queue", gauge()),
            used_pages: add(own, "pages_used", "Pages that running requests hold", gauge()),
            first_token: add(
                own,
                "time_to_first_token_seconds",
                "From a request to its first token",
                seconds,
            ),
            registry,
        }
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        prometheus_client::encoding::text::encode(f, &self.registry)
    }
}
