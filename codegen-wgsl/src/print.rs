//! Prints the loop form as WGSL. Narrow floats are held as `f32`, narrow integers as `i32`, and an
//! i64 as a `vec2u`, low word first. Memory is reached through [functions](crate::memory).

use std::collections::BTreeMap;

use tensorweld_ir::loops::{Binds, Block, Kind, Loop, Phrase, Place, Statement, Term, Text, Type};
use tensorweld_ir::{BinaryOp, DType, Expr, Literal, UnaryOp};

use crate::draft::Argument;

pub const LONG: Type = Type::Value(DType::I64);

#[derive(Default)]
pub struct Printer {
    /// The fields of the shader's uniform `arguments`, by name.
    pub arguments: BTreeMap<String, Argument>,
    sizes: Vec<&'static str>,
}

pub fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::BOOL => "bool",
        Type::F32 => "f32",
        LONG => "vec2u",
        Type::Index | Type::Value(_) => "i32",
        Type::Vector(DType::F32, _) => "vec4f",
        Type::Vector(..) => "vec4i",
        Type::Pointer(_) | Type::Opaque => unreachable!("no variable has {ty:?}"),
    }
}

/// What the names of the library's functions for this type end with.
pub fn suffix(ty: Type) -> &'static str {
    if ty == LONG { "i64" } else { type_name(ty) }
}

impl Printer {
    pub fn argument(&mut self, name: String, argument: Argument) -> Phrase {
        let field = Phrase::atom(format!("arguments.{name}"));
        self.arguments.insert(name, argument);
        field
    }

    pub fn block(&mut self, text: &mut Text, block: &Block) {
        block.0.iter().for_each(|statement| self.statement(text, statement));
    }

    fn statement(&mut self, text: &mut Text, statement: &Statement) {
        let (heading, body) = match statement {
            Statement::For(Loop { counter, start, end, step, .. }, body) => {
                let [start, end, step] =
                    [start, end, step].map(|term| self.term(term).within(Binds::Sum));
                let name = &counter.name;
                (format!("for (var {name} = {start}; {name} < {end}; {name} += {step})"), body)
            }
            Statement::If(holds, body) if holds.is_always_true() => (String::new(), body),
            Statement::If(holds, body) => (format!("if {}", self.term(holds)), body),
            Statement::Reduce { op, totals, .. } => {
                let apart = Term::given("apart", Type::Index);
                let theirs = Term::call(
                    format!("partner_{}", suffix(totals.ty)),
                    [totals.get(), apart],
                    totals.ty,
                );
                let step = Block::of(|step| {
                    step.assign(totals, totals.get().binary(op.combiner(), theirs))
                });
                let heading =
                    "for (var apart = TEAM_STRIDE; apart < rolled(TEAM_STRIDE * TEAM); apart *= 2)";
                return text.braces(heading, |text| self.block(text, &step));
            }
            simple => return text.line(format_args!("{};", self.simple(simple))),
        };
        text.braces(heading, |text| self.block(text, body));
    }

    fn simple(&mut self, statement: &Statement) -> String {
        match statement {
            Statement::Declare { variable, .. } => {
                let nested = |inner, length| format!("array<{inner}, {}>", self.term(length));
                let ty = variable.lengths.iter().rev().fold(type_name(variable.ty).into(), nested);
                format!("var {} = {ty}()", variable.name)
            }
            Statement::Let(variable, value) => {
                format!("let {} = {}", variable.name, self.term(value))
            }
            Statement::Assign(place, value) => {
                format!("{} = {}", self.place(place), self.term(value))
            }
            Statement::Call(call) => self.term(call).to_string(),
            Statement::Return => "return".into(),
            other => unreachable!("nothing is lowered to {other:?}"),
        }
    }

    fn place(&mut self, place: &Place) -> String {
        let subscripts = place.subscripts.iter().map(|term| format!("[{}]", self.term(term)));
        format!("{}{}", place.name, subscripts.collect::<String>())
    }

