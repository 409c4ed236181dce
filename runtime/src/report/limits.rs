//! What a device can do at best.

use tensorweld_ir::Precision;

/// Bytes of memory traffic in a second, and floating-point operations of each kind of product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limits {
    pub bytes: f64,
    pub f32: f64,
    pub tf32: f64,
    pub bf16: f64,
}

impl Limits {
    pub fn flops(&self, precision: Precision) -> f64 {
        match precision {
            Precision::F32 => self.f32,
            Precision::Tf32 => self.tf32,
            Precision::Bf16 => self.bf16,
        }
    }
}
