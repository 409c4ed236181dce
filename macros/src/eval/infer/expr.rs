//! The types of expressions.

use super::ty::{Literal, Ty};
use super::{Inference, RelationKind};
use crate::ast::{Expr, ExprKind, IntType, Name, Operator, Path, Statement};
use crate::eval::expr::field_index;
use crate::eval::value::Kind;

const USIZE: Ty = Ty::Int(IntType::USIZE);

impl Inference<'_> {
    pub(super) fn infer(&mut self, expr: &Expr) -> Ty {
        let ty = self.table.fresh();
        self.expect(expr, &ty);
        ty
    }

    /// What is expected reaches a closure before its body does, as in Rust.
    pub(super) fn expect(&mut self, expr: &Expr, expected: &Ty) {
        let ty = self.kind(expr, expected);
        self.table.unify(&ty, expected);
        self.found.push((expr.loc, ty));
    }

    fn infer_optional(&mut self, expr: &Option<Box<Expr>>, expected: &Ty) {
        expr.iter().for_each(|expr| self.expect(expr, expected));
    }

    fn kind(&mut self, expr: &Expr, expected: &Ty) -> Ty {
        match &expr.kind {
            ExprKind::Int(_, Some(ty)) => Ty::Int(*ty),
            ExprKind::Int(..) => self.table.literal(Literal::Integer),
            ExprKind::Float(_) => self.table.literal(Literal::Float),
            ExprKind::Bool(_) => Ty::plain("bool"),
            ExprKind::Str(_) => Ty::plain("str"),
            ExprKind::Path(path) => self.variable(path),
            ExprKind::Tuple(elements) => {
                let tuple = Vec::from_iter(elements.iter().map(|_| self.table.fresh()));
                self.table.unify(&Ty::named("Tuple", tuple.clone()), expected);
                elements.iter().zip(&tuple).for_each(|(element, ty)| self.expect(element, ty));
                Ty::named("Tuple", tuple)
            }
            ExprKind::List(elements) => self.list(elements, expected),
            ExprKind::Repeat { value, count } => {
                self.expect(count, &USIZE);
                self.list(std::slice::from_ref(value), expected)
            }
            ExprKind::Struct { path, fields, base } => {
                let (ty, declared) = self.variant(path, expected);
                for (name, value) in fields {
                    let field = declared.iter().find(|(own, _)| own == name);
                    self.expect(value, field.map_or(&Ty::Unknown, |(_, ty)| ty));
                }
                self.infer_optional(base, &ty);
                ty
            }
            ExprKind::Range { start, end, .. } => {
                let bound = self.table.fresh();
                self.infer_optional(start, &bound);
                self.infer_optional(end, &bound);
                Ty::named("Range", [bound])
            }
            ExprKind::Field(base, name) => self.field(base, name),
            ExprKind::Index(base, index) => self.element(base, index),
            ExprKind::Deref(inner) | ExprKind::BorrowMut(inner) => {
                self.expect(inner, expected);
                self.found.last().map_or(Ty::Unknown, |(_, ty)| ty.clone())
            }
            ExprKind::Negate(operand) | ExprKind::Not(operand) => {
                let ty = self.infer(operand);
                match self.known(&ty) {
                    Ty::Named(..) => ty,
                    _ if self.table.number(&ty) != Literal::None => ty,
                    _ => self.unknown([&ty]),
                }
            }
            ExprKind::Binary(operator, left, right) => {
                let (left, right) = (self.infer(left), self.infer(right));
                if !operator.is_comparison() {
                    return self.relate(RelationKind::Operator(*operator), left, right);
                }
                self.table.unify(&left, &right);
                Ty::plain("bool")
            }
            ExprKind::And(left, right) | ExprKind::Or(left, right) => {
                [left, right].into_iter().for_each(|side| self.expect(side, &Ty::plain("bool")));
                Ty::plain("bool")
            }
            ExprKind::Assign { operator, target, value } => {
                let target = self.infer(target);
                if let Some(operator) = operator {
                    let value = self.infer(value);
                    self.relate(RelationKind::Operator(*operator), target, value);
                } else {
                    self.expect(value, &target);
                }
                self.table.fresh()
            }
            ExprKind::Cast(value, ty) => self.cast(value, ty),
            ExprKind::Call(callee, arguments) => {
                let callee = self.infer(callee);
                self.call(&callee, None, arguments, expected)
            }
            ExprKind::Method { receiver, name, arguments, turbofish } => {
                let receiver = self.infer(receiver);
                self.note_dispatch(expr.loc, &receiver, name);
                let method = self.method(&receiver, name, turbofish);
                self.call(&method, Some(&receiver), arguments, expected)
            }
            ExprKind::Closure { code, .. } => {
                let written = code.parameters.iter().map(|(_, ty)| ty).chain([&code.output]);
                let parts = Vec::from_iter(written.map(|ty| self.declared(ty)));
                let closure = Ty::named("Fn", parts.clone());
                self.table.unify(&closure, expected);
                self.code(code, &parts, parts[parts.len() - 1].clone());
                closure
            }
            ExprKind::Format(parts) => {
                parts.iter().for_each(|(part, _)| _ = self.infer(part));
                Ty::plain("str")
            }
            _ => {
                // Each branch meets what is expected by itself, as a `Box<dyn Trait>` needs.
                let (result, locals) = (self.table.fresh(), self.locals.len());
                self.table.unify(&result, expected);
                self.control_flow(expr, &result);
                if !matches!(expr.kind, ExprKind::Matches(..)) {
                    self.locals.truncate(locals);
                }
                result
            }
        }
    }

    /// An expression without a value, or that never ends, leaves `result` as it is.
    fn control_flow(&mut self, expr: &Expr, result: &Ty) {
        match &expr.kind {
            ExprKind::Block { label, statements, result: last } => {
                self.exits.push((label.clone(), result.clone(), false));
                statements.iter().for_each(|statement| self.statement(statement));
                self.infer_optional(last, result);
                self.exits.pop();
            }
            ExprKind::Matches(pattern, subject) => {
                let subject = self.infer(subject);
                self.pattern(pattern, &subject);
            }
            ExprKind::If { condition, then, otherwise } => {
                let locals = self.locals.len();
                self.infer(condition);
                self.expect(then, result);
                self.locals.truncate(locals);
                self.infer_optional(otherwise, result);
            }
            ExprKind::Match(subject, arms) => {
                let (subject, locals) = (self.infer(subject), self.locals.len());
                for arm in arms {
                    self.pattern(&arm.pattern, &subject);
                    arm.guard.iter().for_each(|guard| _ = self.infer(guard));
                    self.expect(&arm.body, result);
                    self.locals.truncate(locals);
                }
            }
            ExprKind::Loop { label, condition, body } => {
                self.infer_optional(condition, &Ty::plain("bool"));
                self.loop_body(label, body, result);
            }
            ExprKind::For { label, pattern, items, body } => {
                let (items, item) = (self.infer(items), self.table.fresh());
                self.known(&items);
                self.table.unify(&items, &Ty::named("Iter", [item.clone()]));
                self.pattern(pattern, &item);
                self.loop_body(label, body, result);
            }
            ExprKind::Break(label, value) => {
                let is_target =
                    |(own, _, is_loop): &&_| if label.is_some() { own == label } else { *is_loop };
                let exit =
                    self.exits.iter().rfind(is_target).map_or(Ty::Unknown, |it| it.1.clone());
                self.infer_optional(value, &exit);
            }
            ExprKind::Return(value) => self.infer_optional(value, &self.output.clone()),
            ExprKind::Try(option) => self.expect(option, &Ty::named("Option", [result.clone()])),
            ExprKind::Panic(message) | ExprKind::Print(message) => _ = self.infer(message),
            ExprKind::Continue(_) => {}
            _ => self.table.lose(result),
        }
    }

    fn loop_body(&mut self, label: &Option<Name>, body: &Expr, result: &Ty) {
        self.exits.push((label.clone(), result.clone(), true));
        self.infer(body);
        self.exits.pop();
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Expr(expr) => _ = self.infer(expr),
            Statement::Let { pattern, ty, value, otherwise } => {
                let ty = self.declared(ty);
                value.iter().for_each(|value| self.expect(value, &ty));
                otherwise.iter().for_each(|otherwise| _ = self.infer(otherwise));
                self.pattern(pattern, &ty);
            }
        }
    }

    fn variable(&mut self, path: &Path) -> Ty {
        let local =
            self.locals.iter().rfind(|(name, _)| path.segments == std::slice::from_ref(name));
        match local {
            Some((_, ty)) => ty.clone(),
            None => self.global(path),
        }
    }

    fn list(&mut self, elements: &[Expr], expected: &Ty) -> Ty {
        let item = self.table.fresh();
        let list = Ty::named("Vec", [item.clone()]);
        self.table.unify(&list, expected);
        elements.iter().for_each(|element| self.expect(element, &item));
        list
    }

    fn field(&mut self, base: &Expr, name: &Name) -> Ty {
        let base = self.infer(base);
        let (kind, fields) = match self.known(&base) {
            Ty::Adt(adt, arguments) if adt.variants.len() == 1 => {
                (Kind::Adt(adt.clone(), 0), self.fields(&adt, 0, &arguments))
            }
            Ty::Named("Tuple", elements) => (Kind::Tuple, elements.to_vec()),
            _ => return self.unknown([&base]),
        };
        field_index(&kind, fields.len(), name).map_or(Ty::Unknown, |at| fields[at].clone())
    }

    fn element(&mut self, base: &Expr, index: &Expr) -> Ty {
        let (base, index) = (self.infer(base), self.infer(index));
        match (self.known(&base), self.known(&index)) {
            (Ty::Named("Vec", _), Ty::Named("Range", bound)) => {
                self.table.unify(&bound[0], &USIZE);
                base
            }
            (Ty::Named("Vec", item), _) if self.table.number(&index) == Literal::Integer => {
                self.table.unify(&index, &USIZE);
                item[0].clone()
            }
            _ => self.unknown([&base, &index]),
        }
    }

    /// A literal that is cast takes the type that it is cast to, also under `-` and `!`.
    fn cast(&mut self, value: &Expr, ty: &crate::ast::Type) -> Ty {
        let (source, target) = (self.infer(value), self.declared(ty));
        let mut operand = value;
        while let ExprKind::Negate(inner) | ExprKind::Not(inner) = &operand.kind {
            operand = inner;
        }
        let is_literal = matches!(operand.kind, ExprKind::Int(_, None));
        match self.table.number(&target) {
            Literal::Integer if is_literal => self.table.unify(&source, &target),
            Literal::None => self.table.unify(&source, &target),
            _ => {}
        }
        target
    }

    /// The result of an arithmetic operator, unless it depends on a type that is not known yet.
    pub(super) fn operator(&mut self, operator: Operator, left: &Ty, right: &Ty) -> Option<Ty> {
        let is_number = |ty| self.table.number(ty) != Literal::None;
        Some(match (self.table.head(left), self.table.head(right)) {
            _ if is_number(left) && matches!(operator, Operator::Shl | Operator::Shr) => {
                left.clone()
            }
            _ if is_number(left) && is_number(right) => self.same(left, right),
            (
                own @ Ty::Named("Tensor" | "Dim" | "bool" | "str", _),
                Ty::Var(_) | Ty::Int(_) | Ty::Named(..),
            )
            | (
                Ty::Var(_) | Ty::Int(_) | Ty::Named("f64", _),
                own @ Ty::Named("Tensor" | "Dim", _),
            ) => {
                self.unknown([left, right]);
                own
            }
            _ if self.table.is_open(right) => return None,
            (Ty::Adt(..), _) => {
                let result = self.table.fresh();
                let method = self.method(left, operator.spelling().1, &[]);
                self.table.unify(&method, &Ty::named("Fn", [left, right, &result].map(Ty::clone)));
                result
            }
            _ => self.unknown([left, right]),
        })
    }
}
