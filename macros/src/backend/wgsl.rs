//! Generates WGSL, and has naga validate it.

use tensorweld_codegen_wgsl::{Compiled, compile, validate};
use tensorweld_ir::Module;

use super::{WgpuCode, json};

pub fn generate(module: &Module) -> WgpuCode {
    let Compiled { plan, shaders } = compile(module);
    let refusal = shaders.iter().try_for_each(validate).err();
    WgpuCode { plan: json(&plan), shaders: json(&shaders), refusal }
}
