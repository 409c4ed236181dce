//! Specialises `chunk_walk.cuh` and `chunk_keys.cuh`, the passes of linear attention.

use tensorweld_ir::Expr;
use tensorweld_ir::graph::{CHUNK, ChunkOperand, ChunkPass, ChunkShape, Chunked};
use tensorweld_ir::kernel::Kernel;

use crate::gpu::{Gpu, processors_found};
use crate::names::{binding, skeleton};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::print::stored_type;

/// A warp's rows of a wider state leave it no registers.
const WIDEST_KEYS: i64 = 256;
/// Of one forward walk, each with a block of its own.
const MOST_STRETCHES: i64 = 6;

/// How many steps' operands shared memory holds at once, if there is a kernel for the pass.
pub fn stages(pass: &Chunked, gpu: Gpu) -> Option<i64> {
    let ChunkShape { width, value_width, dtype, .. } = pass.shape;
    let lanes = 16 / dtype.size() as i64;
    let is_aligned = width % (lanes * pass.shape.key_parts()) == 0 && value_width % lanes == 0;
    let most = gpu.tuning.constant("chunk_stages", 2);
    let fits = |&stages: &i64| shared_bytes(pass, stages) <= gpu.device.shared_bytes;
    (1..=most).filter(|_| is_aligned && width <= WIDEST_KEYS).rfind(fits)
}

/// The size of the skeleton's `Shared`, which checks it.
fn shared_bytes(pass: &Chunked, stages: i64) -> i64 {
    let (shape, gates) = (pass.shape, 2 * CHUNK * 4);
    let tile = |width: i64| CHUNK * ((width * shape.dtype.size() as i64 + 127) / 128 * 128);
    let (keys, square, part) =
        (tile(shape.width), tile(CHUNK), tile(shape.width / shape.key_parts()));
    let squares = (1 + i64::from(shape.corrects)) * square;
    match pass.pass {
        ChunkPass::Invert => keys + gates + CHUNK * (CHUNK + 4) * 4,
        ChunkPass::Replay => stages * (keys + squares + gates),
        ChunkPass::Forward | ChunkPass::Reverse => stages * (2 * keys + squares + gates) + square,
        ChunkPass::Keys => 2 * part + stages * (2 * part + square + squares + gates) + 2 * gates,
    }
}

pub fn piece(
    kernel: &Kernel,
    pass: &Chunked,
    sizes: &[Expr],
    arguments: &[usize],
    gpu: Gpu,
) -> Piece {
    let (shape, batch, length) = (pass.shape, sizes[0], sizes[1]);
    let stages = stages(pass, gpu).expect("the target offered it");
    let shared_bytes = shared_bytes(pass, stages);
    let mut members = Members::new(kernel);
    members.alias("Element", stored_type(shape.dtype));
    members.constants(&[
        ("HEADS", shape.heads),
        ("KEY_HEADS", shape.key_heads),
        ("WIDTH", shape.width),
        ("VALUE_WIDTH", shape.value_width),
        ("PARTS", shape.key_parts()),
        ("SHARING", shape.sharing()),
    ]);
    members.constants(&[
        ("EXACT", (!shape.tf32).into()),
        ("CORRECTS", shape.corrects.into()),
        ("RESUMES", pass.operands.contains(&ChunkOperand::First).into()),
        ("ASKS", pass.operands.contains(&ChunkOperand::Queries).into()),
        ("STAGES", stages),
        ("SHARED_BYTES", shared_bytes),
    ]);
    members.function("Index batch()", batch);
    members.function("Index length()", length);
    let inputs = pass.operands.iter().map(|&operand| name(operand).to_owned());
    for (name, &buffer) in
        inputs.chain((0..).map(|number| format!("result{number}"))).zip(arguments)
    {
        members.function(format_args!("auto {name}()"), binding(kernel, buffer));
    }

    let chunks = batch * length.div_ceil(CHUNK);
    let walks = batch * shape.heads * Expr::from(shape.value_width).div_ceil(CHUNK);
    let (function, blocks, warpgroups) = match pass.pass {
        ChunkPass::Invert => ("Inversion<Self>::run", chunks * shape.heads, 1),
        ChunkPass::Forward => ("ChunkWalk<Self>::forward", walks * MOST_STRETCHES, 1),
        ChunkPass::Replay => ("ChunkWalk<Self>::replay", walks, 1),
        ChunkPass::Reverse => ("ChunkWalk<Self>::reverse", walks, 1),
        ChunkPass::Keys => {
            let blocks = chunks * (shape.heads / shape.sharing() * shape.key_parts());
            ("KeyGradients<Self>::run", blocks, 2 + i64::from(shape.corrects))
        }
    };
    members.function("void run(int block)", skeleton(function, false));
    let resident = if pass.pass == ChunkPass::Invert { 4 } else { 1 };
    let (threads, is_sociable) = (128 * warpgroups, false);
    let geometry =
        Geometry { threads, shared_bytes, resident, is_sociable, ..Geometry::light(blocks) };
    let has_warpgroups = gpu.is_hopper() && shape.dtype.size() == 2;
    let mut piece = members
        .finish(if has_warpgroups { Family::HopperChunked } else { Family::Chunked }, geometry);
    if pass.pass == ChunkPass::Forward {
        piece.geometry.blocks = blocks.least(walks.greatest(processors_found()));
    }
    let parts = if pass.pass == ChunkPass::Keys { shape.key_parts() } else { 1 };
    let widths =
        [CHUNK, (shape.width / parts + 15) / 16 * 16].into_iter().filter(|_| has_warpgroups);
    piece
        .products
        .extend(widths.flat_map(|own| [false, true].map(|held| (shape.dtype, own, held))));
    piece
}

fn name(operand: ChunkOperand) -> &'static str {
    match operand {
        ChunkOperand::Queries => "queries",
        ChunkOperand::Keys => "keys",
        ChunkOperand::Values => "values",
        ChunkOperand::Decays => "decays",
        ChunkOperand::Rates => "rates",
        ChunkOperand::Inverses => "inverses",
        ChunkOperand::First => "first",
        ChunkOperand::States => "states",
        ChunkOperand::OutGradients => "out_gradients",
        ChunkOperand::ValueGradients => "value_gradients",
        ChunkOperand::StateGradients => "state_gradients",
    }
}
