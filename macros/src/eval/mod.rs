//! Runs a model's Rust while the crate builds, so that its tensor operations record a graph.

mod call;
mod coerce;
mod control;
mod copies;
mod expr;
mod infer;
mod iter;
mod library;
mod operators;
mod pattern;
mod place;
mod record;
mod resolve;
mod targets;
mod value;

use std::collections::HashMap;

use tensorweld_ir::Site;

pub use record::record;

use crate::ast::{Const, Loc, ModuleId, Name, Program};
use crate::error::with_help;
use infer::{Ty, Types};
use place::Place;
use resolve::{Owner, Resolver};
use value::Value;

/// How many expressions may be evaluated for `#[init]`, and for each entry point.
const MAX_STEPS: usize = 4_000_000;
/// How many steps a node of the graph counts as, which limits a graph to 400,000 nodes. Training an
/// 80-layer transformer takes under a quarter of that.
const STEPS_PER_NODE: usize = 10;
/// How deep calls may nest.
const MAX_DEPTH: usize = 256;

/// Where something happened: a token of the model, and one of the library that it was calling.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Location {
    pub model: Loc,
    pub library: Option<Loc>,
}

pub struct Problem {
    pub message: String,
    pub location: Location,
}

type Flow<T> = Result<T, Exit>;

/// Why an expression has no value.
enum Exit {
    Return(Box<Value>),
    Break(Option<Name>, Box<Value>),
    Continue(Option<Name>),
    /// An error that the innermost expression around it will report as its own.
    Error(String),
    /// An error that has been reported. What does not depend on it may go on.
    Reported,
    OutOfFuel,
    /// A limit was reached and has been reported.
    Fatal,
}

impl From<String> for Exit {
    fn from(message: String) -> Self {
        Self::Error(message)
    }
}

/// Returns an [`Exit::Error`] with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => {
        return Err($crate::eval::Exit::Error(format!($($message)*)))
    };
}
use fail;

/// What names mean in the function being run.
#[derive(Clone)]
struct Frame {
    module: ModuleId,
    /// The type `Self`.
    this: Option<Owner>,
    /// Innermost last.
    locals: Vec<(Name, Place)>,
}

impl Frame {
    /// The frame with a copy of each variable.
    fn moved(mut self) -> Self {
        self.locals.iter_mut().for_each(|(_, place)| *place = Place::new(place.get().by_value()));
        self
    }
}

struct Evaluator<'p> {
    program: &'p Program,
    resolver: Resolver<'p>,
    types: Types,
    /// The type of the result of the built-in method that is being called.
    result_type: Ty,
    constants: HashMap<*const Const, Value>,
    frame: Frame,
    depth: usize,
    fuel: usize,
    paid_nodes: usize,
    location: Location,
    /// The location of each [`Site`], and the reverse.
    locations: Vec<Location>,
    sites: HashMap<Location, Site>,
    problems: Vec<Problem>,
}

impl<'p> Evaluator<'p> {
    fn new(program: &'p Program) -> Self {
        Self {
            program,
            resolver: Resolver::new(program),
            types: Types::default(),
            result_type: Ty::Unknown,
            constants: HashMap::new(),
            frame: Frame { module: ModuleId::ROOT, this: None, locals: Vec::new() },
            depth: 0,
            fuel: MAX_STEPS,
            paid_nodes: 0,
            location: Location { model: program.loc, library: None },
            locations: Vec::new(),
            sites: HashMap::new(),
            problems: Vec::new(),
        }
    }

    /// Notes that evaluation has reached `loc`, in the current frame's module.
    fn visit(&mut self, loc: Loc) {
        match self.frame.module {
            ModuleId::ROOT => self.location = Location { model: loc, library: None },
            _ => self.location.library = Some(loc),
        }
    }

    /// Makes the current location that of the nodes and diagnostics recorded next.
    fn stamp(&mut self) {
        let site = *self.sites.entry(self.location).or_insert_with(|| {
            self.locations.push(self.location);
            Site(self.locations.len() as u32 - 1)
        });
        tensorweld_ir::record::set_site(site);
    }

    fn report(&mut self, message: String) {
        self.problems.push(Problem { message, location: self.location });
    }

    /// Reports an error that has no location yet at `loc`.
    fn locate<T>(&mut self, result: Flow<T>, loc: Loc) -> Flow<T> {
        let Err(Exit::Error(message)) = result else { return result };
        self.visit(loc);
        self.report(message);
        Err(Exit::Reported)
    }

    fn spend(&mut self, steps: usize) -> Flow<()> {
        self.fuel = self.fuel.saturating_sub(steps.saturating_add(copies::take_steps()));
        if self.fuel == 0 { Err(Exit::OutOfFuel) } else { Ok(()) }
    }

    /// Runs an operation on tensors, and pays for the nodes that it records.
    fn recording<T>(&mut self, operation: impl FnOnce(&mut Self) -> Flow<T>) -> Flow<T> {
        self.stamp();
        let result = operation(self)?;
        // Looking at a node takes a fraction of the time of a copy.
        copies::note(tensorweld_ir::record::take_visits() / 4);
        let nodes = tensorweld_ir::record::nodes();
        let unpaid = nodes.saturating_sub(std::mem::replace(&mut self.paid_nodes, nodes));
        self.spend(unpaid * STEPS_PER_NODE).map(|()| result)
    }

    fn out_of_fuel(&mut self, loc: Loc) -> Exit {
        let message = format!("this did not finish within {MAX_STEPS} steps");
        self.visit(loc);
        self.report(with_help(message, "loops run while the model builds, and are unrolled"));
        Exit::Fatal
    }
}
