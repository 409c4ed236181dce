//! The scan skeleton: a team of threads walks along some lines in rounds.
//!
//! In a round each member loads a stretch of a few steps. It runs them from the identity, the team
//! joins those totals, and it runs them again from the carries that it then knows. So memory is read
//! once, with many loads in flight. A scan that cannot be joined has teams of one.
//!
//! A few long lines are cut into parts of whole rounds. A first launch totals each part, and in the second
//! each team begins by joining the totals of the parts before its own.

use tensorweld_ir::kernel::{Join, Kernel, Parts, Scan, Store, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Term, Type};
use tensorweld_ir::target::Reduction;
use tensorweld_ir::{Expr, Var};

use crate::gpu::Gpu;
use crate::names::{binding, block_number, itself, rank, team};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::print::stored_type;
use crate::thread::Thread;
use crate::vectors::{Vectors, choose_lanes};

/// How many adjacent elements a warp should take of what it loads.
const STRETCH: i64 = 32;
/// About how many points a block does in a round.
const ROUND: i64 = 2048;
/// A line of up to this many rounds is done sooner than another launch would be.
const FEW_ROUNDS: i64 = 4;

/// Into how many parts to cut each line, to fill the GPU with blocks. Parts are read twice.
pub fn parts(Reduction { lines, length, across }: Reduction, gpu: Gpu) -> i64 {
    let together = if across { lines.clamp(1, STRETCH) } else { 1 };
    let (blocks, rounds) = ((lines / together).max(1), length.saturating_mul(together) / ROUND);
    if 2 * blocks > gpu.processors() || rounds < 2 * FEW_ROUNDS {
        return 1;
    }
    // Teams that lie across lines are small, and would take long to join many parts.
    let each = gpu.tuning.constant("scan_blocks", if across { 4 } else { 8 });
    (each * gpu.processors() / blocks).min(rounds)
}

/// How a kernel's points are dealt out.
struct Walk {
    /// Across lines, its rows are the steps and its columns the lines, so that vectors span lines.
    vectors: Vectors,
    across: bool,
    /// The steps go from the last column to the first.
    is_backwards: bool,
    threads: i64,
    /// Of a team.
    size: i64,
    items: i64,
    /// How many parts a call's lines have.
    parts: Expr,
}

/// What a launch does.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// It totals each part but the last.
    Totals,
    Results,
}

impl Walk {
    fn new(kernel: &Kernel, scan: &Scan, gpu: Gpu) -> Walk {
        let (across, can_join) = (scan.across, scan.join.is_some());
        let mirrored = mirrored(kernel);
        let is_backwards = !across && choose_lanes(&mirrored, 1) > choose_lanes(kernel, 1);
        let kernel = match across {
            true => transposed(kernel),
            false if is_backwards => mirrored,
            false => kernel.clone(),
        };
        let full = 3 * THREADS * gpu.processors() / 2;
        let lanes = match choose_lanes(&kernel, 1) {
            lanes if !across => lanes,
            _ if !can_join && kernel.cols.at_bounds() < 4 * full => 1,
            lanes => lanes.min(if scan.first.len() > 2 { 2 } else { 4 }),
        };
        let vectors = Vectors::new(&kernel, lanes, if across { Var::Row } else { Var::Col });
        let loads = kernel.ids().filter(|&id| vectors.is_load(id) && vectors.varies(id).item);
        let held = loads.map(|id| vectors.registers(id, 1)).sum::<i64>()
            + scan.operands.len() as i64 * lanes;
        // Along a line a thread's items are adjacent, so with more of them a warp's stores are not coalesced.
        let most = if across || !can_join { 16 / lanes } else { (8 / lanes).min(2) };
        let items = gpu.tuning.constant("scan_items", (96 / held.max(1)).clamp(1, most));
        let (threads, parts) = (THREADS, Expr::ONE);
        let mut walk = Walk { vectors, across, is_backwards, threads, size: 1, items, parts };

        let (teams, steps) = (walk.teams().at_bounds().max(1), walk.steps().upper_bound());
        if !can_join {
            // Small blocks spread few lines over all multiprocessors.
            walk.threads = if teams < full { 64 } else { THREADS };
            return walk;
        }
        let side_by_side = gpu.tuning.constant("scan_stretch", STRETCH) / lanes;
        let largest = if across { THREADS / side_by_side.min(teams) } else { THREADS };
        while 2 * walk.size <= largest
            && walk.size * items < steps
            && (teams * walk.size < full || (!across && walk.size < 32))
        {
            walk.size *= 2;
        }
        if let Some(Parts { most, .. }) = scan.parts.filter(|_| walk.size > 1) {
            let is_long = (walk.rounds() / (FEW_ROUNDS + 1)).least(Expr::ONE);
            walk.parts = (walk.rounds().least(most.into()) * is_long).greatest(Expr::ONE);
        }
        walk
    }

