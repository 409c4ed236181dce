/// Which of a language model's matrices get more bits than were asked for.
#[tensorweld::model]
pub mod mixture {
    use tensorweld::prelude::*;

    /// For the embedding and the output layer, which the logits come straight from.
    pub fn for_table(wanted: Quantization) -> Quantization {
        match wanted {
            Quantization::Int8 | Quantization::Int4 => Quantization::Int8,
            Quantization::Q8_0 => wanted,
            _ => Quantization::Q6_K,
        }
    }

    /// For the matrices that lose most to rounding: those that make attention's values, and the last of
    /// each feed-forward network. Which layers' lose most differs from model to model, so all get one bit.
    pub fn for_sensitive(wanted: Quantization) -> Quantization {
        match wanted {
            Quantization::Q4_K => Quantization::Q5_K,
            Quantization::Q5_K => Quantization::Q6_K,
            _ => wanted,
        }
    }

    /// `wanted`, or a form at least as fine that rows of `cols` divide into. Floats, if there is none.
    pub fn fitting(wanted: Quantization, cols: usize) -> Option<Quantization> {
        match wanted {
            Quantization::Int8 => Some(wanted),
            _ if !cols.is_multiple_of(32) => None,
            Quantization::Q4_K if !cols.is_multiple_of(256) => Some(Quantization::Q5_0),
            Quantization::Q5_K | Quantization::Q6_K if !cols.is_multiple_of(256) => {
                Some(Quantization::Q8_0)
            }
            _ => Some(wanted),
        }
    }
}
