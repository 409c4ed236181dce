//! Blocks, branches and loops.

use super::iter::Iter;
use super::value::Value;
use super::{Evaluator, Exit, Flow, fail};
use crate::ast::{Arm, Expr, ExprKind, Name, Pattern, Statement};

impl Evaluator<'_> {
    pub(super) fn control_flow(&mut self, expr: &Expr) -> Flow<Value> {
        match &expr.kind {
            ExprKind::Block { label, statements, result } => {
                let outcome = self.scoped(|this| {
                    statements.iter().try_for_each(|statement| this.execute(statement))?;
                    this.eval_or_unit(result)
                });
                match outcome {
                    Err(Exit::Break(to, value)) if to.is_some() && to == *label => Ok(*value),
                    outcome => outcome,
                }
            }
            ExprKind::Matches(pattern, subject) => {
                let subject = self.eval(subject)?;
                self.bind(pattern, subject).map(Value::Bool)
            }
            ExprKind::If { condition, then, otherwise } => {
                let taken = self.scoped(|this| this.eval_if(Some(condition), then))?;
                taken.map_or_else(|| self.eval_or_unit(otherwise), Ok)
            }
            ExprKind::Match(subject, arms) => self.choose(subject, arms),
            ExprKind::Loop { label, condition, body } => {
                self.repeat(label, |this| Ok(this.eval_if(condition.as_deref(), body)?.is_some()))
            }
            ExprKind::For { label, pattern, items, body } => {
                let items: Iter = self.eval(items)?.get()?;
                self.repeat(label, |this| {
                    this.visit(expr.loc);
                    let Some(item) = items.next(this)? else { return Ok(false) };
                    this.destructure(pattern, item)?;
                    this.eval(body).map(|_| true)
                })
            }
            ExprKind::Break(label, value) => {
                Err(Exit::Break(label.clone(), Box::new(self.eval_or_unit(value)?)))
            }
            ExprKind::Continue(label) => Err(Exit::Continue(label.clone())),
            ExprKind::Return(value) => Err(Exit::Return(Box::new(self.eval_or_unit(value)?))),
            ExprKind::Try(option) => {
                let option: Option<Value> = self.eval(option)?.get()?;
                option.ok_or_else(|| Exit::Return(Box::new(None::<Value>.into())))
            }
            ExprKind::Panic(message) => Err(self.eval(message)?.show(false).into()),
            ExprKind::Print(line) => {
                eprintln!("{}", self.eval(line)?.show(false));
                Ok(Value::unit())
            }
            _ => Err(Exit::Reported),
        }
    }

    /// Runs `body`, then forgets the variables that it bound.
    fn scoped<T>(&mut self, body: impl FnOnce(&mut Self) -> Flow<T>) -> Flow<T> {
        let outer = self.frame.locals.len();
        let result = body(self);
        self.frame.locals.truncate(outer);
        result
    }

    fn eval_or_unit(&mut self, expr: &Option<Box<Expr>>) -> Flow<Value> {
        expr.as_deref().map_or_else(|| Ok(Value::unit()), |expr| self.eval(expr))
    }

    fn eval_if(&mut self, condition: Option<&Expr>, body: &Expr) -> Flow<Option<Value>> {
        let holds = condition.map_or(Ok(true), |condition| self.test(condition))?;
        holds.then(|| self.eval(body)).transpose()
    }

    fn execute(&mut self, statement: &Statement) -> Flow<()> {
        let (pattern, ty, initialiser, otherwise) = match statement {
            Statement::Expr(expr) => return self.eval(expr).map(drop),
            Statement::Let { pattern, value: None, .. } => {
                self.bind_all(pattern, &Value::unit());
                return Ok(());
            }
            Statement::Let { pattern, ty, value: Some(value), otherwise } => {
                (pattern, ty, value, otherwise)
            }
        };
        let value = self.eval(initialiser).and_then(|value| self.coerce(value, ty));
        match (self.locate(value, initialiser.loc), otherwise) {
            // Go on, to report the errors that do not depend on this one.
            (Err(Exit::Reported), None) => self.bind_all(pattern, &Value::Failed),
            (value, None) => {
                let bound = self.destructure(pattern, value?);
                self.locate(bound, initialiser.loc)?;
            }
            (value, Some(otherwise)) => {
                let outer = self.frame.locals.len();
                if !self.bind(pattern, value?)? {
                    self.frame.locals.truncate(outer);
                    self.eval(otherwise)?;
                }
            }
        }
        Ok(())
    }

    fn choose(&mut self, subject: &Expr, arms: &[Arm]) -> Flow<Value> {
        let subject = self.eval(subject)?;
        // A guard is tried for each alternative that matches.
        let cases = arms.iter().flat_map(|arm| {
            let alternatives = match &arm.pattern {
                Pattern::Or(cases) => cases,
                only => std::slice::from_ref(only),
            };
            alternatives.iter().map(move |pattern| (arm, pattern))
        });
        for (arm, pattern) in cases {
            let taken = self.scoped(|this| match this.bind(pattern, subject.clone())? {
                true => this.eval_if(arm.guard.as_ref(), &arm.body),
                false => Ok(None),
            })?;
            if let Some(value) = taken {
                return Ok(value);
            }
        }
        fail!("no arm matches {}", subject.show(true))
    }

    /// Runs `turn` until it returns false or breaks.
    fn repeat(
        &mut self,
        label: &Option<Name>,
        mut turn: impl FnMut(&mut Self) -> Flow<bool>,
    ) -> Flow<Value> {
        let is_mine = |target: &Option<Name>| target.is_none() || target == label;
        loop {
            match self.scoped(&mut turn) {
                Ok(true) => {}
                Ok(false) => return Ok(Value::unit()),
                Err(Exit::Continue(target)) if is_mine(&target) => {}
                Err(Exit::Break(target, value)) if is_mine(&target) => return Ok(*value),
                Err(exit) => return Err(exit),
            }
        }
    }
}
