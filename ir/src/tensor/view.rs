//! Operations that only rearrange elements. They cost nothing unless a kernel needs a copy.

use super::{agree_outside, check_sizes, resolve_axis};
use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake, require, try_attempt};
use crate::{Axes, Dim, Expr, Operand, Shape, Tensor};

impl Tensor {
    /// The same elements in another shape. One size may be -1, to have it worked out.
    pub fn reshape(self, shape: impl Into<Shape>) -> Tensor {
        let wanted = shape.into().0;
        attempt("reshape", || {
            let own = self.sizes()?;
            let shape = fit(&wanted, Expr::product(&own)).ok_or_else(|| {
                mistake(format!("{own:?} cannot become {wanted:?}"))
                    .help("both shapes must have as many elements")
            })?;
            check_sizes(&shape)?;
            Ok(self.reshaped(&shape))
        })
    }

    /// Merges the axes `first..=last` into one.
    pub fn flatten(self, first: i64, last: i64) -> Tensor {
        attempt("flatten", || {
            let (mut shape, axes) = (self.sizes()?, self.axis(first)?..=self.axis(last)?);
            if axes.is_empty() {
                return Err(mistake(format!("axis {first} of {shape:?} comes after axis {last}")));
            }
            shape.splice(axes.clone(), [Expr::product(&shape[axes])]);
            Ok(self.reshaped(&shape))
        })
    }

    /// Splits one axis into several. One size may be -1.
    pub fn unflatten(self, axis: i64, sizes: impl Into<Shape>) -> Tensor {
        let wanted = sizes.into().0;
        attempt("unflatten", || {
            let (mut shape, at) = (self.sizes()?, self.axis(axis)?);
            let parts = fit(&wanted, shape[at]).ok_or_else(|| {
                mistake(format!("axis {axis} of {shape:?} cannot be split into {wanted:?}"))
            })?;
            check_sizes(&parts)?;
            shape.splice(at..=at, parts);
            Ok(self.reshaped(&shape))
        })
    }

    /// Inserts an axis of size one.
    pub fn unsqueeze(self, axis: i64) -> Tensor {
        attempt("unsqueeze", || {
            let mut shape = self.sizes()?;
            let at = resolve_axis(axis, shape.len() + 1).ok_or_else(|| {
                mistake(format!("an axis cannot be inserted at {axis} in {shape:?}"))
            })?;
            shape.insert(at, Expr::ONE);
            Ok(self.reshaped(&shape))
        })
    }

    /// Removes an axis if its size is the constant one.
    pub fn squeeze(self, axis: i64) -> Tensor {
        attempt("squeeze", || {
            let (mut shape, at) = (self.sizes()?, self.axis(axis)?);
            Ok(if shape.remove(at) == Expr::ONE { self.reshaped(&shape) } else { self })
        })
    }

    /// Reorders the axes: axis `i` of the result is `order[i]` of this tensor.
    pub fn permute(self, order: impl Into<Axes>) -> Tensor {
        let order = order.into();
        attempt("permute", || {
            let (shape, axes) = (self.sizes()?, self.axes(&order)?);
            if axes.len() != shape.len() {
                return Err(mistake(format!("{:?} does not name each axis of {shape:?}", order.0)));
            }
            Ok(self.permuted(&axes))
        })
    }

    /// Swaps two axes.
    pub fn transpose(self, first: i64, second: i64) -> Tensor {
        attempt("transpose", || {
            let mut order: Vec<usize> = (0..self.sizes()?.len()).collect();
            order.swap(self.axis(first)?, self.axis(second)?);
            Ok(self.permuted(&order))
        })
    }

    /// Moves the axis `from` to the place `to`, keeping the order of the others.
    pub fn movedim(self, from: i64, to: i64) -> Tensor {
        attempt("movedim", || {
            let mut order: Vec<usize> = (0..self.sizes()?.len()).collect();
            let moved = order.remove(self.axis(from)?);
            order.insert(self.axis(to)?, moved);
            Ok(self.permuted(&order))
        })
    }

    /// Swaps the last two axes.
    pub fn t(self) -> Tensor {
        attempt("t", || Ok(if self.sizes()?.len() < 2 { self } else { self.transpose(-2, -1) }))
    }

