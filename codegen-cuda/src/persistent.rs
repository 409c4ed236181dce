//! Specialises `matmul_hopper.cuh` and its epilogues.

use tensorweld_ir::kernel::{Access, Kernel, Matmul, Product};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::plan::TensorMap;
use tensorweld_ir::{DType, Expr};

use crate::epilogue::direct_stores;
use crate::gpu::Gpu;
use crate::names::{by_number, is_sound, skeleton};
use crate::operand::{Operand, are_arranged, has_invariant_rights};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::print::BRACES;
use crate::tile::{Epilogue, HopperTile, Problem};
use crate::tiling;

/// A batch of matrices with the contiguous axis first.
struct Matrices {
    buffer: usize,
    dtype: DType,
    first: Expr,
    sizes: [Expr; 3],
    strides: [Expr; 2],
}

impl Matrices {
    fn of(side: &Operand, product: &Product) -> Matrices {
        let (first, stride) = side.batch_stride().unwrap_or((Expr::ZERO, Expr::ZERO));
        let (length, count) =
            if side.is_k_major { (side.k, side.rows) } else { (side.rows, side.k) };
        Matrices {
            buffer: side.strided.buffer,
            // A map of f32 rounds to tf32, and one of integers keeps every bit.
            dtype: if product.is_exact_f32() { DType::I32 } else { product.dtype },
            first,
            sizes: [length, count, if stride == Expr::ZERO { Expr::ONE } else { side.matrices }],
            strides: [side.pitch, stride],
        }
    }

    /// Adds the member `name`, which moves them in boxes of `length` by `lines`.
    fn map(&self, members: &mut Members, name: String, length: i64, lines: i64) {
        let size = self.dtype.size() as i64;
        // A map cannot be empty, though a run-time size can.
        members.tensor_map(name, self.buffer, |location| TensorMap {
            location,
            offset_bytes: self.first * size,
            dtype: self.dtype,
            sizes: self.sizes.map(|size| size.greatest(Expr::ONE)).into(),
            stride_bytes: self.strides.map(|stride| (stride * size).greatest(16.into())).into(),
            tile: vec![length as u32, lines as u32, 1],
            swizzle_bytes: (size * length) as u32,
        });
    }
}

/// Completes `members`, which has the members of a direct epilogue if `epilogue` is one.
pub fn piece(
    mut members: Members,
    kernel: &Kernel,
    matmul: &Matmul,
    tile: HopperTile,
    epilogue: Epilogue,
    gpu: Gpu,
) -> Piece {
    let (product, problem) = (&matmul.product, tiling::problem(matmul, gpu));
    let parts = if product.is_exact_f32() { 2 } else { 1 };
    members.constants(&[("PARTS", parts)]);
    let b_rows = describe_terms(&mut members, matmul, tile);
    let staging_bytes = match epilogue.direct_stores > 0 {
        true => direct_epilogue(&mut members, kernel, matmul, tile, gpu),
        false => row_epilogue(&mut members, &problem, tile, epilogue),
    };
    let (stages, shared_bytes) =
        tile.shared_memory(b_rows, parts, staging_bytes, gpu.device.shared_bytes);
    let steps = (product.k * product.dtype.size() as i64).div_ceil(128);
    let is_plain = product.splits == 1
        && matmul.addends.is_empty()
        && matmul.groups.is_none()
        && tile.cluster_m * tile.cluster_n == 1;
    let kept = steps.as_const().filter(|steps| is_plain && (1..=stages).contains(steps));
    let kept = kept
        .map(|steps| stages / steps * steps)
        .filter(|&kept| kept >= gpu.tuning.constant("kept_stages", 4));
    members.constants(&[("KEEPS_B", kept.is_some().into())]);
    let primes = matmul.is_plain()
        && has_invariant_rights(kernel, matmul)
        && tile.cluster_m * tile.cluster_n == 1
        && !problem.has_busy_producer()
        // With more rows, the weights' latency is hidden anyway.
        && problem.m <= 128;
    members.constants(&[("PRIMES", i64::from(primes) * gpu.tuning.constant("primes", 1))]);
    let columns = tile.n / matmul.accumulators();
    // Where a few rows of tiles fill the GPU, going straight across reads the left operand once.
    let band = if product.n.div_ceil(columns).at_bounds() <= 32 { 1 } else { 8 / tile.cluster_m };
    members.constants(&[
        ("TILE_M", tile.m),
        ("TILE_N", tile.n),
        ("B_ROWS", b_rows),
        ("STAGES", kept.unwrap_or(stages)),
    ]);
    members.constants(&[("TEAMS", tile.teams), ("TEAM_GROUPS", tile.team_groups)]);
    members.constants(&[("CLUSTER_M", tile.cluster_m), ("CLUSTER_N", tile.cluster_n)]);
    members.constants(&[
        ("BAND", gpu.tuning.constant("band", band)),
        ("REGISTERS", tile.registers(&problem)),
        ("LAG", gpu.tuning.constant("lag", 3)),
        ("STEPS_AHEAD", gpu.tuning.constant("steps_ahead", 4)),
    ]);
    members
        .template("class Begin")
        .function("void run(int block, Begin begin)", skeleton("HopperMatmul<Self>::run", true));
    let cluster = tile.cluster_m * tile.cluster_n;
    let down = product.m.div_ceil(tile.m * tile.cluster_m);
    let clusters =
        product.batch * product.splits * down * product.n.div_ceil(columns * tile.cluster_n);
    let geometry = Geometry {
        blocks: clusters * cluster,
        threads: 128 * (tile.teams * tile.team_groups + 1),
        shared_bytes,
        cluster,
        resident: 1,
        is_sociable: tile.is_sociable(),
        starts_early: true,
    };
    let mut piece = members.finish(Family::HopperMatmul, geometry);
    piece.products.push((product.dtype, tile.n, false));
    piece
}

