//! A shader in the making.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;

use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::{Block, Term, Text, Type};
use tensorweld_ir::plan::{FaultUse, Feature, Shader};
use tensorweld_ir::{Atom, Expr, Var};

use crate::library::{COMMON, SUBGROUPS, WORKGROUP, link};
use crate::memory::{self, Slot};
use crate::print::{Printer, type_name};

/// Where the value of an i32 in a shader's uniform buffer comes from.
#[derive(Clone, Copy)]
pub enum Argument {
    Size(Expr),
    /// The low or the high word of one.
    Immediate(usize, u32),
    /// Where a binding starts in the arena, in bytes.
    Start(usize),
    /// Which of the shader's passes this is.
    Pass,
}

/// How a shader is dispatched.
pub struct Piece {
    pub groups: Expr,
    pub passes: i64,
    /// For each storage buffer, a binding that lies in it.
    pub bound: Vec<usize>,
    pub arguments: Vec<Argument>,
    pub wide: Vec<Expr>,
}

/// It must come to have a function `run(group: i32)`.
pub struct Draft<'k> {
    pub kernel: &'k Kernel,
    pub threads: i64,
    pub groups: Expr,
    pub passes: i64,
    /// Its tiles may be f16s.
    pub is_f16: bool,
    /// The hand-written files that it uses.
    pub files: Vec<&'static str>,
    text: RefCell<String>,
    printer: RefCell<Printer>,
    /// What each [`Var::Probe`] stands for.
    variables: RefCell<Vec<Term>>,
    names: Cell<usize>,
    wide: RefCell<BTreeSet<Expr>>,
}

/// A function's i32 parameter, or the `thread` that every function can read.
pub fn given(name: &str) -> Term {
    Term::given(name, Type::Index)
}

/// Whether 32 bits may not hold it, with room for a tile's overshoot.
pub fn is_wide(e: Expr) -> bool {
    let (low, high) = e.range();
    Kernel::is_wide(high.max(low.saturating_neg()))
}

