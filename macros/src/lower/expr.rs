//! Expressions and statements.

use std::sync::Arc;

use proc_macro2::Span;
use syn::spanned::Spanned;
use syn::{BinOp, Expr as Syn};

use super::{Lowering, member, name};
use crate::ast::{Arm, Code, Expr, ExprKind, IntType, Name, Operator, Statement, Type};

impl Lowering<'_> {
    pub(super) fn expr(&mut self, expr: &Syn) -> Expr {
        let (span, kind) = match expr {
            Syn::Paren(inner) => return self.expr(&inner.expr),
            Syn::Group(inner) => return self.expr(&inner.expr),
            Syn::Block(e) => return self.block(&e.block, label(&e.label)),
            Syn::Const(e) => return self.block(&e.block, None),
            Syn::Macro(e) => return self.invocation(&e.mac),
            Syn::Lit(e) => (e.lit.span(), self.literal(&e.lit)),
            Syn::Path(e) if e.qself.is_none() => {
                let mut path = self.path(&e.path);
                if let [name] = path.segments.as_mut_slice() {
                    *name = self.value_name(name.clone());
                }
                return Expr { loc: path.loc, kind: ExprKind::Path(path) };
            }
            Syn::Call(e) => {
                let callee = self.boxed(&e.func);
                let loc = self.loc(self.spans.get(callee.loc));
                return Expr { loc, kind: ExprKind::Call(callee, self.exprs(&e.args)) };
            }
            Syn::MethodCall(e) => (e.method.span(), self.method_call(e)),
            Syn::Tuple(e) => (e.paren_token.span.join(), ExprKind::Tuple(self.exprs(&e.elems))),
            Syn::Array(e) => (e.bracket_token.span.join(), ExprKind::List(self.exprs(&e.elems))),
            Syn::Repeat(e) => {
                let (value, count) = (self.boxed(&e.expr), self.boxed(&e.len));
                (e.bracket_token.span.join(), ExprKind::Repeat { value, count })
            }
            Syn::Struct(e) => (e.path.span(), self.struct_literal(e)),
            Syn::Range(e) => {
                let (start, end) = (self.optional(&e.start), self.optional(&e.end));
                let inclusive = matches!(e.limits, syn::RangeLimits::Closed(_));
                (e.limits.span(), ExprKind::Range { start, end, inclusive })
            }
            Syn::Field(e) => {
                (e.member.span(), ExprKind::Field(self.boxed(&e.base), member(&e.member)))
            }
            Syn::Index(e) => {
                let kind = ExprKind::Index(self.boxed(&e.expr), self.boxed(&e.index));
                (e.bracket_token.span.join(), kind)
            }
            Syn::Reference(e) if e.mutability.is_some() => {
                (e.and_token.span, ExprKind::BorrowMut(self.boxed(&e.expr)))
            }
            Syn::Reference(e) => (e.and_token.span, ExprKind::Deref(self.boxed(&e.expr))),
            Syn::Unary(e) => match e.op {
                syn::UnOp::Neg(op) => (op.span, ExprKind::Negate(self.boxed(&e.expr))),
                syn::UnOp::Not(op) => (op.span, ExprKind::Not(self.boxed(&e.expr))),
                _ => (e.op.span(), ExprKind::Deref(self.boxed(&e.expr))),
            },
            Syn::Binary(e) => (e.op.span(), self.binary(e)),
            Syn::Assign(e) => (e.eq_token.span, self.assignment(e)),
            Syn::Cast(e) => (e.as_token.span, ExprKind::Cast(self.boxed(&e.expr), self.ty(&e.ty))),
            Syn::Closure(e) => (e.or1_token.span, self.closure(e)),
            _ => self.control_flow(expr),
        };
        self.at(span, kind)
    }

    fn control_flow(&mut self, expr: &Syn) -> (Span, ExprKind) {
        let target = |label: &Option<syn::Lifetime>| label.as_ref().map(|label| name(&label.ident));
        match expr {
            Syn::Let(e) => {
                let pattern = Box::new(self.pattern(&e.pat));
                (e.let_token.span, ExprKind::Matches(pattern, self.boxed(&e.expr)))
            }
            Syn::If(e) => {
                let (condition, then) = (self.boxed(&e.cond), self.body(&e.then_branch));
                let otherwise = e.else_branch.as_ref().map(|(_, branch)| self.boxed(branch));
                (e.if_token.span, ExprKind::If { condition, then, otherwise })
            }
            Syn::Match(e) => {
                let subject = self.boxed(&e.expr);
                let arms = e.arms.iter().map(|arm| self.arm(arm)).collect();
                (e.match_token.span, ExprKind::Match(subject, arms))
            }
            Syn::Loop(e) => {
                let (label, body) = (label(&e.label), self.body(&e.body));
                (e.loop_token.span, ExprKind::Loop { label, condition: None, body })
            }
            Syn::While(e) => {
                let (condition, body) = (Some(self.boxed(&e.cond)), self.body(&e.body));
                (e.while_token.span, ExprKind::Loop { label: label(&e.label), condition, body })
            }
            Syn::ForLoop(e) => {
                let pattern = Box::new(self.pattern(&e.pat));
                let (items, body) = (self.boxed(&e.expr), self.body(&e.body));
                (e.for_token.span, ExprKind::For { label: label(&e.label), pattern, items, body })
            }
            Syn::Break(e) => {
                (e.break_token.span, ExprKind::Break(target(&e.label), self.optional(&e.expr)))
            }
            Syn::Continue(e) => (e.continue_token.span, ExprKind::Continue(target(&e.label))),
            Syn::Return(e) => (e.return_token.span, ExprKind::Return(self.optional(&e.expr))),
            Syn::Try(e) => (e.question_token.span, ExprKind::Try(self.boxed(&e.expr))),
            _ => {
                let (what, help) = match expr {
                    Syn::Path(_) => ("a qualified path", "write `Type::name` or `value.name()`"),
                    Syn::Unsafe(_) => ("`unsafe`", "it is evaluated while the crate builds"),
                    _ => ("this kind of expression", "compute the value outside the model"),
                };
                self.refuse(expr, what, help);
                (expr.span(), ExprKind::Invalid)
            }
        }
    }

    pub(super) fn at(&mut self, span: Span, kind: ExprKind) -> Expr {
        Expr { kind, loc: self.loc(span) }
    }

    pub(super) fn exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Syn>) -> Vec<Expr> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    pub(super) fn boxed(&mut self, expr: &Syn) -> Box<Expr> {
        Box::new(self.expr(expr))
    }

    fn optional(&mut self, expr: &Option<Box<Syn>>) -> Option<Box<Expr>> {
        expr.as_ref().map(|expr| self.boxed(expr))
    }

    fn body(&mut self, block: &syn::Block) -> Box<Expr> {
        Box::new(self.block(block, None))
    }

    fn literal(&mut self, literal: &syn::Lit) -> ExprKind {
        let parsed = match (literal, literal.suffix()) {
            (_, "f32" | "i128" | "u128") => {
                self.refuse_number(literal);
                Ok(ExprKind::Invalid)
            }
            (syn::Lit::Int(int), "f64") => int.base10_parse().map(ExprKind::Float),
            (syn::Lit::Int(int), suffix) => {
                int.base10_parse().map(|value| ExprKind::Int(value, IntType::named(suffix)))
            }
            (syn::Lit::Float(float), _) => float.base10_parse().map(ExprKind::Float),
            (syn::Lit::Byte(byte), _) => {
                Ok(ExprKind::Int(byte.value().into(), IntType::named("u8")))
            }
            (syn::Lit::Bool(bool), _) => Ok(ExprKind::Bool(bool.value)),
            (syn::Lit::Str(text), _) => Ok(ExprKind::Str(text.value().into())),
            _ => {
                self.refuse(literal, "this kind of literal", "use a number or a string");
                Ok(ExprKind::Invalid)
            }
        };
        parsed.unwrap_or_else(|error| {
            self.errors.push(error);
            ExprKind::Invalid
        })
    }

    fn method_call(&mut self, call: &syn::ExprMethodCall) -> ExprKind {
        ExprKind::Method {
            receiver: self.boxed(&call.receiver),
            name: name(&call.method),
            arguments: self.exprs(&call.args),
            turbofish: call.turbofish.as_ref().map_or_else(Vec::new, |list| self.turbofish(list)),
        }
    }

    fn struct_literal(&mut self, literal: &syn::ExprStruct) -> ExprKind {
        let fields =
            literal.fields.iter().map(|field| (member(&field.member), self.expr(&field.expr)));
        let fields = fields.collect();
        ExprKind::Struct {
            path: self.path(&literal.path),
            fields,
            base: self.optional(&literal.rest),
        }
    }

    fn binary(&mut self, binary: &syn::ExprBinary) -> ExprKind {
        let (left, right) = (self.boxed(&binary.left), self.boxed(&binary.right));
        macro_rules! operators {
            ($($plain:ident $($assign:ident)?),*) => {
                match binary.op {
                    BinOp::And(_) => ExprKind::And(left, right),
                    BinOp::Or(_) => ExprKind::Or(left, right),
                    $(
                        BinOp::$plain(_) => ExprKind::Binary(Operator::$plain, left, right),
                        $(BinOp::$assign(_) => ExprKind::Assign {
                            operator: Some(Operator::$plain),
                            target: left,
                            value: right,
                        },)?
                    )*
                    _ => {
                        self.refuse(binary.op, "this operator", "call a method instead");
                        ExprKind::Invalid
                    }
                }
            };
        }
        operators!(
            Add AddAssign, Sub SubAssign, Mul MulAssign, Div DivAssign, Rem RemAssign,
            BitAnd BitAndAssign, BitOr BitOrAssign, BitXor BitXorAssign, Shl ShlAssign,
            Shr ShrAssign, Eq, Ne, Lt, Le, Gt, Ge
        )
    }

    fn closure(&mut self, closure: &syn::ExprClosure) -> ExprKind {
        let before = self.mentions.len();
        let code = Code {
            parameters: closure.inputs.iter().map(|input| self.typed_pattern(input)).collect(),
            output: self.return_type(&closure.output).unwrap_or(Type::Inferred),
            body: self.expr(&closure.body),
        };
        let mentions = self.mentions[before..].iter().cloned().collect();
        ExprKind::Closure { code: Arc::new(code), moves: closure.capture.is_some(), mentions }
    }

    fn arm(&mut self, arm: &syn::Arm) -> Arm {
        Arm {
            pattern: self.pattern(&arm.pat),
            guard: arm.guard.as_ref().map(|(_, guard)| self.expr(guard)),
            body: self.expr(&arm.body),
        }
    }

    pub(super) fn block(&mut self, block: &syn::Block, label: Option<Name>) -> Expr {
        let outer = self.local_constants.len();
        self.hoist(block);
        let mut statements: Vec<_> = block.stmts.iter().filter_map(|s| self.statement(s)).collect();
        self.local_constants.truncate(outer);
        let has_result = match block.stmts.last() {
            Some(syn::Stmt::Expr(_, semicolon)) => semicolon.is_none(),
            Some(syn::Stmt::Macro(invocation)) => invocation.semi_token.is_none(),
            _ => false,
        };
        let result = match statements.pop_if(|_| has_result) {
            Some(Statement::Expr(result)) => Some(Box::new(result)),
            _ => None,
        };
        self.at(block.brace_token.span.open(), ExprKind::Block { label, statements, result })
    }

    fn statement(&mut self, statement: &syn::Stmt) -> Option<Statement> {
        Some(match statement {
            syn::Stmt::Local(local) => self.local(local),
            syn::Stmt::Expr(expr, _) => Statement::Expr(self.expr(expr)),
            syn::Stmt::Macro(invocation) => Statement::Expr(self.invocation(&invocation.mac)),
            syn::Stmt::Item(syn::Item::Const(_)) => return None,
            syn::Stmt::Item(item) => {
                self.refuse(item, "an item inside a function", "move it up into the module");
                Statement::Expr(self.at(item.span(), ExprKind::Invalid))
            }
        })
    }

    fn local(&mut self, local: &syn::Local) -> Statement {
        let (pattern, ty) = self.typed_pattern(&local.pat);
        let value = local.init.as_ref().map(|init| self.expr(&init.expr));
        let otherwise = local.init.as_ref().and_then(|init| init.diverge.as_ref());
        Statement::Let {
            pattern: Box::new(pattern),
            ty,
            value,
            otherwise: otherwise.map(|(_, e)| self.boxed(e)),
        }
    }
}

fn label(label: &Option<syn::Label>) -> Option<Name> {
    label.as_ref().map(|label| name(&label.name.ident))
}
