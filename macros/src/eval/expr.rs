//! Expressions that compute values and places.

use std::rc::Rc;

use super::call::Callable;
use super::infer::Ty;
use super::place::Place;
use super::resolve::Definition;
use super::value::{Kind, Range, Value};
use super::{Evaluator, Exit, Flow, MAX_STEPS, fail};
use crate::ast::{Expr, ExprKind, Item, Name, Operator, Path, Type};
use crate::error::with_suggestion;

impl Evaluator<'_> {
    pub(super) fn eval(&mut self, expr: &Expr) -> Flow<Value> {
        let fuel = self.fuel;
        let result = match self.spend(1).and_then(|()| self.eval_kind(expr)) {
            Ok(value) => self.settle(value, expr.loc),
            // The innermost expression that used most of the steps is the one to blame.
            Err(Exit::OutOfFuel) if fuel > MAX_STEPS / 2 => Err(self.out_of_fuel(expr.loc)),
            result => result,
        };
        self.locate(result, expr.loc)
    }

    pub(super) fn eval_all(&mut self, exprs: &[Expr]) -> Flow<Vec<Value>> {
        exprs.iter().map(|expr| self.eval(expr)).collect()
    }

    pub(super) fn test(&mut self, condition: &Expr) -> Flow<bool> {
        let value = self.eval(condition)?.get();
        self.locate(value, condition.loc)
    }

    fn eval_kind(&mut self, expr: &Expr) -> Flow<Value> {
        Ok(match &expr.kind {
            ExprKind::Int(value, ty) => Value::Int(*value, *ty),
            ExprKind::Float(value) => Value::Float(*value),
            ExprKind::Bool(value) => Value::Bool(*value),
            ExprKind::Str(text) => Value::Str(text.clone()),
            ExprKind::Path(_) | ExprKind::Field(..) | ExprKind::Index(..) | ExprKind::Deref(_) => {
                self.place(expr)?.get().by_value()
            }
            ExprKind::BorrowMut(inner) => Value::Ref(self.place(inner)?),
            ExprKind::Tuple(elements) => Value::tuple(self.eval_all(elements)?),
            ExprKind::List(elements) => Value::list(self.eval_all(elements)?),
            ExprKind::Repeat { value, count } => {
                let (value, count) = (self.eval(value)?, self.eval(count)?.get()?);
                self.spend(count)?;
                Value::list(vec![value; count])
            }
            ExprKind::Struct { path, fields, base } => self.construct(path, fields, base)?,
            ExprKind::Range { start, end, inclusive } => self.range(start, end, *inclusive)?,
            ExprKind::Negate(operand) | ExprKind::Not(operand) => {
                let operand = self.eval(operand)?.load();
                self.visit(expr.loc);
                self.unary(matches!(expr.kind, ExprKind::Negate(_)), operand)?
            }
            ExprKind::Binary(operator, left, right) => {
                let (left, right) = (self.eval(left)?, self.eval(right)?);
                self.visit(expr.loc);
                self.binary(*operator, left, right)?
            }
            ExprKind::And(left, right) => Value::Bool(self.test(left)? && self.test(right)?),
            ExprKind::Or(left, right) => Value::Bool(self.test(left)? || self.test(right)?),
            ExprKind::Assign { operator, target, value } => {
                // An overloaded `+=` is a method call, so its receiver comes first.
                let is_call = operator.is_some()
                    && matches!(self.types.of(target.loc), Ty::Adt(..) | Ty::Named("Tensor", _));
                let early = is_call.then(|| self.place(target)).transpose()?;
                let value = self.eval(value)?;
                let place = match (early, &target.kind) {
                    (Some(place), _) => place,
                    (_, ExprKind::Deref(borrow)) if operator.is_none() => {
                        match self.place(borrow)? {
                            holder if let Value::Ref(slot) = holder.get() => slot.slot_for(&value),
                            boxed => boxed,
                        }
                    }
                    _ => self.place(target)?,
                };
                self.visit(expr.loc);
                self.assign(*operator, place, value)?;
                Value::unit()
            }
            ExprKind::Cast(value, ty) => match (self.eval(value)?, self.types.of(expr.loc)) {
                (value, Ty::Int(aliased)) => value.cast(&Type::Int(*aliased))?,
                (value, Ty::Named("f64", _)) => value.cast(&Type::Float)?,
                (value, _) => value.cast(ty)?,
            },
            ExprKind::Call(callee, arguments) => {
                let (callee, arguments) = (self.place(callee)?.get(), self.eval_all(arguments)?);
                self.visit(expr.loc);
                self.call(&callee, arguments)?
            }
            ExprKind::Method { receiver, name, arguments, turbofish } => {
                let (receiver, arguments) = self.operands(receiver, arguments)?;
                self.visit(expr.loc);
                self.result_type = self.types.of(expr.loc).clone();
                let result =
                    self.call_method(receiver, name, &self.types.via(expr.loc), arguments)?;
                match (&**name, turbofish.first()) {
                    ("collect" | "sum" | "product", Some(output)) => self.coerce(result, output)?,
                    _ => result,
                }
            }
            ExprKind::Closure { code, moves, mentions } => {
                let mut frame = self.frame.clone();
                frame.locals.retain(|(name, _)| mentions.contains(name));
                let frame = if *moves { frame.moved() } else { frame };
                Callable::Closure { code: code.clone(), frame, moves: *moves }.into()
            }
            ExprKind::Format(parts) => {
                let mut text = String::new();
                for (part, debug) in parts {
                    text += &self.eval(part)?.show(*debug);
                }
                self.spend(text.len())?;
                Value::Str(text.into())
            }
            _ => return self.control_flow(expr),
        })
    }

    pub(super) fn place(&mut self, expr: &Expr) -> Flow<Place> {
        let place = match &expr.kind {
            ExprKind::Path(path) => self.variable(path),
            ExprKind::Deref(inner) => self.place(inner).map(Place::follow),
            ExprKind::Field(base, name) => field(self.place(base)?.follow(), name),
            ExprKind::Index(base, index) => element(self.place(base)?.follow(), self.eval(index)?),
            _ => self.eval(expr).map(Place::new),
        };
        self.locate(place, expr.loc)
    }

    fn variable(&mut self, path: &Path) -> Flow<Place> {
        if let [name] = path.segments.as_slice()
            && let Some((_, place)) = self.frame.locals.iter().rfind(|(local, _)| local == name)
        {
            return match place.get() {
                Value::Failed => Err(Exit::Reported),
                _ => Ok(place.clone()),
            };
        }
        self.visit(path.loc);
        self.global(path).map(Place::new)
    }

    /// The receiver and the arguments of a method call.
    fn operands(&mut self, receiver: &Expr, arguments: &[Expr]) -> Flow<(Place, Vec<Value>)> {
        let place = self.place(receiver)?;
        if arguments.is_empty() || place.clone().follow().is_slice() {
            return Ok((place, self.eval_all(arguments)?));
        }
        let before = place.get().load();
        let arguments = self.eval_all(arguments)?;
        // Rust lets the arguments change a receiver only if it was copied before them.
        Ok((
            if place.get().load().is_still(&before) { place } else { Place::new(before) },
            arguments,
        ))
    }

    fn assign(&mut self, operator: Option<Operator>, place: Place, value: Value) -> Flow<()> {
        let value = match (operator, place.get(), value) {
            (Some(operator), Value::Compound(Kind::Adt(..), _), value) => {
                let method = format!("{}_assign", operator.spelling().1);
                return self.call_operator(place, &method, vec![value]).map(drop);
            }
            (Some(operator), old, value) => self.binary(operator, old, value)?,
            // A variable keeps its type, which is all that tells what these become.
            (None, Value::Int(_, ty), Value::Int(value, None)) => Value::int(Some(value), ty)?,
            (None, Value::Float(_), Value::Int(value, _)) => Value::Float(value as f64),
            (None, Value::Dim(_), value) => Value::Dim(value.get()?),
            (None, _, value) => value,
        };
        place.replace(value).map(drop)
    }

    fn range(
        &mut self,
        start: &Option<Box<Expr>>,
        end: &Option<Box<Expr>>,
        inclusive: bool,
    ) -> Flow<Value> {
        let mut ty = None;
        let mut bound = |expr: &Expr| match self.eval(expr)?.load() {
            Value::Int(value, known) => {
                ty = ty.or(known);
                Ok(value)
            }
            Value::Dim(_) => fail!(
                "a range's bounds must be integers, and a `Dim` may be known only at run time\n\
                 help: loop over a constant, or use `Tensor::arange`"
            ),
            other => other.mismatch("an integer"),
        };
        let start = start.as_deref().map(&mut bound).transpose()?;
        let end = end.as_deref().map(&mut bound).transpose()?;
        Ok(Value::Range(Range { start, end: end.map(|end| end + i128::from(inclusive)), ty }))
    }

    fn construct(
        &mut self,
        path: &Path,
        fields: &[(Name, Expr)],
        base: &Option<Box<Expr>>,
    ) -> Flow<Value> {
        let (adt, index) = match self.resolve(path)? {
            Definition::Item(Item::Adt(adt)) if adt.variants.len() == 1 => (adt, 0),
            Definition::Variant(adt, index) => (adt, index),
            _ => fail!("cannot find the struct `{path}` in this model or its libraries"),
        };
        let declared = &adt.variants[index].fields;
        let mut values = vec![None; declared.len()];
        for (name, value) in fields {
            let at = field_index(&Kind::Adt(adt.clone(), index), declared.len(), name)?;
            values[at] = Some(self.eval(value)?);
        }
        let base = match base.as_deref().map(|base| self.eval(base)).transpose()? {
            Some(Value::Default) => self.default_of_adt(&adt)?.elements(),
            base => base.and_then(|base| base.load().elements()),
        };
        let values = values.into_iter().enumerate().map(|(at, value)| {
            match value.or_else(|| base.as_ref()?.1.get(at).cloned()) {
                Some(value) => Ok(value),
                None => fail!("missing field `{}` of `{path}`", declared[at].0),
            }
        });
        let values = values.collect::<Flow<_>>()?;
        self.instantiate(&adt, index, values)
    }
}

