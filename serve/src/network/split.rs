//! A model whose first layers are on a GPU, and whose others are on the CPU.
//!
//! Where the cut lies is chosen at run time. So each layer is a model of its own, an instance of the
//! one that was compiled for its kind and its device.

use std::path::Path;

use tensorweld::models::decoder::{Block, Config};
use tensorweld::{Array, Builder, Device, Result};

use super::{Drawn, Network, Rows, Sampler, load};
use crate::step::Limits;

/// How many kinds of layer [`split_network!`](crate::split_network) has a variant for.
const MOST_KINDS: usize = 8;

/// The embedding, the output layer and the sampler. Hidden states are f32 `[rows, width]`.
pub trait Ends: Sampler + Send + Sized + 'static {
    fn config() -> Config;
    fn limits() -> Limits;
    fn builder() -> Builder<Self>;
    fn embed_chunk(&mut self, ids: &[u32]) -> Result<Array<f32>>;
    fn embed_newest(&mut self, rows: &Rows) -> Result<Array<f32>>;
    fn finish(&mut self, hidden: &[f32], rows: &Rows) -> Result<Drawn>;
}

/// One block.
pub trait Layer: Send + Sized + 'static {
    fn builder(kind: usize, is_on_gpu: bool) -> Builder<Self>;
    fn prefill(&mut self, hidden: &Array<f32>, rows: &Rows) -> Result<Array<f32>>;
    fn decode(&mut self, hidden: &Array<f32>, rows: &Rows) -> Result<Array<f32>>;
}

/// A [`Network`] on two devices, as [`split_network!`](crate::split_network) makes one.
pub struct Split<E, L> {
    ends: E,
    on_gpu: Vec<L>,
    on_cpu: Vec<L>,
}

impl<E: Ends, L: Layer> Split<E, L> {
    /// Loads the embedding, the output layer and the first `gpu_layers` blocks onto `gpu`, and the
    /// other blocks onto the CPU.
    pub fn load(weights: &Path, gpu: &Device, gpu_layers: usize) -> crate::Result<Self> {
        let config = E::config();
        let kinds = Block::kinds(&config);
        if kinds.iter().any(|&kind| kind >= MOST_KINDS) {
            return Err(format!(
                "this model's layers differ in more than {MOST_KINDS} ways, so it cannot be divided between devices"
            )
            .into());
        }
        let ends = load(E::builder(), &config, weights, gpu, |all| {
            all.ignore(|key| key.starts_with("layers."))
        })?;
        let layer = |(layer, &kind): (usize, &usize)| {
            let (is_on_gpu, own) = (layer < gpu_layers, format!("layers.{layer}."));
            let device = if is_on_gpu { gpu } else { &Device::cpu() };
            load(L::builder(kind, is_on_gpu), &config, weights, device, |all| {
                all.rename(move |name| format!("model.layers.{layer}.{name}"))
                    .ignore(move |key| !key.starts_with(&own))
            })
        };
        let mut on_gpu = kinds.iter().enumerate().map(layer).collect::<Result<Vec<L>>>()?;
        let on_cpu = on_gpu.split_off(gpu_layers.min(kinds.len()));
        Ok(Split { ends, on_gpu, on_cpu })
    }

    /// Takes `hidden` through the layers, and draws from the last of its rows, one for each of `rows`.
    fn run(
        &mut self,
        hidden: Array<f32>,
        rows: &Rows,
        step: fn(&mut L, &Array<f32>, &Rows) -> Result<Array<f32>>,
    ) -> Result<Drawn> {
        let through = |layers: &mut [L], hidden| {
            layers.iter_mut().try_fold(hidden, |x, layer| step(layer, &x, rows))
        };
        let hidden = through(&mut self.on_gpu, hidden)?;
        let hidden = through(&mut self.on_cpu, Array::new(&Device::cpu(), &hidden)?)?;
        let (values, wanted) = (hidden.to_vec()?, rows.slots.len() * hidden.shape()[1]);
        self.ends.finish(&values[values.len() - wanted..], rows)
    }
}

impl<E: Ends, L: Layer> Network for Split<E, L> {
    fn config(&self) -> Config {
        E::config()
    }

    fn limits(&self) -> Limits {
        E::limits()
    }

    fn is_asynchronous(&self) -> bool {
        false
    }

    fn prefill(&mut self, ids: &[u32], rows: &Rows) -> Result<Drawn> {
        let hidden = self.ends.embed_chunk(ids)?;
        self.run(hidden, rows, L::prefill)
    }

    fn decode(&mut self, rows: &Rows) -> Result<Drawn> {
        let hidden = self.ends.embed_newest(rows)?;
        self.run(hidden, rows, L::decode)
    }

    fn sampler(&mut self) -> &mut dyn Sampler {
        &mut self.ends
    }
}

