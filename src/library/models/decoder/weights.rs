/// Makes each weight in the type that the settings give it.
#[tensorweld::model]
pub mod weights {
    use tensorweld::nn::{Linear, RmsNorm, normal};
    use tensorweld::prelude::*;

    use crate::library::models::decoder::config::config::Config;
    use crate::library::models::mixture::mixture::{fitting, for_sensitive, for_table};

    /// Every matrix that a block may have.
    const MATRICES: [&str; 21] = [
        "self_attn.q_proj.weight",
        "self_attn.k_proj.weight",
        "self_attn.v_proj.weight",
        "self_attn.qkv_proj.weight",
        "self_attn.o_proj.weight",
        "linear_attn.in_proj_qkv.weight",
        "linear_attn.in_proj_z.weight",
        "linear_attn.in_proj_b.weight",
        "linear_attn.in_proj_a.weight",
        "linear_attn.out_proj.weight",
        "mlp.gate_proj.weight",
        "mlp.up_proj.weight",
        "mlp.gate_up_proj.weight",
        "mlp.down_proj.weight",
        "mlp.gate.weight",
        "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj",
        "mlp.shared_expert.gate_proj.weight",
        "mlp.shared_expert.up_proj.weight",
        "mlp.shared_expert.down_proj.weight",
        "mlp.shared_expert_gate.weight",
    ];

    /// The weights whose names begin with `prefix`, for arithmetic in `dtype`.
    pub struct Weights {
        pub config: Config,
        pub dtype: DType,
        pub prefix: String,
    }

    impl Weights {
        /// `quantization` is for a matrix that the settings do not list as quantised.
        pub fn matrix(
            &self,
            name: &str,
            shape: Vec<usize>,
            quantization: Option<Quantization>,
        ) -> Param {
            let name = format!("{}{name}", self.prefix);
            let (cols, usual) = (shape[shape.len() - 1], self.config.stored);
            let is_sensitive = name.contains(".v_proj") || name.contains(".down_proj");
            let quantization =
                if is_sensitive { quantization.map(for_sensitive) } else { quantization };
            let asked = quantization.and_then(|wanted| fitting(wanted, cols));
            let (floats, quantization) = match listed_type(&self.config, &name).as_deref() {
                None => (usual, asked),
                Some("F32") => (DType::F32, asked),
                Some("F16") => (DType::F16, asked),
                Some("BF16") => (DType::BF16, asked),
                Some(other) => (usual, Some(named(&name, other))),
            };
            let param = normal(shape, 0.02);
            match quantization {
                Some(quantization) => param.to_dtype(self.dtype).quantize(quantization),
                // Widening is exact, so f32 arithmetic may read the checkpoint's own type.
                None if self.dtype == DType::F32 => param.to_dtype(floats),
                None => param.to_dtype(self.dtype),
            }
        }

        pub fn linear(&self, name: &str, inputs: usize, outputs: usize, has_bias: bool) -> Linear {
            let weight = self.matrix(
                &format!("{name}.weight"),
                vec![outputs, inputs],
                self.config.quantization,
            );
            Linear::from_params(
                weight,
                if has_bias { Some(Param::new(Tensor::zeros(outputs))) } else { None },
            )
        }

        /// A layer that makes gates, which is too small to gain from fewer bits.
        pub fn gates(&self, name: &str, outputs: usize) -> Linear {
            let shape = vec![outputs, self.config.width];
            Linear::from_params(self.matrix(&format!("{name}.weight"), shape, None), None)
        }

        /// A vector for each token.
        pub fn table(&self, name: &str) -> Param {
            self.matrix(
                name,
                vec![self.config.vocab, self.config.width],
                self.config.quantization.map(for_table),
            )
        }

        pub fn norm(&self, width: usize) -> RmsNorm {
            let first = if self.config.norms_add_one { 0.0 } else { 1.0 };
            RmsNorm { weight: Param::new(Tensor::full(width, first)), eps: self.config.eps }
        }
    }

    fn listed_type(config: &Config, name: &str) -> Option<String> {
        Some(config.tensor_types.as_ref()?.get(name)?.string())
    }

    /// What `tensor_types` says of a block's matrices.
    pub fn listed_types(config: &Config, layer: usize) -> Vec<Option<String>> {
        MATRICES
            .iter()
            .map(|name| listed_type(config, &format!("model.layers.{layer}.{name}")))
            .collect()
    }

    fn named(weight: &str, name: &str) -> Quantization {
        match name {
            "Q4_0" => Quantization::Q4_0,
            "Q5_0" => Quantization::Q5_0,
            "Q8_0" => Quantization::Q8_0,
            "Q4_K" => Quantization::Q4_K,
            "Q5_K" => Quantization::Q5_K,
            "Q6_K" => Quantization::Q6_K,
            _ => panic!(
                "`{weight}` is {name}, but this network reads only F32, F16, BF16, Q4_0, Q5_0, Q8_0, \
                 Q4_K, Q5_K and Q6_K"
            ),
        }
    }
}
