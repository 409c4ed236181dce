//! The loops of a window kernel, which are the same for every target.
//!
//! A unit of work is a few neighbouring results along the last axis, for a vector of channels. That
//! axis's taps are unrolled, so each element is loaded once for all the terms that use it.

use std::collections::BTreeMap;

use super::block::{Block, Loop};
use super::scalar::Values;
use super::term::{Kind, Place, Term, Type};
use crate::kernel::{Kernel, Scalar, Strided, Window};
use crate::window::{Domain, WindowAxis, WindowReduction};
use crate::{BinaryOp, DType, Expr, Literal, ReduceOp};

/// A last axis with more taps, or a longer stride, is looped over like the others.
const MOST_UNROLLED: i64 = 16;

/// How a target holds a vector of channels.
pub trait Channels {
    /// Starts to load those from `offset` on, which are zeros unless they exist.
    fn load(
        &self,
        block: &mut Block,
        name: &str,
        buffer: usize,
        offset: Term,
        exists: Term,
    ) -> Term;

    /// One of those that were loaded.
    fn element(&self, loaded: Term, lane: Term) -> Term;

    fn each_lane(&self, block: &mut Block, fill: &mut dyn FnMut(&mut Block, Term));
}

pub struct Tiling<'a> {
    window: &'a Window,
    outer: &'a [WindowAxis],
    last: WindowAxis,
    /// How many windows along the last axis are taken together.
    together: i64,
}

/// Where a unit is.
pub struct Unit {
    /// The batch or the split, and then the result's position on each outer axis.
    at: Vec<Term>,
    /// The first of its windows along the last axis.
    first_window: Term,
    pub first_row: Term,
    /// How many of its items exist, if it is not all of them.
    pub rows: Option<Term>,
}

/// A position on an axis, as each domain has it.
struct Meeting {
    window: Term,
    tap: Term,
    input: Term,
}

