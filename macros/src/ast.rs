//! The subset of Rust that the evaluator runs.
//!
//! Unlike syn's trees these hold no compiler handles, so they are cheap to walk and can move to a
//! thread with a deep stack. Sugar is gone: macros, parentheses and shared borrows.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use tensorweld_ir::DType;

pub type Name = Arc<str>;

/// A token's index in [`crate::lower::Spans`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Loc(pub u32);

/// An index into [`Program::modules`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ModuleId(pub usize);

impl ModuleId {
    /// The module being compiled. All others are libraries.
    pub const ROOT: Self = Self(0);
}

pub struct Program {
    /// The name of the module being compiled.
    pub loc: Loc,
    pub modules: Vec<Module>,
    pub init: Option<Init>,
    pub entries: Vec<Entry>,
}

pub struct Init {
    pub function: Path,
    pub returns_tuple: bool,
    /// How the type of each group of state is spelt.
    pub type_names: Vec<String>,
    /// The values that its argument may have. `None` if its arguments have been refused.
    pub variants: Option<Vec<Path>>,
}

pub struct Entry {
    pub function: Path,
    pub training: bool,
    pub arguments: Vec<Argument>,
    pub returns_tuple: bool,
    pub parts: Vec<crate::syntax::Part>,
}

pub enum Argument {
    State(usize, Option<Name>),
    Input(Name, TensorType),
}

#[derive(Default)]
pub struct Module {
    pub items: HashMap<Name, Item>,
    /// The items that a glob import of this module sees.
    pub public: HashSet<Name>,
    pub imports: Vec<Import>,
    pub impls: Vec<Impl>,
}

pub struct Import {
    /// `None` for a glob.
    pub alias: Option<Name>,
    /// `None` for the prelude and the standard library.
    pub module: Option<ModuleId>,
    pub path: Vec<Name>,
    pub public: bool,
}

#[derive(Clone)]
pub enum Item {
    Function(Arc<Function>),
    Const(Arc<Const>),
    Adt(Arc<Adt>),
    Trait(Arc<Trait>),
    Alias(Arc<Alias>),
}

/// What surrounds a function or a constant: its module, and its `impl` or its trait.
pub struct Context {
    pub module: ModuleId,
    pub generics: Vec<Generic>,
    /// The type `Self`.
    pub this: Type,
}

/// A type parameter, with the bounds of its `where` clauses too.
pub struct Generic {
    pub name: Name,
    pub bounds: Vec<Bound>,
}

/// A trait with its arguments. Those of `Fn(A) -> B` are `A` and `B`, and that of
/// `Iterator<Item = A>` is `A`.
pub struct Bound {
    pub path: Path,
}

impl Bound {
    pub fn name(&self) -> &str {
        self.path.segments.last().map_or("", |name| name)
    }
}

pub struct Alias {
    pub module: ModuleId,
    pub generics: Vec<Generic>,
    pub ty: Type,
}

pub struct Function {
    pub name: Name,
    pub context: Arc<Context>,
    pub generics: Vec<Generic>,
    pub takes_self: bool,
    /// Whether the first parameter is `&mut self`.
    pub mutates_self: bool,
    pub code: Code,
}

/// What functions and closures have in common.
pub struct Code {
    pub parameters: Vec<(Pattern, Type)>,
    pub output: Type,
    pub body: Expr,
}

pub struct Const {
    pub name: Name,
    pub context: Arc<Context>,
    /// Whether it is declared inside a function.
    pub is_local: bool,
    pub ty: Type,
    pub value: Expr,
}

/// A struct or an enum. A struct has one variant, named like itself.
pub struct Adt {
    pub name: Name,
    pub module: ModuleId,
    pub generics: Vec<Generic>,
    pub variants: Vec<Variant>,
    /// The variant that `#[derive(Default)]` builds.
    pub default: Option<usize>,
}

pub struct Variant {
    pub name: Name,
    /// Positional fields are named by their index.
    pub fields: Vec<(Name, Type)>,
}

