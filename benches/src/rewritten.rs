//! For each group of rewrite rules, a program that is slower without it.

use tensorweld::prelude::*;
use tensorweld_ir::rewrite::Rules;

/// The shapes of a program's f32 arguments, and its results from them.
pub type Program = (&'static [&'static [usize]], fn(&[Tensor]) -> Vec<Tensor>);

pub fn program_for(rules: Rules) -> Program {
    match rules {
        // A power with a constant exponent is a multiplication, not a logarithm and an exponential.
        Rules::Scalars => (&[&[4096, 4096]], |x| {
            vec![(0..8).fold(x[0], |y, _| y.pow(Tensor::full((), 2.0)) / 8.0 - 0.5)]
        }),
        // Slicing a concatenation leaves one part, so the other is never computed.
        Rules::Views => (&[&[2048, 2048], &[2048, 2048]], |x| {
            vec![Tensor::cat([x[0].matmul(x[1]), x[0]], 1).narrow(1, 2048, 2048) * 2.0]
        }),
        // Widening, transposing and narrowing again is a view, which a product reads in place.
        Rules::Casts => (&[&[64, 4096], &[4096, 4096]], |x| {
            let narrow = |x: Tensor| x.to_dtype(DType::BF16);
            let weight = narrow(x[1]);
            vec![
                narrow(x[0]).matmul(weight)
                    + narrow(x[0]).matmul(narrow(weight.to_dtype(DType::F32).t())),
            ]
        }),
        // Only the last position's logits are wanted.
        Rules::Slices => {
            (&[&[512, 768], &[32000, 768]], |x| vec![x[0].linear(x[1], None).narrow(0, 511, 1)])
        }
        // A low-rank update meets the input one factor at a time.
        Rules::Chains => {
            (&[&[64, 4096], &[4096, 16], &[16, 4096]], |x| vec![x[0].matmul(x[1].matmul(x[2]))])
        }
    }
}
