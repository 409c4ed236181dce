//! The names that generated code shares with the skeletons, and with other parts of itself.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::{Place, Term, Type};

/// An integer that a skeleton or CUDA itself defines.
pub fn given(name: &str) -> Term {
    Term::given(name, Type::Index)
}

pub fn block_number() -> Term {
    given("block").cast(Type::Index)
}

pub fn thread_number() -> Term {
    given("threadIdx.x").cast(Type::Index)
}

/// Which of its block's teams the thread is in.
pub fn team() -> Term {
    Term::call("Threads::row", [], Type::Index)
}

/// The thread's place in its team.
pub fn rank() -> Term {
    Term::call("Threads::rank", [], Type::Index)
}

/// Whether the launch goes through its rows last to first.
pub fn is_reversed() -> Term {
    Term::given("is_reversed", Type::BOOL)
}

/// Whether no index check has failed.
pub fn is_sound() -> Term {
    Term::given("(*fault == 0)", Type::BOOL)
}

/// The piece, for its skeleton.
pub fn itself() -> Term {
    Term::given("*this", Type::Opaque)
}

/// A call of a skeleton that is given the piece, its block and perhaps `begin`.
pub fn skeleton(function: &str, starts_early: bool) -> Term {
    let begin = starts_early.then(|| Term::given("begin", Type::Opaque));
    Term::call(function, [itself(), given("block")].into_iter().chain(begin), Type::Opaque)
}

pub fn binding(kernel: &Kernel, buffer: usize) -> Term {
    Term::given(format!("b{buffer}"), Type::Pointer(kernel.bindings[buffer].dtype))
}

/// An address in a binding, which may depend on the variable `batch`.
pub fn address(kernel: &Kernel, buffer: usize, offset: Expr) -> Term {
    binding(kernel, buffer).offset(offset)
}

/// A variable that belongs to the row `lag` steps behind the current one.
pub fn lagged(name: &str, ty: Type, lag: i64) -> Place {
    match lag {
        0 => Place::new(name, ty),
        1.. => Place::new(format!("{name}_back{lag}"), ty),
        _ => Place::new(format!("{name}_on{}", -lag), ty),
    }
}

/// The one of `choices` whose number a parameter holds.
pub fn by_number(parameter: &str, choices: Vec<Term>) -> Term {
    let numbered = choices.into_iter().enumerate().rev();
    let chosen = numbered.reduce(|(_, rest), (number, own)| {
        (number, given(parameter).equals(number as i64).select(own, rest))
    });
    chosen.expect("there is a choice").1
}
