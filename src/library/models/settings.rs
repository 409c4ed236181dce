/// Checks of a `config.json`. A setting that is absent has its usual value, as in transformers.
#[tensorweld::model]
pub mod settings {
    use tensorweld::nn::Activation;
    use tensorweld::prelude::*;

    /// Refuses a setting that is none of `known`, which are written as JSON.
    pub fn require(json: &Json, key: &str, known: &[&str]) {
        let Some(value) = json.get(key) else { return };
        let all = known[1..].iter().fold(known[0].to_string(), |all, it| all + " or " + it);
        assert!(
            known.contains(&value.to_string().as_str()),
            "`{key}` is {value}, but this network computes only what {all} does"
        );
    }

    /// Refuses a setting that is another number.
    pub fn require_number(json: &Json, key: &str, known: f64) {
        if json.get(key).is_some_and(|value| value.f64() != known) {
            require(json, key, &[&known.to_string()]);
        }
    }

    /// Refuses anything but an encoder that sees every position and a decoder that sees the past.
    pub fn require_encoder_decoder(json: &Json) {
        require(json, "is_encoder_decoder", &["true"]);
        require(json, "is_causal", &["null"]);
    }

    /// The function that transformers calls `name`, which is the value of `key`.
    pub fn activation(key: &str, name: &str) -> Activation {
        match name {
            "relu" => Activation::Relu,
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "silu" | "swish" => Activation::Silu,
            _ => panic!(
                "`{key}` is \"{name}\", but this network has only relu, gelu, gelu_new and silu"
            ),
        }
    }

    /// Refuses weights that were quantised by another library.
    pub fn require_unquantized(json: &Json) {
        assert!(
            json.get("quantization_config").is_none(),
            "`quantization_config` is set, but this network reads only plain weights; load those \
             and `quantize` them"
        );
    }
}