    /// Stretches axes of size one and adds leading axes. A size of -1 keeps that axis.
    pub fn expand(self, shape: impl Into<Shape>) -> Tensor {
        let mut shape = shape.into().0;
        attempt("expand", || {
            let own = self.sizes()?;
            let problem = mistake(format!("{own:?} cannot be broadcast to {shape:?}"));
            if own.len() > shape.len() {
                return Err(problem);
            }
            for (size, &from) in shape.iter_mut().rev().zip(own.iter().rev()) {
                if size.as_const() == Some(-1) {
                    *size = from;
                } else if *size != from && from != Expr::ONE {
                    return Err(problem.help("only axes of size 1 stretch"));
                }
            }
            check_sizes(&shape)?;
            Ok(self.broadcast(&shape))
        })
    }

    /// `length` elements along `axis`, from `start`. A negative start counts from the end.
    pub fn narrow(self, axis: i64, start: impl Into<Dim>, length: impl Into<Dim>) -> Tensor {
        let (given, length) = (start.into().expr(), length.into().expr());
        attempt("narrow", || {
            let (shape, at) = (self.sizes()?, self.axis(axis)?);
            let start = if given.range().1 < 0 { given + shape[at] } else { given };
            for slack in [start, length, shape[at] - start - length] {
                require(slack, || {
                    format!("axis {axis} of {shape:?} does not have {length} elements from {given}")
                })?;
            }
            Ok(self.sliced(at, start, length))
        })
    }

    /// The slice at `index` along `axis`, without that axis.
    pub fn select(self, axis: i64, index: impl Into<Dim>) -> Tensor {
        attempt("select", || Ok(self.narrow(axis, index, 1).squeeze(axis)))
    }

    /// `count` equal parts along `axis`.
    pub fn chunk(self, count: usize, axis: i64) -> Vec<Tensor> {
        let parts = try_attempt("chunk", || {
            let (shape, at) = (self.sizes()?, self.axis(axis)?);
            let length = shape[at].exact_div(Dim::from(count).expr()).ok_or_else(|| {
                mistake(format!(
                    "axis {axis} of {shape:?} does not divide into {count} equal parts"
                ))
                .help("give each part's size with `split`")
            })?;
            Ok((0..count as i64).map(|part| self.sliced(at, length * part, length)).collect())
        });
        parts.unwrap_or_else(|| vec![Tensor::POISON; count.min(1 << 16)])
    }

    /// Consecutive parts along `axis`, with these sizes.
    pub fn split(self, sizes: impl Into<Shape>, axis: i64) -> Vec<Tensor> {
        let sizes = sizes.into().0;
        let parts = try_attempt("split", || {
            let (shape, at) = (self.sizes()?, self.axis(axis)?);
            check_sizes(&sizes)?;
            let (mut parts, mut start) = (Vec::new(), Expr::ZERO);
            for &length in &sizes {
                parts.push(self.sliced(at, start, length));
                start = start + length;
            }
            if start != shape[at] {
                return Err(mistake(format!(
                    "the parts {sizes:?} do not add up to axis {axis} of {shape:?}"
                )));
            }
            Ok(parts)
        });
        parts.unwrap_or_else(|| vec![Tensor::POISON; sizes.len()])
    }

    /// Reverses the order along these axes.
    pub fn flip(self, axes: impl Into<Axes>) -> Tensor {
        attempt("flip", || {
            let ((dtype, shape), axes) = (self.layout()?, self.axes(&axes.into())?);
            Ok(axes.into_iter().fold(self, |x, axis| emit(Op::Flip { axis }, &[x], dtype, &shape)))
        })
    }

    /// Shifts the elements `shift` places along `axis`; those that leave re-enter at the other end.
    pub fn roll(self, shift: i64, axis: i64) -> Tensor {
        attempt("roll", || {
            let (shape, at) = (self.sizes()?, self.axis(axis)?);
            match shape[at].as_const() {
                Some(0) => Ok(self),
                Some(length) => {
                    let wrapped = shift.rem_euclid(length);
                    let parts = self.split((length - wrapped, wrapped), axis);
                    Ok(Tensor::cat([parts[1], parts[0]], axis))
                }
                None => self.taken(at, (Tensor::arange(shape[at]) - shift) % Dim::from(shape[at])),
            }
        })
    }

