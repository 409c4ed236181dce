//! Matrix products.

use tensorweld_ir::Tensor;

use crate::Result;
use crate::call::Call;

operators! { |call|
    MatMul("") => product(call.tensor(0)?, call.tensor(1)?);
    Gemm("alpha beta transA transB") => gemm(call)?;
    Einsum("equation") => {
        let operands = call.values(0)?.into_iter().map(|value| value.tensor());
        Tensor::einsum(&call.text("equation", "").replace(' ', ""), operands)
    };
}

/// An outer product sums nothing, so it is pointwise and keeps its type. Rotary embeddings make their
/// angles with one, and those need every digit.
fn product(a: Tensor, b: Tensor) -> Tensor {
    let is_outer = a.rank() > 1
        && b.rank() > 1
        && [a.size(-1), b.size(-2)].iter().all(|size| size.known() == Some(1));
    if is_outer { a * b } else { a.matmul(b) }
}

fn gemm(call: &Call) -> Result<Tensor> {
    let matrix =
        |input, name| call.tensor(input).map(|x| if call.flag(name, false) { x.t() } else { x });
    let (a, b) = (matrix(0, "transA")?, matrix(1, "transB")?);
    let (alpha, beta) = (call.float("alpha", 1.0), call.float("beta", 1.0));
    let bias =
        call.optional(2).filter(|_| beta != 0.0).map(|c| if beta == 1.0 { c } else { c * beta });
    if alpha == 1.0 && bias.is_none_or(|bias| bias.shape() == [b.size(-1)]) {
        return Ok(a.linear(b.t(), bias));
    }
    let product = a.matmul(b) * alpha;
    Ok(bias.map_or(product, |bias| product + bias))
}