    fn call<'t>(&mut self, function: &str, terms: impl IntoIterator<Item = &'t Term>) -> Phrase {
        Phrase::call(function, terms.into_iter().map(|term| self.term(term)))
    }

    pub fn term(&mut self, term: &Term) -> Phrase {
        match &*term.kind {
            Kind::Literal(value) => literal(*value, term.ty),
            Kind::Size(name, max) => {
                // A size's own name may be no identifier.
                let number = self.sizes.iter().position(|own| own == name).unwrap_or_else(|| {
                    self.sizes.push(name);
                    self.sizes.len() - 1
                });
                self.argument(format!("size{number}"), Argument::Size(Expr::size(name, *max)))
            }
            Kind::Immediate(number) => {
                let half = |half| {
                    let name = format!("immediate{number}_{half}");
                    self.argument(name, Argument::Immediate(*number, half))
                };
                Phrase::call("long_of", [0, 1].map(half))
            }
            Kind::Given(name) => Phrase::atom(&**name),
            Kind::Read(place) => Phrase::atom(self.place(place)),
            Kind::Unary(op, x) => self.unary(*op, x),
            Kind::Binary(op, a, b) => self.binary(*op, a, b),
            Kind::Floored(BinaryOp::Div, a, b) => self.call("floor_quotient", [a, b]),
            Kind::Floored(_, a, b) => self.call("floor_remainder", [a, b]),
            Kind::ShiftRight(x, bits) => self.call("shifted_right", [x, bits]),
            Kind::MulAdd(a, b, c) => self.call("fma", [a, b, c]),
            Kind::Select(holds, a, b) => self.call("select", [b, a, holds]),
            Kind::Cast(x) => self.cast(x, term.ty),
            Kind::Round(dtype, x) => self.call(&format!("rounded_{dtype}"), [x]),
            Kind::All(conditions) if conditions.is_empty() => Phrase::atom("true"),
            Kind::All(conditions) => self.bitwise("&", conditions),
            Kind::Lane(vector, lane) => {
                Phrase::atom(format!("{}[{}]", self.term(vector), self.term(lane)))
            }
            // WGSL has another use for that word.
            Kind::Call(function, arguments) if &**function == "uniform" => {
                self.call("uniform_number", arguments)
            }
            Kind::Call(function, arguments) => self.call(function, arguments),
            other => unreachable!("nothing is lowered to {other:?}"),
        }
    }

    /// WGSL ranks these operators with no others.
    fn bitwise<'t>(&mut self, symbol: &str, terms: impl IntoIterator<Item = &'t Term>) -> Phrase {
        let each = terms.into_iter().map(|term| self.term(term).within(Binds::Prefix));
        Phrase::new(Binds::Loosely, Vec::from_iter(each).join(&format!(" {symbol} ")))
    }

    fn cast(&mut self, x: &Term, ty: Type) -> Phrase {
        let value = match (x.ty, ty) {
            (from, to) if from == to => return self.term(x),
            (_, Type::BOOL) => return self.binary(BinaryOp::Ne, x, &Term::zero(x.ty)),
            (Type::F32, LONG) => self.call("truncated_to_i64", [x]),
            (Type::F32, _) => self.cast(&x.clone().cast(LONG), Type::Index),
            (LONG, Type::F32) => self.call("nearest_f32", [x]),
            (LONG, _) => self.call("low_word", [x]),
            (_, LONG) => Phrase::call("widened", [self.call("i32", [x])]),
            _ => self.call(type_name(ty), [x]),
        };
        wrapped(value, ty)
    }

    fn unary(&mut self, op: UnaryOp, x: &Term) -> Phrase {
        use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Round, Trunc};
        let name = format!("{op:?}").to_lowercase();
        let value = match (op, x.ty) {
            (Not, Type::F32) => self.term(x),
            (Not, Type::BOOL) => self.term(x).prefixed("!"),
            (Not, _) => self.term(x).prefixed("~"),
            (Abs | Floor | Ceil | Round | Trunc, Type::F32) => self.call(&name, [x]),
            (_, Type::F32) | (Neg | Abs, LONG) => {
                self.call(&format!("{name}_{}", suffix(x.ty)), [x])
            }
            (_, Type::BOOL) => self.term(x),
            (Neg, _) => self.term(x).prefixed("-"),
            (Abs, _) => self.call("abs", [x]),
            _ => self.term(x),
        };
        wrapped(value, x.ty)
    }

    fn binary(&mut self, op: BinaryOp, a: &Term, b: &Term) -> Phrase {
        use BinaryOp::{Add, And, Div, Eq, Le, Lt, Max, Min, Mul, Ne, Or, Rem, Sub, Xor};
        let (name, symbol) = (format!("{op:?}").to_lowercase(), op.symbol().unwrap_or_default());
        let value = match (op, a.ty) {
            (Xor, Type::BOOL) => return self.binary(Ne, a, b),
            (Max, Type::BOOL) => self.bitwise("|", [a, b]),
            (Min, Type::BOOL) => self.bitwise("&", [a, b]),
            (Lt | Le, Type::BOOL) => self.call("i32", [a]).infix(symbol, self.call("i32", [b])),
            (And | Or | Xor, _) => self.bitwise(symbol, [a, b]),
            (_, Type::F32 | LONG) => self.call(&format!("{name}_{}", suffix(a.ty)), [a, b]),
            (Div, Type::Index) => self.call("quotient", [a, b]),
            (Rem, Type::Index) => self.call("remainder", [a, b]),
            (Max | Min, _) => self.call(&name, [a, b]),
            (Add | Sub | Mul | Eq | Ne | Lt | Le, _) => self.term(a).infix(symbol, self.term(b)),
            _ => self.call(&format!("{name}_i32"), [a, b]),
        };
        if op.is_comparison() { value } else { wrapped(value, a.ty) }
    }
}

fn literal(value: Literal, ty: Type) -> Phrase {
    match (value, ty) {
        // The shortest decimal for the largest f32 is above it, which a browser refuses.
        (Literal::Float(x), _) if x.is_normal() && x.abs() < f32::MAX => {
            Phrase::number(format!("{x:?}f"))
        }
        (Literal::Float(x), _) => Phrase::atom(format!("special({:#X}u)", x.to_bits())),
        (Literal::Int(x), Type::BOOL) => Phrase::atom((x != 0).to_string()),
        (Literal::Int(x), LONG) => {
            Phrase::atom(format!("vec2u({}u, {}u)", x as u32, (x >> 32) as u32))
        }
        (Literal::Int(x), _) if x as i32 == i32::MIN => Phrase::atom("i32(-2147483648)"),
        (Literal::Int(x), _) => Phrase::number(format!("{}i", x as i32)),
    }
}

fn wrapped(value: Phrase, ty: Type) -> Phrase {
    match ty {
        Type::Value(dtype @ (DType::U8 | DType::I8)) => {
            Phrase::call(format!("unpack_{dtype}"), [value, Phrase::atom("0")])
        }
        _ => value,
    }
}