pub struct Trait {
    pub module: ModuleId,
    pub generics: Vec<Generic>,
    pub supertraits: Vec<Bound>,
    /// The methods and constants that have a default.
    pub defaults: HashMap<Name, Item>,
    /// The others, whose bodies are [`ExprKind::Invalid`].
    pub required: HashMap<Name, Item>,
}

impl Trait {
    pub fn item(&self, name: &str) -> Option<&Item> {
        self.defaults.get(name).or_else(|| self.required.get(name))
    }
}

pub struct Impl {
    pub context: Arc<Context>,
    /// Whether it is for a type parameter, as in `impl<T: Layer> Trait for T`.
    pub is_blanket: bool,
    pub implements: Option<Path>,
    pub items: HashMap<Name, Item>,
}

pub struct Path {
    pub segments: Vec<Name>,
    /// Each list of type arguments, with the number of segments before it.
    pub arguments: Vec<(usize, Vec<Type>)>,
    pub loc: Loc,
}

impl Path {
    pub fn of(name: Name, loc: Loc) -> Self {
        Self { segments: vec![name], arguments: Vec::new(), loc }
    }

    /// The type arguments that follow the first `length` segments.
    pub fn arguments_of(&self, length: usize) -> &[Type] {
        self.arguments.iter().find(|(own, _)| *own == length).map_or(&[], |(_, types)| types)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.segments.join("::"))
    }
}

/// As much of a declared type as bears on evaluation. Boxes are transparent.
pub enum Type {
    Int(IntType),
    Float,
    /// A `Vec` or a slice.
    List(Box<Type>),
    Array(Box<Type>),
    Option(Box<Type>),
    Tuple(Vec<Type>),
    Tensor(TensorType),
    Named(Path),
    Reference {
        to: Box<Type>,
        mutable: bool,
    },
    /// `impl Trait`, `dyn Trait` or a function pointer.
    Bounded {
        bounds: Vec<Bound>,
        is_dyn: bool,
    },
    /// `_`, or a type that is left out.
    Inferred,
    Unknown,
}

pub struct TensorType {
    pub dtype: DType,
    pub dims: Vec<Expr>,
    pub loc: Loc,
}

#[derive(Clone, Copy, PartialEq)]
pub struct IntType {
    pub name: &'static str,
    pub min: i128,
    pub max: i128,
}

impl IntType {
    pub const USIZE: Self = Self { name: "usize", min: 0, max: u64::MAX as i128 };
    pub const I64: Self = Self { name: "i64", min: i64::MIN as i128, max: i64::MAX as i128 };

    pub fn named(name: &str) -> Option<Self> {
        macro_rules! find {
            ($($ty:ident)*) => {
                match name {
                    $(stringify!($ty) => Some(Self {
                        name: stringify!($ty),
                        min: $ty::MIN as i128,
                        max: $ty::MAX as i128,
                    }),)*
                    _ => None,
                }
            };
        }
        find!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize)
    }

    /// Reduces `value` into range as `as` does.
    pub fn wrap(self, value: i128) -> i128 {
        value.wrapping_sub(self.min).rem_euclid(self.max - self.min + 1) + self.min
    }
}

pub struct Expr {
    pub kind: ExprKind,
    /// The token that stands for the expression: its operator, its method's name, its keyword.
    pub loc: Loc,
}

