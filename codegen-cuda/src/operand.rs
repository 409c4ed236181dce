//! A product's operands, as its tiles see them.

use tensorweld_ir::kernel::{Kernel, Matmul, Product, Strided};
use tensorweld_ir::{DType, Expr, Var};

/// One side of a product, as `rows` by `k`.
pub struct Operand<'k> {
    pub strided: &'k Strided,
    pub rows: Expr,
    pub k: Expr,
    pub is_k_major: bool,
    pub pitch: Expr,
    /// How many matrices there are, which [`Var::Batch`] counts in the offset.
    pub matrices: Expr,
}

impl Operand<'_> {
    pub fn pair(matmul: &Matmul) -> [Operand<'_>; 2] {
        Operand::pairs(matmul).swap_remove(0)
    }

    pub fn paired(matmul: &Matmul) -> Option<Operand<'_>> {
        let [_, b] = Operand::pair(matmul);
        matmul.paired.first().map(|strided| Operand { strided, ..b })
    }

    /// The product's two, and then each addend's.
    pub fn pairs(matmul: &Matmul) -> Vec<[Operand<'_>; 2]> {
        let Product { m, n, k, .. } = matmul.product;
        let [of_a, of_b] = matmul.matrices();
        let addends = matmul.addends.iter().map(|addend| (&addend.a, &addend.b, addend.k));
        let pairs = [(&matmul.a, &matmul.b, k)].into_iter().chain(addends).map(|(a, b, k)| {
            [(a, m, 1, of_a), (b, n, 0, of_b)].map(|(strided, rows, k_axis, matrices)| {
                let is_k_major = strided.strides[k_axis] == Expr::ONE;
                let pitch = strided.strides[if is_k_major { 1 - k_axis } else { k_axis }];
                Operand { strided, rows, k, is_k_major, pitch, matrices }
            })
        });
        pairs.collect()
    }

    /// The first matrix's offset and the distance to the next, if that is always the same.
    pub fn batch_stride(&self) -> Option<(Expr, Expr)> {
        let [first, second] = [0, 1].map(|b| self.strided.offset.with(Var::Batch, b.into()));
        let stride = second - first;
        let is_even = first + stride * Expr::var(Var::Batch, self.matrices) == self.strided.offset;
        (is_even && stride.is_non_negative()).then_some((first, stride))
    }
}

/// Whether the right operands can be loaded before the launch ahead of this one ends.
pub fn has_invariant_rights(kernel: &Kernel, matmul: &Matmul) -> bool {
    matmul.unpacked.is_none() && matmul.rights().all(|own| kernel.bindings[own.buffer].is_invariant)
}

/// Whether each operand of an sm_90a product is f32 that must be transposed, rounded or split in shared
/// memory.
pub fn are_arranged(matmul: &Matmul) -> [bool; 2] {
    let Product { dtype, tf32, .. } = matmul.product;
    let [a, b] = Operand::pair(matmul).map(|side| tf32 && side.is_k_major);
    [a && matmul.gathered.is_none(), b].map(|is_ready| dtype == DType::F32 && !is_ready)
}
