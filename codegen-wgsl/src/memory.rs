//! The functions through which a shader reaches its bindings, such as `load3` and `put_quad0`.
//!
//! A storage buffer is a whole allocation, since WebGPU gives a shader few of them, and lets none be both
//! read-only and writable. It holds 32-bit words, and its type is the widest that the shader's stores allow:
//! quads of four words, single words, or atomic ones if threads share a word of narrower elements.

use std::collections::BTreeSet;

use tensorweld_ir::DType;
use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::{Term, Type};

use crate::draft::Argument;
use crate::print::{Printer, type_name};

pub const WORD: Type = Type::Value(DType::I32);
pub const QUAD: Type = Type::Vector(DType::I32, 4);

/// The allocation that a binding lies in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot {
    pub number: usize,
    pub is_arena: bool,
}

#[derive(Default)]
pub struct Declared {
    pub text: String,
    /// For each storage buffer, a binding that lies in it, and whether it is written.
    pub bound: Vec<usize>,
    pub writes: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grain {
    ReadOnly,
    Quads,
    Words,
    Atomic,
}

const FUNCTIONS: [&str; 11] = [
    "load_if", "word_if", "quad_if", "load", "store", "count_in", "raise_in", "quad", "word",
    "put_quad", "put_word",
];

/// Calls the function that reads an element, a word or a quad, which is zeros where the guard fails.
pub fn read(what: &str, binding: usize, at: Term, guard: Term, ty: Type) -> Term {
    match guard.is_always_true() {
        true => Term::call(format!("{what}{binding}"), [at], ty),
        false => Term::call(format!("{what}_if{binding}"), [at, guard], ty),
    }
}

pub fn load(kernel: &Kernel, binding: usize, at: Term) -> Term {
    read("load", binding, at, Term::all([]), Type::holding(kernel.bindings[binding].dtype))
}

/// The storage buffers and the functions for them, for a shader that has these `names`.
pub fn declare(
    kernel: &Kernel,
    slots: &[Slot],
    names: &BTreeSet<&str>,
    printer: &mut Printer,
) -> Declared {
    let is_named = |function: &str, binding| names.contains(&*format!("{function}{binding}"));
    let grain = |binding: usize| {
        let (is_narrow, has) =
            (kernel.bindings[binding].dtype.size() < 4, |function| is_named(function, binding));
        if has("count_in") || has("raise_in") || (has("store") && is_narrow) {
            Grain::Atomic
        } else if has("store") || has("put_word") {
            Grain::Words
        } else if has("put_quad") {
            Grain::Quads
        } else {
            Grain::ReadOnly
        }
    };
    let is_used = |&binding: &usize| FUNCTIONS.iter().any(|function| is_named(function, binding));
    let used = Vec::from_iter((0..slots.len()).filter(is_used));
    let mut declared = Declared::default();
    for slot in BTreeSet::from_iter(used.iter().map(|&binding| slots[binding].number)) {
        let bindings = Vec::from_iter(used.iter().copied().filter(|&b| slots[b].number == slot));
        let grain = bindings.iter().map(|&binding| grain(binding)).max().unwrap_or(Grain::ReadOnly);
        let place = declared.bound.len();
        declared.text += &buffer(place, grain);
        declared.bound.push(bindings[0]);
        declared.writes.push(grain != Grain::ReadOnly);
        for binding in bindings {
            let start = slots[binding].is_arena.then(|| {
                printer.argument(format!("start{binding}"), Argument::Start(binding)).to_string()
            });
            let dtype = kernel.bindings[binding].dtype;
            declared.text += &functions(binding, dtype, place, start.as_deref().unwrap_or("0i"));
        }
    }
    declared
}

/// Storage buffer `p`, and the functions for its words and quads.
fn buffer(p: usize, grain: Grain) -> String {
    let (access, element) = match grain {
        Grain::ReadOnly => ("read", "vec4i"),
        Grain::Quads => ("read_write", "vec4i"),
        Grain::Words => ("read_write", "i32"),
        Grain::Atomic => ("read_write", "atomic<i32>"),
    };
    let (word, put_word) = match grain {
        Grain::Atomic => {
            (format!("atomicLoad(&buffer{p}[i])"), format!("atomicStore(&buffer{p}[i], x);"))
        }
        Grain::Words => (format!("buffer{p}[i]"), format!("buffer{p}[i] = x;")),
        _ => (format!("buffer{p}[i >> 2u][i & 3]"), String::new()),
    };
    let (quad, put_quad) = match grain {
        Grain::ReadOnly | Grain::Quads => (format!("buffer{p}[i]"), format!("buffer{p}[i] = x;")),
        _ => (
            format!(
                "vec4i({})",
                [0, 1, 2, 3].map(|w| format!("word_of{p}(4 * i + {w})")).join(", ")
            ),
            [0, 1, 2, 3].map(|w| format!("set_word{p}(4 * i + {w}, x[{w}]);")).join(" "),
        ),
    };
    [
        format!(
            "@group(0) @binding({}) var<storage, {access}> buffer{p}: array<{element}>;",
            p + 2
        ),
        format!("fn word_of{p}(i: i32) -> i32 {{ return {word}; }}"),
        format!("fn quad_of{p}(i: i32) -> vec4i {{ return {quad}; }}"),
        format!("fn set_word{p}(i: i32, x: i32) {{ {put_word} }}"),
        format!("fn set_quad{p}(i: i32, x: vec4i) {{ {put_quad} }}\n\n"),
    ]
    .join("\n\n")
}

/// [`FUNCTIONS`] for binding `n`, which begins `start` bytes into buffer `p`. That is a multiple of 16, but for
/// a binding of which one element is stored.
fn functions(n: usize, dtype: DType, p: usize, start: &str) -> String {
    let (ty, size) = (type_name(Type::holding(dtype)), dtype.size());
    let [element, word, quad] =
        [size, 4, 16].map(|bytes| format!("({start} >> {}u) + i", bytes.ilog2()));
    // Where the guard fails, the buffer's first is read. Without a branch, loads overlap.
    let reader = |name: &str, ty: &str, function: &str, at: &str| {
        format!(
            "fn {name}{n}(i: i32) -> {ty} {{ return {function}({at}); }}\n\n\
             fn {name}_if{n}(i: i32, holds: bool) -> {ty} {{ \
             return select({ty}(), {function}(select(0, {at}, holds)), holds); }}"
        )
    };
    let per_word = (4 / size).max(1);
    let (whole, part) = (format!("e >> {}u", per_word.ilog2()), format!("e & {}", per_word - 1));
    let (load, store) = match size {
        8 => (
            format!("long_of(word_of{p}(2 * e), word_of{p}(2 * e + 1))"),
            format!("set_word{p}(2 * e, i32(x.x)); set_word{p}(2 * e + 1, i32(x.y));"),
        ),
        4 => (
            format!("unpack_{dtype}(word_of{p}(e), 0)"),
            format!("set_word{p}(e, pack_{dtype}(x, 0));"),
        ),
        _ => (
            format!("unpack_{dtype}(word_of{p}({whole}), {part})"),
            // In one step, so that of two stores to one element either stays whole.
            format!(
                "let word = &buffer{p}[{whole}]; let mask = {}i << u32({} * ({part})); \
                 var old = atomicLoad(word); loop {{ \
                 let tried = atomicCompareExchangeWeak(word, old, (old & ~mask) | pack_{dtype}(x, {part})); \
                 if tried.exchanged {{ break; }} old = tried.old_value; }}",
                (1 << (8 * size)) - 1,
                8 * size
            ),
        ),
    };
    [
        format!("fn element_of{n}(e: i32) -> {ty} {{ return {load}; }}"),
        reader("load", ty, &format!("element_of{n}"), &element),
        reader("word", "i32", &format!("word_of{p}"), &word),
        reader("quad", "vec4i", &format!("quad_of{p}"), &quad),
        format!("fn store{n}(i: i32, x: {ty}) {{ let e = {element}; {store} }}"),
        format!("fn put_word{n}(i: i32, x: i32) {{ set_word{p}({word}, x); }}"),
        format!("fn put_quad{n}(i: i32, x: vec4i) {{ set_quad{p}({quad}, x); }}"),
        format!("fn count_in{n}(i: i32, x: i32) {{ atomicAdd(&buffer{p}[{word}], x); }}"),
        format!("fn raise_in{n}(i: i32, x: i32) {{ atomicMax(&buffer{p}[{word}], x); }}\n\n"),
    ]
    .join("\n\n")
}
