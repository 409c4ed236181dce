//! One variant of a model, compiled and timed on made-up inputs.

use std::time::Instant;

use half::{bf16, f16};
use tensorweld_codegen_cuda::{Choice, Compiled, Tier, Tuning, compile_tuned};
use tensorweld_ir::{DType, Module, SizeSpec, TensorSpec};

use crate::array::Untyped;
use crate::backend::Options;
use crate::embed::{CudaCode, Program};
use crate::engine::Engine;
use crate::input::{Argument, Data};
use crate::machine::Machine;
use crate::{Device, Error, Result};

/// About how long one batch of calls is.
const BATCH_MICROSECONDS: f64 = 20_000.0;

pub(super) struct Bench<'a> {
    pub module: &'a Module,
    pub device: &'a Device,
    pub tier: Tier,
    pub processors: i64,
}

pub(super) struct Call {
    entry: usize,
    inputs: Vec<Untyped>,
}

pub(super) struct Trial {
    pub code: Compiled,
    program: &'static Program,
}

impl Bench<'_> {
    /// The model with these choices, and these of the generator's constants.
    pub fn trial(&self, choices: &[Choice], constants: &[(&str, i64)]) -> Result<Trial> {
        let constants = constants.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        let mut tuning = Tuning { constants, ..Tuning::default() };
        tuning.table.update(self.tier, self.processors, choices);
        let code = compile_tuned(self.module, self.tier, &tuning);

        // A loaded program lives as long as the process.
        let text = |json: serde_json::Result<String>| {
            json.map(|own| &*own.leak()).map_err(|why| Error::device(why.to_string()))
        };
        let units = Vec::from_iter(code.units.iter().map(|unit| &*unit.clone().leak())).leak();
        let cuda = CudaCode { plan: text(serde_json::to_string(&code.plan))?, units, images: &[] };
        let mut program =
            Program { schema: text(serde_json::to_string(&self.module.schema))?, ..Program::EMPTY };
        *(if self.tier == Tier::Sm90a { &mut program.sm90a } else { &mut program.portable }) = cuda;
        Ok(Trial { code, program: Box::leak(Box::new(program)) })
    }

    /// The largest call of each entry point, and of each of its size classes. Those that fail on
    /// made-up inputs are reported and left out.
    pub fn calls(&self, trial: &Trial) -> Result<Vec<Call>> {
        let schema = &self.module.schema;
        let whole = (0..schema.entries.len()).map(|entry| (entry, schema.sizes.clone()));
        let classes = trial.code.plan.classes.iter();
        let classes = classes.map(|own| (own.entry, own.class.largest_call(&schema.sizes)));
        let (mut calls, mut machine) = (Vec::new(), self.load(trial)?);
        for (entry, sizes) in whole.chain(classes) {
            let inputs = schema.entries[entry].inputs.iter().map(|spec| self.input(spec, &sizes));
            let tried = inputs.collect::<Result<_>>().and_then(|inputs| {
                let call = Call { entry, inputs };
                call.repeat(&mut machine, 1).map(|_| call)
            });
            match tried {
                Ok(call) => calls.push(call),
                Err(error) => eprintln!("tensorweld: a call is not tuned: {error}"),
            }
        }
        if calls.is_empty() {
            return Err(Error::input("no entry point runs on made-up inputs"));
        }
        Ok(calls)
    }

    /// Integers are zero, which is a valid index, and flags are set. Floats vary, because a GPU
    /// multiplies zeros at a higher clock.
    fn input(&self, spec: &TensorSpec, sizes: &[SizeSpec]) -> Result<Untyped> {
        let size = |name: &str| sizes.iter().find(|own| own.name == name).map_or(0, |own| own.max);
        let shape = Vec::from_iter(spec.shape.iter().map(|own| own.eval_sizes(&size) as usize));
        let mut bytes = crate::memory::host_bytes(crate::input::byte_count(spec.dtype, &shape))?;
        for (place, element) in bytes.chunks_mut(spec.dtype.size()).enumerate() {
            let value = (place * 7919 % 1009) as f32 / 1009.0;
            match spec.dtype {
                DType::F32 => element.copy_from_slice(&value.to_le_bytes()),
                DType::BF16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                DType::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                dtype => element[0] = u8::from(dtype == DType::Bool),
            }
        }
        Untyped::upload(self.device, spec.dtype, &bytes, &shape)
    }

    fn load(&self, trial: &Trial) -> Result<Machine> {
        let options = Options { portable_tier: self.tier == Tier::Portable, ..Options::default() };
        Machine::new(trial.program, self.device, 0, options)
    }

    /// The microseconds of each call, as graphs.
    pub fn whole_times(&self, trial: &Trial, calls: &[Call]) -> Result<Vec<f64>> {
        let mut machine = self.load(trial)?;
        let time = |call: &Call| {
            call.repeat(&mut machine, 1)?;
            let count = (BATCH_MICROSECONDS / call.repeat(&mut machine, 1)?).max(1.0) as usize;
            Ok(median((0..3).map(|_| call.repeat(&mut machine, count)).collect::<Result<_>>()?))
        };
        calls.iter().map(time).collect()
    }

    /// The microseconds of each launch that is one product, a few times over.
    pub fn product_times(&self, trial: &Trial, calls: &[Call]) -> Result<Vec<(Choice, f64)>> {
        let mut machine = self.load(trial)?;
        machine.start_profile();
        calls.iter().try_for_each(|call| call.repeat(&mut machine, 5).map(drop))?;
        let launches = machine.finish_profile().into_iter();
        Ok(launches
            .filter_map(|own| Some((*trial.code.choices.get(&own.function)?, own.microseconds)))
            .collect())
    }
}

impl Call {
    /// The microseconds that each of `count` calls takes.
    fn repeat<'s>(&'s self, machine: &mut Machine, count: usize) -> Result<f64> {
        let argument = |array: &'s Untyped| {
            let Untyped { shape, .. } = array;
            Argument {
                data: Data::Device(array),
                length: shape.iter().product(),
                shape: Some(shape),
            }
        };
        let (arguments, start) = (Vec::from_iter(self.inputs.iter().map(argument)), Instant::now());
        (0..count).try_for_each(|_| machine.call(self.entry, &arguments).map(drop))?;
        machine.sync()?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
    }
}

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::INFINITY)
}
