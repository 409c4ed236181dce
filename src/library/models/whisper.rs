/// Whisper, an encoder of speech and a decoder of text, and the spectrogram that it listens to.
///
/// [`mappings::whisper`](crate::models::mappings::whisper) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod whisper {
    use std::f64::consts::PI;

    use tensorweld::nn::{
        Activation, Conv1d, ConvOptions, Dropout, Embedding, LayerNorm, Linear, MultiheadAttention,
        normal,
    };
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{
        require, require_encoder_decoder, require_unquantized,
    };
    use crate::library::models::transformer::transformer::{
        Block, Cache, Cross, FeedForward, Stack,
    };

    /// How many samples of sound make a second.
    pub const SAMPLE_RATE: usize = 16_000;
    /// How many samples apart the spectrogram's frames are.
    pub const HOP: usize = 160;
    const FRAME: usize = 400;

    /// The spectrogram `[batch, mels, length / HOP]` of sound `[batch, length]` between -1 and 1, as
    /// transformers' `WhisperFeatureExtractor` makes it. Published models hear 30 seconds at a time,
    /// so add zeros to less.
    pub fn log_mel(sound: Tensor, mels: usize) -> Tensor {
        let hann = (Tensor::arange(FRAME) * (PI / FRAME as f64)).sin().square();
        let (real, imaginary) = sound.stft(FRAME, HOP, Some(hann), true);
        let power = (real.square() + imaginary.square()).narrow(-1, 0, sound.size(-1) / HOP);
        let bands = power.t().linear(mel_filters(mels), None).t().to_dtype(DType::F32);
        let level = bands.clamp_min(1e-10).log10();
        (level.maximum(level.amax_keepdim([-2, -1]) - 8.0) + 4.0) / 4.0
    }

    /// Triangles of equal area, `[mels, frequencies]`, evenly spaced on Slaney's scale. That is
    /// linear up to 15 at 1 kHz, and then adds 27 for each factor of 6.4.
    fn mel_filters(mels: usize) -> Tensor {
        let top = 15.0 + 27.0 * (SAMPLE_RATE as f64 / 2000.0).log(6.4);
        let corners = Tensor::from_values((0..mels + 2).map(|corner| {
            let mel = top * corner as f64 / (mels + 1) as f64;
            1000.0 * if mel < 15.0 { mel / 15.0 } else { 6.4_f64.powf((mel - 15.0) / 27.0) }
        }));
        let [low, peak, high] = [0, 1, 2].map(|first| corners.narrow(0, first, mels).unsqueeze(1));
        let hertz = Tensor::arange(FRAME / 2 + 1) * (SAMPLE_RATE as f64 / FRAME as f64);
        let triangles = ((hertz - low) / (peak - low)).minimum((high - hertz) / (high - peak));
        triangles.relu() * 2.0 / (high - low)
    }

    /// The size of a [`Whisper`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many different tokens there are.
        pub vocab: usize,
        /// How many bands the spectrogram has.
        pub mels: usize,
        /// The width of the residual streams.
        pub width: usize,
        /// The encoder, which has a position for every two frames.
        pub encoder: StackConfig,
        /// The decoder, which has a position for each token.
        pub decoder: StackConfig,
        /// The dropout on the embeddings and on each residual branch.
        pub dropout: f64,
    }

    /// The size of the encoder or the decoder.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct StackConfig {
        /// How many positions it has.
        pub context: usize,
        /// How many blocks there are.
        pub layers: usize,
        /// How many heads attention has.
        pub heads: usize,
        /// The width inside the feed-forward network.
        pub hidden: usize,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of Whisper. Any other architecture, and any
        /// setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""whisper""#]);
            require(json, "activation_function", &[r#""gelu""#, r#""gelu_python""#]);
            require(json, "scale_embedding", &["false"]);
            require(json, "tie_word_embeddings", &["true"]);
            require_encoder_decoder(json);
            require_unquantized(json);
            let side = |name: &str, context: &str| StackConfig {
                context: json.at(context).usize(),
                layers: json.at(&format!("{name}_layers")).usize(),
                heads: json.at(&format!("{name}_attention_heads")).usize(),
                hidden: json.at(&format!("{name}_ffn_dim")).usize(),
            };
            Self {
                vocab: json.at("vocab_size").usize(),
                mels: json.at("num_mel_bins").usize(),
                width: json.at("d_model").usize(),
                encoder: side("encoder", "max_source_positions"),
                decoder: side("decoder", "max_target_positions"),
                dropout: json.get("dropout").map_or(0.0, |p| p.f64()),
            }
        }

        fn stack(&self, size: StackConfig, is_decoder: bool) -> Stack<LayerNorm> {
            let norm = || LayerNorm::new(self.width);
            let attention = || {
                let mut attention = MultiheadAttention::new(self.width, size.heads);
                attention.k_proj.bias = None;
                attention
            };
            let block = |_| Block {
                norm1: norm(),
                attention: attention(),
                cross: is_decoder.then(|| Cross { norm: norm(), attention: attention() }),
                norm2: norm(),
                mlp: FeedForward::plain(self.width, size.hidden, Activation::Gelu),
            };
            let blocks = (0..size.layers).map(block).collect();
            Stack { dropout: Dropout::new(self.dropout), blocks, norm: norm() }
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Whisper {
        /// Its size.
        pub config: Config,
        /// Makes a vector of each frame.
        pub conv1: Conv1d,
        /// Halves their number.
        pub conv2: Conv1d,
        /// A frozen vector of sinusoids for each of the encoder's positions.
        pub encoder_positions: Embedding,
        /// The encoder's blocks.
        pub encoder: Stack<LayerNorm>,
        /// A vector for each token.
        pub tokens: Embedding,
        /// A vector for each of the decoder's positions.
        pub decoder_positions: Embedding,
        /// The decoder's blocks.
        pub decoder: Stack<LayerNorm>,
        /// Maps hidden states to logits, with the weight of `tokens`.
        pub head: Linear,
    }

    impl Whisper {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            let Config { width, encoder, decoder, .. } = config;
            let conv = |inputs: usize, stride: usize| {
                Conv1d::new(
                    inputs,
                    width,
                    3,
                    ConvOptions { stride, padding: 1, ..Default::default() },
                )
            };
            let frequencies = Tensor::linspace(0.0, -10_000_f64.ln(), width / 2).exp();
            let angles = Tensor::arange(encoder.context).unsqueeze(1) * frequencies;
            let sinusoids = Param::new(Tensor::cat([angles.sin(), angles.cos()], 1)).freeze();
            let table = normal((config.vocab, width), 0.02);
            Self {
                config,
                conv1: conv(config.mels, 1),
                conv2: conv(width, 2),
                encoder_positions: Embedding::from_param(sinusoids),
                encoder: config.stack(encoder, false),
                tokens: Embedding::from_param(table),
                decoder_positions: Embedding::from_param(normal((decoder.context, width), 0.02)),
                decoder: config.stack(decoder, true),
                head: Linear::from_params(table, None),
            }
        }

        /// Maps a [`log_mel`] spectrogram `[batch, mels, frames]` to `[batch, frames / 2, width]`.
        pub fn encode(&self, spectrogram: Tensor) -> Tensor {
            let frames = 2 * self.config.encoder.context;
            assert!(
                spectrogram.size(-1).known() == Some(frames),
                "the spectrogram is {spectrogram:?}, but this network hears {frames} frames; cut or \
                 pad the sound to {} samples",
                frames * HOP
            );
            let x = self.conv2.forward(self.conv1.forward(spectrogram).gelu()).gelu().t();
            self.encoder.encode(x + self.encoder_positions.weight.get(), Tensor::attention)
        }

        /// Maps ids `[batch, length]` to the final hidden states `[batch, length, width]`, given what
        /// [`encode`](Self::encode) made.
        pub fn hidden(&self, encoded: Tensor, ids: Tensor) -> Tensor {
            let positions = self.decoder_positions.weight.get().narrow(0, 0, ids.size(1));
            let (x, memory) = (self.tokens.forward(ids) + positions, self.decoder.memory(encoded));
            self.decoder.run(x, &memory, |_, q, k, v| q.causal_attention(k, v), Tensor::attention)
        }

        /// An empty cache, of the weights' type, for up to `capacity` tokens.
        pub fn cache(&self, batch: usize, capacity: usize) -> Cache {
            self.decoder.cache(batch, self.config.encoder.context, capacity)
        }

        /// Puts what [`encode`](Self::encode) made in `cache`, in place of the sound before.
        pub fn remember(&self, encoded: Tensor, cache: &Cache) {
            let context = self.config.encoder.context;
            assert!(
                encoded.size(1).known() == Some(context),
                "the encoder's result is {encoded:?}, but must have all {context} positions"
            );
            cache.remember(self.decoder.memory(encoded));
        }

        /// [`hidden`](Self::hidden) for the remembered sound, and ids that follow the first `start`
        /// positions in `cache` and are added to it. `start` is an integer scalar.
        pub fn hidden_cached(&self, ids: Tensor, cache: &Cache, start: Tensor) -> Tensor {
            let positions = self.decoder_positions.forward(Tensor::arange(ids.size(1)) + start);
            self.decoder.run(
                self.tokens.forward(ids) + positions,
                &cache.remembered(),
                |layer, q, k, v| cache.past[layer].attend(start, q, k, v),
                Tensor::attention,
            )
        }

        /// Maps hidden states `[.., width]` to logits `[.., vocab]`.
        pub fn logits(&self, hidden: Tensor) -> Tensor {
            self.head.forward(hidden)
        }

        /// The next token's logits `[batch, length, vocab]` after each of `ids`, given a spectrogram.
        pub fn forward(&self, spectrogram: Tensor, ids: Tensor) -> Tensor {
            self.logits(self.hidden(self.encode(spectrogram), ids))
        }

        /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, length]`. Targets
        /// of -100 are left out.
        pub fn loss(&self, spectrogram: Tensor, ids: Tensor, targets: Tensor) -> Tensor {
            self.forward(spectrogram, ids).flatten(0, 1).cross_entropy(targets.flatten(0, 1))
        }
    }
}
