//! Networks from ONNX files.

use tensorweld_ir::Tensor;
use tensorweld_onnx::Onnx;

use super::convert::FromValue;
use crate::ast::Name;
use crate::eval::Flow;
use crate::eval::iter::Iter;
use crate::eval::value::Value;

table!(NEW_ONNX in Onnx, |evaluator| {
    open(path: Name) => Onnx::try_open(&path, None)?;
    open_with_outputs(path: Name, names: Iter) => {
        let names = evaluator.gather::<Name>(&names)?.iter().map(ToString::to_string).collect();
        Onnx::try_open(&path, Some(names))?
    };
});

table!(ONNX for Onnx, |evaluator, network| {
    forward(inputs: Iter) => network.try_forward(&evaluator.gather::<Tensor>(&inputs)?)?;
    param(name: Name) => network.try_param(&name)?;
});

impl FromValue for Onnx {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Onnx(network) => Ok(network),
            other => other.mismatch("an `Onnx`"),
        }
    }
}

impl From<Onnx> for Value {
    fn from(network: Onnx) -> Self {
        Self::Onnx(network)
    }
}