impl<'a> Tiling<'a> {
    /// A unit has at most `most` windows.
    pub fn new(window: &'a Window, most: i64) -> Tiling<'a> {
        let single = WindowAxis {
            inputs: Expr::ONE,
            windows: Expr::ONE,
            taps: 1,
            stride: 1,
            dilation: 1,
            padding: 0,
        };
        let (last, outer) = match window.axes.split_last() {
            Some((&last, outer)) if last.taps.max(last.stride) <= MOST_UNROLLED => (last, outer),
            _ => (single, &window.axes[..]),
        };
        // Windows that overlap little have few loads to share.
        let most = if last.taps > last.stride { (most / last.stride).max(1) } else { 1 };
        let count = last.windows.at_bounds().max(1);
        let together = (most / 2 + 1..=most)
            .rev()
            .min_by_key(|size| (count + size - 1) / size * size)
            .unwrap_or(1);
        Tiling { window, outer, last, together: together.min(count) }
    }

    /// How many results a unit has for each channel.
    pub fn items(&self) -> i64 {
        match self.window.result {
            Domain::Windows => self.together,
            Domain::Inputs => self.together * self.last.stride,
            Domain::Taps => self.last.taps,
        }
    }

    /// The sizes of the coordinates of a unit whose result is in `domain`.
    fn grid(&self, domain: Domain, items: i64) -> Vec<Expr> {
        let first =
            if domain == Domain::Taps { self.window.splits.into() } else { self.window.batch };
        let outer = self.outer.iter().map(|axis| axis.length(domain));
        [first].into_iter().chain(outer).chain([self.last.length(domain).div_ceil(items)]).collect()
    }

    pub fn units(&self) -> Expr {
        Expr::product(&self.grid(self.window.result, self.items()))
    }

    /// How many steps the windows take, which the splits of a sum into taps share out.
    pub fn steps(&self) -> Expr {
        Expr::product(&self.grid(Domain::Windows, self.together))
    }

    pub fn locate(&self, block: &mut Block, unit: Term) -> Unit {
        let (items, length) = (self.items(), self.last.length(self.window.result));
        let grid = self.grid(self.window.result, items);
        let line = &unit / grid[grid.len() - 1];
        let mut at = coordinates(block, "at", unit, &grid);
        let tile = at.pop().unwrap_or(0.into());
        let first_row = block.define("first_row", line * length + &tile * items);
        let rows = (!length.is_multiple_of(items))
            .then(|| block.define("rows", Term::from(length) - &tile * items));
        Unit { at, first_window: tile * self.together, first_row, rows }
    }

    /// Declares the accumulators that `kernel` reads, each `[items][lanes]`, and fills them.
    pub fn accumulate(
        &self,
        kernel: &Kernel,
        block: &mut Block,
        unit: &Unit,
        lanes: Term,
        channels: &dyn Channels,
    ) -> Vec<Place> {
        let dtype = self.window.term[self.window.term.len() - 1].dtype;
        let initial = match self.window.reduction {
            WindowReduction::Sum => vec![Term::zero(Type::F32)],
            WindowReduction::ArgMax => {
                let reads_tap = kernel.body.iter().any(|value| value.op == Scalar::Accumulator(1));
                let tap = reads_tap.then(|| Term::literal(Literal::Int(-1), DType::I32));
                [Term::literal(ReduceOp::Max.identity(dtype), dtype)]
                    .into_iter()
                    .chain(tap)
                    .collect()
            }
        };
        let total = |(number, initial): (usize, &Term)| {
            let total = Place::array(
                format!("total{number}"),
                initial.ty,
                [self.items().into(), lanes.clone()],
            );
            block.declare(&total);
            block.repeat(Loop::unrolled("item", self.items()), |block, item| {
                channels.each_lane(block, &mut |block, lane| {
                    block.assign(&total.at(&item).at(lane), initial)
                });
            });
            total
        };
        let totals = Vec::from_iter(initial.iter().enumerate().map(total));

        if self.window.result == Domain::Taps {
            let share = self.steps().div_ceil(self.window.splits);
            let start = block.define("first_step", &unit.at[0] * share);
            block.repeat(
                Loop::new("step", &start, (&start + share).min(self.steps())),
                |block, step| {
                    let at = coordinates(
                        block,
                        "window",
                        step,
                        &self.grid(Domain::Windows, self.together),
                    );
                    let pairs = self.outer.iter().zip(&at[1..]).zip(&unit.at[1..]);
                    let outer = Vec::from_iter(
                        pairs.map(|((axis, window), tap)| Meeting::at_window(axis, window, tap)),
                    );
                    self.add_terms(
                        block,
                        &at[0],
                        &outer,
                        &at[at.len() - 1] * self.together,
                        &totals,
                        channels,
                    );
                },
            );
            return totals;
        }
        let taps = Vec::from_iter(self.outer.iter().map(|axis| Expr::from(axis.taps)));
        let count = Expr::product(&taps).at_bounds();
        let header = if count * self.last.taps <= 9 {
            Loop::unrolled("tap", count)
        } else {
            Loop::new("tap", 0, count)
        };
        block.repeat(header, |block, tap| {
            let (mut outer, mut meets) = (Vec::new(), Vec::new());
            for ((axis, own), tap) in
                self.outer.iter().zip(&unit.at[1..]).zip(coordinates(block, "tap", tap, &taps))
            {
                if self.window.result == Domain::Windows {
                    outer.push(Meeting::at_window(axis, own, &tap));
                    continue;
                }
                let start = block.define(
                    format!("start{}", outer.len()),
                    own + axis.padding - &tap * axis.dilation,
                );
                let window = &start / axis.stride;
                meets.extend([start.clone().is_non_negative(), window.clone().lt(axis.windows)]);
                meets.extend((axis.stride > 1).then(|| (start % axis.stride).equals(0)));
                outer.push(Meeting { window, tap, input: own.clone() });
            }
            block.when(Term::all(meets), |block| {
                self.add_terms(
                    block,
                    &unit.at[0],
                    &outer,
                    unit.first_window.clone(),
                    &totals,
                    channels,
                );
            });
        });
        totals
    }

    /// The terms along the last axis: each one's window, counted from the unit's first, its tap, and
    /// the item that it falls on.
    fn terms(&self) -> Vec<(i64, i64, i64)> {
        let WindowAxis { taps, stride, dilation, padding, .. } = self.last;
        let count = if self.window.result == Domain::Inputs { self.items() } else { self.together };
        let pairs = (0..count).flat_map(|own| (0..taps).map(move |tap| (own, tap)));
        let term = |(own, tap): (i64, i64)| match self.window.result {
            Domain::Windows => Some((own, tap, own)),
            Domain::Taps => Some((own, tap, tap)),
            Domain::Inputs => {
                let start = own + padding - tap * dilation;
                (start % stride == 0).then_some((start / stride, tap, own))
            }
        };
        pairs.filter_map(term).collect()
    }

    fn add_terms(
        &self,
        block: &mut Block,
        batch: &Term,
        outer: &[Meeting],
        first: Term,
        totals: &[Place],
        channels: &dyn Channels,
    ) {
        let (last, first) = (&self.last, block.define("first_window", first));
        let inputs = outer.iter().zip(self.outer).filter(|_| self.window.result != Domain::Inputs);
        let has_line =
            Term::all(inputs.map(|(own, axis)| is_within(own.input.clone(), axis.inputs)));
        let has_line = block.define("has_line", has_line);
        let line_start = |(number, (domain, operand)): (usize, &(Domain, Strided))| {
            let batch = if *domain == Domain::Taps { 0.into() } else { batch * operand.strides[0] };
            let steps = outer
                .iter()
                .zip(&operand.strides[1..])
                .map(|(own, &stride)| own.of(*domain) * stride);
            block.define(
                format!("line{number}"),
                steps.fold(batch + operand.offset, |sum, step| sum + step),
            )
        };
        let lines = Vec::from_iter(self.window.operands.iter().enumerate().map(line_start));

        // A position on the last axis is named by a constant: its distance from the unit's first.
        let distance = |domain: Domain, window: i64, tap: i64| match domain {
            Domain::Windows => window,
            Domain::Taps => tap,
            Domain::Inputs => window * last.stride + tap * last.dilation - last.padding,
        };
        let position = |domain: Domain, distance: i64| match domain {
            Domain::Windows => &first + distance,
            Domain::Taps => distance.into(),
            Domain::Inputs => &first * last.stride + distance,
        };
        let is_whole =
            self.window.result != Domain::Inputs && last.windows.is_multiple_of(self.together);
        let mut flags: BTreeMap<(Domain, i64), Term> = BTreeMap::new();
        let mut exists = |block: &mut Block, domain: Domain, distance: i64| match domain {
            Domain::Taps => Term::all([]),
            Domain::Windows if is_whole => Term::all([]),
            _ => {
                let is_on_axis = is_within(position(domain, distance), last.length(domain));
                let holds = Term::all(
                    (domain == Domain::Inputs)
                        .then(|| has_line.clone())
                        .into_iter()
                        .chain([is_on_axis]),
                );
                let name = format!("has{}", flags.len());
                flags.entry((domain, distance)).or_insert_with(|| block.define(name, holds)).clone()
            }
        };
        let (mut loaded, mut guards) = (BTreeMap::new(), Vec::new());
        for (window, tap, _) in self.terms() {
            for (number, &(domain, ref operand)) in self.window.operands.iter().enumerate() {
                let own = distance(domain, window, tap);
                if !loaded.contains_key(&(number, own)) {
                    let stride = if outer.len() < self.window.axes.len() {
                        operand.strides[outer.len() + 1]
                    } else {
                        Expr::ZERO
                    };
                    let (offset, exists) = (
                        &lines[number] + position(domain, own) * stride,
                        exists(block, domain, own),
                    );
                    let name = format!("x{}", loaded.len());
                    loaded.insert(
                        (number, own),
                        channels.load(block, &name, operand.buffer, offset, exists),
                    );
                }
            }
            guards.push(match (self.window.reduction, self.window.result) {
                (WindowReduction::ArgMax, _) => {
                    exists(block, Domain::Inputs, distance(Domain::Inputs, window, tap))
                }
                (_, Domain::Windows) => Term::all([]),
                _ => exists(block, Domain::Windows, window),
            });
        }

        let earlier_taps = outer
            .iter()
            .zip(self.outer)
            .fold(Term::from(0), |flat, (own, axis)| flat * axis.taps + &own.tap);
        channels.each_lane(block, &mut |block, lane| {
            let named = loaded.iter().enumerate().map(|(place, (&key, run))| {
                (
                    key,
                    block.define(format!("e{place}"), channels.element(run.clone(), lane.clone())),
                )
            });
            let elements: BTreeMap<(usize, i64), Term> = named.collect();
            for ((window, tap, item), guard) in self.terms().into_iter().zip(&guards) {
                let operands = self.window.operands.iter().enumerate();
                let mut arguments = Vec::from_iter(operands.map(|(number, own)| {
                    elements[&(number, distance(own.0, window, tap))].clone()
                }));
                arguments.push((&earlier_taps * last.taps + tap).cast(Type::Value(DType::I32)));
                let totals = Vec::from_iter(totals.iter().map(|total| total.at(item).at(&lane)));
                self.combine(block, &totals, &arguments, guard.clone());
            }
        });
    }

    /// Takes one term into its totals, where `guard` holds.
    fn combine(&self, block: &mut Block, totals: &[Place], arguments: &[Term], guard: Term) {
        let mut values = Values(Vec::new());
        for value in &self.window.term {
            values.0.push(values.next(value, arguments));
        }
        let (term, total) = (values.0[values.0.len() - 1].clone(), totals[0].get());
        let [total_place, tap] = totals else {
            let joined = match &*term.kind {
                _ if self.window.reduction == WindowReduction::ArgMax => {
                    total.clone().binary(BinaryOp::Max, term)
                }
                Kind::Binary(BinaryOp::Mul, a, b) => a.clone().mul_add(b.clone(), total.clone()),
                _ => &total + term,
            };
            return block.assign(
                &totals[0],
                if guard.is_always_true() { joined } else { guard.select(joined, total) },
            );
        };
        block.scoped(|block| {
            // Nothing is at most a NaN, and nothing replaces one.
            let is_larger =
                Term::all([term.clone().le(&total).negated(), total.clone().equals(&total)]);
            let is_first = tap.get().lt(Term::literal(Literal::Int(0), DType::I32));
            let takes =
                block.define("takes", Term::all([guard, is_first.binary(BinaryOp::Or, is_larger)]));
            block.assign(total_place, takes.clone().select(term, total));
            block.assign(tap, takes.select(&arguments[arguments.len() - 1], tap));
        });
    }
}

impl Meeting {
    fn at_window(axis: &WindowAxis, window: &Term, tap: &Term) -> Meeting {
        let input = window * axis.stride + tap * axis.dilation - axis.padding;
        Meeting { window: window.clone(), tap: tap.clone(), input }
    }

    fn of(&self, domain: Domain) -> &Term {
        match domain {
            Domain::Inputs => &self.input,
            Domain::Windows => &self.window,
            Domain::Taps => &self.tap,
        }
    }
}

fn is_within(position: Term, length: Expr) -> Term {
    Term::all([position.clone().is_non_negative(), position.lt(length)])
}

/// Names the coordinates of a row-major position.
fn coordinates(block: &mut Block, name: &str, flat: Term, sizes: &[Expr]) -> Vec<Term> {
    let coordinate = |axis: usize| {
        let whole = &flat / Expr::product(&sizes[axis + 1..]);
        block.define(format!("{name}{axis}"), if axis == 0 { whole } else { whole % sizes[axis] })
    };
    (0..sizes.len()).map(coordinate).collect()
}
