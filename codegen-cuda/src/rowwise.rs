//! What the pieces of every sparse operation have: the sizes and addresses of its matrices.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Kernel, SparseCall};

use crate::names::{binding, skeleton};
use crate::piece::{Family, Geometry, Members, Piece};

pub fn begin<'k>(kernel: &'k Kernel, call: &SparseCall) -> Members<'k> {
    let (mut members, shape) = (Members::new(kernel), call.shape);
    for (name, size) in [("rows", shape.rows), ("length", shape.length), ("count", shape.count)] {
        members.function(format_args!("Index {name}()"), size);
    }
    for (number, &operand) in call.operands.iter().enumerate() {
        members.function(format_args!("auto operand{number}()"), binding(kernel, operand));
    }
    members.function("auto result()", binding(kernel, call.result));
    if let Some(scratch) = call.scratch {
        members.function("int* scratch()", binding(kernel, scratch));
    }
    members
}

/// A piece that runs this function of a skeleton.
pub fn finish(mut members: Members, function: &str, blocks: Expr, shared_bytes: i64) -> Piece {
    members.function("void run(int block)", skeleton(function, false));
    let geometry = Geometry { shared_bytes, is_sociable: false, ..Geometry::light(blocks) };
    Piece { name: function.into(), ..members.finish(Family::Matmul, geometry) }
}
