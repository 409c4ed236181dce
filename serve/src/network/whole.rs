//! The entry points of a model that runs on one device.

/// Compiles a decoder for `cpu` or `cuda`, as the module `$name`, whose `Model` is a
/// [`Whole`](crate::Whole) network.
///
/// `$library` is a `#[model]` module beside it, in which the function `$config` gives the decoder's
/// `Config`, and the constant `$limits` is its [`Limits`](crate::step::Limits).
#[macro_export]
macro_rules! network {
    ($name:ident, $device:ident, $library:ident::{$config:ident, $limits:ident}) => {
        $crate::__with_sampler! {
            $name, $device,
            use super::$library::{$config as config, $limits as LIMITS};

            #[init]
            fn init() -> (Decoder, Cache) {
                let net = Decoder::new(config(), LIMITS.dtype);
                let cache = Cache::new(&net, LIMITS);
                (net, cache)
            }

            #[forward]
            fn prefill(
                net: &Decoder,
                cache: &Cache,
                ids: Tensor![i64; 1, T],
                slots: Tensor![i64; 1],
                starts: Tensor![i64; 1],
                pages: Tensor![i32; 1, LIMITS.table()],
                keys: Tensor![i32; 1, 2],
                temperatures: Tensor![f32; 1],
            ) -> (Tensor, Tensor) {
                let batch = decoder::Batch { slots, starts, pages };
                let logits = net.logits(net.hidden_cached(ids, &cache.layers, &batch).select(1, -1));
                (cache.draw(logits, slots, keys, temperatures), logits)
            }

            #[forward]
            fn decode(
                net: &Decoder,
                cache: &Cache,
                slots: Tensor![i64; B],
                starts: Tensor![i64; B],
                pages: Tensor![i32; B, LIMITS.table()],
                keys: Tensor![i32; B, 2],
                temperatures: Tensor![f32; B],
            ) -> (Tensor, Tensor) {
                let batch = decoder::Batch { slots, starts, pages };
                let logits = net.logits(net.hidden_cached(cache.newest(slots), &cache.layers, &batch).squeeze(1));
                (cache.draw(logits, slots, keys, temperatures), logits)
            }
        }

        const _: () = {
            use ::tensorweld::Result;
            use $crate::__private::{Drawn, Rows, Sampler, load};

            impl $crate::Network for $name::Model {
                fn config(&self) -> ::tensorweld::models::decoder::Config {
                    $library::$config()
                }

                fn limits(&self) -> $crate::step::Limits {
                    $library::$limits
                }

                fn is_asynchronous(&self) -> bool {
                    $crate::__private::is_gpu(self.device())
                }

                fn prefill(&mut self, ids: &[u32], rows: &Rows) -> Result<Drawn> {
                    self.prefill(ids, &rows.slots, &rows.starts, &rows.pages, &rows.keys, &rows.temperatures)
                }

                fn decode(&mut self, rows: &Rows) -> Result<Drawn> {
                    self.decode(&rows.slots, &rows.starts, &rows.pages, &rows.keys, &rows.temperatures)
                }

                fn sampler(&mut self) -> &mut dyn Sampler {
                    self
                }
            }

            impl $crate::Whole for $name::Model {
                fn load(weights: &::std::path::Path, device: &::tensorweld::Device) -> Result<Self> {
                    load(Self::builder(), &$library::$config(), weights, device, |all| all)
                }
            }
        };
    };
}

/// A model of these items and the entry points of a `Sampler`.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_sampler {
    ($name:ident, $device:ident, $($items:tt)*) => {
        #[::tensorweld::model(only = $device)]
        #[allow(clippy::too_many_arguments, unused_variables)]
        pub mod $name {
            use tensorweld::models::decoder::{self, Decoder};
            use tensorweld::prelude::*;
            use tensorweld_serve::step::{Cache, scores};

            const B: Dim = Dim::up_to(LIMITS.sequences);
            const T: Dim = Dim::up_to(LIMITS.chunk);
            const N: Dim = Dim::up_to(LIMITS.nudges());

            $($items)*

            #[forward]
            fn nudge(
                net: &Decoder,
                logits: Tensor![f32; B, net.config.vocab],
                places: Tensor![i64; N],
                amounts: Tensor![f32; N],
            ) -> Tensor {
                logits.flatten(0, 1).index_add(0, places, amounts).reshape((B, net.config.vocab))
            }

            #[forward]
            fn redraw(
                net: &Decoder,
                cache: &Cache,
                logits: Tensor![f32; B, net.config.vocab],
                slots: Tensor![i64; B],
                keys: Tensor![i32; B, 2],
                temperatures: Tensor![f32; B],
                top_k: Tensor![f32; B, 1],
                top_p: Tensor![f32; B, 1],
            ) -> Tensor {
                let scaled = logits / temperatures.unsqueeze(1).clamp_min(1e-6);
                let kept = scaled.keep_top_k(top_k).keep_top_p(top_p, 1.0);
                let logits = logits.masked_fill(kept.eq(f64::NEG_INFINITY), f64::NEG_INFINITY);
                cache.draw(logits, slots, keys, temperatures)
            }

            #[forward]
            fn score(net: &Decoder, logits: Tensor![f32; B, net.config.vocab], tokens: Tensor![i64; B]) -> (Tensor, Tensor) {
                scores(logits, tokens)
            }
        }

        const _: () = {
            use ::tensorweld::{Array, Result};
            use $crate::__private::{Rows, Sampler};

            impl Sampler for $name::Model {
                fn nudge(&mut self, logits: &Array<f32>, places: &[i64], amounts: &[f32]) -> Result<Array<f32>> {
                    self.nudge(logits, places, amounts)
                }

                fn redraw(&mut self, logits: &Array<f32>, rows: &Rows, top_k: &[f32], top_p: &[f32]) -> Result<Array<i64>> {
                    self.redraw(logits, &rows.slots, &rows.keys, &rows.temperatures, top_k, top_p)
                }

                fn score(&mut self, logits: &Array<f32>, tokens: &Array<i64>) -> Result<(Array<f32>, Array<i64>)> {
                    self.score(logits, tokens)
                }
            }
        };
    };
}
