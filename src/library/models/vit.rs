/// The vision transformer, with a classifier on its first position.
///
/// [`mappings::vit`](crate::models::mappings::vit) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod vit {
    use tensorweld::nn::{
        Activation, Conv2d, ConvOptions, Dropout, LayerNorm, Linear, MultiheadAttention, normal,
    };
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{activation, require, require_unquantized};
    use crate::library::models::transformer::transformer::{Block, FeedForward, Stack};

    /// The size of a [`Vit`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// The side of an image.
        pub image: usize,
        /// The side of a patch.
        pub patch: usize,
        /// How many channels an image has.
        pub channels: usize,
        /// How many classes there are.
        pub classes: usize,
        /// How many blocks there are.
        pub layers: usize,
        /// How many heads attention has.
        pub heads: usize,
        /// The width of the hidden states.
        pub width: usize,
        /// The width inside the feed-forward network.
        pub hidden: usize,
        /// The function inside it.
        pub activation: Activation,
        /// Whether queries, keys and values have biases.
        pub qkv_bias: bool,
        /// What the norms add to the variance.
        pub eps: f64,
        /// The dropout on the embeddings and on each residual branch.
        pub dropout: f64,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of a ViT for square images. Any other
        /// architecture, and any setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""vit""#]);
            require(json, "is_causal", &["false"]);
            require_unquantized(json);
            let size = |key: &str, usual: usize| json.get(key).map_or(usual, |size| size.usize());
            let labels = json.get("id2label").map_or(2, |labels| labels.keys().len());
            Self {
                image: size("image_size", 224),
                patch: size("patch_size", 16),
                channels: size("num_channels", 3),
                classes: size("num_labels", labels),
                layers: json.at("num_hidden_layers").usize(),
                heads: json.at("num_attention_heads").usize(),
                width: json.at("hidden_size").usize(),
                hidden: json.at("intermediate_size").usize(),
                activation: json
                    .get("hidden_act")
                    .map_or(Activation::Gelu, |name| activation("hidden_act", &name.string())),
                qkv_bias: json.get("qkv_bias").is_none_or(|flag| flag.bool()),
                eps: json.get("layer_norm_eps").map_or(1e-12, |eps| eps.f64()),
                dropout: json.get("hidden_dropout_prob").map_or(0.0, |p| p.f64()),
            }
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Vit {
        /// Its size.
        pub config: Config,
        /// Makes a vector of each patch.
        pub patches: Conv2d,
        /// The vector before those, `[1, 1, width]`.
        pub class_token: Param,
        /// A vector for each position, `[1, 1 + patches, width]`.
        pub positions: Param,
        /// The blocks.
        pub encoder: Stack<LayerNorm>,
        /// Maps the first position's hidden state to logits.
        pub head: Linear,
    }

    impl Vit {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            let Config { image, patch, width, eps, .. } = config;
            assert!(patch > 0 && patch <= image, "an image of {image} has no patches of {patch}");
            let block = |_| {
                let mut attention = MultiheadAttention::new(width, config.heads);
                if !config.qkv_bias {
                    attention.q_proj.bias = None;
                    attention.k_proj.bias = None;
                    attention.v_proj.bias = None;
                }
                Block {
                    norm1: LayerNorm::new(width).eps(eps),
                    attention,
                    cross: None,
                    norm2: LayerNorm::new(width).eps(eps),
                    mlp: FeedForward::plain(width, config.hidden, config.activation),
                }
            };
            let apart = ConvOptions { stride: patch, ..Default::default() };
            Self {
                config,
                patches: Conv2d::new(config.channels, width, patch, apart),
                class_token: normal((1, 1, width), 0.02),
                positions: normal((1, 1 + (image / patch).pow(2), width), 0.02),
                encoder: Stack {
                    dropout: Dropout::new(config.dropout),
                    blocks: (0..config.layers).map(block).collect(),
                    norm: LayerNorm::new(width).eps(eps),
                },
                head: Linear::new(width, config.classes),
            }
        }

        /// Maps images `[batch, channels, side, side]` to hidden states `[batch, 1 + patches, width]`.
        pub fn hidden(&self, images: Tensor) -> Tensor {
            let Config { image, width, .. } = self.config;
            assert!(
                images.size(-2).known() == Some(image) && images.size(-1).known() == Some(image),
                "the images are {images:?}, but this network has positions for {image} by {image}"
            );
            let patches = self.patches.forward(images).flatten(2, 3).t();
            let first = self.class_token.get().expand((images.size(0), 1, width));
            let x = Tensor::cat([first, patches], 1) + self.positions.get();
            self.encoder.encode(x, Tensor::attention)
        }

        /// Maps images to logits `[batch, classes]`.
        pub fn forward(&self, images: Tensor) -> Tensor {
            self.head.forward(self.hidden(images).select(1, 0))
        }
    }
}
