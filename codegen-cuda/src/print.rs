//! Prints the loop form as CUDA C. Narrow floats are held as `float`, narrow integers as `int`.

use std::collections::BTreeMap;

use tensorweld_ir::loops::{
    Binds, Block, Kind, Loop, Phrase, Place, Statement, Term, Text, Type, Unroll,
};
use tensorweld_ir::{BinaryOp, DType, Literal, UnaryOp};

/// Calling this gives its arguments in braces, which initialise a struct.
pub const BRACES: &str = "{}";

pub struct Printer {
    /// The run-time sizes that have been named, each with its bound.
    pub sizes: BTreeMap<&'static str, i64>,
    /// `Index` has 64 bits.
    pub is_wide: bool,
}

pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        DType::I64 => "i64",
        DType::I32 => "int",
        DType::I8 => "i8",
        _ => "u8",
    }
}

/// A size's name may hold characters that C's may not.
pub fn size_field(name: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() { c.into() } else { format!("_{:x}_", u32::from(c)) }
    };
    format!("size_{}", name.chars().map(plain).collect::<String>())
}

fn type_name(ty: Type) -> String {
    match ty {
        Type::Index => "Index".into(),
        Type::Value(DType::Bool) => "bool".into(),
        Type::Value(dtype @ (DType::F32 | DType::I64)) => stored_type(dtype).into(),
        Type::Value(_) => "int".into(),
        Type::Vector(dtype, lanes) => format!("Pack<{}, {lanes}>", stored_type(dtype)),
        Type::Pointer(_) | Type::Opaque => "auto".into(),
    }
}

impl Printer {
    pub fn block(&mut self, text: &mut Text, block: &Block) {
        block.0.iter().for_each(|statement| self.statement(text, String::new(), statement));
    }

    /// `lead` holds the headings of the loops and conditions that have only this statement.
    fn statement(&mut self, text: &mut Text, lead: String, statement: &Statement) {
        let line = match statement {
            Statement::For(header, body) => {
                let heading = lead + &self.heading(header);
                return self.nested(text, heading, body);
            }
            Statement::While(condition, body) => {
                let heading = format!("{lead}while ({}) ", self.term(condition));
                return self.nested(text, heading, body);
            }
            Statement::If(condition, body) if condition.is_always_true() => {
                return self.nested(text, lead, body);
            }
            Statement::If(condition, body) => {
                let heading = format!("{lead}if ({}) ", self.term(condition));
                return self.nested(text, heading, body);
            }
            Statement::Declare { variable, is_zeroed } => {
                format!("{}{}", self.declaration(variable), if *is_zeroed { " = {}" } else { "" })
            }
            Statement::Let(variable, value) if variable.is_array() => {
                format!("auto& {} = {}", variable.name, self.term(value))
            }
            Statement::Let(variable, value) => {
                format!("const {} = {}", self.declaration(variable), self.term(value))
            }
            Statement::Assign(place, value) => {
                format!("{} = {}", self.place(place), self.term(value))
            }
            Statement::Store { address, value, lanes } => match value.ty {
                Type::Vector(..) => format!(
                    "{}.write({})",
                    self.term(value),
                    self.list([address].into_iter().chain(lanes))
                ),
                _ => format!("store({})", self.list([address, value])),
            },
            Statement::LoadVector { vector, address, lanes } => {
                format!(
                    "{}.read({})",
                    self.place(vector),
                    self.list([address].into_iter().chain(lanes))
                )
            }
            Statement::Reduce { op, totals, workers } => {
                format!("{}::reduce<{op:?}>({})", self.term(workers), self.place(totals))
            }
            Statement::Call(call) => self.term(call).to_string(),
            Statement::Return => "return".into(),
        };
        text.line(format_args!("{lead}{line};"));
    }

    fn nested(&mut self, text: &mut Text, heading: String, body: &Block) {
        match &body.0[..] {
            [] => {}
            [only] if !matches!(only, Statement::Declare { .. } | Statement::Let(..)) => {
                self.statement(text, heading, only)
            }
            _ => text.braces(heading.trim_end(), |text| self.block(text, body)),
        }
    }

