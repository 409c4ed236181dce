//! Each pass of linear attention as a call. Its body, from primitives, is what a target runs that has no
//! kernel for it.

use std::collections::BTreeMap;

use crate::graph::ChunkOperand::{self, *};
use crate::graph::{CHUNK, ChunkPass, ChunkShape, Chunked, Code};
use crate::nested::{call, scan_in_order};
use crate::record::Outcome;
use crate::{DType, Expr, Tensor};

#[derive(Clone)]
pub(super) struct Operands {
    pub shape: ChunkShape,
    batch: Expr,
    length: Expr,
    tensors: BTreeMap<ChunkOperand, Tensor>,
}

impl Operands {
    pub fn new(shape: ChunkShape, batch: Expr, length: Expr) -> Operands {
        Operands { shape, batch, length, tensors: BTreeMap::new() }
    }

    pub fn set(&mut self, name: ChunkOperand, tensor: Option<Tensor>) {
        self.tensors.remove(&name);
        self.tensors.extend(tensor.map(|tensor| (name, tensor)));
    }

    pub fn find(&self, name: ChunkOperand) -> Option<Tensor> {
        self.tensors.get(&name).copied()
    }

    pub fn get(&self, name: ChunkOperand) -> Tensor {
        self.tensors[&name]
    }

    /// Records the pass, on those of its operands that there are.
    pub fn run(&self, pass: ChunkPass) -> Outcome<Vec<Tensor>> {
        let read: &[ChunkOperand] = match pass {
            ChunkPass::Invert => &[],
            ChunkPass::Forward => &[Queries, Values, Inverses, First],
            ChunkPass::Replay => &[Values, Inverses, First],
            ChunkPass::Reverse => &[Queries, OutGradients, Inverses, First],
            ChunkPass::Keys => {
                &[Queries, Values, States, OutGradients, ValueGradients, StateGradients]
            }
        };
        let names = [Keys, Decays, Rates].iter().chain(read);
        let (names, inputs): (Vec<_>, Vec<_>) =
            names.filter_map(|&name| Some((name, self.find(name)?))).unzip();
        inputs.iter().try_for_each(|input| input.id().map(drop))?;
        let code = Code::Chunked(Chunked { pass, operands: names.clone(), shape: self.shape });
        let kernel = Some((code, vec![self.batch, self.length]));
        Ok(call("linear_attention", kernel, inputs, |inputs| self.with(&names, inputs).body(pass)))
    }

    fn with(&self, names: &[ChunkOperand], tensors: Vec<Tensor>) -> Operands {
        Operands { tensors: names.iter().copied().zip(tensors).collect(), ..*self }
    }

    fn body(mut self, pass: ChunkPass) -> Vec<Tensor> {
        let ChunkShape { heads, width, value_width, dtype, .. } = self.shape;
        let first = self.tensors.remove(&First);
        let first = first.unwrap_or_else(|| Tensor::zeros((self.batch, heads, value_width, width)));
        let names = Vec::from_iter(self.tensors.keys().copied());
        let chunks = Vec::from_iter(names.iter().map(|&name| self.chunks_of(name)));
        let walk = |step: fn(&Operands, Tensor) -> (Tensor, Vec<Tensor>)| {
            let turn = |state, slices| step(&self.with(&names, slices), state);
            scan_in_order(
                "linear_attention",
                pass == ChunkPass::Reverse,
                first,
                chunks.clone(),
                turn,
            )
        };
        let of_chunks = |x: Tensor| x.movedim(0, 2).to_dtype(dtype);
        match pass {
            ChunkPass::Invert => vec![of_chunks(self.with(&names, chunks).inverses())],
            ChunkPass::Forward => {
                let (last, all) = walk(Operands::forward);
                vec![self.sequence(all[0]), last]
            }
            ChunkPass::Replay => {
                let all = walk(Operands::replay).1;
                [of_chunks(all[0])]
                    .into_iter()
                    .chain(all.get(1).map(|&own| self.sequence(own)))
                    .collect()
            }
            ChunkPass::Reverse => {
                let (d_first, all) = walk(Operands::reverse);
                vec![of_chunks(all[0]), self.sequence(all[1]), d_first]
            }
            ChunkPass::Keys => {
                let (sides, gates) = self.with(&names, chunks).key_gradients();
                let (runs, others) = (
                    (heads / self.shape.sharing(), self.shape.sharing()),
                    self.shape.key_parts() - 1,
                );
                let shared = |x: Tensor| self.sequence(x.unflatten(2, runs).sum(3));
                let in_parts =
                    |x: Tensor| x.squeeze(-1).movedim(0, 2).unsqueeze(0).pad(0, 0, others, 0.0);
                sides.into_iter().map(shared).chain(gates.into_iter().map(in_parts)).collect()
            }
        }
    }

    /// As `[chunks, batch, heads, rows, columns]`. A gate is one column.
    fn chunks_of(&self, name: ChunkOperand) -> Tensor {
        let (x, chunks) = (self.get(name), self.length.div_ceil(CHUNK));
        let copies = match name {
            Decays | Rates => return x.movedim(2, 0).unsqueeze(-1),
            Inverses | States | StateGradients => return x.movedim(2, 0),
            Queries | Keys => self.shape.heads / self.shape.key_heads,
            _ => 1,
        };
        let padded = x.pad(1, 0, chunks * CHUNK - self.length, 0.0).repeat_interleave(copies, 2);
        padded.unflatten(1, (chunks, CHUNK)).permute([1, 0, 3, 2, 4])
    }