    /// Joins tensors along an existing axis.
    pub fn cat(tensors: impl IntoIterator<Item = Tensor>, axis: i64) -> Tensor {
        let tensors: Vec<Tensor> = tensors.into_iter().collect();
        attempt("cat", || {
            let first = *tensors.first().ok_or_else(|| mistake("there are no tensors to join"))?;
            let ((mut dtype, shape), at) = (first.layout()?, first.axis(axis)?);
            let mut joined = shape.clone();
            for tensor in &tensors[1..] {
                let (own_dtype, own) = tensor.layout()?;
                if !agree_outside(&own, &shape, at) {
                    return Err(mistake(format!(
                        "the shapes {shape:?} and {own:?} differ outside axis {axis}"
                    )));
                }
                (dtype, joined[at]) = (dtype.promote(own_dtype), joined[at] + own[at]);
            }
            let parts = tensors.iter().filter(|part| part.size(axis).known() != Some(0));
            Ok(match &parts.map(|part| part.to_dtype(dtype)).collect::<Vec<_>>()[..] {
                [] => Tensor::splat(0.0, dtype, &joined),
                [only] => *only,
                parts => emit(Op::Concat { axis: at }, parts, dtype, &joined),
            })
        })
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(tensors: impl IntoIterator<Item = Tensor>, axis: i64) -> Tensor {
        let tensors: Vec<Tensor> = tensors.into_iter().collect();
        attempt("stack", || {
            for pair in tensors.windows(2) {
                let (a, b) = (pair[0].sizes()?, pair[1].sizes()?);
                if a != b {
                    return Err(mistake(format!("the shapes {a:?} and {b:?} differ")));
                }
            }
            Ok(Tensor::cat(tensors.iter().map(|tensor| tensor.unsqueeze(axis)), axis))
        })
    }

    /// Adds copies of `value` at both ends of `axis`. A negative count removes elements.
    pub fn pad(
        self,
        axis: i64,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        value: impl Into<Operand>,
    ) -> Tensor {
        let (before, after, value) = (before.into().expr(), after.into().expr(), value.into());
        attempt("pad", || {
            let ((dtype, mut shape), at) = (self.layout()?, self.axis(axis)?);
            let [cut_before, cut_after] =
                [before, after].map(|n| if n.range().1 < 0 { -n } else { Expr::ZERO });
            let kept = self.narrow(axis, cut_before, shape[at] - cut_before - cut_after);
            let [head, tail] = [before + cut_before, after + cut_after].map(|length| {
                shape[at] = length;
                value.as_tensor(dtype).expand(shape.clone())
            });
            Ok(Tensor::cat([head, kept, tail], axis))
        })
    }

    /// Extends `axis` at both ends by its mirror image, without repeating the elements at the ends.
    pub fn pad_reflect(self, axis: i64, before: usize, after: usize) -> Tensor {
        attempt("pad_reflect", || {
            let at = self.axis(axis)?;
            let (length, [before, after]) =
                (self.sizes()?[at], [before, after].map(|count| Dim::from(count).expr()));
            let most = before.greatest(after);
            require(length - 1 - most, || {
                format!("an axis of {length} is too short to reflect {most} elements")
            })?;
            let mirrored = |start, count| self.sliced(at, start, count).flip(axis);
            Ok(Tensor::cat(
                [mirrored(Expr::ONE, before), self, mirrored(length - 1 - after, after)],
                axis,
            ))
        })
    }

    /// Tiles the tensor this many times along each axis.
    pub fn repeat(self, counts: impl Into<Shape>) -> Tensor {
        let counts = counts.into().0;
        attempt("repeat", || {
            let own = self.sizes()?;
            let added = counts.len().checked_sub(own.len());
            let added = added.ok_or_else(|| {
                mistake(format!("{counts:?} does not have a count for each axis of {own:?}"))
            })?;
            let own = [vec![Expr::ONE; added], own].concat();
            let spread: Vec<Expr> = own.iter().flat_map(|&size| [Expr::ONE, size]).collect();
            let tiled: Vec<Expr> =
                counts.iter().zip(&own).flat_map(|(&count, &size)| [count, size]).collect();
            check_sizes(&counts)?;
            let merged: Vec<Expr> = tiled.chunks(2).map(Expr::product).collect();
            Ok(self.reshaped(&spread).broadcast(&tiled).reshaped(&merged))
        })
    }

    /// Repeats each slice along `axis` `count` times in a row.
    pub fn repeat_interleave(self, count: impl Into<Dim>, axis: i64) -> Tensor {
        attempt("repeat_interleave", || {
            let (mut shape, at) = (self.sizes()?, self.axis(axis)? as i64);
            shape.insert(at as usize + 1, count.into().expr());
            Ok(self.unsqueeze(at + 1).expand(shape).flatten(at, at + 1))
        })
    }

    /// Zeros what lies above the `diagonal`th diagonal of the last two axes.
    pub fn tril(self, diagonal: i64) -> Tensor {
        attempt("tril", || Ok(self.masked_fill(self.diagonals().gt(diagonal), 0)))
    }

    /// Zeros what lies below the `diagonal`th diagonal of the last two axes.
    pub fn triu(self, diagonal: i64) -> Tensor {
        attempt("triu", || Ok(self.masked_fill(self.diagonals().lt(diagonal), 0)))
    }

    /// This one-axis tensor, shaped to broadcast along `axis` of a tensor with `rank` axes.
    pub(super) fn along(self, axis: usize, rank: usize) -> Outcome {
        Ok(self.reshaped(&[self.sizes()?, vec![Expr::ONE; rank - axis - 1]].concat()))
    }

    /// Column minus row, over the last two axes.
    pub(super) fn diagonals(self) -> Tensor {
        Tensor::arange(self.size(-1)) - Tensor::arange(self.size(-2)).unsqueeze(1)
    }

    /// The axes, resolved. None may be named twice.
    pub(super) fn axes(self, axes: &Axes) -> Outcome<Vec<usize>> {
        let mut resolved = Vec::new();
        for &axis in &axes.0 {
            let at = self.axis(axis)?;
            if resolved.contains(&at) {
                return Err(mistake(format!("{:?} names axis {at} twice", axes.0)));
            }
            resolved.push(at);
        }
        Ok(resolved)
    }

    fn view(self, op: Op, reshape: impl FnOnce(&[Expr]) -> Vec<Expr>) -> Tensor {
        attempt("view", || {
            let (dtype, own) = self.layout()?;
            let shape = reshape(&own);
            let moves = matches!(&op, Op::Permute(order) if !order.is_sorted());
            Ok(if shape == own && !moves { self } else { emit(op, &[self], dtype, &shape) })
        })
    }

    pub(crate) fn reshaped(self, shape: &[Expr]) -> Tensor {
        self.view(Op::Reshape, |_| shape.to_vec())
    }

    pub(crate) fn permuted(self, order: &[usize]) -> Tensor {
        self.view(Op::Permute(order.to_vec()), |own| order.iter().map(|&axis| own[axis]).collect())
    }

    pub(crate) fn broadcast(self, shape: &[Expr]) -> Tensor {
        let ranked = self.view(Op::Reshape, |own| {
            [&vec![Expr::ONE; shape.len().saturating_sub(own.len())], own].concat()
        });
        ranked.view(Op::Broadcast, |_| shape.to_vec())
    }

    pub(crate) fn sliced(self, axis: usize, start: Expr, length: Expr) -> Tensor {
        self.view(Op::Slice { axis, start }, |own| {
            [&own[..axis], &[length], &own[axis + 1..]].concat()
        })
    }
}

/// `wanted` with its -1 worked out, if it then has `count` elements.
fn fit(wanted: &[Expr], count: Expr) -> Option<Vec<Expr>> {
    let mut shape = wanted.to_vec();
    if let Some(open) = shape.iter().position(|size| size.as_const() == Some(-1)) {
        shape[open] = Expr::ONE;
        shape[open] = count.exact_div(Expr::product(&shape))?;
    }
    (Expr::product(&shape) == count).then_some(shape)
}
