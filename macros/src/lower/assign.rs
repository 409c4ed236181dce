//! Assignments. One that destructures becomes a `let`, and an assignment to each place.

use syn::Expr as Syn;

use super::{Lowering, member};
use crate::ast::{ExprKind, Name, Path, Pattern, Statement, Type};

impl Lowering<'_> {
    pub(super) fn assignment(&mut self, assignment: &syn::ExprAssign) -> ExprKind {
        let mut statements = Vec::new();
        let pattern = self.assignee(&assignment.left, &mut statements);
        let value = self.expr(&assignment.right);
        if let Pattern::Name(..) = pattern
            && let Some(Statement::Expr(only)) = statements.pop()
            && let ExprKind::Assign { target, .. } = only.kind
        {
            return ExprKind::Assign { operator: None, target, value: Box::new(value) };
        }
        let (pattern, value) = (Box::new(pattern), Some(value));
        statements
            .insert(0, Statement::Let { pattern, ty: Type::Inferred, value, otherwise: None });
        ExprKind::Block { label: None, statements, result: None }
    }

    /// The pattern that `target` stands for. Each place in it becomes a variable, and a statement
    /// that assigns from that.
    fn assignee(&mut self, target: &Syn, statements: &mut Vec<Statement>) -> Pattern {
        let mut all = |this: &mut Self, parts: Vec<&Syn>| {
            parts.into_iter().map(|part| this.assignee(part, statements)).collect::<Vec<_>>()
        };
        match target {
            Syn::Paren(syn::ExprParen { expr, .. }) | Syn::Group(syn::ExprGroup { expr, .. }) => {
                match self.assignee(expr, statements) {
                    rest @ Pattern::Rest(_) => Pattern::Tuple(vec![rest]),
                    pattern => pattern,
                }
            }
            Syn::Infer(_) => Pattern::Wild,
            Syn::Range(_) => Pattern::Rest(None),
            Syn::Tuple(tuple) => Pattern::Tuple(all(self, tuple.elems.iter().collect())),
            Syn::Array(array) => Pattern::Slice(all(self, array.elems.iter().collect())),
            Syn::Call(call) if let Syn::Path(name) = &*call.func => {
                Pattern::TupleStruct(self.path(&name.path), all(self, call.args.iter().collect()))
            }
            Syn::Struct(record) => {
                let names = record.fields.iter().map(|field| member(&field.member));
                let patterns = all(self, record.fields.iter().map(|field| &field.expr).collect());
                Pattern::Struct(self.path(&record.path), names.zip(patterns).collect())
            }
            place => {
                let target = self.boxed(place);
                let span = self.spans.get(target.loc);
                let name = Name::from(format!("#{}", target.loc.0));
                let path = Path::of(name.clone(), self.loc(span));
                let value = Box::new(self.at(span, ExprKind::Path(path)));
                let assign = ExprKind::Assign { operator: None, target, value };
                statements.push(Statement::Expr(self.at(span, assign)));
                Pattern::Name(name, self.loc(span))
            }
        }
    }
}