    fn rounds(&self) -> Expr {
        self.steps().div_ceil(self.size * self.items)
    }

    /// How many parts of each line the pass does.
    fn parts_in(&self, pass: Pass) -> Expr {
        self.parts - i64::from(pass == Pass::Totals)
    }

    /// The steps that the block takes.
    fn span(&self) -> [Term; 2] {
        if self.parts == Expr::ONE {
            return [0.into(), self.steps().into()];
        }
        // The first parts have one round more than the others.
        let (each, longer) = (self.rounds() / self.parts, self.rounds() % self.parts);
        let start = |part: Term| (&part * each + part.min(longer)) * (self.size * self.items);
        [start(Term::named("part")), start(Term::named("part") + 1)]
    }

    fn teams(&self) -> Expr {
        let Vectors { kernel, lanes, .. } = &self.vectors;
        if self.across { kernel.cols.div_ceil(*lanes) } else { kernel.rows }
    }

    /// How many items lie along a line.
    fn steps(&self) -> Expr {
        let Vectors { kernel, lanes, .. } = &self.vectors;
        if self.across { kernel.rows } else { kernel.cols.div_ceil(*lanes) }
    }

    /// How many lines a team has.
    fn lines(&self) -> i64 {
        if self.across { self.vectors.lanes } else { 1 }
    }

    /// Defines where the team's lines are, and which part of them it has.
    fn locate_team(&self, block: &mut Block, pass: Pass) {
        let mut number = block_number();
        if self.parts != Expr::ONE {
            // The second launch starts on what the first has left in L2.
            let count = Term::from(self.parts_in(pass).greatest(Expr::ONE));
            let part = &number % &count;
            block.define("part", if pass == Pass::Totals { part } else { &count - 1 - part });
            number = number / count;
        }
        let number = number * (self.threads / self.size) + team();
        if self.across {
            block.define("group", number);
            block.define("count", self.vectors.count());
        } else {
            let row = block.define("row", number);
            block.define("has_row", row.lt(self.teams()));
        }
    }

    /// Defines where item `i` of the round that starts at `base` is.
    fn locate_item(&self, block: &mut Block, base: Term) {
        let step = block.define("step", base + rank() * self.items + Term::named("i"));
        if self.across {
            block.define("has_row", step.clone().lt(self.steps()));
            block.define("row", step);
        } else {
            let mirrored = || {
                let exists = step.clone().lt(self.steps());
                exists.select(Term::from(self.steps() - 1) - &step, &step)
            };
            block.define("group", if self.is_backwards { mirrored() } else { step.clone() });
            block.define("count", self.vectors.count());
        }
    }

    /// Has `fill` do each point of an item that exists, in order. It is given the number of the
    /// point's line.
    fn each_point(&self, block: &mut Block, fill: impl FnOnce(&mut Block, Term)) {
        let lanes = self.vectors.lanes;
        block.repeat(Loop::unrolled("turn", lanes), |block, turn| {
            let lane = if self.is_backwards { Term::from(lanes - 1) - turn } else { turn };
            let lane = block.define("l", lane);
            match self.across {
                true => block.when(Place::flag("has_row").get(), |block| fill(block, lane)),
                false => block.when(lane.lt(Term::named("count")), |block| fill(block, 0.into())),
            }
        });
    }

    fn has_line(&self, line: &Term) -> Term {
        match self.across {
            true => line.clone().lt(Term::named("count")),
            false => Place::flag("has_row").get(),
        }
    }

    /// Has `fill` do each of the team's lines, as lane `l`.
    fn each_line(&self, block: &mut Block, fill: impl FnOnce(&mut Block, Term)) {
        block.repeat(Loop::unrolled("l", self.lines()), fill);
    }
}

