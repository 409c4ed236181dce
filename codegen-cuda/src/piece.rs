//! A piece: one kernel description as a C++ struct with a `run(block)` function.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;

use tensorweld_ir::kernel::{Access, Kernel, Store};
use tensorweld_ir::plan::{Argument, Call, Location, TensorMap};
use tensorweld_ir::{Atom, DType, Expr, Var};

use crate::Choice;
use crate::scalar::stored_type;

/// The threads of a block, unless its skeleton needs another number.
pub const THREADS: i64 = 256;

/// The skeleton files that a piece needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    Light,
    Matmul,
    HopperMatmul,
    Attention,
    HopperAttention,
}

/// How a piece is launched.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub blocks: Expr,
    pub threads: i64,
    pub shared_bytes: i64,
    pub cluster: i64,
    /// How many blocks the register allocator must leave room for on a multiprocessor.
    pub resident: i64,
    /// It may share a launch with other pieces.
    pub is_sociable: bool,
    /// Its `run` takes a function `begin`, and before calling that touches only steady state.
    pub starts_early: bool,
}

impl Geometry {
    pub fn light(blocks: Expr) -> Geometry {
        Geometry {
            blocks,
            threads: THREADS,
            shared_bytes: 0,
            cluster: 1,
            resident: 2,
            is_sociable: true,
            starts_early: false,
        }
    }
}

enum Field {
    /// Of this binding; its location is filled in for each call.
    Map(usize, TensorMap),
    Buffer(usize),
    Fault,
    Direction,
    Share,
    Immediate(usize),
    Size(Expr),
}

pub struct Piece {
    pub name: String,
    pub family: Family,
    /// The struct's members, without its name and braces.
    pub members: String,
    pub geometry: Geometry,
    /// The wgmma shapes that it uses: element type, width, and whether `a` is in registers.
    pub products: Vec<(DType, i64, bool)>,
    pub choice: Option<Choice>,
    /// For a persistent piece, its tiles and the cycles that each takes.
    pub work: Option<(i64, f64)>,
    fields: Vec<Field>,
}

impl Piece {
    /// With `is_reversed`, the piece goes through its rows last to first.
    pub fn arguments(&self, call: &Call, is_reversed: bool, blocks: Expr) -> Vec<Argument> {
        let argument = |field: &Field| match field {
            Field::Map(buffer, map) => {
                Argument::TensorMap(TensorMap { location: call.buffers[*buffer], ..map.clone() })
            }
            Field::Buffer(buffer) => Argument::Pointer(call.buffers[*buffer]),
            Field::Fault => Argument::Fault,
            Field::Share => Argument::Integer(blocks),
            Field::Direction => Argument::Integer(i64::from(is_reversed).into()),
            Field::Immediate(number) => Argument::Integer(call.immediates[*number].into()),
            Field::Size(size) => Argument::Integer(*size),
        };
        self.fields.iter().map(argument).collect()
    }

    pub fn argument_bytes(&self) -> usize {
        self.fields.iter().map(|field| if let Field::Map(..) = field { 128 + 64 } else { 8 }).sum()
    }
}

/// A piece's source in the making.
pub struct Writer<'k> {
    kernel: &'k Kernel,
    text: String,
    depth: usize,
    maps: Vec<(String, Field)>,
    sizes: RefCell<BTreeMap<&'static str, Expr>>,
}

