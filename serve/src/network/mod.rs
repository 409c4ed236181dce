//! What the engine needs of a compiled model.

mod split;
mod whole;

use std::path::Path;

pub use split::{Ends, Layer, Split};
use tensorweld::models::decoder::Config;
use tensorweld::models::mappings;
use tensorweld::{Array, Builder, Device, Mapping, Result};

use crate::step::Limits;

/// The sequences of one call, a row for each.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    pub slots: Vec<i64>,
    pub starts: Vec<i64>,
    pub pages: Vec<i32>,
    /// Two for each row, which decide its noise.
    pub keys: Vec<i32>,
    pub temperatures: Vec<f32>,
}

/// Each row's next token, and the logits that it was drawn from.
pub type Drawn = (Array<i64>, Array<f32>);

/// A model with a paged cache, as [`network!`](crate::network) and
/// [`split_network!`](crate::split_network) make one. No call waits for a GPU.
pub trait Network: Send {
    /// The model's settings.
    fn config(&self) -> Config;

    /// What it was compiled for.
    fn limits(&self) -> Limits;

    /// Whether its calls return before they have run.
    #[doc(hidden)]
    fn is_asynchronous(&self) -> bool;

    /// Reads a chunk of one sequence.
    #[doc(hidden)]
    fn prefill(&mut self, ids: &[u32], rows: &Rows) -> Result<Drawn>;

    /// Reads each row's newest token.
    #[doc(hidden)]
    fn decode(&mut self, rows: &Rows) -> Result<Drawn>;

    #[doc(hidden)]
    fn sampler(&mut self) -> &mut dyn Sampler;
}

/// The further calls of a step, which only some requests need.
pub trait Sampler {
    /// Adds `amounts` to the logits at these `places` in row-major order.
    fn nudge(&mut self, logits: &Array<f32>, places: &[i64], amounts: &[f32])
    -> Result<Array<f32>>;

    /// Draws the tokens again with the same noise, among each row's likeliest.
    fn redraw(
        &mut self,
        logits: &Array<f32>,
        rows: &Rows,
        top_k: &[f32],
        top_p: &[f32],
    ) -> Result<Array<i64>>;

    /// See [`scores`](crate::step::scores).
    fn score(
        &mut self,
        logits: &Array<f32>,
        tokens: &Array<i64>,
    ) -> Result<(Array<f32>, Array<i64>)>;
}

/// A [`Network`] on one device.
pub trait Whole: Network + Sized + 'static {
    /// Loads a checkpoint as it is published.
    fn load(weights: &Path, device: &Device) -> Result<Self>;
}

pub fn is_gpu(device: &Device) -> bool {
    !device.to_string().starts_with("cpu")
}

/// Loads a checkpoint, or the part of it that `part` describes.
pub fn load<M>(
    builder: Builder<M>,
    config: &Config,
    weights: &Path,
    device: &Device,
    part: impl FnOnce(Mapping) -> Mapping,
) -> Result<M> {
    builder.checkpoint_with(weights, &part(mappings::decoder(&config.family))).build(device)
}
