//! Caches in which each sequence has pages of its own, and its own position.
//!
//! Attention gathers its pages as it is recorded. Legalizing has the kernel read them where they lie.

use super::Attending;
use crate::graph::{Limit, Op};
use crate::record::{Outcome, Problem, attempt, check_range, emit, mistake, require};
use crate::{Dim, Expr, Tensor};

/// Where some new positions of each sequence are in a cache.
struct Places {
    /// `[batch, pages]`.
    pages: Tensor,
    /// `[batch, 1]`.
    start: Tensor,
    /// The cache's shape.
    pool: [Expr; 4],
}

impl Tensor {
    /// This cache, `[pages, heads, positions, width]`, with `values`, `[batch, heads, length, width]`,
    /// at each sequence's positions from its `start`, `[batch]`.
    ///
    /// A row of `pages`, `[batch, count]`, lists the pages that hold a sequence's positions, in order.
    /// Those that it has not reached may be anything. Sequences may share pages that they only read; of
    /// several writes to one place, any may stay.
    pub fn write_paged(self, pages: Tensor, start: Tensor, values: Tensor) -> Tensor {
        attempt("write_paged", || {
            let (places, part) = (Places::new(self, pages, start, values)?, values.sizes()?);
            let [_, heads, size, width] = places.pool;
            if [part[1], part[3]] != [heads, width] {
                return Err(mistake(format!(
                    "the cache is {self:?} but the values are {values:?}"
                ))
                .help("they share their heads and their width"));
            }
            let position = places.start + Tensor::arange(part[2]);
            let page =
                places.pages.unsqueeze(2).gathered(position.trunc_divide(Dim::from(size)))?;
            let head = page.reshaped(&[part[0], Expr::ONE, part[2]]) * Dim::from(heads)
                + Tensor::arange(heads).unsqueeze(1);
            let rows = head * Dim::from(size) + position.fmod(Dim::from(size)).unsqueeze(1);
            let operands = [self, values.to_dtype(self.dtype()), rows];
            Ok(emit(Op::Update { axis: 3 }, &operands, self.dtype(), &places.pool))
        })
    }

    /// [`attention_with`](Self::attention_with) for caches that [`write_paged`](Self::write_paged)
    /// fills, in their type: query `i` of a sequence sees its keys `0..=start + i`, less those that
    /// `score` hides. There, a key's number is its position in its sequence.
    pub fn paged_attention(
        self,
        keys: Tensor,
        values: Tensor,
        pages: Tensor,
        start: Tensor,
        sinks: Option<Tensor>,
        score: impl FnOnce(Tensor) -> Tensor,
    ) -> Tensor {
        let begin = || {
            let (places, shape) = (Places::new(keys, pages, start, self)?, values.sizes()?);
            if shape.len() != 4 || shape[..3] != places.pool[..3] {
                return Err(mistake(format!("the keys are {keys:?} but the values {values:?}"))
                    .help("they differ only in their width"));
            }
            let [k, v] = [places.in_order(keys)?, places.in_order(values)?];
            let attention = Attending::in_type(self, k, v, true, Some(keys.dtype()))?;
            Ok(attention.limited(Limit::Start, places.start))
        };
        Attending::scored("paged_attention", begin, sinks, 0.0, score)
    }
}

impl Places {
    /// `new` is `[batch, heads, length, width]`.
    fn new(cache: Tensor, pages: Tensor, start: Tensor, new: Tensor) -> Outcome<Places> {
        let shapes = [cache.sizes()?, pages.sizes()?, start.sizes()?, new.sizes()?];
        let (&[total, heads, size, width], &[batch, count], starts, &[own, _, length, _]) =
            (&shapes[0][..], &shapes[1][..], &shapes[2][..], &shapes[3][..])
        else {
            return Err(Self::misfit(&shapes));
        };
        if starts != [batch] || own != batch || size.as_const().is_none_or(|size| size < 1) {
            return Err(Self::misfit(&shapes));
        }
        let room = count * size - length;
        require(room, || format!("{count} pages of {size} do not have {length} positions"))?;
        let (pages, start) =
            (pages.as_indices("pages")?, start.as_indices("positions")?.unsqueeze(1));
        check_range(start, room + 1, "start")?;
        let is_reached = (Tensor::arange(count) * Dim::from(size)).lt(start + Dim::from(length));
        check_range(is_reached.where_cond(pages, 0), total, "page")?;
        Ok(Places { pages, start, pool: [total, heads, size, width] })
    }

    fn misfit([cache, pages, start, new]: &[Vec<Expr>; 4]) -> Problem {
        mistake(format!(
            "the cache is {cache:?}, the pages {pages:?}, the start {start:?} and the new positions {new:?}"
        ))
        .help(
            "they are [pages, heads, positions, width] with a constant number of positions, [batch, count], \
             [batch] and [batch, heads, length, width]",
        )
    }

    /// Each sequence's part of a cache, as `[batch, heads, positions, width]`.
    fn in_order(&self, cache: Tensor) -> Outcome {
        let (table, shape) = (self.pages.sizes()?, cache.sizes()?);
        let pages = cache.taken(0, self.pages.reshaped(&[table[0] * table[1]]))?;
        Ok(Attending::in_sequences(pages, [table[0], table[1], shape[1], shape[2], shape[3]]))
    }
}

impl Attending {
    /// Gathered pages, which are `[batch, pages, heads, positions, width]`, as keys or values.
    pub fn in_sequences(
        pages: Tensor,
        shape @ [batch, count, heads, size, width]: [Expr; 5],
    ) -> Tensor {
        pages.reshaped(&shape).transpose(1, 2).reshaped(&[batch, heads, count * size, width])
    }
}
