//! Lowers a kernel's values at the few points that one thread has.
//!
//! What points share is computed once. Their offsets are simplified with each point's coordinates put
//! in, so neighbours are found to share a word or a quad, and move together.

use std::collections::HashMap;
use std::rc::Rc;

use tensorweld_ir::kernel::{Access, Guard, Kernel, Scalar, Store, ValueId};
use tensorweld_ir::loops::{Block, Kind, Point, Term, Type, evaluate, is_rounded};
use tensorweld_ir::{BinaryOp, DType, Expr, Literal, Var};

use crate::draft::{Draft, is_wide};
use crate::memory::{self, QUAD, WORD};
use crate::print::LONG;
use crate::target::BUSY_THREADS;

/// A point, in terms of a draft's variables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct At {
    pub batch: Expr,
    pub row: Expr,
    pub col: Expr,
}

impl At {
    pub fn new(row: Expr, col: Expr) -> At {
        At { batch: Expr::ZERO, row, col }
    }

    /// The points of the `run`th stretch of `lanes` columns.
    pub fn run(self, run: Expr, lanes: i64) -> Vec<At> {
        (0..lanes).map(|lane| At { col: run * lanes + lane, ..self }).collect()
    }
}

/// What is at hand in one block. An inner block works on a clone.
#[derive(Clone)]
pub struct Points<'d> {
    draft: &'d Draft<'d>,
    kernel: &'d Kernel,
    /// Which values change with the batch, the row and the column.
    varies: Rc<[Vec<bool>; 3]>,
    known: HashMap<(ValueId, At), Term>,
    positions: HashMap<(ValueId, At), Expr>,
    fetched: HashMap<(&'static str, usize, Expr, Guard), Term>,
}

/// How many neighbouring columns a thread takes: enough to store whole words, and if there are
/// `points` to spare, to move quads.
pub fn lanes(kernel: &Kernel, points: Expr) -> i64 {
    let size = |buffer: usize| kernel.bindings[buffer].dtype.size() as i64;
    let stored = kernel.stores.iter().filter(|own| !own.is_per_row()).filter_map(Store::buffer);
    let stored = stored.map(size).fold(4, i64::min);
    let loaded = kernel.body.iter().filter_map(|value| match value.op {
        Scalar::Load { buffer, offset, .. } if offset.uses(Var::Col) => Some(size(buffer)),
        _ => None,
    });
    let wanted = match points.at_bounds() >= BUSY_THREADS {
        true => 16 / loaded.fold(stored, i64::min).max(2),
        false => 4 / stored,
    };
    dividing(kernel.cols, wanted)
}

/// The largest power of two, up to `most`, that divides the size.
pub fn dividing(size: Expr, most: i64) -> i64 {
    [16, 8, 4, 2].into_iter().find(|&own| own <= most && size.is_multiple_of(own)).unwrap_or(1)
}

