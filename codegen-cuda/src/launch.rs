//! Joins each wave's pieces into launches.
//!
//! On sm_90a a short launch may start before the one ahead of it ends. A wave's first launch waits
//! for that one before it touches memory. The others need nothing from it, so they fill the
//! multiprocessors that it leaves idle, and wait only before they end.

use std::collections::BTreeMap;

use tensorweld_ir::plan::{Call, Cost, Launch, Wave};
use tensorweld_ir::{Expr, Var};

use crate::gpu::{Gpu, processors_found};
use crate::piece::{Family, Geometry, Piece};
use crate::units::{Function, PieceId, Units};

/// Below the limit that drivers since CUDA 12.1 put on a kernel's parameters.
const MOST_ARGUMENT_BYTES: usize = 30_000;
/// After a launch that moves this much, the next goes through its rows the other way.
const REVERSING_BYTES: i64 = 8 << 20;

/// The calls that share a launch, and which of their pieces it runs.
struct Bundle<'w> {
    calls: Vec<&'w Call>,
    step: usize,
    is_dependent: bool,
    overlaps: bool,
}

pub struct Linker<'a> {
    pieces: &'a [Vec<Piece>],
    gpu: Gpu<'a>,
    pub units: Units<'a>,
}

impl<'a> Linker<'a> {
    pub fn new(pieces: &'a [Vec<Piece>], gpu: Gpu<'a>) -> Linker<'a> {
        Linker { pieces, gpu, units: Units::new(pieces, gpu.tier) }
    }

    fn piece(&self, (kernel, step): PieceId) -> &'a Piece {
        &self.pieces[kernel][step]
    }

    pub fn launches(&mut self, waves: &[Wave]) -> Vec<Launch> {
        let mut bundles = Vec::new();
        for wave in waves {
            let steps = wave.iter().map(|call| self.pieces[call.kernel].len()).max().unwrap_or(0);
            for step in 0..steps {
                let shared = self
                    .bundles(wave, step)
                    .into_iter()
                    .flat_map(|calls| self.unless_slower(calls, step));
                for (number, calls) in shared.collect::<Vec<_>>().into_iter().enumerate() {
                    let is_dependent = self.is_dependent(&calls, step);
                    let overlaps = is_dependent
                        && number > 0
                        && !self.piece((calls[0].kernel, step)).draws_tickets;
                    bundles.push(Bundle { calls, step, is_dependent, overlaps });
                }
            }
        }
        let (mut launches, mut is_reversed) = (Vec::new(), false);
        for (number, bundle) in bundles.iter().enumerate() {
            let is_overlapped = bundles.get(number + 1).is_some_and(|next| next.overlaps);
            launches.push(self.launch(bundle, !is_overlapped, is_reversed));
            // The next launch then starts on what is still in L2.
            is_reversed ^= bytes(&bundle.calls) >= REVERSING_BYTES;
        }
        launches
    }

    /// Whether the launch may start before the one ahead of it ends. That hides a short kernel's
    /// start, and the first weights of a product with few rows. Long kernels measure slower with it,
    /// unless their blocks draw their work.
    fn is_dependent(&self, calls: &[&Call], step: usize) -> bool {
        let piece = self.piece((calls[0].kernel, step));
        let (name, megabytes) = match piece.family {
            Family::Light | Family::Quantised if piece.geometry.starts_early => {
                return self.gpu.is_hopper();
            }
            Family::Foreign => return false,
            Family::HopperMatmul
                if flops(calls)
                    < self.gpu.tuning.constant("streaming_intensity", 64) * bytes(calls) =>
            {
                return true;
            }
            Family::HopperMatmul => ("dependent_product_megabytes", 18),
            Family::HopperAttention if piece.draws_tickets => return piece.geometry.starts_early,
            _ => ("dependent_megabytes", 24),
        };
        self.gpu.is_hopper() && bytes(calls) < self.gpu.tuning.constant(name, megabytes) << 20
    }

    /// The calls that share each launch. Those with few blocks go first, lest they make a tail.
    fn bundles<'w>(&self, wave: &'w Wave, step: usize) -> Vec<Vec<&'w Call>> {
        let mut calls: Vec<&Call> =
            wave.iter().filter(|call| step < self.pieces[call.kernel].len()).collect();
        calls.sort_by_key(|call| {
            (self.piece((call.kernel, step)).geometry.blocks.at_bounds(), call.kernel)
        });
        let (mut bundles, mut open) =
            (Vec::<Vec<&Call>>::new(), BTreeMap::<_, (usize, usize)>::new());
        for call in calls {
            let piece = self.piece((call.kernel, step));
            let is_long = call.cost.bytes.at_bounds()
                >= self.gpu.tuning.constant("grouped_megabytes", 100) << 20;
            let is_alone = piece.family == Family::Foreign
                || piece.draws_tickets
                // It takes its blocks to be the whole grid.
                || piece.geometry.blocks.uses(Var::Processors)
                || (piece.choice.is_some() && is_long)
                || (piece.work.is_some() && !piece.geometry.is_sociable);
            let class = (
                piece.family,
                piece.geometry.resident,
                (!piece.geometry.is_sociable).then_some(call.kernel),
            );
            match open.get_mut(&class) {
                Some((bundle, bytes))
                    if !is_alone && *bytes + piece.argument_bytes() <= MOST_ARGUMENT_BYTES =>
                {
                    *bytes += piece.argument_bytes();
                    bundles[*bundle].push(call);
                }
                _ => {
                    if !is_alone {
                        open.insert(class, (bundles.len(), piece.argument_bytes()));
                    }
                    bundles.push(vec![call]);
                }
            }
        }
        bundles
    }

    fn launch(&mut self, bundle: &Bundle, releases_at_once: bool, is_reversed: bool) -> Launch {
        let &Bundle { ref calls, step, is_dependent, overlaps } = bundle;
        let runs = calls.chunk_by(|a, b| a.kernel == b.kernel);
        let parts = runs.map(|run| ((run[0].kernel, step), run.len())).collect();
        let (unit, function) = self.units.function(Function { parts, overlaps, releases_at_once });
        let geometry = self.piece((calls[0].kernel, step)).geometry;
        let mut launch = Launch {
            unit,
            function,
            blocks: Expr::ZERO,
            threads: geometry.threads as u32,
            shared_bytes: 0,
            cluster: geometry.cluster as u32,
            dependent: is_dependent,
            arguments: Vec::new(),
            exchange: calls[0].exchange,
            cost: Cost::NONE,
        };
        for (call, blocks) in calls.iter().zip(self.shares(calls, step)) {
            let (piece, steps) =
                (self.piece((call.kernel, step)), self.pieces[call.kernel].len() as i64);
            let blocks = if piece.work.is_some() || piece.draws_tickets {
                self.on_the_card(piece, blocks)
            } else {
                blocks
            };
            launch.blocks = launch.blocks + blocks;
            launch.shared_bytes = launch.shared_bytes.max(piece.geometry.shared_bytes as u32);
            launch.arguments.extend(piece.arguments(call, is_reversed, blocks));
            launch.cost.join(&call.cost, steps);
        }

        launch.cost.sites.sort_unstable();
        launch.cost.sites.dedup();
        launch
    }

    /// A persistent piece's blocks: the same part of the card that it finds as `share` is of the one
    /// that it was planned for, and no more than it has tiles.
    fn on_the_card(&self, piece: &Piece, share: Expr) -> Expr {
        let Geometry { blocks, cluster, .. } = piece.geometry;
        let clusters = processors_found() * share / (self.gpu.processors() * cluster);
        blocks.least(clusters.greatest(Expr::ONE) * cluster)
    }

    /// The bundle, or its calls one by one if their tiles divide the multiprocessors badly.
    fn unless_slower<'w>(&self, calls: Vec<&'w Call>, step: usize) -> Vec<Vec<&'w Call>> {
        /// What a launch's start and end leave idle.
        const LAUNCH_CYCLES: f64 = 6000.0;
        let cycles = |call: &Call, blocks: i64| {
            let (tiles, each) = self.piece((call.kernel, step)).work.unwrap_or_default();
            ((tiles + blocks - 1) / blocks.max(1)) as f64 * each
        };
        let shares = calls.iter().zip(self.shares(&calls, step));
        let together =
            shares.map(|(call, blocks)| cycles(call, blocks.at_bounds())).fold(0.0, f64::max);
        let apart: f64 =
            calls.iter().map(|call| cycles(call, self.gpu.processors()) + LAUNCH_CYCLES).sum();
        if together + LAUNCH_CYCLES <= apart {
            vec![calls]
        } else {
            calls.into_iter().map(|call| vec![call]).collect()
        }
    }

    /// Each call's blocks. Persistent pieces divide the multiprocessors so as to end together.
    fn shares(&self, calls: &[&Call], step: usize) -> Vec<Expr> {
        let piece = |call: &Call| self.piece((call.kernel, step));
        if piece(calls[0]).draws_tickets {
            return vec![(self.gpu.processors() * piece(calls[0]).geometry.resident).into()];
        } else if piece(calls[0]).work.is_none() {
            return calls.iter().map(|call| piece(call).geometry.blocks).collect();
        } else if calls.len() == 1 {
            return vec![self.gpu.processors().into()];
        }
        // Calls of one kernel are neighbours, and get the same share.
        let runs: Vec<&[&Call]> = calls.chunk_by(|a, b| a.kernel == b.kernel).collect();
        let (mut shares, mut left) =
            (vec![1; runs.len()], self.gpu.processors() - calls.len() as i64);
        loop {
            let time = |run: usize| {
                let (tiles, cycles) = piece(runs[run][0]).work.unwrap_or_default();
                ((tiles + shares[run] - 1) / shares[run]) as f64
                    * cycles
                    * f64::from(u8::from(tiles > shares[run]))
            };
            let can_grow = |&run: &usize| time(run) > 0.0 && runs[run].len() as i64 <= left;
            let Some(slowest) =
                (0..runs.len()).filter(can_grow).max_by(|&a, &b| time(a).total_cmp(&time(b)))
            else {
                break;
            };
            shares[slowest] += 1;
            left -= runs[slowest].len() as i64;
        }
        runs.iter().zip(shares).flat_map(|(run, share)| vec![share.into(); run.len()]).collect()
    }
}

fn bytes(calls: &[&Call]) -> i64 {
    calls.iter().map(|call| call.cost.bytes.at_bounds()).sum()
}

fn flops(calls: &[&Call]) -> i64 {
    calls.iter().map(|call| call.cost.flops.at_bounds()).sum()
}
