//! Elementwise operations, casts, and gradients through them.

// Some cases are about what `x - x` and `x * 0` do with special values.
#![allow(clippy::eq_op, clippy::erasing_op)]

cases! {
    arithmetic(a: f32[7, 11], b: f32[7, 11], c: f32[7, 11]) -> [7, 11] for a, b, c
        => (a + b) * c - a / c;
    scalar_operands(x: f32[37]) -> [37] for x => (2 - x) * 0.3 + 3 / x - (-x) / 7;
    rank_zero(a: f32[], b: f32[]) -> [] for a, b => a * b + a.exp();
    exp_log_roots(x: f32[33]) -> [5, 33] for x
        => stack([x.exp(), x.log(), x.sqrt(), x.rsqrt(), x.reciprocal()]);
    sin_cos_wide(x: f32[41]) -> [2, 41] for x => stack([x.sin(), x.cos()]);
    activations(x: f32[43]) -> [5, 43] for x
        => stack([x.tanh(), x.sigmoid(), x.silu(), x.softplus(), x.erf()]);
    gelu_exact_and_tanh(x: f32[67]) -> [2, 67] for x => stack([x.gelu(), x.gelu_tanh()]);
    kinks_at_zero(x: f32[6]) -> [4, 6] for x
        => stack([x.relu(), x.abs(), x.leaky_relu(0.1), x.sign()]);
    clamp(x: f32[5, 9]) -> [5, 9] for x => x.clamp(-0.5, 0.75);
    rounding_halves(x: f32[9]) -> [4, 9] for x
        => stack([x.round(), x.floor(), x.ceil(), x.trunc()]);
    maximum_minimum_ties(a: f32[5], b: f32[5]) -> [2, 5] for a, b
        => stack([a.maximum(b), a.minimum(b)]);
    maximum_relu_keep_nan(a: f32[4], b: f32[4])
        => stack([a.maximum(b), a.minimum(b), a.relu(), a.clamp(-1, 1)]);
    pow_tensor(a: f32[4, 7], b: f32[4, 7]) -> [4, 7] for a, b => a.pow(b);
    pow_negative_base(x: f32[5]) -> [4, 5] for x
        => stack([x.pow(2), x.pow(3), x.pow(-1), x.pow(5.0)]);
    pow_zero_base(x: f32[4]) -> [4, 4] for x => stack([x.pow(0), x.pow(1), x.pow(2), x.pow(1.5)]);
    tanh_extremes(x: f32[13]) -> [13] for x => x.tanh();
    sigmoid_extremes(x: f32[13]) -> [3, 13] for x => stack([x.sigmoid(), x.silu(), x.logsigmoid()]);
    gelu_extremes(x: f32[13]) -> [2, 13] for x => stack([x.gelu(), x.gelu_tanh()]);
    softplus_extremes(x: f32[13]) -> [2, 13] for x => stack([x.softplus(), (x * 3).softplus() / 3]);
    comparisons(a: f32[7], b: f32[7])
        => stack([a.lt(b), a.le(b), a.eq(b), a.ne(b), a.ge(b), a.gt(b), !a.lt(b)]);
    logic(a: bool[5, 7], b: bool[7], x: f32[5, 1]) => (a & !b) | (b ^ x.gt(0));
    where_broadcast(m: bool[3, 1, 5], a: f32[4, 1], b: f32[3, 4, 5]) -> [3, 4, 5] for a, b
        => m.where_cond(a, b);
    where_skips_nonfinite(m: bool[4], a: f32[4], b: f32[4]) -> [4] for a, b => m.where_cond(a, b);
    where_nan_branch(x: f32[5]) -> [5] for x => x.gt(0).where_cond(x.sqrt(), x);
    where_guarded_branch(x: f32[5]) -> [5] for x
        => x.gt(0).where_cond(x.gt(0).where_cond(x, 1.0).log(), x);
    cast_float_to_int(x: f32[7]) => x.to_dtype(DType::I32);
    cast_bf16_nearest_even(x: f32[8]) => x.to_dtype(DType::BF16);
    mixed_dtype_product(x: f32[3, 5], i: i64[3, 5], m: bool[5]) -> [3, 5] for x => x * i + m * x;
    int_floor_divide(a: i64[9], b: i64[9])
        => stack([a.floor_divide(b), a % b, a.floor_divide(4), a % 4]);
    int_trunc_divide(a: i64[9], b: i64[9]) => stack([a.trunc_divide(b), a.fmod(b)]);
    trunc_of_exact_quotient(a: f32[257], b: f32[257]) => (a * b / b).trunc();
    int64_beyond_float(a: i64[4], b: i64[4]) => a * 3 + b - a.floor_divide(7);
    int32_wraps(a: i32[4], b: i32[4]) => a * b + 1;
    broadcast_both_sides(a: f32[5, 1], b: f32[1, 7]) -> [5, 7] for a, b => a + b;
    broadcast_ranks(a: f32[2, 1, 4, 1], b: f32[3, 1, 5], c: f32[5], s: f32[]) -> [2, 3, 4, 5] for a, b, c, s
        => a * b / c - s;
    broadcast_square_axes(x: f32[4, 4], r: f32[4], c: f32[4, 1]) -> [4, 4] for x, r, c => x * r + c;
    reused_intermediate(x: f32[4, 5], w: f32[5]) -> [4, 5] for x, w
        => { let h = (x * w).tanh(); h * h.sum_keepdim(1) + h.exp() };
    reused_through_views(x: f32[3, 6]) -> [3, 6] for x
        => x.repeat_interleave(2, 1).narrow(1, 1, 6) + x.flip(1) * x;
    equal_valued_inputs(a: f32[2], b: f32[2]) -> [2] for a, b => a * 2 + b * b;
    detach_and_unused(x: f32[9], unused: f32[3]) -> [9] for x, unused
        => x * x.detach() + (x - x.detach());
    times_zero_nonfinite(x: f32[6]) -> [6] for x => x * 0;
    minus_self_nonfinite(x: f32[6]) -> [6] for x => x - x;
    over_self_nonfinite(x: f32[6]) => x / x;
    log_of_exp_overflow(x: f32[5]) -> [5] for x => x.exp().log();
    exp_of_log_negative(x: f32[4]) => x.log().exp();
    sum_is_not_associative(x: f32[4], big: f32[4]) -> [4] for x, big => (x + big) - big;
    product_minus_itself(a: f32[33], b: f32[33]) -> [33] for a, b => { let h = a * b; h - h };
    cast_round_trips(x: f32[29])
        => stack([DType::BF16, DType::I32].map(|to| x.to_dtype(to).to_dtype(DType::F32)));
    inverse_trigonometry(x: f32[61]) -> [4, 61] for x
        => stack([(x * 6).atan(), x.asin(), x.acos(), x.tan()]);
    atan2_quadrants(a: f32[9], b: f32[9]) -> [9] for a, b => a.atan2(b);
    exponentials(x: f32[8]) -> [6, 8] for x
        => stack([x.expm1(), x.sinh(), x.cosh(), x.exp2(), x.abs().log2(), x.abs().log10()]);
    more_activations(x: f32[40]) -> [5, 40] for x
        => stack([x.elu(0.7), x.mish(), x.hardsigmoid(), x.hardswish(), x.glu(0).repeat(2)]);
    nonfinite_tests(x: f32[6]) => stack([x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(7.0)]);
    logaddexp_and_lerp(a: f32[4], b: f32[4]) -> [2, 4] for a, b
        => stack([a.logaddexp(b), a.lerp(b, 0.25)]);
    made_tensors(x: f32[3, 3]) -> [3, 3] for x
        => (Tensor::eye(3) + Tensor::linspace(-1.0, 2.0, 3)) * Tensor::from_values([0.5, 2.0, -4.0]) * x;
    second_derivative(x: f32[3, 5]) -> [3, 5] for x
        => grad(x.gelu().softmax(1).square().sum_all(), x);
    straight_through(x: f32[9]) -> [9] for x => x.round().with_gradient(x, |gradient| gradient) * x;
    recomputed_block(x: f32[4, 6], w: f32[6, 5]) -> [4, 6] for x, w
        => checkpoint(x, |x| x.matmul(w).tanh().matmul(w.t())) + x;
}
