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
    pub buffers: String,
    pub functions: String,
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
        let (place, (access, element)) = (
            declared.bound.len(),
            match grain {
                Grain::ReadOnly => ("read", "vec4i"),
                Grain::Quads => ("read_write", "vec4i"),
                Grain::Words => ("read_write", "i32"),
                Grain::Atomic => ("read_write", "atomic<i32>"),
            },
        );
        declared.buffers += &format!(
            "@group(0) @binding({}) var<storage, {access}> buffer{place}: array<{element}>;\n",
            place + 2
        );
        declared.bound.push(bindings[0]);
        declared.writes.push(grain != Grain::ReadOnly);
        for binding in bindings {
            let start = match slots[binding].is_arena {
                true => printer
                    .argument(format!("start{binding}"), Argument::Start(binding))
                    .to_string(),
                false => "0".to_owned(),
            };
            let dtype = kernel.bindings[binding].dtype;
            let own =
                Binding { number: binding, dtype, grain, buffer: format!("buffer{place}"), start };
            declared.functions.extend(FUNCTIONS.map(|name| own.function(name)));
        }
    }
    declared
}

struct Binding {
    number: usize,
    dtype: DType,
    grain: Grain,
    buffer: String,
    /// In quads.
    start: String,
}

impl Binding {
    /// The function `name` of the element, word or quad `i`.
    fn function(&self, name: &str) -> String {
        let Binding { number: n, dtype, buffer, start, .. } = self;
        let (ty, per_word) = (type_name(Type::holding(*dtype)), 4 / dtype.size());
        let (word, is_atomic) = (format!("{buffer}[4 * {start} + i]"), self.grain == Grain::Atomic);
        let has_quads = self.grain <= Grain::Quads;
        let (whole, part) =
            (format!("i >> {}u", per_word / 2), format!("i & {}", per_word.max(1) - 1));
        let four = |each: &dyn Fn(usize) -> String| [0, 1, 2, 3].map(each);
        let gives = |ty: &str, value: String| format!(") -> {ty} {{ return {value}; }}");
        let takes = |ty: &str, body: String| format!(", x: {ty}) {{ {body} }}");
        let guarded = |what: &str, ty: &str| {
            format!(
                ", holds: bool) -> {ty} {{ if holds {{ return {what}{n}(i); }} return {ty}(); }}"
            )
        };
        let rest = match name {
            "load_if" => guarded("load", ty),
            "word_if" => guarded("word", "i32"),
            "quad_if" => guarded("quad", "vec4i"),
            "load" if per_word == 0 => {
                gives(ty, format!("long_of(word{n}(2 * i), word{n}(2 * i + 1))"))
            }
            "load" => gives(ty, format!("unpack_{dtype}(word{n}({whole}), {part})")),
            "store" if per_word == 0 => takes(
                ty,
                format!("put_word{n}(2 * i, i32(x.x)); put_word{n}(2 * i + 1, i32(x.y));"),
            ),
            "store" if per_word == 1 => takes(ty, format!("put_word{n}(i, pack_{dtype}(x, 0));")),
            "store" => {
                let word = format!("&{buffer}[4 * {start} + ({whole})]");
                let mask = format!(
                    "({}i << u32({} * ({part})))",
                    (1 << (32 / per_word)) - 1,
                    32 / per_word
                );
                takes(
                    ty,
                    format!(
                        "atomicAnd({word}, ~{mask}); atomicOr({word}, pack_{dtype}(x, {part}));"
                    ),
                )
            }
            "count_in" => takes("i32", format!("atomicAdd(&{word}, x);")),
            "raise_in" => takes("i32", format!("atomicMax(&{word}, x);")),
            "quad" if has_quads => gives("vec4i", format!("{buffer}[{start} + i]")),
            "quad" => gives(
                "vec4i",
                format!("vec4i({})", four(&|w| format!("word{n}(4 * i + {w})")).join(", ")),
            ),
            "word" if has_quads => gives("i32", format!("{buffer}[{start} + (i >> 2u)][i & 3]")),
            "word" => gives("i32", if is_atomic { format!("atomicLoad(&{word})") } else { word }),
            "put_quad" if has_quads => takes("vec4i", format!("{buffer}[{start} + i] = x;")),
            "put_quad" => {
                takes("vec4i", four(&|w| format!("put_word{n}(4 * i + {w}, x[{w}]);")).join(" "))
            }
            _ if is_atomic => takes("i32", format!("atomicStore(&{word}, x);")),
            _ => takes("i32", format!("{word} = x;")),
        };
        format!("fn {name}{n}(i: i32{rest}\n\n")
    }
}
