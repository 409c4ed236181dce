//! Bytes that become floats, as quantised weights do. They are masked and shifted four at a time, and
//! then set into a float's mantissa: the conversion instruction would be slower than memory.

use tensorweld_ir::kernel::{Scalar, ValueId};
use tensorweld_ir::{BinaryOp, DType};

use crate::body::Body;
use crate::scalar::stored_type;

/// Lane `l` of the value, if that is a byte less a small whole number. Any float type holds it.
pub fn widened(body: &Body, id: ValueId) -> Option<String> {
    let (cast, less) = match *body.op(id) {
        Scalar::Binary(BinaryOp::Sub, cast, less) if body.dtype(id) == DType::F32 => {
            (cast, small_constant(body, less)?)
        }
        _ => (id, 0),
    };
    let &Scalar::Cast(byte) = body.op(cast) else { return None };
    let is_plain =
        body.dtype(cast).is_float() && body.dtype(byte).size() == 1 && body.window.lags.is_empty();
    let word = is_plain.then(|| word(body, byte))??;
    Some(format!("widened<{}>({word}, l % 4, {less})", stored_type(body.dtype(byte))))
}

/// The four neighbouring lanes of a byte value among which lane `l` is.
fn word(body: &Body, id: ValueId) -> Option<String> {
    let each = |byte: u8| u32::from_ne_bytes([byte; 4]);
    let is_unsigned = body.dtype(id) == DType::U8;
    Some(match *body.op(id) {
        Scalar::Load { .. } if body.stream(id).is_some() && body.by_lane[id as usize] => {
            format!("{}.words[l / 4]", body.pack(id))
        }
        Scalar::Binary(BinaryOp::And, x, mask) if is_unsigned => {
            format!("({} & {:#X}u)", word(body, x)?, each(small_constant(body, mask)?))
        }
        Scalar::Binary(BinaryOp::Div, x, by) if is_unsigned => {
            let shift = small_constant(body, by).filter(|by| by.is_power_of_two())?.ilog2();
            format!("({} >> {shift} & {:#X}u)", word(body, x)?, each(u8::MAX >> shift))
        }
        Scalar::Select(holds, a, b) if !body.by_lane[holds as usize] => {
            format!("({} ? {} : {})", body.name(holds), word(body, a)?, word(body, b)?)
        }
        _ => return None,
    })
}

fn small_constant(body: &Body, id: ValueId) -> Option<u8> {
    let Scalar::Const(literal) = body.op(id) else { return None };
    Some(literal.as_f32() as u8).filter(|&small| f32::from(small) == literal.as_f32())
}
