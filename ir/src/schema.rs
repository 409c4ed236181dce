//! What a model looks like from outside: the part that every target shares.

use serde::{Deserialize, Serialize};

use crate::{DType, Expr, Quantization, QuantizedParts};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schema {
    pub sizes: Vec<SizeSpec>,
    pub states: Vec<StateSpec>,
    /// The keys of the optional states that no entry point uses, which a file may have all the same.
    pub dropped: Vec<String>,
    /// The parameters that a list of buffers may follow by position, in field order.
    pub order: Vec<usize>,
    pub entries: Vec<Signature>,
    pub checks: Vec<CheckSpec>,
    /// "file:line" for each [`Site`](crate::Site).
    pub sites: Vec<String>,
    /// The sites that can make a NaN from finite numbers, each with what does, as in "a division".
    pub hazards: Vec<(u32, String)>,
    /// Where the compiler does less than the model seems to ask, each with its site.
    pub warnings: Vec<(u32, String)>,
    /// Where what the model asks is much slower than something like it, each with its site.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<(u32, String)>,
}

/// A run-time size, from zero to `max`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SizeSpec {
    pub name: String,
    pub max: i64,
}

/// A dense, row-major tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

impl TensorSpec {
    pub fn bytes(&self) -> Expr {
        Expr::product(&self.shape) * self.dtype.size() as i64
    }
}

/// A tensor that outlives calls. Its shape is constant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StateSpec {
    pub tensor: TensorSpec,
    /// The other paths of a tied tensor.
    pub aliases: Vec<String>,
    /// What a state file calls it, if not by its paths.
    pub keys: Vec<String>,
    /// Whether a file may lack it. It is then zero.
    pub is_optional: bool,
    /// It has no value until it is loaded or set, as an imported network's weights have none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blank: bool,
    pub role: Role,
    /// For the codes of a quantised matrix, how it is stored and which states hold its parts.
    pub quantized: Option<(Quantization, QuantizedParts<usize>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    /// Part of this element of `#[init]`'s result. Group 0 is the weights.
    Group(usize),
    /// An i64 that the runtime sets to the model's seed.
    Seed,
    /// An i64, zero at first, that counts the calls which drew random numbers.
    Draws,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub name: String,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    /// If the result has a `Vec` in it, how many of the outputs each of its parts has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<usize>,
    /// The graph has these as further outputs.
    pub taps: Vec<TensorSpec>,
    /// What the entry point assumes about its sizes; the runtime checks it before each call.
    pub requirements: Vec<Requirement>,
}

/// `value` must not be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub value: Expr,
    /// What went wrong if it is.
    pub message: String,
    pub site: u32,
}

/// A run-time check that indices lie in `0..bound`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CheckSpec {
    /// What the index is, such as "cross_entropy: label".
    pub subject: String,
    pub bound: Expr,
    pub site: u32,
}

/// The fault word for a failed check: its number plus one, above the index in 48 bits.
pub const fn encode_fault(check: u32, index: i64) -> u64 {
    const LIMIT: i64 = (1 << 47) - 1;
    let index = if index > LIMIT {
        LIMIT
    } else if index < -LIMIT {
        -LIMIT
    } else {
        index
    };
    (check as u64 + 1) << 48 | (index as u64 & ((1 << 48) - 1))
}

/// The check and index in a fault word, which is zero while all is well.
pub const fn decode_fault(word: u64) -> Option<(usize, i64)> {
    if word == 0 { None } else { Some(((word >> 48) as usize - 1, (word << 16) as i64 >> 16)) }
}
