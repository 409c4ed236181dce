//! The wgmma wrappers that `hopper.cuh` declares. Their operand lists grow with the tile's width.

use std::collections::BTreeMap;

use tensorweld_ir::DType;

use crate::print::stored_type;

/// The wrappers for these element types and widths; the flag asks for `a` in registers.
pub fn wrappers(products: impl Iterator<Item = (DType, i64, bool)>) -> String {
    let mut structs: BTreeMap<(DType, i64), BTreeMap<bool, String>> = BTreeMap::new();
    for (dtype, width, held) in products {
        structs.entry((dtype, width)).or_default().insert(held, function(dtype, width, held));
    }
    let define = |((dtype, width), functions): ((DType, i64), BTreeMap<bool, String>)| {
        let functions: String = functions.into_values().collect();
        format!(
            "template <> struct ptx::Wgmma<{}, {width}> {{\n{functions}}};\n",
            stored_type(dtype)
        )
    };
    structs.into_iter().map(define).collect()
}

fn function(dtype: DType, width: i64, held: bool) -> String {
    let (element, depth) = if dtype == DType::F32 { ("tf32", 8) } else { (stored_type(dtype), 16) };
    let count = width / 2;
    let list =
        |range: std::ops::Range<i64>| range.map(|i| format!("%{i}")).collect::<Vec<_>>().join(", ");
    let sums: Vec<String> =
        (0..count).map(|i| format!("\"+f\"(sums[{}][{}])", i / 4, i % 4)).collect();
    let (flags, parameter, a_operand, a_inputs, b) = if held {
        let inputs = "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])";
        (
            &["B"][..],
            "const unsigned (&a)[4]",
            format!("{{{}}}", list(count..count + 4)),
            inputs,
            count + 4,
        )
    } else {
        (&["A", "B"][..], "u64 a", list(count..count + 1), "\"l\"(a)", count + 1)
    };
    let each =
        |form: &dyn Fn(&&str) -> String| flags.iter().map(form).collect::<Vec<_>>().join(", ");
    format!(
        "  template <{template}>
  static TW_INLINE void add(float (&sums)[{groups}][4], {parameter}, u64 b, bool keep) {{
    asm volatile(\"{{ .reg .pred keep; setp.ne.b32 keep, %{keep}, 0; \"
        \"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{element}.{element} \"
        \"{{{outputs}}}, {a_operand}, %{b}, keep, 1, 1{transposes}; }}\"
        : {sums}
        : {a_inputs}, \"l\"(b), \"r\"((int)keep), {constants});
  }}
",
        template = each(&|side| format!("bool {side}_K_MAJOR")),
        constants = each(&|side| format!("\"n\"({side}_K_MAJOR ? 0 : 1)")),
        groups = count / 4,
        keep = b + 1,
        outputs = list(0..count),
        // tf32 operands cannot be transposed.
        transposes = if dtype == DType::F32 {
            String::new()
        } else {
            format!(", {}", list(b + 2..b + 2 + flags.len() as i64))
        },
        sums = sums.join(", "),
    )
}