fn transposed(kernel: &Kernel) -> Kernel {
    let Kernel { rows, cols, .. } = *kernel;
    let swap = |e: Expr| {
        e.with(Var::Row, Expr::var(Var::Lane, rows))
            .with(Var::Col, Expr::var(Var::Row, cols))
            .with(Var::Lane, Expr::var(Var::Col, rows))
    };
    Kernel { rows: cols, cols: rows, ..kernel.map_expressions(&swap, &swap) }
}

/// With its columns in the opposite order, in which a reverse scan's addresses ascend.
fn mirrored(kernel: &Kernel) -> Kernel {
    let mirror = |e: Expr| e.with(Var::Col, kernel.cols - 1 - Expr::var(Var::Col, kernel.cols));
    kernel.map_expressions(&mirror, &mirror)
}

/// For each carry, a variable for each of a team's lines.
struct Carries(Vec<Place>);

impl Carries {
    fn declare(block: &mut Block, name: &str, scan: &Scan, walk: &Walk) -> Carries {
        let each = scan.first.iter().enumerate().map(|(number, &first)| {
            let ty = Type::holding(walk.vectors.dtype(first));
            let variable = Place::array(format!("{name}{number}"), ty, [walk.lines().into()]);
            block.declare(&variable);
            variable
        });
        Carries(each.collect())
    }

    fn get(&self, line: &Term) -> Vec<Term> {
        self.0.iter().map(|carry| carry.at(line).get()).collect()
    }

    fn set(&self, block: &mut Block, line: &Term, values: impl IntoIterator<Item = Term>) {
        self.0.iter().zip(values).for_each(|(carry, value)| block.assign(&carry.at(line), value));
    }

    /// Moves the carries past the current point, and gives all of the step's results.
    fn step(&self, block: &mut Block, line: &Term, scan: &Scan, thread: &Thread) -> Vec<Term> {
        let operands = scan.operands.iter().map(|&id| thread.value(id));
        let arguments = Vec::from_iter(self.get(line).into_iter().chain(operands));
        let results = scan.step.inline(block, "s", &arguments);
        self.set(block, line, results.clone());
        results
    }
}

pub fn pieces(kernel: &Kernel, scan: &Scan, gpu: Gpu) -> Vec<Piece> {
    let walk = Walk::new(kernel, scan, gpu);
    let totals = (walk.parts != Expr::ONE).then(|| Piece {
        name: "scan_totals".into(),
        ..piece(kernel, scan, &walk, Pass::Totals, gpu)
    });
    totals.into_iter().chain([piece(kernel, scan, &walk, Pass::Results, gpu)]).collect()
}

