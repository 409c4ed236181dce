//! ONNX's operators, by family, each written over the `Tensor` API.

/// Defines a family's table. A row `Name("attribute ..") => results;` lists every attribute that
/// the operator may have, and computes its results from the [`Call`] named between the bars.
macro_rules! operators {
    (|$call:ident| $($($name:ident)|+ ($attributes:expr) => $results:expr;)*) => {
        pub(super) const OPERATORS: &[super::Operator] = &[$(super::Operator {
            names: &[$(stringify!($name)),+],
            attributes: $attributes,
            lowering: |$call| Ok(super::Results::values($results)),
        }),*];
    };
}

mod constants;
mod control;
mod convolutions;
mod indexing;
mod losses;
mod norms;
mod pointwise;
mod pools;
mod products;
mod quantization;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod transformer;
mod views;
mod windows;

use std::ops::Range;

use tensorweld_ir::Tensor;

use crate::Result;
use crate::call::Call;
use crate::known::Known;
use crate::proto::{self, Node};
use crate::value::Value;

/// Records a node, and gives its outputs. It may leave out the last ones.
pub type Lowering = fn(&Call) -> Result<Vec<Value>>;

struct Operator {
    names: &'static [&'static str],
    attributes: &'static str,
    lowering: Lowering,
}

const FAMILIES: [&[Operator]; 16] = [
    pointwise::OPERATORS,
    views::OPERATORS,
    constants::OPERATORS,
    indexing::OPERATORS,
    products::OPERATORS,
    reductions::OPERATORS,
    norms::OPERATORS,
    convolutions::OPERATORS,
    pools::OPERATORS,
    control::OPERATORS,
    losses::OPERATORS,
    quantization::OPERATORS,
    recurrent::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    transformer::OPERATORS,
];

/// An attribute that the lowering does not know could change the result, so it is refused.
pub fn find(node: &Node) -> Result<Lowering> {
    let mut all = FAMILIES.iter().copied().flatten().filter(|_| proto::is_standard(&node.domain));
    let operator = all.find(|own| own.names.contains(&node.op_type.as_str()));
    let operator = operator.ok_or("this operator is not supported")?;
    let is_known = |name: &str| operator.attributes.split_whitespace().any(|own| own == name);
    match node.attribute.iter().find(|attribute| !is_known(&attribute.name)) {
        Some(attribute) => refuse!("the attribute `{}` is not supported", attribute.name),
        None => Ok(operator.lowering),
    }
}

/// The inputs that decide an operator's form, and so are never weights.
pub fn build_time_inputs(operator: &str) -> Range<usize> {
    match operator {
        "ConstantOfShape" | "Range" | "If" | "BlackmanWindow" | "HammingWindow" | "HannWindow" => {
            0..3
        }
        "Loop" => 0..2,
        "OneHot" | "Pad" => 1..2,
        "Reshape" | "Expand" | "Tile" | "Squeeze" | "Unsqueeze" | "Slice" | "Split" | "Resize"
        | "Upsample" | "TopK" | "CumSum" | "Dropout" | "CenterCropPad" | "AffineGrid"
        | "Col2Im" | "Pow" => 1..5,
        _ if operator.starts_with("Reduce") => 1..2,
        _ => 0..0,
    }
}

/// What a row of a table may give.
trait Results {
    fn values(self) -> Vec<Value>;
}

macro_rules! results {
    ($($ty:ty),*) => {$(
        impl Results for $ty {
            fn values(self) -> Vec<Value> {
                vec![self.into()]
            }
        }

        impl Results for Vec<$ty> {
            fn values(self) -> Vec<Value> {
                self.into_iter().map(Into::into).collect()
            }
        }
    )*};
}

results!(Tensor, Known, Value);
