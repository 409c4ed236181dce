//! Blocks that stay apart from the code around them. The gradient is a second call, which runs the
//! block again.

use super::body::{Body, keep_for_checks};
use crate::autodiff::with_joint_rule;
use crate::graph::{Call, Code, Op, OpaqueKernel};
use crate::record::{Outcome, emit_results, mistake, try_attempt};
use crate::tensor::{flattened, refilled};
use crate::{Dim, Expr, Shape, Tensor, Tensors};

/// `block(inputs)`, without keeping what lies between: the backward pass computes that again,
/// which trades time for memory. The block is held to the rules of a [`scan`](crate::scan)'s body.
pub fn checkpoint<X: Tensors, Y: Tensors>(inputs: X, block: impl FnOnce(X) -> Y) -> Y {
    call("checkpoint", None, inputs, block)
}

/// A CUDA kernel of your own. Where there is no GPU, and for gradients, `fallback` stands for it;
/// [`Tensor::with_gradient`] can give it a gradient of its own.
///
/// `source` includes nothing, and defines `__device__ void run(..)`. That takes a pointer for each
/// of `inputs`, one for each result of `fallback`, and a `long long` for each of `sizes`. Tensors
/// are dense and row-major, a half-precision element is an `unsigned short` and a bool an
/// `unsigned char`. `grid` is the number of blocks and the constant number of threads in each. The
/// kernel must write all of its results and nothing else; nothing checks that it does.
pub fn cuda_kernel<X: Tensors, Y: Tensors>(
    source: &str,
    grid: (impl Into<Dim>, usize),
    sizes: impl Into<Shape>,
    inputs: X,
    fallback: impl FnOnce(X) -> Y,
) -> Y {
    let threads = try_attempt("cuda_kernel", || match grid.1 {
        threads @ 1..=1024 => Ok(threads as u32),
        other => Err(mistake(format!("a block has 1 to 1024 threads, not {other}"))),
    });
    let sizes = [vec![grid.0.into().expr()], sizes.into().0].concat();
    let kernel = threads.map(|threads| (Code::User { source: source.to_owned(), threads }, sizes));
    call("cuda_kernel", kernel, inputs, fallback)
}

/// `block(inputs)`, perhaps with the code and the sizes of a kernel that does the same.
pub(crate) fn call<X: Tensors, Y: Tensors>(
    name: &'static str,
    kernel: Option<(Code, Vec<Expr>)>,
    inputs: X,
    block: impl FnOnce(X) -> Y,
) -> Y {
    let body = try_attempt(name, || Body::open(flattened(&inputs), usize::MAX));
    let stand_ins = body.as_ref().map(|body| body.placeholders.clone()).unwrap_or_default();
    let outputs = Body::record(body.as_ref(), None, || block(refilled(inputs, stand_ins)));
    let results =
        body.and_then(|body| try_attempt(name, || close(body, flattened(&outputs), kernel)));
    refilled(outputs, results.unwrap_or_default())
}

fn close(
    mut body: Body,
    outputs: Vec<Tensor>,
    kernel: Option<(Code, Vec<Expr>)>,
) -> Outcome<Vec<Tensor>> {
    let layouts = outputs.iter().map(|y| y.layout()).collect::<Outcome<Vec<_>>>()?;
    let results = layouts.iter().map(|(dtype, _)| *dtype).collect();
    let inputs = body.placeholders.iter().map(|x| x.dtype()).collect();
    let kernel = kernel.map(|(code, sizes)| OpaqueKernel { code, inputs, results, sizes });
    let own = Call { body: body.close(outputs)?, kernel };
    if own.kernel.is_some() && body.captures_a_variable() {
        return Err(mistake("the fallback uses a tensor that the kernel is not given")
            .help("add it to the inputs"));
    }
    let (node, results) = emit_results(Op::Call(own.into()), &body.operands, &layouts)?;
    keep_for_checks(node);
    with_joint_rule(&results, &body.smooth_operands(), move |gradients| {
        let inputs = body.operands[..body.placeholders.len()].to_vec();
        Ok(call("backward", None, (inputs, gradients), |(inputs, gradients)| {
            let flows = try_attempt("backward", || body.pull_back(inputs, gradients));
            flows.unwrap_or_else(|| vec![Tensor::POISON; body.operands.len()])
        }))
    })
}
