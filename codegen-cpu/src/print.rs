//! Prints the loop form as Rust.
//!
//! Run-time size `n` is `s{n}`, and an array is a `Run` or several. A function whose name starts with
//! a dot is a method of its first argument.

use tensorweld_ir::loops::{Binds, Block, Kind, Loop, Phrase, Place, Statement, Term, Text, Type};
use tensorweld_ir::{BinaryOp, DType, Literal, Schema, UnaryOp};

#[derive(Clone, Copy)]
pub struct Printer<'a>(pub &'a Schema);

pub fn memory_type(dtype: DType) -> String {
    match dtype {
        DType::BF16 | DType::F16 => "u16".to_owned(),
        DType::Bool => "u8".to_owned(),
        _ => dtype.to_string(),
    }
}

fn type_name(ty: Type) -> String {
    match ty {
        Type::Index => "i64".to_owned(),
        Type::Value(dtype) => dtype.to_string(),
        Type::Vector(dtype, lanes) => format!("[{}; {lanes}]", memory_type(dtype)),
        Type::Pointer(_) | Type::Opaque => "_".to_owned(),
    }
}

impl Printer<'_> {
    pub fn block(self, text: &mut Text, block: &Block) {
        block.0.iter().for_each(|statement| self.statement(text, statement));
    }

    fn statement(self, text: &mut Text, statement: &Statement) {
        let line = match statement {
            Statement::Declare { variable, .. } => {
                let (name, ty) = (&variable.name, type_name(variable.ty));
                match (&variable.lengths[..], variable.ty) {
                    ([], Type::Vector(_, lanes)) => {
                        format!("let mut {name}: {ty} = [Default::default(); {lanes}]")
                    }
                    ([], own) => format!("let mut {name}: {ty} = {}", self.term(&Term::zero(own))),
                    ([_], _) => format!("let mut {name} = Run::<{ty}>::empty()"),
                    ([count, ..], _) => format!(
                        "let mut {name} = [const {{ Run::<{ty}>::empty() }}; {}]",
                        self.term(count)
                    ),
                }
            }
            Statement::Let(variable, value) => match variable.ty {
                Type::Opaque => format!("let mut {} = {}", variable.name, self.term(value)),
                Type::Pointer(_) => format!("let {} = {}", variable.name, self.term(value)),
                ty => format!("let {}: {} = {}", variable.name, type_name(ty), self.term(value)),
            },
            Statement::Assign(place, value) => self.assignment(place, self.term(value)),
            // Unlike `for`, `while` calls nothing in an unoptimised build.
            Statement::For(Loop { counter, start, end, step, .. }, body) => {
                let name = &counter.name;
                // The counter is local to the loop.
                return text.braces("", |text| {
                    text.line(format_args!("let mut {name}: i64 = {};", self.term(start)));
                    text.braces(
                        format_args!("while {}", self.term(&counter.get().lt(end))),
                        |text| {
                            self.block(text, body);
                            text.line(format_args!("{name} += {};", self.term(step)));
                        },
                    );
                });
            }
            Statement::While(condition, body) => {
                return text.braces(format_args!("while {}", self.term(condition)), |text| {
                    self.block(text, body)
                });
            }
            Statement::If(condition, body) => {
                let heading = if condition.is_always_true() {
                    String::new()
                } else {
                    format!("if {}", self.term(condition))
                };
                return text.braces(heading, |text| self.block(text, body));
            }
            Statement::Store { address, value, .. } => {
                format!(
                    "*{} = {}",
                    self.term(address),
                    to_memory(element_of(address), self.term(value))
                )
            }
            Statement::LoadVector { vector, address, .. } => {
                format!("{} = *{}.cast()", vector.name, self.term(address))
            }
            Statement::Reduce { op, totals, workers } => {
                let Type::Value(dtype) = totals.ty else { unreachable!("a total is a value") };
                let [a, b] = ["a", "b"].map(|name| Term::given(name, totals.ty));
                let each = Term::given(
                    format!("|a, b| {}", self.term(&a.binary(op.combiner(), b))),
                    Type::Opaque,
                );
                let identity = Term::literal(op.identity(dtype), dtype);
                text.line(format_args!(
                    "let part = {};",
                    self.call("fold", [workers, &identity, &each])
                ));
                self.assignment(
                    totals,
                    self.term(&totals.get().binary(op.combiner(), Term::given("part", totals.ty))),
                )
            }
            Statement::Call(call) => self.term(call).to_string(),
            Statement::Return => "return".to_owned(),
        };
        text.line(format_args!("{line};"));
    }

    /// The `Run` that a place is in, and where in that; or a plain variable.
    fn run_of(self, place: &Place) -> (String, Option<&Term>) {
        match &place.subscripts[..] {
            [outer, rest @ ..] if place.lengths.len() > 1 => {
                (format!("{}[{}]", place.name, cast(self.term(outer), "usize")), rest.first())
            }
            own => (place.name.to_string(), own.first()),
        }
    }

    fn assignment(self, place: &Place, value: Phrase) -> String {
        match self.run_of(place) {
            (run, Some(lane)) => format!("{run}.set({}, {value})", self.term(lane)),
            (variable, None) => format!("{variable} = {value}"),
        }
    }

    fn call<'t>(self, function: &str, arguments: impl IntoIterator<Item = &'t Term>) -> Phrase {
        let mut arguments = arguments.into_iter().map(|term| self.term(term));
        let receiver = function.starts_with('.').then(|| arguments.next()).flatten();
        Phrase::call(
            receiver.map_or(String::new(), |own| own.within(Binds::Atom)) + function,
            arguments,
        )
    }

    pub fn term(self, term: &Term) -> Phrase {
        match &*term.kind {
            Kind::Literal(value) => literal(*value, term.ty),
            Kind::Size(name, _) => {
                let number = self.0.sizes.iter().position(|size| size.name == *name);
                Phrase::atom(format!("s{}", number.expect("the schema lists every size")))
            }
            Kind::Immediate(number) => Phrase::atom(format!("call.immediates[{number}]")),
            Kind::Given(name) => Phrase::atom(&**name),
            Kind::Read(place) => match self.run_of(place) {
                (run, Some(lane)) => Phrase::atom(format!("{run}.get({})", self.term(lane))),
                (variable, None) => Phrase::atom(variable),
            },
            Kind::Unary(op, x) => self.unary(*op, x),
            Kind::Binary(op, a, b) => self.binary(*op, a, b),
            Kind::Floored(op, a, b) => {
                self.call(if *op == BinaryOp::Div { "floor_div" } else { "floor_mod" }, [a, b])
            }
            Kind::ShiftRight(x, bits) => self.term(x).infix(">>", self.term(bits)),
            Kind::MulAdd(a, b, c) => self.call("mul_add::<FMA>", [a, b, c]),
            // Of a plain `if` between two loads, LLVM makes one load that does not vectorise.
            Kind::Select(holds, a, b)
                if [a, b].iter().all(|x| matches!(*x.kind, Kind::Read(_))) =>
            {
                self.call("select_unpredictable", [holds, a, b])
            }
            Kind::Select(holds, a, b) => either(self.term(holds), self.term(a), self.term(b)),
            Kind::Cast(x) => match (x.ty, term.ty, type_name(term.ty)) {
                (from, _, name) if type_name(from) == name => self.term(x),
                (from, Type::BOOL, _) => self.term(x).infix("!=", self.term(&Term::zero(from))),
                (Type::BOOL, _, name) => cast(cast(self.term(x), "u8"), &name),
                (Type::F32, _, name) => cast(cast(self.term(x), "i64"), &name),
                (_, _, name) => cast(self.term(x), &name),
            },
            Kind::Round(dtype, x) => from_memory(*dtype, to_memory(*dtype, self.term(x))),
            // `&` has no branch, so it vectorises.
            Kind::All(conditions) => {
                let all = conditions
                    .iter()
                    .map(|own| self.term(own))
                    .reduce(|all, own| all.infix("&", own));
                all.unwrap_or(Phrase::atom("true"))
            }
            Kind::Offset(pointer, count) => Phrase::atom(format!(
                "{}.offset({})",
                self.term(pointer),
                cast(self.term(count), "isize")
            )),
            Kind::Load { address, guard } => {
                let load = from_memory(element_of(address), self.term(address).prefixed("*"));
                match guard {
                    Some(guard) => either(self.term(guard), load, self.term(&Term::zero(term.ty))),
                    None => load,
                }
            }
            Kind::Lane(vector, lane) => from_memory(
                element_of(vector),
                Phrase::atom(format!("{}[{}]", self.term(vector), cast(self.term(lane), "usize"))),
            ),
            Kind::Pack(_) => unreachable!("the compiler makes the CPU's vectors"),
            Kind::Call(function, arguments) => self.call(function, arguments),
        }
    }

    fn unary(self, op: UnaryOp, x: &Term) -> Phrase {
        let function = match (op, x.ty) {
            (UnaryOp::Not, _) => return self.term(x).prefixed("!"),
            (UnaryOp::Neg, Type::F32) => return self.term(x).prefixed("-"),
            (UnaryOp::Neg, ty) if ty != Type::BOOL => ".wrapping_neg",
            (UnaryOp::Abs, Type::Value(DType::I8 | DType::I32 | DType::I64)) => ".wrapping_abs",
            (_, ty) if ty != Type::F32 => return self.term(x),
            (UnaryOp::Neg | UnaryOp::Abs, _) => ".abs",
            (UnaryOp::Exp, _) => "exp::<FMA>",
            (UnaryOp::Log, _) => "log::<FMA>",
            (UnaryOp::Log1p, _) => "log1p::<FMA>",
            (UnaryOp::Tanh, _) => "tanh::<FMA>",
            (UnaryOp::Sigmoid, _) => "sigmoid::<FMA>",
            (UnaryOp::Erf, _) => "erf::<FMA>",
            (UnaryOp::Sin, _) => "sin::<FMA>",
            (UnaryOp::Cos, _) => "cos::<FMA>",
            (UnaryOp::Sqrt, _) => ".sqrt",
            (UnaryOp::Rsqrt, _) => ".sqrt().recip",
            (UnaryOp::Floor, _) => ".floor",
            (UnaryOp::Ceil, _) => ".ceil",
            (UnaryOp::Round, _) => ".round_ties_even",
            (UnaryOp::Trunc, _) => ".trunc",
        };
        self.call(function, [x])
    }

    fn binary(self, op: BinaryOp, a: &Term, b: &Term) -> Phrase {
        let symbol = op.symbol().unwrap_or_default();
        let method = |name: &str| self.call(&format!("{}::{name}", type_name(a.ty)), [a, b]);
        let unless_zero = |name| {
            either(self.term(b).infix("==", Phrase::atom("0")), Phrase::atom("0"), method(name))
        };
        match (op, a.ty) {
            (BinaryOp::Pow, _) => self.call("pow::<FMA>", [a, b]),
            (BinaryOp::Max, Type::F32) => self.call("maximum", [a, b]),
            (BinaryOp::Min, Type::F32) => self.call("minimum", [a, b]),
            (BinaryOp::Max, _) => method("max"),
            (BinaryOp::Min, _) => method("min"),
            (BinaryOp::Div | BinaryOp::Rem, Type::Index)
                if b.as_const().is_some_and(|divisor| divisor > 0) =>
            {
                cast(
                    cast(self.term(a), "u64")
                        .infix(symbol, Phrase::atom(format!("{}", b.as_const().unwrap_or(1)))),
                    "i64",
                )
            }
            (BinaryOp::Div, Type::Index) => self.call("floor_div", [a, b]),
            (BinaryOp::Rem, Type::Index) => self.call("floor_mod", [a, b]),
            (_, Type::Index | Type::F32) => self.term(a).infix(symbol, self.term(b)),
            (BinaryOp::Add, _) => method("wrapping_add"),
            (BinaryOp::Sub, _) => method("wrapping_sub"),
            (BinaryOp::Mul, _) => method("wrapping_mul"),
            (BinaryOp::Div, _) => unless_zero("wrapping_div"),
            (BinaryOp::Rem, _) => unless_zero("wrapping_rem"),
            _ => self.term(a).infix(symbol, self.term(b)),
        }
    }
}

