//! The loop form's statements.

use super::term::{Place, Term};
use crate::ReduceOp;

/// Statements whose variables end with them. A name may hide one from outside.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block(pub Vec<Statement>);

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// A variable that may change. Vectors start as zeros, and other types only if asked to.
    Declare {
        variable: Place,
        is_zeroed: bool,
    },
    /// A variable that does not change. For an array, another name for it.
    Let(Place, Term),
    Assign(Place, Term),
    For(Loop, Block),
    While(Term, Block),
    /// With no condition it only limits the life of its variables.
    If(Term, Block),
    /// Converts the value to the pointer's type. A vector is stored whole, or its first lanes.
    Store {
        address: Term,
        value: Term,
        lanes: Option<Term>,
    },
    /// The address is aligned to the vector. Lanes that are not loaded must be zero already.
    LoadVector {
        vector: Place,
        address: Term,
        lanes: Option<Term>,
    },
    /// Combines with `totals` what the rest of `workers` holds: a GPU's team of threads, or a
    /// CPU's run of lanes. The order is the same on every run.
    Reduce {
        op: ReduceOp,
        totals: Place,
        workers: Term,
    },
    /// A call, for its effect.
    Call(Term),
    Return,
}

/// `counter` goes from `start` to below `end`.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    pub counter: Place,
    pub start: Term,
    pub end: Term,
    pub step: Term,
    pub unroll: Unroll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unroll {
    /// The bounds are constants, so arrays that the counter indexes can be registers.
    Fully,
    By(i64),
}

impl Loop {
    pub fn new(counter: &str, start: impl Into<Term>, end: impl Into<Term>) -> Loop {
        let (start, end) = (start.into(), end.into());
        Loop { counter: Place::index(counter), start, end, step: 1.into(), unroll: Unroll::By(1) }
    }

    pub fn unrolled(counter: &str, count: impl Into<Term>) -> Loop {
        Loop { unroll: Unroll::Fully, ..Loop::new(counter, 0, count) }
    }

    pub fn step_by(self, step: impl Into<Term>) -> Loop {
        Loop { step: step.into(), ..self }
    }
}

impl Block {
    pub fn of(fill: impl FnOnce(&mut Block)) -> Block {
        let mut block = Block::default();
        fill(&mut block);
        block
    }

    pub fn push(&mut self, statement: Statement) {
        self.0.push(statement);
    }

    pub fn append(&mut self, other: Block) {
        self.0.extend(other.0);
    }

    pub fn declare(&mut self, variable: &Place) {
        self.push(Statement::Declare { variable: variable.clone(), is_zeroed: false });
    }

    pub fn declare_zeroed(&mut self, variable: &Place) {
        self.push(Statement::Declare { variable: variable.clone(), is_zeroed: true });
    }

    /// Names a value, and gives the term that reads it.
    pub fn define(&mut self, name: impl AsRef<str>, value: impl Into<Term>) -> Term {
        let value = value.into();
        let variable = Place::new(name, value.ty);
        self.push(Statement::Let(variable.clone(), value));
        variable.get()
    }

    pub fn assign(&mut self, place: &Place, value: impl Into<Term>) {
        self.push(Statement::Assign(place.clone(), value.into()));
    }

    pub fn store(&mut self, address: Term, value: Term) {
        self.push(Statement::Store { address, value, lanes: None });
    }

    pub fn call(&mut self, function: impl AsRef<str>, arguments: impl IntoIterator<Item = Term>) {
        self.push(Statement::Call(Term::call(function, arguments, super::term::Type::Opaque)));
    }

    /// `fill` is given the body and the counter.
    pub fn repeat(&mut self, header: Loop, fill: impl FnOnce(&mut Block, Term)) {
        let body = Block::of(|body| fill(body, header.counter.get()));
        self.push(Statement::For(header, body));
    }

    pub fn when(&mut self, condition: Term, fill: impl FnOnce(&mut Block)) {
        self.push(Statement::If(condition, Block::of(fill)));
    }

    /// Statements whose variables may hide those outside.
    pub fn scoped(&mut self, fill: impl FnOnce(&mut Block)) {
        self.when(Term::all([]), fill);
    }

    pub fn return_unless(&mut self, condition: Term) {
        self.when(condition.negated(), |then| then.push(Statement::Return));
    }
}