pub enum ExprKind {
    Int(i128, Option<IntType>),
    Float(f64),
    Bool(bool),
    Str(Name),
    Path(Path),
    Tuple(Vec<Expr>),
    List(Vec<Expr>),
    Repeat {
        value: Box<Expr>,
        count: Box<Expr>,
    },
    Struct {
        path: Path,
        fields: Vec<(Name, Expr)>,
        base: Option<Box<Expr>>,
    },
    Range {
        start: Option<Box<Expr>>,
        end: Option<Box<Expr>>,
        inclusive: bool,
    },
    Field(Box<Expr>, Name),
    Index(Box<Expr>, Box<Expr>),
    /// `*x` and also `&x`: nothing can change while it is shared, so a copy stands for the borrow.
    Deref(Box<Expr>),
    BorrowMut(Box<Expr>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Binary(Operator, Box<Expr>, Box<Expr>),
    And(Box<Expr>, Box<Expr>),
    Or(Box<Expr>, Box<Expr>),
    Assign {
        operator: Option<Operator>,
        target: Box<Expr>,
        value: Box<Expr>,
    },
    Cast(Box<Expr>, Type),
    Call(Box<Expr>, Vec<Expr>),
    Method {
        receiver: Box<Expr>,
        name: Name,
        arguments: Vec<Expr>,
        turbofish: Vec<Type>,
    },
    Closure {
        code: Arc<Code>,
        moves: bool,
        /// Every name in its body that may be a variable from outside.
        mentions: HashSet<Name>,
    },
    Block {
        label: Option<Name>,
        statements: Vec<Statement>,
        result: Option<Box<Expr>>,
    },
    /// The `let` of an `if let` or a `while let`.
    Matches(Box<Pattern>, Box<Expr>),
    If {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Option<Box<Expr>>,
    },
    Match(Box<Expr>, Vec<Arm>),
    Loop {
        label: Option<Name>,
        condition: Option<Box<Expr>>,
        body: Box<Expr>,
    },
    For {
        label: Option<Name>,
        pattern: Box<Pattern>,
        items: Box<Expr>,
        body: Box<Expr>,
    },
    Break(Option<Name>, Option<Box<Expr>>),
    Continue(Option<Name>),
    Return(Option<Box<Expr>>),
    Try(Box<Expr>),
    /// The concatenation of its parts, each shown with `Debug` if marked.
    Format(Vec<(Expr, bool)>),
    Panic(Box<Expr>),
    /// Writes a line to the build's output.
    Print(Box<Expr>),
    /// Syntax outside the subset, which has been reported.
    Invalid,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    BitAnd,
    BitOr,
    BitXor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Operator {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }

    /// The operator's symbol, and the trait method that overloads it.
    pub fn spelling(self) -> (&'static str, &'static str) {
        match self {
            Self::Add => ("+", "add"),
            Self::Sub => ("-", "sub"),
            Self::Mul => ("*", "mul"),
            Self::Div => ("/", "div"),
            Self::Rem => ("%", "rem"),
            Self::BitAnd => ("&", "bitand"),
            Self::BitOr => ("|", "bitor"),
            Self::BitXor => ("^", "bitxor"),
            Self::Shl => ("<<", "shl"),
            Self::Shr => (">>", "shr"),
            Self::Eq => ("==", "eq"),
            Self::Ne => ("!=", "ne"),
            Self::Lt => ("<", "lt"),
            Self::Le => ("<=", "le"),
            Self::Gt => (">", "gt"),
            Self::Ge => (">=", "ge"),
        }
    }
}

pub enum Statement {
    Let { pattern: Box<Pattern>, ty: Type, value: Option<Expr>, otherwise: Option<Box<Expr>> },
    Expr(Expr),
}

pub struct Arm {
    pub pattern: Pattern,
    pub guard: Option<Expr>,
    pub body: Expr,
}

pub enum Pattern {
    Wild,
    /// A binding, unless the name is that of a constant or a variant.
    Name(Name, Loc),
    /// `name @ pattern`.
    Both(Name, Box<Pattern>),
    /// A literal or a path, matched by equality.
    Constant(Expr),
    Range(Expr),
    Deref(Box<Pattern>),
    Or(Vec<Pattern>),
    Tuple(Vec<Pattern>),
    Slice(Vec<Pattern>),
    /// A tuple struct or a tuple variant.
    TupleStruct(Path, Vec<Pattern>),
    /// The `..` or `name @ ..` of a sequence.
    Rest(Option<Name>),
    Struct(Path, Vec<(Name, Pattern)>),
    /// Syntax outside the subset, which has been reported.
    Invalid,
}