impl<'d> Points<'d> {
    pub fn new(draft: &'d Draft<'d>, kernel: &'d Kernel) -> Points<'d> {
        let varies = [Var::Batch, Var::Row, Var::Col].map(|var| kernel.varies_with(var)).into();
        let (known, positions, fetched) = Default::default();
        Points { draft, kernel, varies, known, positions, fetched }
    }

    /// Points that give a value the same key give it the same result.
    pub fn key(&self, id: ValueId, at: At) -> (ValueId, At) {
        let kept = |axis: usize, own| if self.varies[axis][id as usize] { own } else { Expr::ZERO };
        (id, At { batch: kept(0, at.batch), row: kept(1, at.row), col: kept(2, at.col) })
    }

    pub fn give(&mut self, id: ValueId, at: At, value: Term) {
        self.known.insert(self.key(id, at), value);
    }

    pub fn give_accumulators(&mut self, at: At, accumulators: &[Term]) {
        for id in self.kernel.ids() {
            if let Scalar::Accumulator(number) = *self.kernel.op(id) {
                let (value, dtype) = (accumulators[number].clone(), self.kernel.dtype(id));
                self.give(id, at, value.cast(Type::holding(dtype)));
            }
        }
    }

    fn needed(&self, roots: &[ValueId], at: At) -> Vec<ValueId> {
        let is_known = |id| self.known.contains_key(&self.key(id, at));
        self.kernel.needed_for(roots.iter().copied(), is_known)
    }

    /// Computes what the roots need that is the same in every column.
    pub fn hoist(&mut self, block: &mut Block, roots: &[ValueId], at: At) {
        let mut needed = self.needed(roots, at);
        needed.retain(|&id| !self.varies[2][id as usize]);
        self.values(block, &needed, at);
    }

    pub fn values(&mut self, block: &mut Block, roots: &[ValueId], at: At) -> Vec<Term> {
        for id in self.needed(roots, at) {
            let value = &self.kernel.body[id as usize];
            let term = match value.op {
                Scalar::Load { buffer, offset, ref guard } => {
                    let guard = guard.iter().map(|&bound| self.placed(bound, at)).collect();
                    self.load(block, buffer, self.placed(offset, at), guard)
                }
                // Integer arithmetic needs none of the care that a float's takes.
                Scalar::Field { byte, shift, bits, bias } => {
                    let here = Here(self, at);
                    let shifted = Term::new(
                        Type::Index,
                        Kind::ShiftRight(here.value(byte), here.index(shift)),
                    );
                    (shifted.binary(BinaryOp::And, (1 << bits) - 1) - i64::from(bias))
                        .cast(Type::F32)
                }
                Scalar::MulAdd(a, b, c) => {
                    Term::call("fused", [a, b, c].map(|id| Here(self, at).value(id)), Type::F32)
                }
                Scalar::Index(e) if is_wide(e) => self.long_index(self.placed(e, at)),
                _ => evaluate(value, &Here(self, at)).expect("the skeleton has given the rest"),
            };
            let term = if is_rounded(value) { term.rounded(value.dtype) } else { term };
            let term = self.draft.define(block, &format!("v{id}"), term);
            if let Scalar::Position { extent, .. } = value.op {
                let position = self.draft.variable(term.clone().cast(Type::Index), extent);
                self.positions.insert(self.key(id, at), position);
            }
            self.give(id, at, term);
        }
        roots.iter().map(|&id| Here(self, at).value(id)).collect()
    }

    /// The last value.
    pub fn result(&mut self, block: &mut Block, at: At) -> Term {
        self.values(block, &[self.kernel.ids().end - 1], at).remove(0)
    }

    fn placed(&self, e: Expr, at: At) -> Expr {
        e.substitute(&|var| match var {
            Var::Batch => Some(at.batch),
            Var::Row => Some(at.row),
            Var::Col => Some(at.col),
            Var::Value(id) => Some(self.positions[&self.key(id, at)]),
            _ => None,
        })
    }

    /// An index that counts past 32 bits, as a large dropout's does.
    fn long_index(&self, e: Expr) -> Term {
        let constant = |value| Term::literal(Literal::Int(value), DType::I64);
        e.terms().into_iter().fold(constant(0), |sum, term| {
            let factors = term.atoms.iter().map(|&atom| {
                let factor = tensorweld_ir::Term { atoms: vec![atom], coefficient: 1 }.into();
                self.draft.needs_32_bits(factor);
                self.draft.index(factor).cast(LONG)
            });
            sum + factors.fold(constant(term.coefficient), |product, factor| product * factor)
        })
    }

    fn holds(&self, guard: &[Expr]) -> Term {
        Term::all(guard.iter().filter(|bound| !bound.is_non_negative()).map(|&bound| {
            self.draft.needs_32_bits(bound);
            self.draft.index(bound).is_non_negative()
        }))
    }

    fn load(&mut self, block: &mut Block, buffer: usize, offset: Expr, guard: Guard) -> Term {
        let dtype = self.kernel.bindings[buffer].dtype;
        let (per_word, ty) = (4 / dtype.size() as i64, Type::holding(dtype));
        let place_in = |count: i64| (count > 0).then(|| (offset % count).as_const()).flatten();
        let mut fetch = |what: &'static str, at: Expr, ty: Type| {
            let key = (what, buffer, at, guard.clone());
            if !self.fetched.contains_key(&key) {
                let read = memory::read(what, buffer, self.draft.index(at), self.holds(&guard), ty);
                self.fetched.insert(key.clone(), self.draft.define(block, "loaded", read));
            }
            self.fetched[&key].clone()
        };
        let (word, part) = match (place_in(4 * per_word), place_in(per_word)) {
            (Some(place), _) => {
                let quad = fetch("quad", offset / (4 * per_word), QUAD);
                (quad.lane(place / per_word), place % per_word)
            }
            (_, Some(part)) => (fetch("word", offset / per_word, WORD), part),
            _ => return fetch("load", offset, ty),
        };
        Term::call(format!("unpack_{dtype}"), [word, part.into()], ty)
    }