fn piece(kernel: &Kernel, scan: &Scan, walk: &Walk, pass: Pass, gpu: Gpu) -> Piece {
    let (vectors, round) = (&walk.vectors, walk.size * walk.items);
    let item = Block::of(|item| walk.locate_item(item, Term::named("base")));
    let (mut thread, mut run) = (Thread::new(vectors, walk.items, item), Block::default());
    walk.locate_team(&mut run, pass);
    thread.read_fault(&mut run);
    let mut roots = scan.operands.clone();
    roots.extend(kernel.point_roots().into_iter().filter(|_| pass == Pass::Results));
    let mut shared = thread.needed(&[&scan.first[..], &roots].concat());
    shared.retain(|&id| !vectors.varies(id).item);
    thread.compute(&mut run, &shared);

    let own = Carries::declare(&mut run, "carry", scan, walk);
    let first = || scan.first.iter().map(|&id| thread.value(id));
    walk.each_line(&mut run, |block, line| own.set(block, &line, first()));
    let join = scan.join.as_ref().filter(|_| walk.size > 1);
    let lengths = [walk.lines(), own.0.len() as i64].map(Term::from);
    let passed = Place::array("passed", own.0[0].ty, lengths);
    let totals = scan.parts.filter(|_| walk.parts != Expr::ONE).map(|parts| Totals {
        walk,
        first: binding(kernel, parts.totals),
        carries: own.0.len() as i64,
    });
    if let Some(join) = join {
        run.declare(&passed);
        walk.each_line(&mut run, |block, line| match pass {
            Pass::Totals => pack(block, &passed.at(line), identity(walk, scan, join)),
            Pass::Results => pack(block, &passed.at(line), first()),
        });
        if let Some(totals) = totals.as_ref().filter(|_| pass == Pass::Results) {
            totals.join_earlier(&mut run, &Vec::from_iter(identity(walk, scan, join)), &passed);
        }
    }
    let [start, end] = walk.span();
    run.repeat(Loop::new("base", start, &end).step_by(round), |block, base| {
        let mut thread = thread.clone();
        thread.fetch(block, &roots, false);
        let ahead = base + round * gpu.tuning.constant("scan_lead", 1);
        block.when(ahead.clone().lt(end), |block| prefetch(block, walk, &thread, &roots, ahead));
        thread.compute(block, &scan.operands);
        if let Some(join) = join {
            find_carries(block, walk, &thread, scan, join, &own, &passed);
        }
        if pass == Pass::Results {
            thread.accumulators = run_steps(block, walk, &thread, scan, &own);
            thread.store_points(block, &|_| None);
        }
    });
    match totals.filter(|_| pass == Pass::Totals) {
        Some(totals) => totals.store(&mut run, &passed),
        None => store_last(&mut run, walk, &thread, &own),
    }

    let mut members = Members::new(kernel);
    let team = format!("{}, {}, {}", walk.threads, walk.size, walk.across);
    members.alias("Threads", format_args!("Team<{team}>"));
    let mut shared_bytes = 0;
    if let Some(join) = join {
        let dtype = kernel.dtype(scan.first[0]);
        let dtype = if let Type::Value(held) = Type::holding(dtype) { held } else { dtype };
        write_join(&mut members, join, stored_type(dtype), &own);
        shared_bytes = THREADS * walk.lines() * (own.0.len() * dtype.size()) as i64;
    }
    members.procedure("run(int block)", &[], &run);
    let geometry = Geometry {
        threads: walk.threads,
        shared_bytes,
        // Its registers would leave the others in a launch too few threads.
        is_sociable: walk.threads == THREADS
            && (kernel.rows * kernel.cols).at_bounds() <= 64 * ROUND,
        ..Geometry::light(walk.teams().div_ceil(walk.threads / walk.size) * walk.parts_in(pass))
    };
    members.finish(Family::Light, geometry)
}

/// The scratch space that holds each part's totals.
struct Totals<'w> {
    walk: &'w Walk,
    first: Term,
    carries: i64,
}

impl Totals<'_> {
    fn address(&self, part: &Term, line: &Term, carry: i64) -> Term {
        let Walk { vectors, across, parts, .. } = self.walk;
        let place = match across {
            true => part * vectors.kernel.cols + Term::named("group") * vectors.lanes + line,
            false => Term::named("row") * *parts + part,
        };
        self.first.clone().offset(place * self.carries + carry)
    }

    fn store(&self, block: &mut Block, passed: &Place) {
        self.walk.each_line(block, |block, line| {
            block.when(Term::all([rank().equals(0), self.walk.has_line(&line)]), |block| {
                for (carry, total) in (0..).zip(unpack(&passed.at(&line), self.carries as usize)) {
                    block.store(self.address(&Term::named("part"), &line, carry), total);
                }
            });
        });
    }

    /// Moves `passed` over the parts before the block's.
    fn join_earlier(&self, block: &mut Block, identity: &[Term], passed: &Place) {
        let (walk, part) = (self.walk, Term::named("part"));
        block.repeat(Loop::new("joined", 0, &part).step_by(walk.size), |block, joined| {
            let other = block.define("other", joined + rank());
            let totals = Place { name: "totals".into(), ..passed.clone() };
            block.declare(&totals);
            walk.each_line(block, |block, line| {
                pack(block, &totals.at(&line), identity.iter().cloned());
                block.when(Term::all([other.lt(&part), walk.has_line(&line)]), |block| {
                    let load = |carry| self.address(&Term::named("other"), &line, carry).load();
                    pack(block, &totals.at(&line), (0..self.carries).map(load));
                });
            });
            join_stretches(block, walk, &totals, passed);
        });
    }
}

fn identity(walk: &Walk, scan: &Scan, join: &Join) -> impl Iterator<Item = Term> {
    let dtype = walk.vectors.dtype(scan.first[0]);
    join.identity.iter().map(move |&value| Term::literal(value, dtype))
}

fn join_stretches(block: &mut Block, walk: &Walk, totals: &Place, passed: &Place) {
    block.call(
        format!("join_stretches<{}, {}, {}>", walk.threads, walk.size, walk.across),
        [itself(), totals.get(), passed.get()],
    );
}

