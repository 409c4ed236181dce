//! Products in which each block of rows has a matrix of its own, and the routing that makes the blocks.
//!
//! Each expert's rows are padded to whole blocks, so no tile of a product has two experts. There is room
//! for the worst routing, so nothing is dropped and no size depends on the data.

use super::matmul::{allows_tf32, product_dtype};
use crate::graph::{Grouping, Op};
use crate::record::{Outcome, attempt, check_range, emit, mistake, try_attempt};
use crate::{DType, Dim, Expr, Tensor};

/// The most rows in a block: the height of a GPU's large tiles.
const TALLEST_BLOCK: i64 = 128;

impl Tensor {
    /// For these `[tokens, choices]` numbers of experts: each block's expert, or `count` if it is unused;
    /// the choice in each row of each block, or -1; and the row that each choice is in.
    #[doc(hidden)]
    pub fn routes(self, count: usize) -> Vec<Tensor> {
        let routes = try_attempt("Routing::new", || {
            let (shape, count) = (self.sizes()?, Dim::from(count).expr());
            if shape.len() != 2 || count == Expr::ZERO {
                return Err(mistake(format!("the choices are {shape:?}, among {count} experts"))
                    .help("they must be [tokens, choices], among at least one"));
            }
            let choices = Expr::product(&shape);
            let experts = self.as_indices("experts")?.reshaped(&[choices]);
            check_range(experts, count, "expert")?;
            let (owners, held, rows) = experts.in_blocks(count)?;
            Ok(vec![owners, held, rows.reshaped(&shape)])
        });
        routes.unwrap_or_else(|| vec![Tensor::POISON; 3])
    }

    fn in_blocks(self, count: Expr) -> Outcome<(Tensor, Tensor, Tensor)> {
        let choices = self.sizes()?[0];
        let numbers = Tensor::arange(choices);
        if choices.upper_bound() <= count.at_bounds() {
            return Ok((self, numbers.unsqueeze(1), numbers));
        }
        // A block holds about an even share, so at most half of all rows are padding.
        let height =
            choices.div_ceil(count.at_bounds()).least(TALLEST_BLOCK.into()).greatest(Expr::ONE);
        let blocks = choices.least(count + count.greatest(choices / TALLEST_BLOCK));
        let (experts, order) = self.clamp(0, Dim::from(count - 1)).sort(0, false);
        let bounds = experts.starts(count)?;
        let [starts, ends] = [0, 1].map(|first| bounds.sliced(0, first.into(), count));
        let sizes = (ends - starts + Dim::from(height - 1)).floor_divide(Dim::from(height));
        let last_blocks = sizes.cumsum(0);
        // How far each expert's rows lie past its place among the sorted choices.
        let shifts = (last_blocks - sizes) * Dim::from(height) - starts;

        let owners = last_blocks.searchsorted(Tensor::arange(blocks), true);
        let of_owner = |all: Tensor| Ok(all.taken(0, owners)?.unsqueeze(1));
        let places =
            Tensor::arange(blocks * height).reshaped(&[blocks, height]) - of_owner(shifts)?;
        let held = order.taken(0, places.reshaped(&[blocks * height]))?.reshaped(&[blocks, height]);
        let rows = numbers.scatter(0, order, numbers + shifts.taken(0, experts)?);
        Ok((owners, places.lt(of_owner(ends)?).where_cond(held, -1), rows))
    }

    /// In these ascending integers, where each of `0..=count` begins.
    fn starts(self, count: Expr) -> Outcome {
        Ok(self.searchsorted(Tensor::arange(count + 1), false))
    }

    /// The rows of this matrix that `sources` names, and zeros where that is negative. No row is taken twice,
    /// and `places` says where each goes. So the gradient is the same again, and nothing is scattered.
    #[doc(hidden)]
    pub fn moved_rows(self, sources: Tensor, places: Tensor) -> Tensor {
        attempt("Routing", || {
            let shape = self.sizes()?;
            if shape.len() != 2 || sources.sizes()?.len() != 1 || places.sizes()? != shape[..1] {
                return Err(mistake(format!("{shape:?} does not have the rows that were routed")));
            }
            let (sources, places) = (sources.as_indices("rows")?, places.as_indices("rows")?);
            let moved = sources.ge(0).unsqueeze(1).where_cond(self.taken(0, sources)?, 0);
            moved.with_rule(&[self], move |g| vec![g.moved_rows(places, sources)])
        })
    }