    fn heading(&mut self, Loop { counter, start, end, step, unroll }: &Loop) -> String {
        let (name, [start, end, step]) =
            (&counter.name, [start, end, step].map(|term| self.term(term).within(Binds::Sum)));
        let count = match unroll {
            Unroll::Fully if !self.is_wide && start == "0" && step == "1" => {
                return format!("EACH({name}, {end}) ");
            }
            Unroll::Fully => String::new(),
            Unroll::By(count) => format!(" {count}"),
        };
        format!(
            "_Pragma(\"unroll{count}\") for (Index {name} = {start}; {name} < {end}; {name} += {step}) "
        )
    }

    fn declaration(&mut self, variable: &Place) -> String {
        format!("{} {}{}", type_name(variable.ty), variable.name, self.brackets(&variable.lengths))
    }

    fn place(&mut self, place: &Place) -> String {
        format!("{}{}", place.name, self.brackets(&place.subscripts))
    }

    fn brackets(&mut self, terms: &[Term]) -> String {
        terms.iter().map(|term| format!("[{}]", self.term(term))).collect()
    }

    fn list<'t>(&mut self, terms: impl IntoIterator<Item = &'t Term>) -> String {
        Phrase::list(terms.into_iter().map(|term| self.term(term)))
    }

    fn call<'t>(
        &mut self,
        function: &str,
        arguments: impl IntoIterator<Item = &'t Term>,
    ) -> Phrase {
        Phrase::call(function, arguments.into_iter().map(|term| self.term(term)))
    }

    pub fn term(&mut self, term: &Term) -> Phrase {
        match &*term.kind {
            Kind::Literal(value) => literal(*value, term.ty),
            Kind::Size(name, max) => {
                self.sizes.insert(name, *max);
                Phrase::atom(size_field(name)).prefixed("(Index)")
            }
            Kind::Immediate(number) => Phrase::atom(format!("immediate{number}")),
            Kind::Given(name) => Phrase::atom(&**name),
            Kind::Read(place) => Phrase::atom(self.place(place)),
            Kind::Unary(op, x) => self.unary(*op, x),
            Kind::Binary(op, a, b) => self.binary(*op, a, b),
            Kind::Floored(BinaryOp::Div, a, b) => self.call("floor_quotient<Index>", [a, b]),
            Kind::Floored(_, a, b) => self.call("floor_remainder<Index>", [a, b]),
            Kind::ShiftRight(x, bits) => self.term(x).infix(">>", self.term(bits)),
            Kind::MulAdd(a, b, c) => self.call("fmaf", [a, b, c]),
            Kind::Select(holds, a, b) => {
                let [holds, a, b] = [holds, a, b].map(|own| self.term(own).within(Binds::Relation));
                Phrase::new(Binds::Loosely, format!("{holds} ? {a} : {b}"))
            }
            Kind::Cast(x) => match term.ty {
                Type::BOOL => self.term(x).infix("!=", Phrase::atom("0")),
                Type::Value(dtype) if x.ty == Type::F32 && !dtype.is_float() => {
                    wrapped(self.call("to_integer", [x]), dtype)
                }
                Type::Value(dtype) => wrapped(self.term(x), dtype),
                ty => self.term(x).prefixed(format_args!("({})", type_name(ty))),
            },
            Kind::Round(dtype, x) => self.call(&format!("rounded<{}>", stored_type(*dtype)), [x]),
            Kind::All(conditions) => match &conditions[..] {
                [] => Phrase::atom("true"),
                [only] => self.term(only),
                _ => {
                    let each = conditions.iter().map(|own| self.term(own).within(Binds::Relation));
                    Phrase::new(Binds::Loosely, Vec::from_iter(each).join(" && "))
                }
            },
            Kind::Offset(pointer, count) => self.term(pointer).infix("+", self.term(count)),
            Kind::Load { address, guard } => {
                self.call("load", [address, guard.as_ref().unwrap_or(&Term::all([]))])
            }
            Kind::Lane(vector, lane) => {
                Phrase::atom(format!("{}[{}]", self.term(vector), self.term(lane)))
            }
            Kind::Pack(lanes) => {
                let Type::Vector(dtype, _) = term.ty else { unreachable!("a pack is a vector") };
                Phrase::atom(format!("packed<{}>({})", stored_type(dtype), self.place(lanes)))
            }
            Kind::Call(function, arguments) if &**function == BRACES => {
                Phrase::atom(format!("{{{}}}", self.list(arguments)))
            }
            Kind::Call(function, arguments) => self.call(function, arguments),
        }
    }

    fn unary(&mut self, op: UnaryOp, x: &Term) -> Phrase {
        let function = match (op, x.ty) {
            (UnaryOp::Not, Type::BOOL) => return self.term(x).prefixed("!"),
            (_, Type::Value(dtype)) if !dtype.is_float() => {
                let result = match op {
                    UnaryOp::Not => self.term(x).prefixed("~"),
                    UnaryOp::Neg => self.call("negated", [x]),
                    UnaryOp::Abs => self.call("magnitude", [x]),
                    _ => return self.term(x),
                };
                return wrapped(result, dtype);
            }
            (UnaryOp::Neg, _) => return self.term(x).prefixed("-"),
            (UnaryOp::Not, _) => return self.term(x),
            (UnaryOp::Abs, _) => "fabsf",
            (UnaryOp::Exp, _) => "exponential",
            (UnaryOp::Log, _) => "logf",
            (UnaryOp::Log1p, _) => "log1pf",
            (UnaryOp::Sqrt, _) => "sqrtf",
            (UnaryOp::Rsqrt, _) => "rsqrtf",
            (UnaryOp::Sin, _) => "sinf",
            (UnaryOp::Cos, _) => "cosf",
            (UnaryOp::Tanh, _) => "tanhf",
            (UnaryOp::Sigmoid, _) => "sigmoid",
            (UnaryOp::Erf, _) => "erff",
            (UnaryOp::Floor, _) => "floorf",
            (UnaryOp::Ceil, _) => "ceilf",
            (UnaryOp::Round, _) => "rintf",
            (UnaryOp::Trunc, _) => "truncf",
        };
        self.call(function, [x])
    }

    fn binary(&mut self, op: BinaryOp, a: &Term, b: &Term) -> Phrase {
        let integer = if let Type::Value(dtype) = a.ty {
            Some(dtype).filter(|own| !own.is_float())
        } else {
            None
        };
        let function = match (op, a.ty) {
            (BinaryOp::Div, Type::Index) => "quotient<Index>",
            (BinaryOp::Rem, Type::Index) => "remainder_of<Index>",
            (BinaryOp::Max, Type::Index) => "greatest<Index>",
            (BinaryOp::Min, Type::Index) => "least<Index>",
            (BinaryOp::Max, Type::F32) => "Max::of",
            (BinaryOp::Min, Type::F32) => "Min::of",
            (BinaryOp::Rem, Type::F32) => "fmodf",
            (BinaryOp::Pow, _) => "powf",
            (BinaryOp::Max, ty) => &format!("greatest<{}>", type_name(ty)),
            (BinaryOp::Min, ty) => &format!("least<{}>", type_name(ty)),
            (BinaryOp::Div, _) if let Some(dtype) = integer => {
                return wrapped(self.call("divided", [a, b]), dtype);
            }
            (BinaryOp::Rem, _) if let Some(dtype) = integer => {
                return wrapped(self.call("left_over", [a, b]), dtype);
            }
            _ => {
                let ([a, b], symbol) =
                    ([a, b].map(|own| self.term(own)), op.symbol().unwrap_or_default());
                return match integer
                    .filter(|_| matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul))
                {
                    // Only unsigned arithmetic wraps.
                    Some(dtype) => {
                        wrapped(a.prefixed("(u64)").infix(symbol, b.prefixed("(u64)")), dtype)
                    }
                    None => a.infix(symbol, b),
                };
            }
        };
        self.call(function, [a, b])
    }
}

fn literal(value: Literal, ty: Type) -> Phrase {
    match (value, ty) {
        (_, Type::Vector(..)) => Phrase::atom("{}"),
        (Literal::Float(x), _) if x.is_finite() => Phrase::number(format!("{x:?}f")),
        (Literal::Float(x), _) => Phrase::atom(format!("__uint_as_float({:#X}u)", x.to_bits())),
        (Literal::Int(x), Type::BOOL) => Phrase::atom((x != 0).to_string()),
        (Literal::Int(i64::MIN), _) => Phrase::atom("(1ull << 63)").prefixed("(i64)"),
        (Literal::Int(x), Type::Value(DType::I64)) => Phrase::number(format!("{x}ll")),
        (Literal::Int(x), _) => Phrase::number(x.to_string()),
    }
}

fn wrapped(value: Phrase, dtype: DType) -> Phrase {
    value.prefixed(format_args!("({})", stored_type(dtype)))
}
