/// Rotary positions, and the ways in which models stretch them over a longer context.
#[tensorweld::model]
pub mod rotary {
    use std::f64::consts::TAU;

    use tensorweld::nn::Rope;
    use tensorweld::prelude::*;

    use crate::library::models::llama::llama::RopeScaling;

    const FIRST_CONTEXT: &str = "original_max_position_embeddings";

    #[derive(Clone, Debug, PartialEq)]
    pub struct Rotary {
        /// How many of a head's elements turn.
        width: usize,
        base: f64,
        scaling: Scaling,
        /// Multiplies the cosines and the sines.
        gain: f64,
        /// The longest sequence that it is right for.
        pub context: usize,
    }

    #[derive(Clone, Debug, PartialEq)]
    enum Scaling {
        Plain,
        Linear(f64),
        Llama3(RopeScaling),
        /// Frequencies up to number `low` are kept, and those from `high` are slowed in full.
        Yarn {
            factor: f64,
            low: f64,
            high: f64,
        },
        /// A divisor for each frequency.
        Each(Vec<f64>),
    }

    /// A setting that would make every result NaN, or meaningless, unless it is above zero.
    pub fn above_zero(json: &Json, key: &str, usual: f64) -> f64 {
        let number = json.get(key).map_or(usual, |number| number.f64());
        assert!(
            0.0 < number && number < f64::INFINITY,
            "`{key}` is {number}, but must be finite and above 0"
        );
        number
    }

    impl Rotary {
        /// From the rotary settings `json` of `model`. `base` and `width` are what they may not say.
        pub fn new(json: &Json, model: &Json, base: f64, width: usize, context: usize) -> Self {
            for key in json.keys() {
                assert!(
                    !key.ends_with("_attention"),
                    "this family has one rotary scaling, and none for `{key}` layers"
                );
            }
            assert!(
                width > 0 && width.is_multiple_of(2),
                "rotary positions turn pairs, but `head_dim` gives them {width} elements"
            );
            let base = above_zero(json, "rope_theta", base);
            let plain = Self { width, base, scaling: Scaling::Plain, gain: 1.0, context };
            let first = model.get(FIRST_CONTEXT).or(json.get(FIRST_CONTEXT));
            let first = first.map_or(context, |first| first.usize());
            assert!(first > 0, "`{FIRST_CONTEXT}` is 0");
            let factor = above_zero(json, "factor", context as f64 / first as f64);
            let kind = json.get("rope_type").or(json.get("type")).map(|kind| kind.string());
            let rotary = match kind.as_deref().unwrap_or("default") {
                "default" => return plain,
                "linear" => {
                    return Self { scaling: Scaling::Linear(json.at("factor").f64()), ..plain };
                }
                "llama3" => {
                    return Self {
                        scaling: Scaling::Llama3(RopeScaling::llama3(json, model)),
                        ..plain
                    };
                }
                "longrope" | "su" => plain.long(json, factor, first),
                // The first Phi-3 models' name for it.
                "yarn" if json.get("short_factor").is_some() => plain.long(json, factor, first),
                "yarn" => plain.yarn(json, factor, first),
                other => panic!(
                    "`rope_type` is \"{other}\", but this network has only the rotary scalings \
                     linear, llama3, yarn and longrope"
                ),
            };
            Self { gain: json.get("attention_factor").map_or(rotary.gain, |it| it.f64()), ..rotary }
        }

        fn yarn(self, json: &Json, factor: f64, first: usize) -> Self {
            let number = |key: &str| json.get(key).map(|it| it.f64()).filter(|it| *it != 0.0);
            let width = self.width as f64;
            let turning =
                |turns: f64| width * (first as f64 / (turns * TAU)).ln() / (2.0 * self.base.ln());
            let mut low = turning(number("beta_fast").unwrap_or(32.0));
            let mut high = turning(number("beta_slow").unwrap_or(1.0));
            if json.get("truncate").is_none_or(|flag| flag.bool()) {
                (low, high) = (low.floor(), high.ceil());
            }
            (low, high) = (low.max(0.0), high.min(width - 1.0));
            if low == high {
                high += 0.001;
            }
            let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
            let weights = number("mscale").zip(number("mscale_all_dim"));
            Self {
                scaling: Scaling::Yarn { factor, low, high },
                gain: weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all)),
                context: self.context.max((first as f64 * factor) as usize),
                ..self
            }
        }

        /// Past its first context, LongRoPE turns a sequence's earlier keys anew. A cache cannot follow
        /// that, so the context ends there.
        fn long(self, json: &Json, factor: f64, first: usize) -> Self {
            let divisors: Vec<f64> =
                json.at("short_factor").items().iter().map(|it| it.f64()).collect();
            let (given, wanted) = (divisors.len(), self.width / 2);
            assert!(given == wanted, "`short_factor` has {given} numbers, not {wanted}");
            assert!(divisors.iter().all(|it| *it > 0.0), "`short_factor` must be above 0");
            let gain = (1.0 + factor.max(1.0).ln() / (first as f64).ln()).sqrt();
            Self { scaling: Scaling::Each(divisors), gain, context: first, ..self }
        }

        fn frequencies(&self) -> Tensor {
            let plain = Rope::frequencies(self.width, self.base);
            match &self.scaling {
                Scaling::Plain => plain,
                Scaling::Linear(factor) => plain / *factor,
                Scaling::Llama3(scaling) => scaling.slow(plain),
                Scaling::Yarn { factor, low, high } => {
                    let slowed = (Tensor::arange(self.width / 2) - *low) / (*high - *low);
                    plain.lerp(plain / *factor, slowed.clamp(0.0, 1.0))
                }
                Scaling::Each(divisors) => plain / Tensor::from_values(divisors.clone()),
            }
        }

        /// Turns `[batch, heads, length, width]` to its `positions`, `[batch, 1, length]`.
        pub fn forward(&self, x: Tensor, positions: Tensor) -> Tensor {
            let mut rope = Rope::new(positions, self.frequencies());
            if self.gain != 1.0 {
                (rope.cos, rope.sin) = (rope.cos * self.gain, rope.sin * self.gain);
            }
            let still = x.size(-1).bound() - self.width;
            if still == 0 {
                return rope.forward(x);
            }
            let parts = x.split([self.width, still], -1);
            Tensor::cat([rope.forward(parts[0]), parts[1]], -1)
        }
    }
}