/// Adds the operands' maps and `term`, and gives the rows that a right operand takes up.
fn describe_terms(members: &mut Members, matmul: &Matmul, tile: HopperTile) -> i64 {
    let (product, pairs) = (&matmul.product, Operand::pairs(matmul));
    let majors = |pair: &[Operand; 2]| (pair[0].is_k_major, pair[1].is_k_major);
    // An operand whose k is not contiguous comes in slabs of 64.
    let has_slabs = product.dtype != DType::F32 && pairs.iter().any(|[_, b]| !b.is_k_major);
    let depth = 128 / product.dtype.size() as i64;
    let b_rows = if has_slabs { (tile.n + 63) / 64 * 64 } else { tile.n };
    let lines = |side: &Operand, rows: i64| if side.is_k_major { rows } else { depth };
    let part_rows = b_rows / matmul.accumulators();
    let sides = [("a", tile.m, tile.cluster_n), ("b", part_rows, tile.cluster_m)];
    let mut terms = Vec::new();
    for (number, pair) in pairs.iter().enumerate() {
        let [a, b] = [0, 1].map(|place| {
            let (side, (name, rows, sharers)) = (&pair[place], sides[place]);
            let matrices = Matrices::of(side, product);
            if number == 0 {
                let flags = [
                    ("BATCHED", matrices.strides[1] != Expr::ZERO),
                    ("IS_ARRANGED", are_arranged(matmul)[place]),
                ];
                for (flag, is_set) in flags {
                    members
                        .constants(&[(&format!("{}_{flag}", name.to_uppercase()), is_set.into())]);
                }
            }
            if [matmul.gathered.is_some(), matmul.unpacked.is_some()][place] {
                return Term::given("nullptr", Type::Opaque);
            }
            matrices.map(
                members,
                format!("{name}_map{number}"),
                depth,
                lines(side, rows) / sharers,
            );
            Term::given(format!("&{name}_map{number}"), Type::Opaque)
        });
        let [a_major, b_major] =
            <[bool; 2]>::from(majors(pair)).map(|is_so| Term::given(is_so.to_string(), Type::BOOL));
        let steps = Term::from(pair[0].k.div_ceil(depth)).cast(Type::Value(DType::I32));
        terms.push(Term::call(
            "Term",
            [Term::call(BRACES, [a, b, a_major, b_major, steps], Type::Opaque)],
            Type::Opaque,
        ));
    }
    if let Some(paired) = Operand::paired(matmul) {
        let lines = lines(&paired, part_rows) / tile.cluster_m;
        Matrices::of(&paired, product).map(members, "paired_map".into(), 64, lines);
    }
    let are_alike = pairs.iter().all(|pair| majors(pair) == majors(&pairs[0]));
    members.constants(&[("TERMS", pairs.len() as i64), ("ARE_TERMS_ALIKE", are_alike.into())]);
    members.function("Term term(int number)", by_number("number", terms));
    b_rows
}

/// Gives the bytes of shared memory that each warp needs, as [`direct_epilogue`] does.
fn row_epilogue(
    members: &mut Members,
    problem: &Problem,
    tile: HopperTile,
    epilogue: Epilogue,
) -> i64 {
    let (chunk, loads_ahead) = (tile.chunk(problem), tile.loads_ahead(problem, epilogue));
    members.constants(&[("CHUNK", chunk), ("LOADS_AHEAD", loads_ahead.into())]);
    members.alias("Epilogue", "RowEpilogue<Self>");
    problem.accumulators * 16 * chunk * 4
}

fn direct_epilogue(
    members: &mut Members,
    kernel: &Kernel,
    matmul: &Matmul,
    tile: HopperTile,
    gpu: Gpu,
) -> i64 {
    let (product, stores) = (&matmul.product, direct_stores(kernel).unwrap_or_default());
    let (count, consumers) = (stores.len() as i64, tile.teams * tile.team_groups);
    let is_narrow = tile.n / matmul.accumulators() % 64 != 0 || consumers * count > 4;
    let chunk = gpu.tuning.constant("store_columns", 64).min(if is_narrow { 32 } else { 64 });
    let slots = gpu.tuning.constant("store_slots", if consumers * count > 2 { 1 } else { 2 });
    let (mut maps, mut conditions) = (Vec::new(), Vec::new());
    for (number, store) in stores.iter().enumerate() {
        let binding = kernel.bindings[store.buffer];
        let matrices = Matrices {
            buffer: store.buffer,
            dtype: binding.dtype,
            first: store.first,
            sizes: [product.n, product.m, product.batch * product.splits],
            strides: [store.pitch, store.pitch * product.m],
        };
        matrices.map(members, format!("store_map{number}"), chunk, 16);
        maps.push(Term::given(format!("store_map{number}"), Type::Opaque));
        conditions.push(if binding.access == Access::WriteState {
            is_sound()
        } else {
            Term::all([])
        });
    }
    members.function("const ptx::TensorMap& store_map(int store)", by_number("store", maps));
    members.function("bool may_store(int store)", by_number("store", conditions));
    members.constants(&[("CHUNK", chunk), ("STORES", count), ("SLOTS", slots)]);
    members.alias("Epilogue", "DirectEpilogue<Self>");
    slots * count * 16 * chunk * 2
}
