//! The member functions that `attention_scores.cuh` calls at each score.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, Modifier, Scalar, ValueId};
use tensorweld_ir::loops::{Block, Place, Point, Term, Type, evaluate, is_rounded};

use crate::names::{binding, given};
use crate::piece::Members;

const ALL: [Modifier; 7] = {
    use Modifier::{Factor, Mask, Page, Score, Sink, Slope, Tiles};
    [Score, Slope, Mask, Tiles, Factor, Sink, Page]
};

pub fn write(members: &mut Members, kernel: &Kernel) {
    let (maps, result) = (kernel.modifiers(), Place::new("value", Type::F32));
    for kind in ALL {
        let map = maps.iter().find(|own| own.0 == kind).map(|own| &own.1);
        let name = format!("{kind:?}").to_lowercase();
        members.constants(&[(&format!("HAS_{}", name.to_uppercase()), map.is_some().into())]);
        let signature =
            format!("{name}(Index batch, Index row, Index col, float& value, float product)");
        let body = map.map(|map| Variables(map).lower(&result)).unwrap_or_default();
        members.procedure(signature, std::slice::from_ref(&result), &body);
    }
}

struct Variables<'k>(&'k Kernel);

impl Variables<'_> {
    /// Leaves the last value in `result`.
    fn lower(&self, result: &Place) -> Block {
        let (mut block, last) = (Block::default(), self.0.ids().end - 1);
        for id in self.0.needed_for([last], |_| false) {
            let value = &self.0.body[id as usize];
            let term = match value.op {
                Scalar::Load { buffer, offset, ref guard } => {
                    binding(self.0, buffer).offset(self.index(offset)).load_if(self.holds(guard))
                }
                _ => evaluate(value, self).unwrap_or(Term::given("product", Type::F32)),
            };
            block.define(
                format!("v{id}"),
                if is_rounded(value) { term.rounded(value.dtype) } else { term },
            );
        }
        block.assign(result, self.value(last));
        block
    }
}

impl Point for Variables<'_> {
    fn value(&self, id: ValueId) -> Term {
        Place::new(format!("v{id}"), Type::holding(self.0.dtype(id))).get()
    }

    fn coordinate(&self, var: Var) -> Term {
        given(&format!("{var:?}").to_lowercase())
    }
}