pub(super) fn field_index(kind: &Kind, count: usize, name: &Name) -> Flow<usize> {
    if let Some(index) = (0..count).find(|index| kind.field_name(*index) == *name) {
        return Ok(index);
    }
    let known: Vec<_> = (0..count).map(|index| kind.field_name(index)).collect();
    let owner = Value::Compound(kind.clone(), Rc::default()).type_name();
    let message = format!("`{owner}` has no field `{name}`");
    Err(with_suggestion(message, name, known.iter().map(|name| &**name)).into())
}

fn field(base: Place, name: &Name) -> Flow<Place> {
    match base.get() {
        Value::Compound(kind, fields) => Ok(base.child(field_index(&kind, fields.len(), name)?)),
        other => fail!("`{}` has no field `{name}`", other.type_name()),
    }
}

fn element(base: Place, index: Value) -> Flow<Place> {
    let Some(length) = base.length().map(|length| length as i128) else {
        return match base.get() {
            Value::Tensor(_) => fail!("a tensor cannot be indexed\nhelp: use `narrow` or `select`"),
            other => other.mismatch("a `Vec` or an array"),
        };
    };
    match index.load() {
        Value::Int(index, _) if (0..length).contains(&index) => Ok(base.child(index as usize)),
        Value::Int(index, _) => fail!("index {index} is out of bounds for a length of {length}"),
        Value::Range(range) => {
            let (start, end) = (range.start.unwrap_or(0), range.end.unwrap_or(length));
            if start < 0 || start > end || end > length {
                fail!("range {start}..{end} is out of bounds for a length of {length}");
            }
            Ok(base.slice(start as usize..end as usize))
        }
        other => other.mismatch("an index"),
    }
}