fn pack(block: &mut Block, array: &Place, values: impl IntoIterator<Item = Term>) {
    (0..).zip(values).for_each(|(number, value)| block.assign(&array.at(number), value));
}

fn unpack(array: &Place, count: usize) -> impl Iterator<Item = Term> {
    (0..count as i64).map(|number| array.at(number).get())
}

/// Brings into L2 what the round that starts at `base` will load.
fn prefetch(block: &mut Block, walk: &Walk, thread: &Thread, roots: &[ValueId], base: Term) {
    let vectors = &walk.vectors;
    let mut streams = Vec::from_iter(vectors.plain_streams());
    let needed = thread.needed(roots);
    streams.retain(|id| vectors.varies(*id).item && needed.contains(id));
    block.repeat(Loop::unrolled("i", walk.items), |block, _| {
        walk.locate_item(block, base);
        streams.iter().for_each(|&id| thread.at(0).prefetch(block, id));
    });
}

/// Sets `own` to what the thread's stretch starts from. `passed` is what the round starts from.
fn find_carries(
    block: &mut Block,
    walk: &Walk,
    thread: &Thread,
    scan: &Scan,
    join: &Join,
    own: &Carries,
    passed: &Place,
) {
    walk.each_line(block, |block, line| own.set(block, &line, identity(walk, scan, join)));
    thread.each_item(block, |block| {
        walk.each_point(block, |block, line| _ = own.step(block, &line, scan, thread))
    });
    let totals = Place { name: "totals".into(), ..passed.clone() };
    block.declare(&totals);
    walk.each_line(block, |block, line| pack(block, &totals.at(&line), own.get(&line)));
    join_stretches(block, walk, &totals, passed);
    walk.each_line(block, |block, line| {
        own.set(block, &line, unpack(&totals.at(&line), own.0.len()))
    });
}

/// Runs the thread's stretch, and gives the arrays of each point's results.
fn run_steps(
    block: &mut Block,
    walk: &Walk,
    thread: &Thread,
    scan: &Scan,
    own: &Carries,
) -> Vec<Place> {
    let lengths = [walk.items, walk.vectors.lanes].map(Term::from);
    let array = |(number, &id): (usize, &ValueId)| {
        let ty = Type::holding(scan.step.values[id as usize].dtype);
        Place::array(format!("result{number}"), ty, lengths.clone())
    };
    let arrays = Vec::from_iter(scan.step.results.iter().enumerate().map(array));
    arrays.iter().for_each(|array| block.declare_zeroed(array));
    thread.each_item(block, |block| {
        walk.each_point(block, |block, line| {
            for (array, result) in arrays.iter().zip(own.step(block, &line, scan, thread)) {
                block.assign(&array.at(Term::named("i")).at(Term::named("l")), result);
            }
        })
    });
    arrays
}

/// The member that took the last step stores the last carries.
fn store_last(block: &mut Block, walk: &Walk, thread: &Thread, own: &Carries) {
    let kernel = &walk.vectors.kernel;
    let last = Term::from(walk.steps() - 1).max(0) / walk.items % walk.size;
    for store in &kernel.stores {
        let &Store::Row { buffer, offset, value } = store else { continue };
        walk.each_line(block, |block, line| {
            let mut conditions =
                vec![rank().equals(&last), walk.has_line(&line), thread.is_allowed(buffer)];
            conditions.extend(
                (walk.parts != Expr::ONE).then(|| Term::named("part").equals(walk.parts - 1)),
            );
            block.when(Term::all(conditions), |block| {
                let address = binding(kernel, buffer).offset(thread.at(0).index(offset));
                block.store(address, own.0[kernel.last_carry(value)].at(line).get());
            });
        });
    }
}

/// `join(earlier, later)`, which leaves the total of both in `earlier`.
fn write_join(members: &mut Members, join: &Join, element: &str, own: &Carries) {
    let count = own.0.len();
    let sides =
        ["earlier", "later"].map(|name| Place::array(name, own.0[0].ty, [(count as i64).into()]));
    let body = Block::of(|body| {
        let arguments = Vec::from_iter(sides.iter().flat_map(|side| unpack(side, count)));
        let totals = join.combine.inline(body, "s", &arguments);
        pack(body, &sides[0], totals);
    });
    let signature =
        format!("join({element} (&earlier)[{count}], const {element} (&later)[{count}])");
    members.procedure(signature, &sides, &body);
}
