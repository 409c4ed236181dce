//! Matrices in GGUF's formats, which the runtime multiplies as bytes.

use tensorweld_ir::kernel::{RowStart, StoredRows};
use tensorweld_ir::{Expr, Quantization};

#[derive(Clone)]
pub struct Blocks {
    pub format: Quantization,
    /// The binding of each part, as a slice.
    pub parts: String,
    /// The row of those that [`Var::Row`](tensorweld_ir::Var::Row) is.
    pub row: Expr,
}

impl Blocks {
    /// If the rows, of this `length`, are in such a format, and each part is a whole binding.
    pub fn of(stored: StoredRows, length: Expr) -> Option<Blocks> {
        let StoredRows::Quantized { format, parts } = stored else { return None };
        let pitches = format.encoding().parts(length.as_const()? as usize).list();
        let rows = parts.list().into_iter().zip(pitches);
        let rows = Vec::from_iter(rows.map(|(own, (_, pitch))| own.offset.exact_div(pitch as i64)));
        let row = rows[0].filter(|&row| rows.iter().all(|&own| own == Some(row)))?;
        let parts = format!("&{:?}", parts.map(|RowStart { buffer, .. }| buffer).list());
        let is_numbered = row.upper_bound() <= u32::MAX.into();
        (format.encoding().rounds_operand && is_numbered).then_some(Blocks { format, parts, row })
    }
}
