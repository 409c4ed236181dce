//! The kernels that a GPU offers.

use tensorweld_ir::Expr;
use tensorweld_ir::graph::Code;
use tensorweld_ir::target::{Candidate, Device, Problem, Reduction, Target};

use crate::gpu::Gpu;
use crate::scatter::Narrow;
use crate::{
    attention, batched_matvec, chunked, matvec, quantised_product, row, scan, scatter,
    short_product, sparse, tiling, window,
};

impl Target for Gpu<'_> {
    fn device(&self) -> &Device {
        &self.device
    }

    fn in_loop(&self) -> Option<Box<dyn Target + '_>> {
        Some(Box::new(Gpu { repeats: true, ..*self }))
    }

    fn candidates(&self, problem: &Problem) -> Vec<Candidate> {
        let gpu = *self;
        let is_on = |name| gpu.tuning.constant(name, 1) == 1;
        let parts: Option<Expr> = match *problem {
            Problem::Matmul(product) => {
                return [short_product::splits(&product, gpu), tiling::splits(&product, gpu)]
                    .concat();
            }
            Problem::SumOfProducts(whole) => {
                let can_sum = is_on("sums")
                    && whole.dtype.size() == 2
                    && !tiling::hopper_tiles(&whole, gpu).is_empty();
                (can_sum && self.parts(&Problem::Matmul(whole)) == 1).then_some(Expr::ONE)
            }
            Problem::PairOfProducts(each) => {
                // Pairs of f32 products have only the portable kernel.
                let gives_up_tiles = each.dtype.size() > 2 && tiling::prefers_hopper(&each, gpu);
                (is_on("pairs") && !gives_up_tiles).then_some(Expr::ONE)
            }
            Problem::Quantised(product) => return quantised_product::splits(&product, gpu),
            Problem::Gates { each, count } => (is_on("gates")
                && short_product::has_room_for(&each, count, gpu))
            .then_some(Expr::ONE),
            Problem::Matvec { product, matrices, reduces } => {
                let lines = Reduction {
                    lines: product.n.at_bounds(),
                    length: product.k.at_bounds(),
                    across: false,
                };
                let repeats = match product.m {
                    _ if reduces && !is_on("prologues") => None,
                    Expr::ONE => {
                        matvec::repeats(&product, matrices).filter(|_| row::pieces(lines, gpu) == 1)
                    }
                    _ => batched_matvec::repeats(&product, matrices, reduces)
                        .filter(|_| is_on("streams")),
                };
                repeats.map(Expr::from)
            }
            Problem::Attention(shape) => attention::partials(&shape, gpu).map(Expr::from),
            Problem::Reduce(lines) => Some(row::pieces(lines, gpu).into()),
            Problem::PrefixScan(lines) => Some(scan::parts(lines, gpu).into()),
            Problem::Scatter(shape) => Some(scatter::splits(shape, gpu).into()),
            Problem::Totals(shape) => Narrow::new(shape, gpu).map(|own| own.scratch_words()),
            Problem::Segments { shape, sharers } => scatter::scratch_floats(shape, sharers, gpu),
            Problem::Sparse(shape) => sparse::scratch_words(shape),
            Problem::Window { window, channels } => {
                Some(window::splits(window, channels, gpu).into())
            }
            Problem::Rows { rows, cols, reach } => row::partials(rows, cols, reach, gpu),
            Problem::MatmulWithSums(matmul) => Some(tiling::partials(matmul, gpu)),
            Problem::Foreign(kernel) => match &kernel.code {
                Code::User { .. } => Some(Expr::ONE),
                Code::Chunked(pass) => chunked::stages(pass, gpu).map(|_| Expr::ONE),
            },
        };
        Vec::from_iter(parts.map(|parts| self.device.candidate(problem, parts)))
    }
}
