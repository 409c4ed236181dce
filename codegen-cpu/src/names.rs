//! The names that a body shares with the runtime, and with other parts of itself.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Term, Type};

use crate::print::memory_type;

/// An integer that the runtime defines, such as a field of the `tile`.
pub fn given(name: &str) -> Term {
    Term::given(name, Type::Index)
}

/// A counter that goes through the tile's `rows` or `cols`.
pub fn over_tile(counter: &str, axis: &str) -> Loop {
    Loop::new(counter, given(&format!("tile.{axis}.start")), given(&format!("tile.{axis}.end")))
}

/// Room for a value at each point of a run.
pub fn run_of(name: impl AsRef<str>, ty: Type) -> Place {
    Place::array(name, ty, [given("RUN as i64")])
}

/// The lanes of a run that are in use, as a slice.
pub fn filled(run: &Place) -> Term {
    Term::call(".first", [run.get(), Term::named("n")], Type::Opaque)
}

pub fn method(
    receiver: &Term,
    name: &str,
    arguments: impl IntoIterator<Item = Term>,
    ty: Type,
) -> Term {
    Term::call(format!(".{name}"), [receiver.clone()].into_iter().chain(arguments), ty)
}

/// A kernel's values and bindings as variables.
#[derive(Clone, Copy)]
pub struct Variables<'k>(pub &'k Kernel);

impl Variables<'_> {
    pub fn place(self, id: ValueId) -> Place {
        Place::new(format!("v{id}"), Type::holding(self.0.dtype(id)))
    }

    pub fn binding(self, buffer: usize) -> Term {
        Place::new(format!("b{buffer}"), Type::Pointer(self.0.bindings[buffer].dtype)).get()
    }

    pub fn define_bindings(self, block: &mut Block) {
        for (number, binding) in self.0.bindings.iter().enumerate() {
            let function = format!("call.buffer::<{}>", memory_type(binding.dtype));
            block.define(
                format!("b{number}"),
                Term::call(function, [(number as i64).into()], Type::Pointer(binding.dtype)),
            );
        }
    }

    /// A run of a binding from `offset` on if it `exists`, and otherwise one of zeros. Choosing where
    /// to load from leaves no branch or mask in the loop.
    pub fn or_zeros(self, exists: Term, buffer: usize, offset: Term) -> Term {
        let binding = self.binding(buffer);
        Term::call("or_zeros", [exists, binding.clone(), offset], binding.ty)
    }
}

impl Point for Variables<'_> {
    fn value(&self, id: ValueId) -> Term {
        self.place(id).get()
    }

    fn coordinate(&self, var: Var) -> Term {
        Term::named(format!("{var:?}").to_lowercase())
    }
}
