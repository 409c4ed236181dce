//! Averages over the ranks of a data-parallel job, and models without them.

use std::borrow::Cow;

use crate::autodiff::Presence;
use crate::graph::{Graph, Module, Op};
use crate::record::{attempt, emit, mistake};
use crate::{DType, Grads, Param, Tensor};

impl Tensor {
    /// The mean of this tensor over all the ranks of a job, taken in f32. Every rank must make the
    /// same calls with the same sizes. In a model that runs alone it is the tensor itself.
    pub fn all_reduce(self) -> Tensor {
        attempt("all_reduce", || Ok(average(widened(self)?)?.to_dtype(self.dtype())))
    }
}

impl Grads {
    /// Each gradient's [mean over the ranks](Tensor::all_reduce). They are exchanged in buckets,
    /// on a GPU while the backward pass goes on.
    pub fn all_reduce(&self) -> Grads {
        share_presence(self);
        // With no cast between them, the averages can share buckets.
        let wide = self
            .clone()
            .into_iter()
            .map(|(param, own)| (param, own, attempt("all_reduce", || widened(own))));
        let averaged: Vec<_> = Vec::from_iter(wide)
            .into_iter()
            .map(|(param, own, wide)| (param, own, attempt("all_reduce", || average(wide))))
            .collect();
        averaged.into_iter().map(|(param, own, mean)| (param, mean.to_dtype(own.dtype()))).collect()
    }
}

/// A sum of gradients that is empty on this rank still has a mean, unless it is empty on all.
fn share_presence(grads: &Grads) {
    let conditional = |(param, _): (Param, Tensor)| match param.presence() {
        Presence::If(condition) => Some((param, condition.to_dtype(DType::F32))),
        _ => None,
    };
    let (params, conditions): (Vec<_>, Vec<_>) =
        grads.clone().into_iter().filter_map(conditional).unzip();
    if !params.is_empty() {
        let anywhere = Tensor::stack(conditions, 0).all_reduce().gt(0);
        for (place, param) in params.into_iter().enumerate() {
            param.set_presence(Presence::If(anywhere.select(0, place)));
        }
    }
}

fn widened(x: Tensor) -> crate::record::Outcome {
    match x.layout()?.0 {
        dtype if dtype.is_float() => Ok(x.to_dtype(DType::F32)),
        dtype => Err(mistake(format!("needs floats, not {dtype}")).help("convert with `to_dtype`")),
    }
}

fn average(x: Tensor) -> crate::record::Outcome {
    Ok(emit(Op::AllReduce, &[x], DType::F32, &x.sizes()?))
}

impl Graph {
    /// Whether it has an [`Op::AllReduce`].
    pub fn spans_ranks(&self) -> bool {
        self.with_bodies()
            .iter()
            .flat_map(|graph| &graph.nodes)
            .any(|node| node.op == Op::AllReduce)
    }

    /// What it computes on a rank that has no others.
    pub fn alone(&self) -> Cow<'_, Graph> {
        if !self.spans_ranks() {
            return Cow::Borrowed(self);
        }
        let mut graph = self.clone();
        for node in &mut graph.nodes {
            node.op = match &node.op {
                Op::AllReduce => Op::Detach,
                op => op.map_body(|body| body.alone().into_owned()),
            };
        }
        Cow::Owned(graph.pruned())
    }
}

impl Module {
    /// The model for a build that cannot join other ranks, if that differs.
    pub fn alone(&self) -> Option<Module> {
        self.entries.iter().any(Graph::spans_ranks).then(|| {
            let entries = self.entries.iter().map(|graph| graph.alone().into_owned()).collect();
            Module { entries, ..self.clone() }
        })
    }
}
