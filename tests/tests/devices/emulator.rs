//! The emulator must catch the faults that it is trusted to catch.

use std::sync::LazyLock;

use tensorweld_ir::plan::{Argument, Cost, Launch, Location, Plan, Routine};
use tensorweld_ir::{DType, Expr, Schema, Signature, TensorSpec};
use tensorweld_runtime::embed::Program;
use tensorweld_tests::{Backend, Recorded, cuda_code};

const THREADS: u32 = 64;

/// Each kernel's body, and what the emulator must say of it.
const KERNELS: &[(&str, &str)] = &[
    (
        "s[t] = t; __syncthreads(); out[t] = __shfl_xor_sync(~0u, s[t ^ 32], 1);",
        "[33.0, 32.0, 35.0",
    ),
    (
        "s[t] = t; __syncwarp(); out[t] = s[t ^ 1] + __popc(__ballot_sync(~0u, t % 4));",
        "[25.0, 24.0",
    ),
    ("out[t] = s[t];", "[NaN, NaN"),
    ("out[t] = ((float*)ptx::dynamic_shared())[t];", "[NaN, NaN"),
    ("if (t) out[t] = 1;", "[NaN, 1.0"),
    ("out[t + 1] = 0;", "thread 63: out of bounds: it writes 4 bytes"),
    ("out[t] = out[t - 1];", "thread 0: out of bounds: it reads 4 bytes"),
    ("s[t + 1] = 0;", "out of bounds"),
    ("ptx::dynamic_shared()[t + 193] = 0;", "out of bounds"),
    ("if (t == 1) *(float4*)(out + t) = make_float4(0, 0, 0, 0);", "misaligned"),
    ("s[t] = t; out[t] = s[t ^ 1];", "race"),
    ("s[t] = t; __syncwarp(); out[t] = s[t ^ 32];", "race"),
    ("s[t] = t; __syncthreads(); out[t] = s[0]; s[t] = 0;", "race"),
    ("if (t % 2) __syncwarp(); __syncthreads();", "deadlock"),
    (
        "out[t] = t; __syncthreads(); COPY; ptx::wait_copies<0>(); __syncthreads(); out[t] = s[t];",
        "[0.0, 1.0, 0.0, 0.0, 4.0",
    ),
    (
        "out[t] = t; __syncthreads(); COPY; ptx::wait_copies<1>(); __syncthreads(); out[t] = s[t];",
        "[NaN, NaN",
    ),
    (
        "out[t] = ptx::f16_to_float(ptx::pack_f16(t ? t * 40000.f : 1.5e-7f, 0));",
        "[1.7881393e-7, 40000.0, inf",
    ),
];

static MODEL: LazyLock<(Schema, Program)> = LazyLock::new(|| {
    let out = TensorSpec {
        name: "out".into(),
        dtype: DType::F32,
        shape: vec![i64::from(THREADS).into()],
    };
    let routine = |steps| Routine {
        steps,
        repeats: vec![],
        arena_bytes: Expr::ZERO,
        reads: vec![],
        writes: vec![],
        cliffs: vec![],
    };
    let mut source = "struct Args { float* out; };\n\
        #define COPY if (t % 4 == 0) ptx::copy_async(s + t, out + t, 8); ptx::commit_copies()\n"
        .to_owned();
    let mut schema = Schema::default();
    let mut plan = Plan {
        derived: vec![],
        sources: vec![],
        tables: vec![],
        inits: vec![],
        refresh: routine(vec![]),
        entries: vec![],
        joint: vec![],
        classes: vec![],
    };
    for (number, (body, _)) in KERNELS.iter().enumerate() {
        let name = format!("kernel{number}");
        source += &format!(
            "extern \"C\" __global__ void {name}(const __grid_constant__ Args args) {{\n\
             __shared__ __align__(16) float s[64]; int t = threadIdx.x; float* out = args.out;\n{body}\n}}\n"
        );
        plan.entries.push(routine(vec![Launch {
            exchange: Default::default(),
            unit: 0,
            function: name.clone(),
            blocks: Expr::ONE,
            threads: THREADS,
            shared_bytes: 4 * THREADS,
            cluster: 1,
            dependent: false,
            arguments: vec![Argument::Pointer(Location::Output(0))],
            cost: Cost::NONE,
        }]));
        schema.entries.push(Signature { name, outputs: vec![out.clone()], ..Signature::default() });
    }
    let json = serde_json::to_string(&schema).unwrap().leak();
    (schema, Program { schema: json, portable: cuda_code(&plan, vec![source]), ..Program::EMPTY })
});

#[test]
#[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
fn planted_faults_are_found() {
    let (schema, program) = &*MODEL;
    for (entry, (body, wanted)) in KERNELS.iter().enumerate() {
        let outcome =
            match Backend::Emulated.build(Recorded::builder(program)).call(schema, entry, &[]) {
                Ok(results) => format!("{:?}", results[0].elements),
                Err(error) => error.to_string(),
            };
        assert!(outcome.contains(wanted), "`{body}` gave: {outcome}");
    }
}