    /// Makes those of the kernel's stores that are `wanted`, after all of the points' loads.
    pub fn store(&mut self, block: &mut Block, points: &[At], wanted: impl Fn(&Store) -> bool) {
        let stores = Vec::from_iter(self.kernel.stores.iter().filter(|store| wanted(store)));
        let roots = Vec::from_iter(stores.iter().flat_map(|store| store.operands()));
        points.iter().for_each(|&at| drop(self.values(block, &roots, at)));
        for store in stores {
            let value = |&at: &At| Here(self, at).value(store.value());
            match *store {
                Store::Point { buffer, offset, .. } | Store::Row { buffer, offset, .. } => {
                    let elements = points.iter().map(|at| (self.placed(offset, *at), value(at)));
                    let is_state = self.kernel.bindings[buffer].access == Access::WriteState;
                    let is_sound = is_state.then(|| Term::call("is_sound", [], Type::BOOL));
                    block.when(Term::all(is_sound), |block| {
                        self.put(block, buffer, elements.collect())
                    });
                }
                Store::Check { check, bound, .. } => {
                    for index in points.iter().map(value) {
                        block.call(
                            "check_index",
                            [i64::from(check).into(), index, self.long_index(bound)],
                        );
                    }
                }
                Store::ColumnSum { .. } => unreachable!("it is not offered"),
            }
        }
    }

    fn put(&self, block: &mut Block, buffer: usize, elements: Vec<(Expr, Term)>) {
        let dtype = self.kernel.bindings[buffer].dtype;
        let (words, elements) = gathered(elements, 4 / dtype.size() as i64, |parts| {
            let packed = (0..).zip(parts).map(|(part, value): (i64, Term)| {
                Term::call(format!("pack_{dtype}"), [value, part.into()], WORD)
            });
            packed.reduce(|word, part| word.binary(BinaryOp::Or, part)).expect("a word has parts")
        });
        let (quads, words) = gathered(words, 4, |words| Term::call("vec4i", words, QUAD));
        for (function, all) in [("put_quad", quads), ("put_word", words), ("store", elements)] {
            for (at, value) in all {
                block.call(format!("{function}{buffer}"), [self.draft.index(at), value]);
            }
        }
    }
}

type Placed = Vec<(Expr, Term)>;

/// The aligned groups of `count` that are whole, each joined, and the items that are left.
fn gathered(items: Placed, count: i64, join: impl Fn(Vec<Term>) -> Term) -> (Placed, Placed) {
    let (mut groups, mut left, mut rest) = (Vec::new(), Vec::new(), &items[..]);
    while let [(first, _), ..] = rest {
        let next = rest.get(..count as usize).filter(|next| {
            let follows = |(step, (at, _)): (i64, &(Expr, Term))| *at == *first + step;
            count > 0 && first.is_multiple_of(count) && (0..).zip(*next).all(follows)
        });
        match next {
            Some(next) => {
                groups.push((*first / count, join(next.iter().map(|own| own.1.clone()).collect())))
            }
            None => left.push(rest[0].clone()),
        }
        rest = &rest[next.map_or(1, <[_]>::len)..];
    }
    (groups, left)
}

struct Here<'p, 'd>(&'p Points<'d>, At);

impl Point for Here<'_, '_> {
    fn value(&self, id: ValueId) -> Term {
        self.0.known[&self.0.key(id, self.1)].clone()
    }

    fn coordinate(&self, var: Var) -> Term {
        unreachable!("{var:?} is put into whole expressions")
    }

    fn index(&self, e: Expr) -> Term {
        let placed = self.0.placed(e, self.1);
        self.0.draft.needs_32_bits(placed);
        self.0.draft.index(placed)
    }
}