    fn sequence(&self, chunks: Tensor) -> Tensor {
        let padded = chunks.to_dtype(self.shape.dtype).permute([1, 0, 3, 2, 4]).flatten(1, 2);
        padded.sliced(1, Expr::ZERO, self.length)
    }
}

/// The formulas, for operands that are one chunk's or that have the chunks first.
impl Operands {
    fn times(&self, left: Tensor, right: Tensor) -> Tensor {
        let [left, right] = [left, right].map(|x| x.to_dtype(self.shape.dtype));
        left.product_in(right, self.shape.tf32).unwrap_or(Tensor::POISON)
    }

    /// The products of rows, decayed from one's position to the other's, up to this diagonal. The mask
    /// comes before the exponential, which would overflow.
    fn pairs(&self, left: Tensor, right: Tensor, diagonal: i64) -> Tensor {
        let (products, decays) = (self.times(left, right.t()), self.get(Decays));
        let is_hidden = products.diagonals().gt(diagonal);
        products * (decays - decays.t()).masked_fill(is_hidden, f64::NEG_INFINITY).exp()
    }

    /// What is left from the chunk's start to each position, from there to its end, and over all of it.
    fn fades(&self) -> [Tensor; 3] {
        let (decays, whole) = (self.get(Decays), self.get(Decays).narrow(-2, CHUNK - 1, 1));
        [decays, whole - decays, whole].map(Tensor::exp)
    }

    /// Doubles the inverted blocks on the diagonal until there is one. A series of powers would cancel.
    fn inverses(&self) -> Tensor {
        let lower = self.get(Rates) * self.pairs(self.get(Keys), self.get(Keys), -1);
        let block = |size: i64| Tensor::arange(CHUNK) - Tensor::arange(CHUNK) % size;
        let is_inside = |size: i64| block(size).unsqueeze(1).eq(block(size));
        let joining = |size: i64| (is_inside(2 * size) & !is_inside(size)).where_cond(lower, 0.0);
        let exact =
            |left: Tensor, right: Tensor| left.product_in(right, false).unwrap_or(Tensor::POISON);
        let sizes = (1..CHUNK.ilog2()).map(|level| 1 << level);
        sizes.fold(Tensor::eye(CHUNK) - joining(1), |blocks, size| {
            blocks - exact(blocks, exact(joining(size), blocks))
        })
    }

    /// The next state, and what was written to it.
    fn advance(&self, state: Tensor) -> (Tensor, Tensor) {
        let ([since, until, whole], keys, mut updates) =
            (self.fades(), self.get(Keys), self.get(Values));
        if let Some(rates) = self.find(Rates) {
            let errors = updates - since * self.times(keys, state.t());
            updates = self.times(self.get(Inverses), rates * errors);
        }
        (whole * state + self.times((until * updates).t(), keys), updates)
    }

    fn forward(&self, state: Tensor) -> (Tensor, Vec<Tensor>) {
        let ((next, updates), queries) = (self.advance(state), self.get(Queries));
        let within = self.times(self.pairs(queries, self.get(Keys), 0), updates);
        (next, vec![within + self.fades()[0] * self.times(queries, state.t())])
    }

    fn replay(&self, state: Tensor) -> (Tensor, Vec<Tensor>) {
        let (next, updates) = self.advance(state);
        let kept = [state].into_iter().chain(self.shape.corrects.then_some(updates));
        (next, kept.map(|x| x.to_dtype(self.shape.dtype)).collect())
    }

    fn reverse(&self, later: Tensor) -> (Tensor, Vec<Tensor>) {
        let [since, until, whole] = self.fades();
        let [queries, keys, d_out] = [Queries, Keys, OutGradients].map(|name| self.get(name));
        let mut d_values = self.times(self.pairs(queries, keys, 0).t(), d_out)
            + until * self.times(keys, later.t());
        let mut earlier = whole * later + self.times((since * d_out).t(), queries);
        if let Some(rates) = self.find(Rates) {
            d_values = self.times(self.get(Inverses).t(), d_values);
            earlier -= self.times((since * rates * d_values).t(), keys);
        }
        (earlier, [later, d_values].map(|x| x.to_dtype(self.shape.dtype)).into())
    }

    /// Those of the queries and the keys, and those of the gates. A key writes to the state, and with the
    /// delta rule it also reads it, as a query does.
    fn key_gradients(&self) -> ([Tensor; 2], Vec<Tensor>) {
        let [since, until, whole] = self.fades();
        let [queries, keys, updates, d_out, state, later] =
            [Queries, Keys, Values, OutGradients, States, StateGradients]
                .map(|name| self.get(name));
        let dot = |left: Tensor, right: Tensor| (left.to_dtype(DType::F32) * right).sum_keepdim(-1);
        let reading =
            |pairs: Tensor, of: Tensor| self.times(pairs, keys) + since * self.times(of, state);

        let (pairs, onward) = (self.pairs(d_out, updates, 0), until * self.times(updates, later));
        let (dq, mut dk) = (reading(pairs, d_out), onward + self.times(pairs.t(), queries));
        let at_end = whole * dot(state, later).sum_keepdim(-2) + dot(onward, keys).sum_keepdim(-2);
        let d_decays = dot(dq, queries) + at_end.pad(-2, CHUNK - 1, 0, 0.0);
        let Some(rates) = self.find(Rates) else {
            return ([dq, dk], vec![d_decays - dot(dk, keys)]);
        };

        let pairs = self.pairs(self.get(ValueGradients), updates, -1);
        let read = -reading(pairs, self.get(ValueGradients));
        dk -= self.times((rates * pairs).t(), keys);
        let d_rates = dot(read, keys);
        ([dq, dk + rates * read], vec![d_decays + rates * d_rates - dot(dk, keys), d_rates])
    }
}
