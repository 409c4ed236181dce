//! Generates both CUDA tiers, and compiles them with NVRTC.

use std::{env, panic, thread};

use tensorweld_codegen_cuda::{Table, Tier, Tuning};
use tensorweld_ir::Module;
use tensorweld_nvrtc::{Architecture, Cache, Nvrtc};

use super::{Code, CudaCode, json};
use crate::driver::STACK_BYTES;
use crate::error::with_help;

pub fn tuning_from(text: &str) -> Tuning {
    Tuning { table: Table::parse(text).expect("it was checked when read"), ..Tuning::default() }
}

/// What `rest` makes, with the tiers, which are made meanwhile.
pub fn generate_beside(module: &Module, tuning: &str, rest: impl FnOnce() -> Code) -> Code {
    let tuning = &tuning_from(tuning);
    let cuda = |tier| {
        let compiled = tensorweld_codegen_cuda::compile_tuned(module, tier, tuning);
        CudaCode { plan: json(&compiled.plan), units: compiled.units, images: Vec::new() }
    };
    thread::scope(|scope| {
        let tiers = [Tier::Portable, Tier::Sm90a].map(|tier| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES);
            (tier, thread.spawn_scoped(scope, move || cuda(tier)))
        });
        let rest = rest();
        let [portable, sm90a] = tiers.map(|(tier, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
            Err(_) => cuda(tier),
        });
        Code { portable, sm90a, ..rest }
    })
}

pub fn with_images(mut code: Code, cache: Option<&Cache>) -> Result<Code, String> {
    let requested = env::var("CUDA_COMPUTE_CAP").ok();
    let architectures = Architecture::requested(requested.as_deref()).map_err(|e| e.to_string())?;
    if architectures.is_empty() || code.portable.plan.is_empty() {
        return Ok(code);
    }
    let nvrtc = match (Nvrtc::find(), &requested) {
        (Ok(nvrtc), _) => nvrtc,
        // The source is embedded, for the first run on a GPU to compile.
        (Err(_), None) => return Ok(code),
        (Err(error), Some(list)) => {
            let message = format!("CUDA_COMPUTE_CAP={list} needs NVRTC: {error}");
            return Err(with_help(message, "unset it to compile the kernels on their first run"));
        }
    };
    for architecture in architectures {
        let tier = match architecture {
            Architecture::Sm90a => &mut code.sm90a,
            _ => &mut code.portable,
        };
        let compiled = nvrtc.compile_all(&tier.units, architecture, cache);
        let images = compiled.map_err(|error| error.to_string())?.into_iter().map(|c| c.image);
        tier.images.push((architecture.to_string(), images.collect()));
    }
    Ok(code)
}
