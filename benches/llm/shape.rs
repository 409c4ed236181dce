/// Qwen3-8B's sizes, with room for 64 sequences of over 2,000 tokens.
#[tensorweld::model]
pub mod qwen3 {
    use tensorweld::models::decoder::Config;
    use tensorweld::prelude::*;
    use tensorweld_serve::step::Limits;

    const SETTINGS: &str = r#"{
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 40960, "rope_theta": 1000000, "dtype": "bfloat16"
    }"#;

    pub const LIMITS: Limits = Limits {
        dtype: DType::BF16,
        sequences: 64,
        context: 4096,
        chunk: 2048,
        positions: 140_032,
    };

    pub fn plain() -> Config {
        Config::from_json(&Json::parse(SETTINGS))
    }

    pub fn four_bits() -> Config {
        let mut config = plain();
        config.quantization = Some(Quantization::Q4_K);
        config
    }
}
