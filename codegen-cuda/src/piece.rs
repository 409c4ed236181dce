//! A piece: one kernel description as a C++ struct with a `run(block)` function.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use tensorweld_ir::kernel::{Access, Kernel, Scalar};
use tensorweld_ir::loops::{Block, Place, Term, Text, Type};
use tensorweld_ir::plan::{Argument, Call, Location, TensorMap};
use tensorweld_ir::verify::verify;
use tensorweld_ir::{DType, Expr};

use crate::print::{Printer, size_field, stored_type};
use crate::table::Choice;

/// The threads of a block, unless its skeleton needs another number.
pub const THREADS: i64 = 256;

/// The skeleton files that a piece needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    Light,
    Matmul,
    Quantised,
    HopperMatmul,
    Attention,
    HopperAttention,
    Chunked,
    HopperChunked,
    /// A model's own kernel, which needs none.
    Foreign,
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
    /// Its `run` takes a function `begin`, and before calling that touches only invariant state.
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

pub enum Field {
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
    /// The struct's members, without its name and braces; or a foreign kernel's whole unit.
    pub members: String,
    pub geometry: Geometry,
    /// The wgmma shapes that it uses: element type, width, and whether `a` is in registers.
    pub products: Vec<(DType, i64, bool)>,
    pub choice: Option<Choice>,
    /// For a persistent piece, its tiles and the cycles that each takes.
    pub work: Option<(i64, f64)>,
    /// Its blocks are persistent, and draw their work from the counter after the fault word. There is
    /// one of those, so it has its launch to itself and never runs beside an earlier one.
    pub draws_tickets: bool,
    pub fields: Vec<Field>,
}

impl Piece {
    pub fn new(
        kernel: &Kernel,
        family: Family,
        members: String,
        geometry: Geometry,
        fields: Vec<Field>,
    ) -> Piece {
        Piece {
            name: kernel.name.clone(),
            family,
            members,
            geometry,
            products: Vec::new(),
            choice: None,
            work: None,
            draws_tickets: false,
            fields,
        }
    }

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
pub struct Members<'k> {
    kernel: &'k Kernel,
    text: Text,
    printer: Printer,
    maps: Vec<(String, Field)>,
    pub draws_tickets: bool,
}

impl<'k> Members<'k> {
    pub fn new(kernel: &'k Kernel) -> Members<'k> {
        let printer = Printer { sizes: BTreeMap::new(), is_wide: kernel.wide };
        Members { kernel, text: Text::new(2, 1), printer, maps: Vec::new(), draws_tickets: false }
    }

    pub fn alias(&mut self, name: &str, ty: impl Display) {
        self.text.line(format_args!("using {name} = {ty};"));
    }

    /// Members that specialise a skeleton.
    pub fn constants(&mut self, constants: &[(&str, i64)]) {
        let each: Vec<String> = constants.iter().map(|(name, n)| format!("{name} = {n}")).collect();
        self.text.line(format_args!("static constexpr int {};", each.join(", ")));
    }

    pub fn float_constant(&mut self, name: &str, value: Term) {
        self.text
            .line(format_args!("static constexpr float {name} = {};", self.printer.term(&value)));
    }

    /// Makes the next member a template.
    pub fn template(&mut self, parameters: &str) -> &mut Self {
        self.text.line(format_args!("template <{parameters}>"));
        self
    }

    /// A member function that returns `value`.
    pub fn function(&mut self, signature: impl Display, value: impl Into<Term>) {
        let value = self.printer.term(&value.into());
        self.text.line(format_args!("TW_INLINE {signature} const {{ return {value}; }}"));
    }

    /// A member function that returns nothing. `parameters` are the variables that it is given.
    pub fn procedure(&mut self, signature: impl Display, parameters: &[Place], body: &Block) {
        verify(&self.kernel.name, || body.verify(parameters), self.kernel);
        self.text.braces(format_args!("TW_INLINE void {signature} const"), |text| {
            self.printer.block(text, body)
        });
    }

    /// A struct of the variables that `fields` declares.
    pub fn record(&mut self, name: &str, fields: &Block) {
        self.text.braces_then(format_args!("struct {name}"), ";", |text| {
            self.printer.block(text, fields)
        });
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

    pub fn finish(mut self, family: Family, geometry: Geometry) -> Piece {
        self.constants(&[("STARTS_EARLY", geometry.starts_early.into())]);
        let is_persistent = family == Family::HopperMatmul;
        self.function(
            "int blocks()",
            if is_persistent { Term::given("share", Type::Index) } else { geometry.blocks.into() },
        );
        // The runtime pads before a map but not after a piece, so a launch's pieces all have one or none.
        debug_assert!(!is_persistent || !self.maps.is_empty(), "a persistent product has no map");
        let (kernel, draws_tickets) = (self.kernel, self.draws_tickets);
        let mut fields = Vec::from_iter(
            self.maps.into_iter().map(|(name, map)| (format!("ptx::TensorMap {name}"), map)),
        );
        for (number, binding) in kernel.bindings.iter().enumerate() {
            let constant = if binding.access == Access::Read { "const " } else { "" };
            fields.push((
                format!("{constant}{}* b{number}", stored_type(binding.dtype)),
                Field::Buffer(number),
            ));
        }
        if kernel.writes_state() || kernel.is_check() || draws_tickets {
            fields.push(("u64* fault".into(), Field::Fault));
        }
        fields.push(("i64 is_reversed".into(), Field::Direction));
        fields.extend(is_persistent.then(|| ("i64 share".into(), Field::Share)));
        let modifiers = kernel.modifiers();
        let values = kernel.body.iter().chain(modifiers.iter().flat_map(|own| &own.1.body));
        let immediates = BTreeSet::from_iter(values.filter_map(|value| match value.op {
            Scalar::Immediate(number) => Some(number),
            _ => None,
        }));
        for number in immediates {
            fields.push((format!("i64 immediate{number}"), Field::Immediate(number)));
        }
        for (name, max) in self.printer.sizes {
            fields.push((format!("i64 {}", size_field(name)), Field::Size(Expr::size(name, max))));
        }
        let mut members = format!("  using Index = {};\n", if kernel.wide { "i64" } else { "int" });
        fields.iter().for_each(|(declaration, _)| members += &format!("  {declaration};\n"));
        let fields = fields.into_iter().map(|(_, field)| field).collect();
        Piece {
            draws_tickets,
            ..Piece::new(kernel, family, members + &self.text.finish(), geometry, fields)
        }
    }
}
