//! Checks that a block declares what it uses, and that its types agree.

use super::block::{Block, Statement};
use super::term::{Kind, Place, Term, Type};
use crate::verify::{Verdict, ensure};

impl Block {
    /// `parameters` are the variables that the function is called with.
    pub fn verify(&self, parameters: &[Place]) -> Verdict {
        Scope(parameters.iter().map(|variable| (variable, true)).collect()).block(self)
    }
}

/// The visible variables, innermost last, each with whether it may change.
#[derive(Clone)]
struct Scope<'a>(Vec<(&'a Place, bool)>);

impl<'a> Scope<'a> {
    fn block(mut self, block: &'a Block) -> Verdict {
        block.0.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &'a Statement) -> Verdict {
        match statement {
            Statement::Declare { variable, .. } => self.0.push((variable, true)),
            Statement::Let(variable, value) => {
                self.typed(value, variable.get().ty)?;
                self.0.push((variable, variable.is_array()));
            }
            Statement::Assign(place, value) => {
                ensure!(self.place(place)?, "`{}` cannot change", place.name);
                self.typed(value, place.get().ty)?;
            }
            Statement::For(header, body) => {
                self.indices([&header.start, &header.end, &header.step])?;
                let mut inner = self.clone();
                inner.0.push((&header.counter, false));
                inner.block(body)?;
            }
            Statement::While(condition, body) | Statement::If(condition, body) => {
                self.typed(condition, Type::BOOL)?;
                self.clone().block(body)?;
            }
            Statement::Store { address, value, lanes } => {
                self.indices(lanes)?;
                match value.ty {
                    Type::Vector(dtype, _) => {
                        self.typed(address, Type::Pointer(dtype)).and(self.term(value))
                    }
                    _ => self.term(address).and(self.typed(value, address.element_type())),
                }?;
            }
            Statement::LoadVector { vector, address, lanes } => {
                let Type::Vector(dtype, _) = vector.get().ty else {
                    return Err(format!("`{}` is not a vector", vector.name));
                };
                self.place(vector)?;
                self.typed(address, Type::Pointer(dtype)).and(self.indices(lanes))?;
            }
            Statement::Reduce { totals, workers, .. } => {
                self.place(totals).and(self.term(workers))?
            }
            Statement::Call(call) => self.term(call)?,
            Statement::Return => {}
        }
        Ok(())
    }

    /// Whether the place may change.
    fn place(&self, place: &Place) -> Result<bool, String> {
        let declared = self.0.iter().rev().find(|(variable, _)| variable.name == place.name);
        let Some(&(variable, may_change)) = declared else {
            return Err(format!("`{}` is not declared", place.name));
        };
        let agrees = variable.ty == place.ty
            && variable.lengths.len() == place.lengths.len()
            && place.subscripts.len() <= place.lengths.len();
        ensure!(agrees, "`{}` is used with another type or rank than it has", place.name);
        self.indices(&place.subscripts).map(|()| may_change)
    }

    fn indices<'t>(&self, terms: impl IntoIterator<Item = &'t Term>) -> Verdict {
        terms.into_iter().try_for_each(|term| self.typed(term, Type::Index))
    }

    fn typed(&self, term: &Term, wanted: Type) -> Verdict {
        ensure!(term.ty == wanted, "{:?} is {:?}, not {wanted:?}", term.kind, term.ty);
        self.term(term)
    }

    fn term(&self, term: &Term) -> Verdict {
        let all = |terms: &[&Term], ty| terms.iter().try_for_each(|own| self.typed(own, ty));
        match &*term.kind {
            Kind::Literal(_) | Kind::Size(..) | Kind::Immediate(_) | Kind::Given(_) => Ok(()),
            Kind::Read(place) | Kind::Pack(place) => self.place(place).map(drop),
            Kind::Unary(_, x) | Kind::Round(_, x) => self.typed(x, term.ty),
            Kind::Binary(_, a, b) | Kind::Floored(_, a, b) => all(&[a, b], a.ty),
            Kind::MulAdd(a, b, c) => all(&[a, b, c], Type::F32),
            Kind::Select(holds, a, b) => self.typed(holds, Type::BOOL).and(all(&[a, b], term.ty)),
            Kind::Cast(x) => self.term(x),
            Kind::All(conditions) => all(&Vec::from_iter(conditions), Type::BOOL),
            Kind::ShiftRight(whole, at) | Kind::Offset(whole, at) | Kind::Lane(whole, at) => {
                ensure!(term.ty != Type::Opaque, "{:?} has no elements", whole.kind);
                self.term(whole).and(self.indices([at]))
            }
            Kind::Load { address, guard } => {
                ensure!(matches!(address.ty, Type::Pointer(_)), "{:?} is no pointer", address.kind);
                self.term(address).and(all(&Vec::from_iter(guard), Type::BOOL))
            }
            Kind::Call(_, arguments) => arguments.iter().try_for_each(|own| self.term(own)),
        }
    }
}
