//! What the code that `#[model]` generates is written against. None of it is stable.

use serde::de::DeserializeOwned;
#[cfg(feature = "onnx")]
pub use tensorweld_onnx::outline::provide as provide_outline;

pub use crate::array::Untyped;
pub use crate::input::Argument;
pub use crate::ranks::Group;
pub use crate::source::{Source, is_being_checked, run_outside};
#[cfg(feature = "tune")]
pub use crate::tuner::tune;
use crate::{Array, Builder, Element, Error, Input, Instance, Result};

/// What generated CPU kernels are written against.
pub mod cpu {
    pub use crate::cpu::support::*;
}

/// A compiled model. Its parts are trusted to come from one compilation.
pub struct Program {
    /// A `Schema`, as JSON.
    pub schema: &'static str,
    /// A digest of what it computes, whatever it was built for. Empty without the `remote` feature.
    pub fingerprint: &'static str,
    /// The Rust that it was compiled from. A model that was recorded at run time has none.
    pub source: Option<&'static Source>,
    pub cpu: CpuCode,
    pub portable: CudaCode,
    pub sm90a: CudaCode,
    pub wgpu: WgpuCode,
}

pub struct CpuCode {
    /// A `Plan<Wave>`, as JSON.
    pub plan: &'static str,
    pub kernels: &'static [cpu::Kernel],
    /// The kernels were compiled without optimisation.
    pub is_slow: bool,
}

/// One CUDA tier.
pub struct CudaCode {
    /// A `Plan<Launch>`, as JSON.
    pub plan: &'static str,
    /// The source of each translation unit.
    pub units: &'static [&'static str],
    pub images: &'static [Image],
}

pub struct WgpuCode {
    /// A `Plan<Dispatch>`, as JSON.
    pub plan: &'static str,
    /// A list of `Shader`s, as JSON.
    pub shaders: &'static str,
}

/// A tier's units, compiled for one architecture.
pub struct Image {
    /// Such as `sm_90a` or `compute_80`.
    pub architecture: &'static str,
    pub units: &'static [&'static [u8]],
}

impl Program {
    /// For editors and documentation, which need a model's type but never run it.
    pub const EMPTY: Program = Program {
        schema: "",
        fingerprint: "",
        source: None,
        cpu: CpuCode { plan: "", kernels: &[], is_slow: false },
        portable: CudaCode::EMPTY,
        sm90a: CudaCode::EMPTY,
        wgpu: WgpuCode { plan: "", shaders: "" },
    };
}

impl CudaCode {
    pub const EMPTY: CudaCode = CudaCode { plan: "", units: &[], images: &[] };
}

pub fn builder<M>(program: &'static Program, wrap: fn(Instance<M>) -> M) -> Builder<M> {
    Builder::new(program, wrap)
}

pub fn argument<T: Element>(input: &impl Input<T>) -> Argument<'_> {
    input.argument()
}

/// Calls the entry point with this number, which has `N` results.
pub fn call<M, const N: usize>(
    instance: &mut Instance<M>,
    entry: usize,
    arguments: &[Argument],
) -> Result<[Untyped; N]> {
    call_dynamic(instance, entry, arguments)?
        .try_into()
        .map_err(|_| Error::input(format!("the entry point does not have {N} results")))
}

/// Like [`call`], for a result with a `Vec` among its `N` parts. A lone tensor is a part of one.
pub fn call_in_parts<M, const N: usize>(
    instance: &mut Instance<M>,
    entry: usize,
    arguments: &[Argument],
) -> Result<[Vec<Untyped>; N]> {
    let mut results = call_dynamic(instance, entry, arguments)?.into_iter();
    let lengths = &instance.engine.schema().entries[entry].parts;
    Ok(std::array::from_fn(|part| results.by_ref().take(lengths[part]).collect()))
}

pub fn typed<T: Element>(arrays: Vec<Untyped>) -> Vec<Array<T>> {
    arrays.into_iter().map(Untyped::typed).collect()
}

/// Like [`call`], for a model that was recorded at run time.
pub fn call_dynamic<M>(
    instance: &mut Instance<M>,
    entry: usize,
    arguments: &[Argument],
) -> Result<Vec<Untyped>> {
    instance.engine.call(entry, arguments)
}

pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    if json.is_empty() {
        return Err(Error::device("the model was built without code for this device"));
    }
    serde_json::from_str(json)
        .map_err(|error| Error::device(format!("the embedded model is unreadable: {error}")))
}

/// A job whose messages `group` carries.
pub fn ranks(group: impl Group + 'static) -> crate::Ranks {
    crate::Ranks(std::sync::Arc::new(group))
}