/// Like [`network!`](crate::network), but the module's `Model` is a [`Split`](crate::Split).
/// `$limits` are the GPU's, and the layers on the CPU compute in f32.
#[macro_export]
macro_rules! split_network {
    ($name:ident, $library:ident::{$config:ident, $limits:ident}) => {
        pub mod $name {
            use ::tensorweld::{Array, Builder, Result};
            use $crate::__private::{Drawn, Ends, Layer, Rows};

            pub type Model = $crate::Split<ends::Model, layer::Model>;

            $crate::__with_sampler! {
                ends, cuda,
                use super::super::$library::{$config as config, $limits as LIMITS};

                #[init]
                fn init() -> (Decoder, Cache) {
                    let mut net = decoder::Decoder::new(config(), LIMITS.dtype);
                    net.model.layers.clear();
                    let cache = Cache::new(&net, LIMITS);
                    (net, cache)
                }

                #[forward]
                fn embed_chunk(net: &Decoder, ids: Tensor![i64; T]) -> Tensor {
                    net.embed(ids).to_dtype(DType::F32)
                }

                #[forward]
                fn embed_newest(net: &Decoder, cache: &Cache, slots: Tensor![i64; B]) -> Tensor {
                    net.embed(cache.newest(slots).squeeze(1)).to_dtype(DType::F32)
                }

                #[forward]
                fn finish(
                    net: &Decoder,
                    cache: &Cache,
                    hidden: Tensor![f32; B, net.config.width],
                    slots: Tensor![i64; B],
                    keys: Tensor![i32; B, 2],
                    temperatures: Tensor![f32; B],
                ) -> (Tensor, Tensor) {
                    let logits = net.logits(hidden.to_dtype(LIMITS.dtype));
                    (cache.draw(logits, slots, keys, temperatures), logits)
                }
            }

            $crate::__layer_model! {
                $library::{$config, $limits},
                0 Cpu0 Gpu0, 1 Cpu1 Gpu1, 2 Cpu2 Gpu2, 3 Cpu3 Gpu3, 4 Cpu4 Gpu4, 5 Cpu5 Gpu5, 6 Cpu6 Gpu6, 7 Cpu7 Gpu7
            }

            impl Ends for ends::Model {
                fn config() -> ::tensorweld::models::decoder::Config {
                    super::$library::$config()
                }

                fn limits() -> $crate::step::Limits {
                    super::$library::$limits
                }

                fn builder() -> Builder<Self> {
                    Self::builder()
                }

                fn embed_chunk(&mut self, ids: &[u32]) -> Result<Array<f32>> {
                    self.embed_chunk(ids)
                }

                fn embed_newest(&mut self, rows: &Rows) -> Result<Array<f32>> {
                    self.embed_newest(&rows.slots)
                }

                fn finish(&mut self, hidden: &[f32], rows: &Rows) -> Result<Drawn> {
                    self.finish(hidden, &rows.slots, &rows.keys, &rows.temperatures)
                }
            }

            impl Layer for layer::Model {
                fn builder(kind: usize, is_on_gpu: bool) -> Builder<Self> {
                    Self::builder(layer::KINDS[kind][usize::from(is_on_gpu)])
                }

                fn prefill(&mut self, hidden: &Array<f32>, rows: &Rows) -> Result<Array<f32>> {
                    self.prefill(hidden, &rows.slots, &rows.starts, &rows.pages)
                }

                fn decode(&mut self, hidden: &Array<f32>, rows: &Rows) -> Result<Array<f32>> {
                    self.decode(hidden, &rows.slots, &rows.starts, &rows.pages)
                }
            }
        }
    };
}

/// The module `layer`, with a variant for each kind of block on each device. Those for kinds that the
/// model lacks are empty.
#[doc(hidden)]
#[macro_export]
macro_rules! __layer_model {
    ($library:ident::{$config:ident, $limits:ident}, $($number:tt $cpu:ident $gpu:ident),*) => {
        #[::tensorweld::model]
        pub mod layer {
            use tensorweld::models::decoder::{Batch, Block, LayerCache};
            use tensorweld::prelude::*;

            use super::super::$library::{$config as config, $limits as LIMITS};

            const B: Dim = Dim::up_to(LIMITS.sequences);
            const T: Dim = Dim::up_to(LIMITS.chunk);

            #[derive(Clone, Copy)]
            pub enum Kind {
                $(#[model(only = cpu)] $cpu, #[model(only = cuda)] $gpu,)*
            }

            pub const KINDS: &[[Kind; 2]] = &[$([Kind::$cpu, Kind::$gpu]),*];

            type Weights = Option<Block>;

            struct Place {
                cache: Option<LayerCache>,
                width: usize,
                dtype: DType,
            }

            #[init]
            fn init(kind: Kind) -> (Weights, Place) {
                let (number, dtype) = match kind {
                    $(Kind::$cpu => ($number, DType::F32), Kind::$gpu => ($number, LIMITS.dtype),)*
                };
                let config = config();
                let first = Block::kinds(&config).iter().position(|own| *own == number);
                let block = first.map(|layer| Block::new(&config, layer, dtype));
                let cache = block.as_ref().map(|block| block.cache(LIMITS.pages(), LIMITS.sequences));
                (block, Place { cache, width: config.width, dtype })
            }

            fn run(block: &Weights, place: &Place, x: Tensor, batch: Batch) -> Tensor {
                let Some((block, cache)) = block.as_ref().zip(place.cache.as_ref()) else {
                    return Tensor::zeros(());
                };
                block.forward(x.to_dtype(place.dtype), Some((cache, &batch))).flatten(0, 1).to_dtype(DType::F32)
            }

            #[forward]
            fn prefill(
                block: &Weights,
                place: &Place,
                hidden: Tensor![f32; T, place.width],
                slots: Tensor![i64; 1],
                starts: Tensor![i64; 1],
                pages: Tensor![i32; 1, LIMITS.table()],
            ) -> Tensor {
                run(block, place, hidden.unsqueeze(0), Batch { slots, starts, pages })
            }

            #[forward]
            fn decode(
                block: &Weights,
                place: &Place,
                hidden: Tensor![f32; B, place.width],
                slots: Tensor![i64; B],
                starts: Tensor![i64; B],
                pages: Tensor![i32; B, LIMITS.table()],
            ) -> Tensor {
                run(block, place, hidden.unsqueeze(1), Batch { slots, starts, pages })
            }
        }
    };
}