impl<'k> Draft<'k> {
    pub fn new(kernel: &'k Kernel, threads: i64, groups: Expr) -> Draft<'k> {
        let draft = Draft {
            kernel,
            threads,
            groups,
            passes: 1,
            is_f16: false,
            files: Vec::new(),
            text: RefCell::default(),
            printer: RefCell::default(),
            variables: RefCell::default(),
            names: Cell::new(0),
            wide: RefCell::default(),
        };
        draft.constant("THREADS", threads);
        draft.needs_32_bits(groups);
        draft
    }

    /// A draft with a thread for each of `count` items, and the start of its `run` with the item's number.
    pub fn for_each(kernel: &'k Kernel, count: Expr) -> (Draft<'k>, Block, Term) {
        const THREADS: i64 = 128;
        let mut run = Block::default();
        let number = run.define("number", given("group") * THREADS + given("thread"));
        run.return_unless(number.clone().lt(count));
        (Draft::sharing(kernel, THREADS, count, THREADS), run, number)
    }

    /// A draft whose workgroups each take so many of `count` items.
    pub fn sharing(kernel: &'k Kernel, threads: i64, count: Expr, each: i64) -> Draft<'k> {
        let draft = Draft::new(kernel, threads, count.div_ceil(each));
        draft.needs_32_bits(count);
        draft
    }

    pub fn declare(&self, declaration: impl Display) {
        *self.text.borrow_mut() += &format!("{declaration}\n\n");
    }

    pub fn constant(&self, name: &str, value: impl Display) {
        self.declare(format_args!("const {name} = {value};"));
    }

    pub fn function(&self, signature: impl Display, body: &Block, result: Option<Term>) {
        let (mut text, mut printer) = (Text::new(2, 0), self.printer.borrow_mut());
        let returns = result.as_ref().map(|own| format!(" -> {}", type_name(own.ty)));
        text.braces(format_args!("fn {signature}{}", returns.unwrap_or_default()), |text| {
            printer.block(text, body);
            result.iter().for_each(|own| text.line(format_args!("return {};", printer.term(own))));
        });
        self.declare(text.finish().trim_end());
    }

    /// A function that only gives a term.
    pub fn formula(&self, signature: impl Display, result: Term) {
        self.function(signature, &Block::default(), Some(result));
    }

    /// Declares `name(i, x)`, which stores `x` at `i` of a dense binding, if there is one.
    pub fn putter(&self, name: &str, binding: Option<usize>, ty: Type) {
        let body = Block::of(|body| {
            if let Some(binding) = binding {
                let x =
                    Term::given("x", ty).cast(Type::holding(self.kernel.bindings[binding].dtype));
                body.call(format!("store{binding}"), [given("i"), x]);
            }
        });
        self.function(format_args!("{name}(i: i32, x: {})", type_name(ty)), &body, None);
    }

    /// A function that gives a run-time size.
    pub fn size(&self, name: &str, size: Expr) {
        self.needs_32_bits(size);
        self.formula(format_args!("{name}()"), size.into());
    }

    pub fn run(self, body: &Block) -> Draft<'k> {
        self.function("run(group: i32)", body, None);
        self
    }

    /// Has `run` be one of a hand-written file's functions.
    pub fn running(mut self, files: &[&'static str], function: &str) -> Draft<'k> {
        self.files.extend(files);
        self.run(&Block::of(|run| run.call(function, [given("group")])))
    }

    /// Names a value with a name that nothing else has.
    pub fn define(&self, block: &mut Block, stem: &str, value: Term) -> Term {
        block.define(self.fresh(stem), value)
    }

    pub fn fresh(&self, stem: &str) -> String {
        format!("{stem}_{}", self.names.replace(self.names.get() + 1))
    }

    /// Lets index expressions use a term that lies in `0..extent`.
    pub fn variable(&self, term: Term, extent: Expr) -> Expr {
        let mut variables = self.variables.borrow_mut();
        variables.push(term);
        self.needs_32_bits(extent);
        Expr::var(Var::Probe(variables.len() as u32 - 1), extent)
    }

    /// The same for a term that is computed here, once.
    pub fn coordinate(&self, block: &mut Block, stem: &str, term: Term, extent: Expr) -> Expr {
        self.variable(self.define(block, stem, term), extent)
    }

    pub fn parameter(&self, name: &str, extent: Expr) -> Expr {
        self.variable(given(name), extent)
    }

    /// It is computed modulo 2^32, which only the operands of its divisions and minimums would notice.
    pub fn index(&self, e: Expr) -> Term {
        self.watch_operands(e);
        Term::index(e, &|var| match var {
            Var::Probe(number) => self.variables.borrow()[number as usize].clone(),
            _ => unreachable!("{var:?} has no place"),
        })
    }

    fn watch_operands(&self, e: Expr) {
        for atom in e.terms().into_iter().flat_map(|term| term.atoms) {
            if let Atom::Div(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) = atom {
                for operand in [a, b] {
                    self.needs_32_bits(operand);
                    self.watch_operands(operand);
                }
            }
        }
    }

    /// Has the runtime refuse a call at whose sizes the expression can leave an i32.
    pub fn needs_32_bits(&self, e: Expr) {
        if is_wide(e) {
            self.wide.borrow_mut().insert(magnitude(e));
        }
    }

    pub fn finish(self, slots: &[Slot]) -> (Shader, Piece) {
        let (own, mut printer) = (self.text.take(), self.printer.take());
        let files = [&COMMON[..], &self.files, &[&own]].concat();
        let names = link([&files[..], &[WORKGROUP]].concat()).names;
        let memory = memory::declare(self.kernel, slots, &names, &mut printer);
        let has = |name| names.contains(name);
        let (fault, word) = match (has("raise_fault"), has("is_sound")) {
            (true, _) => (FaultUse::Raises, "<storage, read_write> fault: array<atomic<u32>, 4>"),
            (_, true) => (FaultUse::Reads, "<uniform> fault: vec4u"),
            _ => (FaultUse::None, ""),
        };
        printer.argument("groups".into(), Argument::Size(self.groups));
        printer.argument("zero".into(), Argument::Size(Expr::ZERO));
        if has("pass_number") {
            printer.argument("pass_number".into(), Argument::Pass);
        }
        let fields = printer.arguments.keys().map(|name| format!("  {name}: i32,\n"));
        let mut heading = format!("struct Arguments {{\n{}}}\n", fields.collect::<String>());
        heading += "@group(0) @binding(0) var<uniform> arguments: Arguments;\n";
        if fault != FaultUse::None {
            heading += &format!("@group(0) @binding(1) var{word};\n");
        }
        let version = |meeting: &str, staged: &str| {
            let staged = format!("alias Staged = {staged};");
            let linked = link([&files[..], &[meeting, &staged, &memory.text]].concat());
            format!("{heading}{}", linked.text)
        };
        let better = if has("partner") || has("partners") {
            Some((Feature::Subgroups, version(SUBGROUPS, "vec4f")))
        } else {
            let source = || format!("enable f16;\n{}", version(WORKGROUP, "vec4h"));
            self.is_f16.then(|| (Feature::F16, source()))
        };
        let source = version(WORKGROUP, "vec4f");
        let piece = Piece {
            groups: self.groups,
            passes: self.passes,
            bound: memory.bound,
            arguments: printer.arguments.values().copied().collect(),
            wide: self.wide.take().into_iter().collect(),
        };
        let arguments = piece.arguments.len();
        (Shader { source, better, arguments, fault, writes: memory.writes }, piece)
    }
}

/// A bound on the expression's size, in terms of run-time sizes.
fn magnitude(e: Expr) -> Expr {
    if !e.has_vars() {
        return e;
    }
    let factor = |&atom: &Atom| match atom {
        Atom::Var(_, extent) | Atom::Mod(_, extent) => magnitude(extent),
        Atom::Div(a, b) if !b.has_vars() => magnitude(a) / b,
        Atom::Div(a, _) => magnitude(a),
        Atom::Min(a, b) => magnitude(a).greatest(magnitude(b)),
        Atom::Size { name, max, shared } => Expr::size_sharing(name, max, shared),
    };
    e.terms().iter().fold(Expr::ZERO, |sum, term| {
        let factors = Vec::from_iter(term.atoms.iter().map(factor));
        sum + Expr::product(&factors) * term.coefficient.saturating_abs()
    })
}
