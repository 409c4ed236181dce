//! Holds the importer to results that another runtime recorded.
//!
//! They lie in a folder as in ONNX's node tests: `model.onnx`, and a `test_data_set_N` for each
//! call, with `input_N.pb` and `output_N.pb`.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::{DType, Expr, Module, Precision, Recording};
use tensorweld_onnx::file::File;
use tensorweld_onnx::{Onnx, Result, outline, proto};
use tensorweld_tests::Value;

pub struct Case {
    pub model: PathBuf,
    pub calls: Vec<Call>,
}

pub struct Call {
    pub inputs: Vec<proto::Tensor>,
    pub outputs: Vec<proto::Tensor>,
}

impl Case {
    pub fn read(folder: &Path) -> Case {
        let tensors = |call: &Path, kind: &str| {
            let files = (0..).map_while(|at| fs::read(call.join(format!("{kind}_{at}.pb"))).ok());
            // Sequences and optional values are other messages, and their models are refused.
            files.map(|bytes| proto::Tensor::decode(&bytes[..]).unwrap_or_default()).collect()
        };
        let calls = (0..).map(|at| folder.join(format!("test_data_set_{at}")));
        let calls = Vec::from_iter(calls.take_while(|call| call.is_dir()).map(|call| Call {
            inputs: tensors(&call, "input"),
            outputs: tensors(&call, "output"),
        }));
        assert!(!calls.is_empty(), "{} has no test_data_set_0", folder.display());
        Case { model: folder.join("model.onnx"), calls }
    }

    /// The model as a module with one entry point. An axis that differs among the calls has a
    /// run-time size, which is named after its values, as in `n2_1_3`.
    pub fn record(&self, precision: Precision) -> Result<Module> {
        let inputs = self.calls[0].inputs.iter().enumerate().map(|(input, first)| {
            let size = |axis| {
                let sizes =
                    Vec::from_iter(self.calls.iter().map(|own| own.inputs[input].dims[axis]));
                if sizes.iter().all(|&size| size == sizes[0]) {
                    return Expr::from(sizes[0]);
                }
                let name = Vec::from_iter(sizes.iter().map(i64::to_string)).join("_");
                Expr::size(&format!("n{name}"), sizes.into_iter().max().unwrap())
            };
            // The importer must be the one to refuse a type that we lack.
            (first.dtype().unwrap_or(DType::F32), (0..first.dims.len()).map(size).collect())
        });
        record(&self.model, &Vec::from_iter(inputs), precision)
    }

    /// Each call's results on the reference interpreter.
    pub fn interpret(&self, module: &Module) -> Result<Vec<Vec<Value>>> {
        let (mut interpreter, file) =
            (Interpreter::new(module, 0).unwrap(), File::read(&self.model)?);
        for (state, spec) in interpreter.states.iter_mut().zip(&module.schema.states) {
            let (_, tensor) = file.tensors().find(|(name, _)| *name == spec.tensor.name).unwrap();
            let mut tensor = tensor.clone();
            if tensor.is_external {
                tensor.raw_data = file.extent(&tensor)?.read()?.into();
            }
            *state = tensor.elements()?;
        }
        let run = |(number, call): (usize, &Call)| {
            let sizes = |name: &str| name[1..].split('_').nth(number).unwrap().parse().unwrap();
            let inputs =
                call.inputs.iter().map(proto::Tensor::elements).collect::<Result<Vec<_>>>()?;
            let results =
                interpreter.call(0, &sizes, &inputs).map_err(|_| "an index is out of range")?;
            let specs = module.schema.entries[0].outputs.iter().zip(results);
            Ok(Vec::from_iter(specs.map(|(spec, elements)| {
                let shape = spec.shape.iter().map(|size| size.eval_sizes(&sizes) as usize);
                Value { dtype: spec.dtype, shape: shape.collect(), elements }
            })))
        };
        self.calls.iter().enumerate().map(run).collect()
    }
}

/// A module whose entry point runs the model in `file` on inputs of these types and shapes.
pub fn record(file: &Path, inputs: &[(DType, Vec<Expr>)], precision: Precision) -> Result<Module> {
    let mut recording = Recording::begin(precision);
    let network = Onnx::try_open(file.to_str().unwrap(), None);
    outline::take_opened();
    let network = network?;
    let params = network.named_params().iter().map(|(name, own)| (name.clone(), own.slot()));
    let buffers = network.named_buffers().map(|(name, own)| (name.clone(), own.slot()));
    recording.name_state(vec![params.chain(buffers).collect()]);
    recording.begin_entry("run", false);
    let inputs = inputs.iter().map(|(dtype, shape)| recording.input("x", *dtype, shape.clone()));
    let outputs = network.try_forward(&Vec::from_iter(inputs))?;
    recording.end_entry(&outputs);
    recording.finish(vec!["model.onnx".to_owned()]).map_err(|mistakes| format!("{mistakes:?}"))
}

pub fn value(tensor: &proto::Tensor) -> Result<Value> {
    Ok(Value { dtype: tensor.dtype()?, shape: tensor.shape()?, elements: tensor.elements()? })
}
