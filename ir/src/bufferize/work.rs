//! What a kernel is called and how much arithmetic it does, for profiles.

use crate::graph::Code;
use crate::kernel::{Kernel, Matmul, Product, Scalar, Skeleton, Store};
use crate::{BinaryOp, DType, Expr, Precision, ReduceOp, UnaryOp};

/// The multiplications and additions of its products, and what those are of.
pub(super) fn flops(kernel: &Kernel) -> (Expr, Precision) {
    let precision = |dtype: DType, tf32: bool| match dtype {
        DType::F32 if tf32 => Precision::Tf32,
        DType::F32 => Precision::F32,
        _ => Precision::Bf16,
    };
    let is_dot = |id: &u32| match *kernel.op(*id) {
        Scalar::RowReduce(ReduceOp::Sum, term)
            if matches!(kernel.skeleton, Skeleton::Row { .. }) =>
        {
            matches!(kernel.op(term), Scalar::Binary(BinaryOp::Mul, a, b) if a != b)
        }
        ref op => matches!(op, Scalar::Dot { .. }),
    };
    let dots = kernel.rows * kernel.cols * (2 * kernel.ids().filter(is_dot).count() as i64);
    match &kernel.skeleton {
        Skeleton::Matmul(matmul) => {
            let Product { batch, m, n, k, dtype, tf32, .. } = matmul.whole();
            (batch * m * n * k * 2, precision(dtype, tf32))
        }
        Skeleton::Matvec { vectors: Expr::ONE } => (dots, Precision::F32),
        Skeleton::Matvec { vectors } => (dots * *vectors, Precision::Bf16),
        Skeleton::Window(window) => {
            let terms = window
                .axes
                .iter()
                .fold(window.batch, |count, axis| count * axis.windows * axis.taps);
            (terms * kernel.cols * window.operands.len() as i64, Precision::F32)
        }
        Skeleton::Attention(own) | Skeleton::AttentionBackward(own, _) => {
            (own.shape.flops(), precision(own.shape.dtype, own.shape.tf32))
        }
        Skeleton::Foreign(own, _) if let Code::Chunked(pass) = &own.code => {
            (pass.flops(Expr::product(&own.sizes)), precision(pass.shape.dtype, pass.shape.tf32))
        }
        _ => (dots, Precision::F32),
    }
}

/// The skeleton and the first few operations that tell kernels apart.
pub(super) fn name(kernel: &Kernel) -> String {
    let skeleton = match kernel.skeleton {
        Skeleton::Map => "map",
        Skeleton::Row { across: false } => "row",
        Skeleton::Row { across: true } => "column",
        Skeleton::Matvec { .. } => "matvec",
        Skeleton::Matmul(Matmul { groups: Some(_), .. }) => "grouped_matmul",
        Skeleton::Matmul(_) => "matmul",
        Skeleton::Scatter(_) => "scatter",
        Skeleton::Sparse(ref own) => own.shape.op.name(),
        Skeleton::Scan(_) => "scan",
        Skeleton::Window(_) => "window",
        Skeleton::Attention(_) => "attention",
        Skeleton::AttentionBackward(..) => "attention_backward",
        Skeleton::Foreign(ref own, _) if let Code::Chunked(pass) = &own.code => pass.name(),
        Skeleton::Foreign(..) => "user_kernel",
        Skeleton::AllReduce => "all_reduce",
    };
    let operations = kernel.body.iter().filter_map(|value| match &value.op {
        Scalar::Unary(op, _) if *op != UnaryOp::Neg => Some(format!("{op:?}")),
        Scalar::RowReduce(op, _) => Some(format!("{op:?}")),
        Scalar::Random(..) => Some("random".into()),
        Scalar::Position { .. } => Some("gather".into()),
        _ => None,
    });
    let effects = kernel.stores.iter().filter_map(|store| match store {
        Store::ColumnSum { .. } => Some("partials".into()),
        Store::Check { .. } => Some("check".into()),
        _ => None,
    });
    let mut words = vec![skeleton.to_owned()];
    for word in operations.chain(effects).map(|word: String| word.to_lowercase()) {
        if words.len() < 5 && !words.contains(&word) {
            words.push(word);
        }
    }
    words.join("_")
}