impl<'k> Writer<'k> {
    pub fn new(kernel: &'k Kernel) -> Writer<'k> {
        Writer {
            kernel,
            text: String::new(),
            depth: 1,
            maps: Vec::new(),
            sizes: RefCell::default(),
        }
    }

    pub fn line(&mut self, line: impl Display) {
        self.text += &format!("{:indent$}{line}\n", "", indent = 2 * self.depth);
    }

    pub fn open(&mut self, head: impl Display) {
        self.line(format!("{head} {{").trim_start());
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.close_with("");
    }

    pub fn close_with(&mut self, ending: &str) {
        self.depth -= 1;
        self.line(format!("}}{ending}"));
    }

    /// Members that specialise a skeleton.
    pub fn constants(&mut self, constants: &[(&str, i64)]) {
        let each: Vec<String> = constants.iter().map(|(name, n)| format!("{name} = {n}")).collect();
        self.line(format!("static constexpr int {};", each.join(", ")));
    }

    /// A member function that returns `value`.
    pub fn function(&mut self, signature: impl Display, value: impl Display) {
        self.line(format!("TW_INLINE {signature} const {{ return {value}; }}"));
    }

    /// A member that describes a binding to the tensor memory accelerator. `map` needs no location.
    pub fn tensor_map(
        &mut self,
        name: impl Display,
        buffer: usize,
        map: impl Fn(Location) -> TensorMap,
    ) {
        self.maps.push((name.to_string(), Field::Map(buffer, map(Location::Arena(Expr::ZERO)))));
    }

    /// An expression over sizes, and perhaps the variable `batch`.
    pub fn size(&self, e: Expr) -> String {
        self.index(e, &|_| "batch".into())
    }

    /// An expression as a C operand of type `Index`.
    pub fn index(&self, e: Expr, variable: &dyn Fn(Var) -> String) -> String {
        let call = |function: &str, a: Expr, b: Expr| {
            format!("{function}<Index>({}, {})", self.index(a, variable), self.index(b, variable))
        };
        let text = e.render(&|atom| match atom {
            Atom::Size { name, max } => {
                self.sizes.borrow_mut().insert(name.0, Expr::size(name.0, max));
                format!("(Index){}", size_field(name.0))
            }
            Atom::Var(var, _) => variable(var),
            Atom::Div(a, b) if a.is_non_negative() => call("quotient", a, b),
            Atom::Mod(a, b) if a.is_non_negative() => call("remainder_of", a, b),
            Atom::Div(a, b) => call("floor_quotient", a, b),
            Atom::Mod(a, b) => call("floor_remainder", a, b),
            Atom::Min(a, b) => call("least", a, b),
        });
        if e.as_atom().is_some() || e.as_const().is_some_and(|n| n >= 0) {
            text
        } else {
            format!("({text})")
        }
    }

    pub fn finish(mut self, family: Family, geometry: Geometry) -> Piece {
        self.constants(&[("STARTS_EARLY", geometry.starts_early.into())]);
        let is_persistent = family == Family::HopperMatmul;
        self.function(
            "int blocks()",
            if is_persistent { "share".into() } else { self.size(geometry.blocks) },
        );
        let kernel = self.kernel;
        let mut fields = Vec::new();
        for (name, map) in self.maps {
            fields.push((format!("ptx::TensorMap {name}"), map));
        }
        for (number, binding) in kernel.bindings.iter().enumerate() {
            let constant = if binding.access == Access::Read { "const " } else { "" };
            let declaration = format!("{constant}{}* b{number}", stored_type(binding.dtype));
            fields.push((declaration, Field::Buffer(number)));
        }
        if writes_state(kernel) || matches!(kernel.stores[..], [Store::Check { .. }]) {
            fields.push(("u64* fault".into(), Field::Fault));
        }
        fields.push(("i64 is_reversed".into(), Field::Direction));
        fields.extend(is_persistent.then(|| ("i64 share".into(), Field::Share)));
        for value in &kernel.body {
            if let tensorweld_ir::kernel::Scalar::Immediate(number) = value.op {
                fields.push((format!("i64 immediate{number}"), Field::Immediate(number)));
            }
        }
        for (name, size) in self.sizes.into_inner() {
            fields.push((format!("i64 {}", size_field(name)), Field::Size(size)));
        }
        let mut members = format!("  using Index = {};\n", if kernel.wide { "i64" } else { "int" });
        fields.iter().for_each(|(declaration, _)| members += &format!("  {declaration};\n"));
        Piece {
            name: kernel.name.clone(),
            family,
            members: members + &self.text,
            geometry,
            products: Vec::new(),
            choice: None,
            work: None,
            fields: fields.into_iter().map(|(_, field)| field).collect(),
        }
    }
}

pub fn writes_state(kernel: &Kernel) -> bool {
    kernel.bindings.iter().any(|binding| binding.access == Access::WriteState)
}

/// A size's name may hold characters that C's may not.
fn size_field(name: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() { c.into() } else { format!("_{:x}_", u32::from(c)) }
    };
    format!("size_{}", name.chars().map(plain).collect::<String>())
}
