/// RoBERTa's encoder: BERT's, with positions that skip the padding.
///
/// [`mappings::roberta`](crate::models::mappings::roberta) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod roberta {
    use tensorweld::prelude::*;

    use crate::library::models::bert::bert::{Bert, Config as BertConfig};
    use crate::library::models::settings::settings::require;

    /// The size of a [`Roberta`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// The size of its layers. A sequence has at most `context - padding - 1` tokens.
        pub bert: BertConfig,
        /// The id of the padding token.
        pub padding: usize,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of RoBERTa or XLM-RoBERTa. Any other
        /// architecture, and any setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""roberta""#, r#""xlm-roberta""#]);
            require(json, "is_causal", &["false"]);
            Self {
                bert: BertConfig::of_any_type(json),
                padding: json.get("pad_token_id").map_or(1, |id| id.usize()),
            }
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Roberta {
        /// Its layers. Their own `forward` would number the positions as BERT does.
        pub bert: Bert,
        /// The id of the padding token, which is also its position. Other tokens count on from it.
        pub padding: usize,
    }

    impl Roberta {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            Self { bert: Bert::new(config.bert), padding: config.padding }
        }

        /// Maps ids `[batch, length]` to hidden states `[batch, length, width]`. `keep`, shaped like
        /// the ids, is false for padding. A sequence with too many tokens makes the call fail.
        pub fn forward(&self, ids: Tensor, keep: Tensor) -> Tensor {
            let padding = self.padding as i64;
            let counted = ids.ne(padding).to_dtype(DType::I64);
            let positions = self.bert.positions.forward(counted.cumsum(1) * counted + padding);
            self.bert.run(ids, keep, None, positions)
        }
    }
}
