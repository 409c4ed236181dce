//! A model whose module is compiled while the test runs.

use std::ops::{Deref, DerefMut};

use tensorweld::{Array, Builder, Instance, Result, bf16, f16};
use tensorweld_codegen_cuda::Tier;
use tensorweld_ir::plan::{Launch, Plan};
use tensorweld_ir::{DType, Literal, Module, Schema};
use tensorweld_runtime::embed::{self, CpuCode, CudaCode, Program, Untyped};

use crate::{Backend, rust_library};

/// A tensor on the host, of any type.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub elements: Vec<Literal>,
}

pub struct Recorded(Instance<Recorded>);

/// Does `$body` with `$T` as the Rust type of `$dtype`, `$from` turning a literal into one and
/// `$into` turning one back.
macro_rules! with_type {
    ($dtype:expr, |$T:ident, $from:pat_param, $into:pat_param| $body:expr) => {
        with_type!(@ $dtype, $T, $from, $into, $body;
            F32 f32: Literal::as_f32, Literal::Float;
            BF16 bf16: |x| bf16::from_f32(x.as_f32()), |x| Literal::Float(x.into());
            F16 f16: |x| f16::from_f32(x.as_f32()), |x| Literal::Float(x.into());
            I64 i64: Literal::as_i64, Literal::Int;
            I32 i32: |x| x.as_i64() as i32, |x| Literal::Int(x.into());
            I8 i8: |x| x.as_i64() as i8, |x| Literal::Int(x.into());
            U8 u8: |x| x.as_i64() as u8, |x| Literal::Int(x.into());
            Bool bool: |x| x.as_i64() != 0, |x| Literal::Int(x.into());
        )
    };
    (@ $dtype:expr, $T:ident, $from:pat_param, $into:pat_param, $body:expr; $($name:ident $type:ty: $f:expr, $i:expr;)*) => {
        match $dtype {
            $(DType::$name => {
                type $T = $type;
                let ($from, $into): (fn(Literal) -> $T, fn($T) -> Literal) = ($f, $i);
                $body
            })*
            other => panic!("the tests have no Rust type for {other}"),
        }
    };
}

/// A host input of any type.
trait Passed {
    fn argument(&self) -> embed::Argument<'_>;
}

impl<T: tensorweld::Element> Passed for (Vec<T>, Vec<usize>)
where
    Self: tensorweld::Input<T>,
{
    fn argument(&self) -> embed::Argument<'_> {
        embed::argument::<T>(self)
    }
}

impl Value {
    fn passed(&self) -> Box<dyn Passed> {
        with_type!(self.dtype, |T, from, _| {
            Box::new((
                self.elements.iter().copied().map(from).collect::<Vec<T>>(),
                self.shape.clone(),
            ))
        })
    }

    fn of(dtype: DType, array: Untyped) -> Result<Value> {
        with_type!(dtype, |T, _, into| Value::read(dtype, &array.typed::<T>(), into))
    }

    fn read<T: tensorweld::Element>(
        dtype: DType,
        array: &Array<T>,
        into: fn(T) -> Literal,
    ) -> Result<Value> {
        let elements = array.to_vec()?.into_iter().map(into).collect();
        Ok(Value { dtype, shape: array.shape().to_vec(), elements })
    }
}

impl Recorded {
    pub fn builder(program: &'static Program) -> Builder<Recorded> {
        embed::builder(program, Recorded)
    }

    /// Calls an entry point of the schema that the program was made from, and reads its results.
    pub fn call(&mut self, schema: &Schema, entry: usize, inputs: &[Value]) -> Result<Vec<Value>> {
        let inputs: Vec<_> = inputs.iter().map(Value::passed).collect();
        let arguments: Vec<_> = inputs.iter().map(|input| input.argument()).collect();
        let results = embed::call_dynamic(&mut self.0, entry, &arguments)?;
        self.0.sync()?;
        let specs = &schema.entries[entry].outputs;
        specs.iter().zip(results).map(|(spec, array)| Value::of(spec.dtype, array)).collect()
    }

    /// One of the schema's states.
    pub fn state(&mut self, schema: &Schema, state: usize) -> Result<Value> {
        let spec = &schema.states[state].tensor;
        with_type!(spec.dtype, |T, _, into| Value::read(
            spec.dtype,
            &self.0.get::<T>(&spec.name)?,
            into
        ))
    }
}

impl Deref for Recorded {
    type Target = Instance<Recorded>;

    fn deref(&self) -> &Instance<Recorded> {
        &self.0
    }
}

impl DerefMut for Recorded {
    fn deref_mut(&mut self) -> &mut Instance<Recorded> {
        &mut self.0
    }
}

/// The module, compiled as `#[model]` would compile it, but only for `backend`.
pub fn program(module: &Module, backend: Backend) -> &'static Program {
    let module = &tensorweld_ir::rewrite::rewrite(module);
    let mut program =
        Program { schema: serde_json::to_string(&module.schema).unwrap().leak(), ..Program::EMPTY };
    let tier = |tier| {
        let compiled = tensorweld_codegen_cuda::compile(module, tier);
        cuda_code(&compiled.plan, compiled.units)
    };
    match backend {
        Backend::Cpu => {
            let compiled = tensorweld_codegen_cpu::compile(module);
            let plan = serde_json::to_string(&compiled.plan).unwrap().leak();
            program.cpu =
                CpuCode { plan, kernels: rust_library::kernels(&compiled.source), is_slow: false };
        }
        Backend::Gpu => program.sm90a = tier(Tier::Sm90a),
        Backend::Emulated | Backend::GpuPortable => program.portable = tier(Tier::Portable),
        Backend::Wgpu | Backend::WgpuPlain => {
            #[cfg(feature = "wgpu")]
            {
                let compiled = tensorweld_codegen_wgsl::compile(module);
                let (plan, shaders) = (
                    serde_json::to_string(&compiled.plan),
                    serde_json::to_string(&compiled.shaders),
                );
                program.wgpu = embed::WgpuCode {
                    plan: plan.unwrap().leak(),
                    shaders: shaders.unwrap().leak(),
                };
            }
        }
    }
    Box::leak(Box::new(program))
}

/// A CUDA tier with nothing compiled ahead.
pub fn cuda_code(plan: &Plan<Launch>, units: Vec<String>) -> CudaCode {
    let units: Vec<&str> = units.into_iter().map(|unit| &*unit.leak()).collect();
    CudaCode { plan: serde_json::to_string(plan).unwrap().leak(), units: units.leak(), images: &[] }
}