    /// Each of these `[blocks, rows, k]` times the one of `[experts, k, n]` that `owners` names, as
    /// [`routes`](Self::routes) gave it.
    #[doc(hidden)]
    pub fn routed_matmul(self, matrices: Tensor, owners: Tensor) -> Tensor {
        attempt("Routing::matmul", || {
            let (left, right) = (self.sizes()?, matrices.sizes()?);
            if left.len() != 3
                || right.len() != 3
                || right[0] == Expr::ZERO
                || left[2] != right[1]
                || owners.sizes()? != left[..1]
            {
                return Err(mistake(format!(
                    "the shapes {left:?} and {right:?} cannot be multiplied"
                ))
                .help("they must be [blocks, rows, inputs] and [experts, inputs, outputs]"));
            }
            let (dtype, owners) =
                (product_dtype(&[self, matrices])?, owners.as_indices("experts")?);
            let product = self.to_dtype(dtype).by_owners(
                matrices.to_dtype(dtype),
                owners,
                allows_tf32(dtype),
            );
            Ok(product?.to_dtype(dtype))
        })
    }

    fn by_owners(self, matrices: Tensor, owners: Tensor, tf32: bool) -> Outcome {
        let (left, right) = (self.sizes()?, matrices.sizes()?);
        let op = Op::GroupedMatmul { tf32, grouping: Grouping::Rows };
        Ok(emit(op, &[self, matrices, owners], DType::F32, &[left[0], left[1], right[2]]))
    }

    /// For each of `count` experts, the sum over its blocks of this one's transpose times `other`'s.
    fn summed_by_owners(self, other: Tensor, owners: Tensor, count: Expr, tf32: bool) -> Outcome {
        let (left, right) = (self.sizes()?, other.sizes()?);
        let mut operands = [self, other, owners];
        if left[1] == Expr::ONE {
            let order = owners.argsort(0, false);
            for operand in &mut operands {
                *operand = operand.taken(0, order)?;
            }
        }
        let [a, b, owners] = operands;
        let joined = |x: Tensor, width| x.reshaped(&[Expr::ONE, left[0] * left[1], width]);
        let inputs = [joined(a, left[2]).t(), joined(b, right[2]), owners, owners.starts(count)?];
        let op = Op::GroupedMatmul { tf32, grouping: Grouping::Sums };
        Ok(emit(op, &inputs, DType::F32, &[count, left[2], right[2]]))
    }
}

/// Of the two matrices of an [`Op::GroupedMatmul`]. With `is_transposed`, the right one's is made as it lies in memory.
pub(crate) fn gradients(
    grouping: Grouping,
    tf32: bool,
    inputs: &[Tensor],
    g: Tensor,
    is_transposed: bool,
) -> Outcome<Vec<Tensor>> {
    let (a, b, owners, dtype) = (inputs[0], inputs[1], inputs[2], inputs[0].dtype());
    let (g, left, right) = (g.to_dtype(dtype), a.sizes()?, b.sizes()?);
    let both = match grouping {
        Grouping::Rows => {
            let sum = |x: Tensor, y| x.summed_by_owners(y, owners, right[0], tf32);
            [
                g.by_owners(b.t(), owners, tf32)?,
                if is_transposed { sum(g, a)?.t() } else { sum(a, g)? },
            ]
        }
        Grouping::Sums => {
            let blocks = owners.sizes()?[0];
            let through = |x: Tensor, matrices: Tensor| {
                let (x, width) =
                    (x.unflatten(1, (Dim::from(blocks), -1)).squeeze(0), matrices.sizes()?[2]);
                Ok(x.by_owners(matrices, owners, tf32)?.reshaped(&[Expr::ONE, left[2], width]))
            };
            [through(b, g.t())?.t(), through(a.t(), g)?]
        }
    };
    Ok(both.map(|own| own.to_dtype(dtype)).into())
}