fn element_of(whole: &Term) -> DType {
    let (Type::Pointer(dtype) | Type::Vector(dtype, _)) = whole.ty else {
        unreachable!("it has elements")
    };
    dtype
}

fn literal(value: Literal, ty: Type) -> Phrase {
    match (value, ty) {
        (Literal::Int(x), Type::BOOL) => Phrase::atom((x != 0).to_string()),
        // Without a suffix a number is an i32 until something says otherwise.
        (Literal::Int(x), Type::Index) if i32::try_from(x).is_ok() => Phrase::number(x.to_string()),
        (Literal::Int(x), _) => Phrase::number(format!("{x}_{}", type_name(ty))),
        (Literal::Float(x), _) if x.is_finite() => Phrase::number(format!("{x:?}_f32")),
        (Literal::Float(x), _) if x.is_nan() => Phrase::atom("f32::NAN"),
        (Literal::Float(x), _) => {
            Phrase::atom(format!("f32::{}INFINITY", if x < 0.0 { "NEG_" } else { "" }))
        }
    }
}

fn cast(value: Phrase, ty: &str) -> Phrase {
    Phrase::new(Binds::Loosely, format!("{} as {ty}", value.within(Binds::Prefix)))
}

fn either(holds: Phrase, yes: Phrase, no: Phrase) -> Phrase {
    Phrase::new(Binds::Loosely, format!("if {holds} {{ {yes} }} else {{ {no} }}"))
}

fn to_memory(dtype: DType, value: Phrase) -> Phrase {
    match dtype {
        DType::BF16 | DType::F16 => Phrase::call(format_args!("to_{dtype}"), [value]),
        DType::Bool => cast(value, "u8"),
        _ => value,
    }
}

fn from_memory(dtype: DType, stored: Phrase) -> Phrase {
    match dtype {
        DType::BF16 | DType::F16 => Phrase::call(format_args!("from_{dtype}"), [stored]),
        DType::Bool => stored.infix("!=", Phrase::atom("0")),
        _ => stored,
    }
}
