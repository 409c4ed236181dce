"""Numeric cases with PyTorch's semantics; make_cases.py describes the format."""

# ruff: noqa: E501, I001
# The table is laid out by hand, a case or its inputs to a line.

from math import inf, nan
from typing import Any

from make_cases import (
    BF16, BOOL, EXACT, F32, I32, I64,
    Case, Tolerance, case, coin, integers, normal, uniform, values,
)

EXTREMES = values([-1e4, -500, -95, -45, -15, -1, 0, 1, 15, 45, 95, 500, 1e4])
NONFINITE = values([2.5, -3, 0, inf, -inf, nan])
TIES = values([[1, 4, 4, 0, 4], [-2, -2, -7, -3, -7], [5, 5, 5, 5, 5]])
DIVIDENDS = values([11, -11, 11, -11, 12, -12, 0, -1, 1], I64)
DIVISORS = values([4, 4, -4, -4, -3, 3, -5, 9, -9], I64)

# PyTorch's CPU sums are more accurate than an ordinary f32 accumulator, which should pass too.
LONG_SUM = Tolerance(5e-6, 2e-4)
# Muon works out its steps in bf16, where the order of rounding moves them by a few percent.
BF16_STEPS = Tolerance(5e-6, 3e-3)

ELEMENTWISE = [
    case("arithmetic", "elementwise", "(a + b) * c - a / c",
         a=normal(7, 11), b=normal(7, 11), c=uniform(7, 11, low=0.5, high=2)),
    case("scalar_operands", "elementwise", "(2 - x) * 0.3 + 3 / x - (-x) / 7",
         x=uniform(37, low=0.5, high=3)),
    case("rank_zero", "elementwise", "a * b + a.exp()", a=normal(), b=normal()),
    case("exp_log_roots", "elementwise", "torch.stack([x.exp(), x.log(), x.sqrt(), x.rsqrt(), x.reciprocal()])",
         x=uniform(33, low=0.2, high=3)),
    case("sin_cos_wide", "approximation", "torch.stack([x.sin(), x.cos()])",
         x=uniform(41, low=-3e4, high=3e4)),
    case("activations", "elementwise", "torch.stack([x.tanh(), x.sigmoid(), F.silu(x), F.softplus(x), x.erf()])",
         x=normal(43, std=2)),
    case("gelu_exact_and_tanh", "approximation", "torch.stack([F.gelu(x), F.gelu(x, approximate='tanh')])",
         x=normal(67, std=2)),
    case("kinks_at_zero", "subgradient", "torch.stack([x.relu(), x.abs(), F.leaky_relu(x, 0.1), x.sign()])",
         x=values([-2, -1e-3, -0.0, 0, 1e-3, 2])),
    case("clamp", "subgradient", "x.clamp(-0.5, 0.75)", x=normal(5, 9)),
    case("rounding_halves", "rounding", "torch.stack([x.round(), x.floor(), x.ceil(), x.trunc()])",
         x=values([-2.5, -1.5, -0.7, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388609]), floor=EXACT),
    case("maximum_minimum_ties", "tie-gradient", "torch.stack([torch.maximum(a, b), torch.minimum(a, b)])",
         a=values([1, 2, 3, 0, -4]), b=values([2, 2, 1, 0, -4])),
    case("maximum_relu_keep_nan", "nan-propagation",
         "torch.stack([torch.maximum(a, b), torch.minimum(a, b), a.relu(), a.clamp(-1, 1)])",
         a=values([nan, 1, -inf, inf]), b=values([0, nan, 2, 2]), grad=""),
    case("pow_tensor", "elementwise", "a ** b", a=uniform(4, 7, low=0.3, high=2), b=normal(4, 7)),
    case("pow_negative_base", "pow-edge", "torch.stack([x ** 2, x ** 3, x ** -1, x ** 5.0])",
         x=values([-2, -1, -0.6, 0.6, 1.5])),
    case("pow_zero_base", "pow-edge", "torch.stack([x ** 0, x ** 1, x ** 2, x ** 1.5])",
         x=values([0, 0.25, 0, 2])),
]

OVERFLOW = [
    case("tanh_extremes", "overflow", "x.tanh()", x=EXTREMES),
    case("sigmoid_extremes", "overflow", "torch.stack([x.sigmoid(), F.silu(x), F.logsigmoid(x)])", x=EXTREMES),
    case("gelu_extremes", "overflow", "torch.stack([F.gelu(x), F.gelu(x, approximate='tanh')])", x=EXTREMES),
    case("softplus_extremes", "overflow", "torch.stack([F.softplus(x), F.softplus(x, beta=3)])", x=EXTREMES),
]

SELECTION = [
    case("comparisons", "nan-propagation", "torch.stack([a < b, a <= b, a == b, a != b, a >= b, a > b, ~(a < b)])",
         a=values([1, 2, 3, nan, nan, -0.0, inf]), b=values([2, 2, 2, 1, nan, 0, inf])),
    case("logic", "comparison", "((a & ~b) | (b ^ (x > 0)))", a=coin(5, 7), b=coin(7), x=normal(5, 1)),
    case("where_broadcast", "broadcast-gradient", "torch.where(m, a, b)",
         m=coin(3, 1, 5), a=normal(4, 1), b=normal(3, 4, 5)),
    case("where_skips_nonfinite", "where-nan", "torch.where(m, a, b)",
         m=values([1, 0, 1, 0], BOOL), a=values([1, nan, 3, inf]), b=values([-inf, 2, nan, 4])),
    # The unselected branch gets a zero cotangent, and zero times its NaN slope is NaN.
    case("where_nan_branch", "where-nan", "torch.where(x > 0, x.sqrt(), x)", x=values([-4, -0.5, 0, 0.25, 9])),
    case("where_guarded_branch", "where-nan", "torch.where(x > 0, torch.where(x > 0, x, 1.0).log(), x)",
         x=values([-4, -0.5, 0, 0.25, 9])),
]

CASTS_AND_INTEGERS = [
    case("cast_float_to_int", "cast", "x.to(torch.int32)", x=values([-2.9, -1, -0.9, 0.9, 1.5, 2.5, 16777216])),
    case("cast_bf16_nearest_even", "cast", "x.to(torch.bfloat16)",
         x=values([1.00390625, 1.01171875, 1.004, -1.007, 3.4e38, inf, nan, 0]), grad="", reference="f32", floor=EXACT),
    case("mixed_dtype_product", "cast", "x * i + m * x", x=normal(3, 5), i=integers(3, 5, low=-4, high=5), m=coin(5)),
    case("int_floor_divide", "integer-division", "torch.stack([a // b, a % b, a // 4, a % 4])", a=DIVIDENDS, b=DIVISORS),
    case("int_trunc_divide", "integer-division", "torch.stack([torch.div(a, b, rounding_mode='trunc'), a.fmod(b)])",
         a=DIVIDENDS, b=DIVISORS),
    case("trunc_of_exact_quotient", "approximation", "(a * b / b).trunc()",
         a=integers(257, low=1, high=200, dtype=F32), b=integers(257, low=3, high=200, dtype=F32), grad="", floor=EXACT),
    case("int64_beyond_float", "integer-width", "a * 3 + b - a // 7",
         a=values([2**53 + 1, -(2**40) - 3, 2**31, 16777217], I64), b=values([1, -1, 2**32 + 5, 0], I64)),
    case("int32_wraps", "integer-width", "a * b + 1", a=values([2**31 - 1, 70000, -(2**31), 5], I32),
         b=values([1, 70000, 2, -6], I32)),
]

AUTODIFF = [
    case("broadcast_both_sides", "broadcast-gradient", "a + b", a=normal(5, 1), b=normal(1, 7)),
    case("broadcast_ranks", "broadcast-gradient", "a * b / c - s",
         a=normal(2, 1, 4, 1), b=normal(3, 1, 5), c=uniform(5, low=0.5, high=2), s=normal()),
    case("broadcast_square_axes", "broadcast-gradient", "x * r + c", x=normal(4, 4), r=normal(4), c=normal(4, 1)),
    case("reused_intermediate", "gradient-accumulation", "(h := (x * w).tanh()) * h.sum(1, keepdim=True) + h.exp()",
         x=normal(4, 5), w=normal(5)),
    case("reused_through_views", "gradient-accumulation", "x.repeat_interleave(2, 1)[:, 1:7] + x.flip(1) * x",
         x=normal(3, 6)),
    case("equal_valued_inputs", "gradient-accumulation", "a * 2 + b * b", a=values([1.5, -1]), b=values([1.5, -1])),
    case("detach_and_unused", "gradient-accumulation", "x * x.detach() + (x - x.detach())", x=normal(9), unused=normal(3)),
]

REWRITES = [
    case("times_zero_nonfinite", "unsound-rewrite", "x * 0", x=NONFINITE),
    case("minus_self_nonfinite", "unsound-rewrite", "x - x", x=NONFINITE),
    case("over_self_nonfinite", "unsound-rewrite", "x / x", x=NONFINITE, grad=""),
    case("log_of_exp_overflow", "unsound-rewrite", "x.exp().log()", x=values([-200, -3, 0.5, 20, 120]), reference="f32"),
    case("exp_of_log_negative", "unsound-rewrite", "x.log().exp()", x=values([-2, 0, 0.5, 7]), grad=""),
    case("sum_is_not_associative", "unsound-rewrite", "(x + big) - big",
         x=values([0.3, 1, -2.7, 21]), big=values([1e8, 1e8, 1e9, 1e8]), reference="f32", floor=EXACT),
    # Contracting this into one multiply-add would leave the product's rounding error.
    case("product_minus_itself", "unsound-rewrite", "(h := a * b) - h", a=normal(33), b=normal(33), floor=EXACT),
    case("cast_round_trips", "unsound-rewrite", "torch.stack([x.to(torch.bfloat16).float(), x.to(torch.int32).float()])",
         x=normal(29, std=5), grad="", floor=EXACT),
]

REDUCTIONS = [
    case("sum_all_long", "reduction", "x.sum()", x=normal(4099), floor=LONG_SUM),
    case("sum_split_axes", "reduction", "x.sum((0, 2), keepdim=True)", x=normal(3, 5, 7, 2)),
    case("mean_leading_axis", "reduction", "x.mean(0)", x=normal(131, 5)),
    case("reduce_size_one_axis", "degenerate-axis",
         "torch.stack([x.sum(1), x.mean(1), x.amax(1), x.logsumexp(1), x.var(1, correction=0)])", x=normal(4, 1, 3)),
    case("reduce_empty_axis", "degenerate-axis", "torch.stack([x.sum(1), x.mean(1)])", x=normal(3, 0, 2)),
    case("amax_amin_one_sign", "reduction", "torch.stack([(-x).amax(1), x.amin(1)])", x=uniform(5, 37, low=1, high=9)),
    # amax shares the gradient between ties; max(dim) gives it all to the first.
    case("amax_ties", "tie-gradient", "torch.stack([x.amax(1), x.amin(1)])", x=TIES),
    case("max_dim_ties", "tie-gradient", "torch.stack([x.max(1).values, x.min(1).values])", x=TIES),
    case("amax_nonfinite", "nan-propagation", "x.amax(1)",
         x=values([[nan, 1, 2], [1, 2, nan], [-inf, -inf, -inf], [1, inf, 3]]), grad=""),
    case("argmax_ties_long", "argmax", "torch.stack([x.argmax(1), x.argmin(1)])", x=integers(3, 515, high=40, dtype=F32)),
    case("argmax_nan", "argmax", "x.argmax(1)", x=values([[1, nan, 7], [nan, 9, nan], [-inf, -inf, -inf], [2, 8, nan]])),
    case("var_and_std", "reduction", "torch.stack([x.var(1), x.var(1, correction=0), x.std(1)])", x=normal(4, 13)),
    case("var_large_mean", "cancellation", "x.var(1)", x=normal(4, 33, mean=3000)),
    case("var_single_element", "degenerate-axis", "x.var(1)", x=normal(3, 1)),
    case("logsumexp_extremes", "overflow", "x.logsumexp(1)",
         x=values([[120, 119, 0], [-120, -121, -119], [-inf, 0, 1], [0.5, -1, 2]])),
    case("logsumexp_infinite_rows", "masked-row", "x.logsumexp(1)", x=values([[-inf, -inf], [inf, 1], [0, 1]]), grad=""),
    case("cumsum_middle_axis", "reduction", "x.cumsum(1)", x=normal(2, 9, 3)),
    case("cumsum_long", "reduction", "x.cumsum(0)", x=normal(1031), floor=LONG_SUM),
    case("bf16_sum_long", "bf16-accumulation", "torch.stack([x.sum(1), x.mean(1)])",
         x=uniform(2, 2051, low=0.5, high=1.5, dtype=BF16), grad=""),
    case("bf16_broadcast_gradient", "bf16-accumulation", "(x + b).square().mean()",
         x=uniform(1200, 2, low=0.5, high=1.5, dtype=BF16), b=uniform(2, low=0.5, high=1, dtype=BF16), grad="b"),
]

VIEWS = [
    case("permute_cycle", "view", "x.permute(2, 0, 3, 1) * 2", x=normal(2, 3, 4, 5)),
    case("reshape_after_transpose", "view", "x.transpose(0, 2).reshape(4, 15) + b", x=normal(3, 4, 5), b=normal(15)),
    case("narrow_and_select", "view", "x.narrow(1, 2, 3)[-1].unsqueeze(0) * x[0, :3]", x=normal(3, 7, 5)),
    case("strided_slice", "view", "x[1::2, 2:-1:3].exp()", x=normal(7, 12)),
    case("cat_uneven", "view", "torch.cat([a, b.t(), a * 2], 1)", a=normal(3, 2), b=normal(5, 3)),
    case("cat_with_empty", "degenerate-axis", "torch.cat([e, a, e], 1).exp()", a=normal(3, 4), e=normal(3, 0)),
    case("stack_inner_axis", "view", "torch.stack([a, b, a], -2)", a=normal(2, 5), b=normal(2, 5)),
    case("pad_value_and_crop", "view", "F.pad(x, (2, -1, 0, 3), value=-1.5)", x=normal(2, 3, 5)),
    case("pad_after_exp", "fusion-padding", "F.pad(x.exp() / y, (1, 2, 2, 0))",
         x=normal(3, 4), y=uniform(3, 4, low=0.5, high=2)),
    case("flip_two_axes", "view", "x.flip(0, 2)[:, 1:]", x=normal(3, 4, 5)),
    case("repeat_tiles", "broadcast-gradient", "x.repeat(2, 3, 2)", x=normal(2, 3)),
    case("expand_then_reshape", "broadcast-gradient", "x.expand(3, 4, 5).reshape(6, 10)", x=normal(3, 1, 5)),
    case("tril_triu", "view", "x.tril(-1) + 2 * x.triu(2)", x=normal(2, 4, 6)),
    case("add_own_flip", "aliasing", "(h := x.cumsum(1)) + h.flip(0)", x=normal(67, 19)),
    case("same_shaped_temporaries", "aliasing", "((p := a @ b) * (q := b @ a) + p) @ q - p",
         a=normal(6, 6, std=0.4), b=normal(6, 6, std=0.4)),
]

MATMUL = [
    case("matmul_odd", "matmul", "a @ b", a=normal(33, 67), b=normal(67, 17)),
    case("matmul_transposed", "matmul", "a.t() @ b.t()", a=normal(7, 5), b=normal(3, 7)),
    case("matmul_batched", "matmul", "a @ b.transpose(1, 2)", a=normal(3, 5, 7), b=normal(3, 2, 7)),
    case("matmul_broadcast", "broadcast-gradient", "a @ b", a=normal(2, 1, 3, 5), b=normal(4, 5, 2)),
    case("matmul_expanded_batch", "fusion-view", "a.expand(5, 3, 4) @ b", a=normal(1, 3, 4), b=normal(5, 4, 6)),
    case("matmul_empty_inner", "degenerate-axis", "a @ b + c", a=normal(3, 0), b=normal(0, 4), c=normal(4)),
    case("linear_bias_gelu", "fusion-epilogue", "F.gelu(F.linear(x, w, b))", x=normal(2, 5, 13), w=normal(9, 13, std=0.3), b=normal(9)),
    case("bf16_matmul_long_inner", "bf16-accumulation", "a @ b",
         a=uniform(3, 1030, low=0, high=1, dtype=BF16), b=uniform(1030, 2, low=0, high=1, dtype=BF16), grad=""),
    case("matmul_65792_batches", "grid-limit",
         "((a + b).reshape(-1, 2, 3) @ (c * d).reshape(-1, 3, 1)).reshape(257, 256, 2).mean(1)",
         a=normal(257, 1, 6), b=normal(256, 6), c=normal(257, 1, 3), d=normal(256, 3), grad="a d"),
]

INDEXING = [
    case("embedding_duplicates", "duplicate-index", "F.embedding(i, w)", i=integers(3, 11, high=6), w=normal(8, 5)),
    case("gather_duplicates", "duplicate-index", "x.gather(1, i)", x=normal(4, 3), i=integers(4, 8, high=3)),
    case("index_select_duplicates", "duplicate-index", "x.index_select(1, i)", x=normal(2, 5, 3), i=values([4, 0, 4, 4, 1, 0], I64)),
    case("scatter_add_duplicates", "duplicate-index", "x.scatter_add(0, i, s)",
         x=normal(6, 5), i=integers(6, 5, high=3), s=normal(6, 5)),
    case("tied_embedding", "gradient-accumulation", "F.embedding(i, w).tanh() @ w.t()", i=integers(9, high=7), w=normal(7, 4)),
]

SOFTMAX = [
    case("softmax_long_rows", "softmax", "x.softmax(-1) * 1000", x=normal(2, 1027)),
    case("log_softmax_middle_axis", "softmax", "x.log_softmax(1)", x=normal(2, 7, 3, std=3)),
    case("softmax_extremes", "overflow", "torch.stack([x.softmax(1), x.log_softmax(1)])",
         x=values([[1000, 999, 0], [-30000, -30001, -30002], [0, -200, 200]])),
    case("softmax_masked_prefix", "masked-row", "x.masked_fill(torch.arange(70) < n, -inf).softmax(1)",
         x=normal(3, 70), n=values([[1], [64], [69]], I64)),
    # Plain softmax makes NaN of a row with nothing left; attention, below, makes zeros.
    case("softmax_fully_masked_row", "masked-row", "x.masked_fill(m, -inf).softmax(1)",
         x=normal(3, 4), m=values([[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]], BOOL)),
    case("bf16_softmax_long_row", "bf16-accumulation", "x.softmax(0) * 2048", x=normal(2050, std=0.3, dtype=BF16), grad=""),
]

NORMS = [
    case("layer_norm", "normalisation", "F.layer_norm(x, (37,), w, b, 1e-5)", x=normal(2, 3, 37), w=normal(37), b=normal(37)),
    case("layer_norm_large_mean", "cancellation", "F.layer_norm(x, (24,), eps=1e-5)", x=normal(5, 24, mean=2000)),
    case("layer_norm_constant_row", "normalisation", "F.layer_norm(x, (4,), eps=1e-3)",
         x=values([[3, 3, 3, 3], [0, 0, 0, 0], [0.01, -0.02, 0.03, 0]])),
    case("rms_norm", "normalisation", "F.rms_norm(x, (19,), w, 1e-3)", x=normal(2, 4, 19, std=0.2), w=normal(19)),
    case("bf16_rms_norm", "bf16-accumulation", "F.rms_norm(x, (1030,), w, 1e-6)",
         x=normal(2, 1030, dtype=BF16), w=normal(1030, mean=1, std=0.1, dtype=BF16), grad="x"),
    case("group_norm", "normalisation", "F.group_norm(x, 2, w, b, 1e-5)", x=normal(2, 6, 3, 5), w=normal(6), b=normal(6)),
    case("batch_norm_train", "normalisation", "F.batch_norm(x, None, None, w, b, training=True, eps=1e-5)",
         x=normal(4, 3, 3, 5, mean=1), w=normal(3), b=normal(3)),
    case("batch_norm_eval", "normalisation", "F.batch_norm(x, m, v, w, b, training=False, eps=1e-5)",
         x=normal(2, 3, 5), m=normal(3), v=uniform(3, low=0.5, high=2), w=normal(3), b=normal(3), grad="x w b"),
    # The result is the updated running mean and (unbiased) running variance.
    case("batch_norm_running_stats", "normalisation",
         "(F.batch_norm(x, m, v, training=True, momentum=0.1), torch.stack([m, v]))[1]",
         x=normal(3, 4, 2), m=normal(4), v=uniform(4, low=0.5, high=2), grad=""),
]

LOSSES = [
    case("cross_entropy_extremes", "overflow", "F.cross_entropy(x, t, reduction='none')",
         x=values([[300, -300, 0], [300, -300, 0], [-inf, 1, 2], [0.5, 0.1, -1]]), t=values([0, 1, 2, 1], I64)),
    case("cross_entropy_ignore_index", "ignore-index", "F.cross_entropy(x, t, ignore_index=-100)",
         x=normal(6, 11), t=values([3, -100, 10, -100, 0, 3], I64)),
    case("cross_entropy_all_ignored", "ignore-index", "F.cross_entropy(x, t, ignore_index=-100)",
         x=normal(3, 4), t=values([-100] * 3, I64)),
    case("cross_entropy_smoothed_weighted", "loss", "F.cross_entropy(x, t, weight=w, label_smoothing=0.1)",
         x=normal(7, 5), t=integers(7, high=5), w=uniform(5, low=0.5, high=2), grad="x"),
    case("bce_with_logits_extremes", "overflow", "F.binary_cross_entropy_with_logits(x, t, reduction='none')",
         x=values([-150, -150, -20, 0, 0, 20, 150, 150]), t=values([0, 1, 1, 0, 0.3, 0, 0, 1]), grad="x"),
    case("regression_losses", "loss", "torch.stack([F.mse_loss(a, b), F.l1_loss(a, b), F.huber_loss(a, b, delta=0.7)])",
         a=normal(5, 7), b=normal(5, 7)),
]

ATTENTION = [
    case("attention_cross_odd", "attention", "F.scaled_dot_product_attention(q, k, v)",
         q=normal(2, 2, 5, 6), k=normal(2, 2, 11, 6), v=normal(2, 2, 11, 3)),
    case("attention_causal_long", "attention", "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
         q=normal(1, 2, 67, 8), k=normal(1, 2, 67, 8), v=normal(1, 2, 67, 8)),
    case("attention_key_padding", "attention", "F.scaled_dot_product_attention(q, k, v, attn_mask=keep[:, None, None])",
         q=normal(2, 2, 5, 4), k=normal(2, 2, 5, 4), v=normal(2, 2, 5, 4), keep=values([[1, 1, 1, 0, 0], [1, 0, 0, 0, 0]], BOOL)),
    case("attention_fully_masked_row", "masked-row", "F.scaled_dot_product_attention(q, k, v, attn_mask=keep)",
         q=normal(1, 2, 3, 4), k=normal(1, 2, 4, 4), v=normal(1, 2, 4, 4),
         keep=values([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], BOOL)),
    case("attention_grouped_query", "attention", "F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)",
         q=normal(2, 6, 7, 4), k=normal(2, 2, 7, 4), v=normal(2, 2, 7, 4)),
    case("bf16_attention", "attention", "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
         q=normal(1, 2, 19, 16, dtype=BF16), k=normal(1, 2, 19, 16, dtype=BF16), v=normal(1, 2, 19, 16, dtype=BF16)),
    case("rope_halves", "rope", "x * (t := (p[:, None] * f).repeat(1, 2)).cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * t.sin()",
         x=normal(2, 3, 5, 8), p=values([0, 1, 2, 3, 4], I64), f=values([1, 0.1, 0.01, 0.001]), grad="x"),
    case("rope_interleaved", "rope",
         "torch.stack([(e := x[..., ::2]) * t.cos() - (o := x[..., 1::2]) * t.sin(), e * t.sin() + o * t.cos()], -1).flatten(-2)",
         x=normal(2, 7, 6), t=uniform(7, 3, low=0, high=500), grad="x"),
]

CONVOLUTION = [
    case("conv1d_strided_dilated", "conv-gradient", "F.conv1d(x, w, b, stride=2, padding=3, dilation=3)",
         x=normal(2, 3, 14), w=normal(4, 3, 3), b=normal(4)),
    case("conv1d_causal_depthwise", "conv-gradient", "F.conv1d(F.pad(x, (3, 0)), w, b, groups=5)",
         x=normal(2, 5, 11), w=normal(5, 1, 4), b=normal(5)),
    case("conv2d_padded", "conv-gradient", "F.conv2d(x, w, b, padding=1)", x=normal(2, 3, 5, 7), w=normal(4, 3, 3, 3), b=normal(4)),
    # The last row and the last two columns fall in no window.
    case("conv2d_stride_leftover", "conv-gradient", "F.conv2d(x, w, stride=(2, 3))", x=normal(2, 2, 8, 10), w=normal(3, 2, 3, 2)),
    case("conv2d_dilated", "conv-gradient", "F.conv2d(x, w, padding=(2, 0), dilation=(2, 3))", x=normal(1, 2, 6, 9), w=normal(3, 2, 3, 2)),
    case("conv2d_groups", "conv-gradient", "F.conv2d(x, w, b, padding=1, groups=2)", x=normal(2, 4, 4, 5), w=normal(6, 2, 3, 3), b=normal(6)),
    case("max_pool2d_overlap_negative", "pool-gradient", "F.max_pool2d(x, 3, stride=2, padding=1)", x=uniform(2, 2, 7, 6, low=-9, high=-1)),
    case("max_pool2d_ties", "tie-gradient", "F.max_pool2d(x, 2)", x=integers(1, 2, 5, 6, high=2, dtype=F32)),
    case("avg_pool2d_padding", "pool-gradient",
         "torch.stack([F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)])", x=normal(1, 2, 7, 6)),
    case("avg_pool2d_ceil_mode", "pool-gradient", "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)", x=normal(1, 2, 6, 8)),
]

FIT = "lambda w, b: F.mse_loss(F.linear(x, w, b).tanh(), y), [w, b]"


def trajectory(name: str, guards: str, optimizer: str) -> Case:
    return case(name, guards, f"train({FIT}, torch.optim.{optimizer})",
                x=normal(12, 5), y=normal(12, 3), w=normal(3, 5, std=0.4), b=normal(3, std=0.4), grad="")


OPTIMISERS = [
    trajectory("sgd_momentum_clipped", "optimiser", "SGD, lr=0.3, momentum=0.9, weight_decay=0.01, clip=0.25"),
    trajectory("sgd_nesterov_clip_idle", "optimiser", "SGD, lr=0.1, momentum=0.8, nesterov=True, clip=100.0"),
    trajectory("adam_clipped", "optimiser", "Adam, lr=0.05, betas=(0.9, 0.999), eps=1e-3, weight_decay=0.05, clip=0.25"),
    trajectory("adamw_scheduled_clipped", "stale-graph-state",
               "AdamW, lr=[0.02, 0.06, 0.1, 0.05, 0.01], betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1, clip=0.25"),
]

FUNCTIONS = [
    case("inverse_trigonometry", "approximation", "torch.stack([(x * 6).atan(), x.asin(), x.acos(), x.tan()])",
         x=uniform(61, low=-0.9, high=0.9)),
    case("atan2_quadrants", "approximation", "torch.atan2(a, b)",
         a=values([1, 1, -2, -2, 0, 0, 3, -3, 1e-4]), b=values([2, -2, 1, -1, 2, -2, 0, 0, -50])),
    case("exponentials", "cancellation",
         "torch.stack([x.expm1(), x.sinh(), x.cosh(), x.exp2(), x.abs().log2(), x.abs().log10()])",
         x=values([-5, -0.6, -0.4, -0.03, 0.02, 0.49, 0.51, 3])),
    case("more_activations", "elementwise",
         "torch.stack([F.elu(x, 0.7), F.mish(x), F.hardsigmoid(x), F.hardswish(x), F.glu(x).repeat(2)])",
         x=normal(40, std=3)),
    case("nonfinite_tests", "nan-propagation",
         "torch.stack([x.isnan().float(), x.isinf().float(), x.isfinite().float(), x.nan_to_num(7.0)])",
         x=NONFINITE, grad="", reference="f32"),
    case("logaddexp_and_lerp", "overflow", "torch.stack([torch.logaddexp(a, b), a.lerp(b, 0.25)])",
         a=values([100, -100, 0.5, 2]), b=values([99, -3, 0.5, -1])),
    case("products_with_zeros", "reduction", "x.cumprod(1) + x.prod(1, keepdim=True)",
         x=values([[1.5, 0, 2, 3, -1], [0, 0, 1, 2, 3], [0.5, -2, 1.25, 2, 0.75]])),
    case("norms_at_zero", "subgradient", "F.normalize(x + 1, dim=1) + x.norm(dim=1, keepdim=True)",
         x=values([[0, 0, 0], [1, -2, 3]])),
    case("cosine_similarity", "reduction", "F.cosine_similarity(a, b, 1)", a=normal(4, 9), b=normal(4, 9)),
    case("any_and_all", "reduction", "torch.stack([m.any(1), m.all(1)])", m=coin(40, 2)),
    case("roll_unfold_movedim", "view", "x.roll(-3, 1).unfold(1, 4, 3).movedim(0, 2)", x=normal(2, 12, 3)),
    case("made_tensors", "creation",
         "(torch.eye(3) + torch.linspace(-1, 2, 3)) * torch.tensor([0.5, 2.0, -4.0]) * x", x=normal(3, 3)),
    case("more_losses", "loss",
         "torch.stack([F.nll_loss(x, t), F.kl_div(x, p, reduction='batchmean'), "
         "F.binary_cross_entropy_with_logits(x, p)])",
         x=normal(3, 2), t=values([1, -100, 0], I64), p=values([[0.25, 0.75], [1, 0], [0.5, 0.5]]), grad="x"),
    case("einsum_products", "matmul", "torch.einsum('bij,jk,...k->b...i', a, b, c)",
         a=normal(2, 3, 4), b=normal(4, 5), c=normal(3, 2, 5)),
    case("einsum_diagonal_implicit", "matmul", "torch.einsum('iij,k', a, b)", a=normal(3, 3, 2), b=normal(4)),
    case("second_derivative", "higher-order",
         "torch.autograd.grad(F.gelu(x.requires_grad_()).softmax(1).square().sum(), x, create_graph=True)[0]",
         x=normal(3, 5)),
    case("straight_through", "custom-gradient", "(x + (x.round() - x).detach()) * x", x=normal(9, std=3)),
    case("recomputed_block", "checkpoint", "(x @ w).tanh() @ w.t() + x", x=normal(4, 6), w=normal(6, 5, std=0.5)),
]

ORDERING = [
    case("sort_short", "sort", "x.sort(0).values", x=normal(9, 3)),
    case("sort_long_descending", "sort", "x.sort(1, descending=True).values", x=normal(2, 300)),
    case("argsort_ties_nan", "sort",
         "torch.stack([x.argsort(stable=True), x.argsort(stable=True, descending=True)])",
         x=values([2, nan, -inf, 2, inf, 0, nan, 2, -1])),
    case("topk_few_of_many", "sort", "x.topk(3, 1).values", x=normal(2, 700)),
    case("topk_positions", "sort", "x.topk(6, 0).indices", x=normal(20, 3)),
    case("keep_top_k", "sampling", "x.masked_fill(x < x.topk(7).values[:, -1:], -inf)", x=normal(3, 200, std=4), grad=""),
    case("keep_top_p", "sampling",
         "x.masked_fill(((x[:, None] > x[..., None]) * (x / 0.7).softmax(1)[:, None]).sum(2) >= 0.8, -inf)",
         x=normal(3, 60), grad=""),
    case("one_hot", "index", "F.one_hot(i, 5)", i=integers(2, 3, high=5)),
    case("scatter_overwrites", "index", "x.scatter(1, i, s)",
         x=normal(2, 5), i=values([[4, 0, 2], [1, 3, 0]], I64), s=normal(2, 3)),
    case("scatter_max_ties", "duplicate-index", "x.scatter_reduce(1, i, s, 'amax', include_self=False)",
         x=normal(1, 4), i=values([[2, 0, 2, 2, 0, 3]], I64), s=values([[1, -5, 1, 0.5, -7, -inf]])),
    case("scatter_mean_rows", "duplicate-index", "x.scatter_reduce(0, i.expand(12, 3), s, 'mean', include_self=False)",
         x=normal(5, 3), i=integers(12, 1, high=4), s=normal(12, 3)),
    case("searchsorted_sides", "sort", "torch.stack([torch.searchsorted(x, v), torch.searchsorted(x, v, right=True)])",
         x=values([-inf, -1, 0, 0, 2, inf]), v=values([[0, -0.5, inf], [-inf, 2, 3]]), grad=""),
    case("bincount", "index", "i.flatten().bincount(minlength=7)", i=integers(4, 9, high=5)),
    case("index_add_duplicates", "duplicate-index", "x.index_add(1, i, s)",
         x=normal(2, 4, 3), i=values([3, 0, 3], I64), s=normal(2, 3, 3)),
    case("cache_window", "index", "torch.cat([x[:, :p], s, x[:, p + 2:]], 1)[:, p - 1:p + 3]",
         x=normal(2, 7, 3), p=values(3, I64), s=normal(2, 2, 3)),
]

SDPA = "F.scaled_dot_product_attention"
QKV: dict[str, Any] = dict(q=normal(1, 4, 6, 8), k=normal(1, 2, 6, 8), v=normal(1, 2, 6, 8))


def packed(kind: str, gates: int, state: str) -> str:
    """The results and last states of two bidirectional layers, over sequences of lengths 7, 4 and 1."""
    return (
        "(r := torch.nn.utils.rnn, p := r.pack_padded_sequence(x, [7, 4, 1], True), "
        f"y := torch.{kind}(p.data, p.batch_sizes, {state}, [part.view({gates}, -1).squeeze(1) for row in w "
        f"for part in row.split([{6 * gates}, {3 * gates}, {gates}, {gates}])], True, 2, 0.0, False, True), "
        "torch.cat([r.pad_packed_sequence(r.PackedSequence(y[0], p.batch_sizes), True)[0].flatten()]"
        " + [last.flatten() for last in y[1:]]))[-1]"
    )


LAYERS = [
    case("attention_bias", "attention", f"{SDPA}(q, k, v, b, enable_gqa=True)", **QKV, b=normal(4, 1, 6)),
    case("attention_window", "attention",
         f"{SDPA}(q, k, v, torch.ones(6, 6).tril().triu(-2).bool(), enable_gqa=True)", **QKV),
    case("attention_cached", "attention",
         f"{SDPA}(q[:, :, :2], k, v, torch.ones(2, 6).tril(3).bool(), enable_gqa=True)", **QKV, p=values(3, I64)),
    case("causal_conv1d_sequence", "conv-gradient",
         "F.conv1d(F.pad(x.mT, (2, 0)), w.t()[:, None], groups=5).mT", x=normal(2, 7, 5), w=normal(3, 5)),
    case("stft_centered", "conv-gradient",
         "torch.view_as_real(torch.stft(x, 12, 5, window=w, return_complex=True))", x=normal(2, 31), w=normal(12)),
    case("stft_odd_short_window", "conv-gradient",
         "torch.view_as_real(torch.stft(x, 7, 2, 4, w, center=False, return_complex=True))", x=normal(16), w=normal(4)),
    case("conv3d_strided", "conv-gradient", "F.conv3d(x, w, b, (1, 2, 3), (1, 1, 0), (2, 1, 1), 2)",
         x=normal(2, 4, 5, 6, 7), w=normal(6, 2, 2, 3, 2), b=normal(6)),
    case("conv3d_depthwise", "conv-gradient", "F.conv3d(x, w, None, 2, 1, 1, 3)", x=normal(2, 3, 5, 4, 6), w=normal(3, 1, 3, 3, 3)),
    case("pad_reflect", "view", "F.pad(x, (2, 4, 0, 1), mode='reflect')", x=normal(2, 3, 5)),
    case("conv2d_depthwise", "conv-gradient", "F.conv2d(x, w, b, 2, 1, 1, 3)",
         x=normal(2, 3, 6, 7), w=normal(3, 1, 3, 2), b=normal(3)),
    case("conv_transpose1d", "conv-gradient", "F.conv_transpose1d(x, w, None, 3, 2, 1)",
         x=normal(2, 3, 5), w=normal(3, 2, 2)),
    case("conv_transpose2d_groups", "conv-gradient", "F.conv_transpose2d(x, w, b, (2, 1), 1, (1, 0), 2)",
         x=normal(1, 4, 3, 4), w=normal(4, 3, 3, 3), b=normal(6)),
    case("max_pool2d_dilated_ceil", "pool-gradient", "F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True)", x=normal(1, 2, 7, 8)),
    case("pool1d", "pool-gradient", "F.max_pool1d(x, 3, 2, 1) + F.avg_pool1d(x, 3, 2, 1)", x=normal(2, 3, 8)),
    case("adaptive_avg_pool2d", "pool-gradient", "F.adaptive_avg_pool2d(x, (3, 2))", x=normal(1, 2, 7, 6)),
    case("upsample_nearest", "resize", "F.interpolate(x, (6, 7))", x=normal(1, 2, 3, 4)),
    case("upsample_bilinear", "resize",
         "torch.stack([F.interpolate(x, (7, 3), mode='bilinear', align_corners=c) for c in (False, True)])",
         x=normal(1, 2, 3, 5)),
    case("upsample_by_factors", "resize", "F.interpolate(x, (9, 16), mode='bilinear')", x=normal(2, 2, 3, 4)),
    case("resize_far", "resize",
         "torch.stack([F.interpolate(x, (3, 38), mode='bilinear', align_corners=c) for c in (False, True)]"
         " + [F.interpolate(x, (3, 38))])", x=normal(1, 1, 11, 5)),
    case("lstm", "recurrence",
         "torch.lstm(x, (x.new_zeros(1, 2, 3),) * 2, (w, u, b, c), True, 1, 0.0, False, False, True)[0]",
         x=normal(2, 9, 4), w=normal(12, 4), u=normal(12, 3), b=normal(12), c=normal(12)),
    case("gru", "recurrence", "torch.gru(x, x.new_zeros(1, 2, 3), (w, u, b, c), True, 1, 0.0, False, False, True)[0]",
         x=normal(2, 9, 4), w=normal(9, 4), u=normal(9, 3), b=normal(9), c=normal(9)),
    case("stacked_lstm", "recurrence", packed("lstm", 12, "(h, h * 0.5)"),
         x=normal(3, 7, 6), h=normal(4, 3, 3), w=normal(4, 132, std=0.5)),
    case("stacked_gru", "recurrence", packed("gru", 9, "h"),
         x=normal(3, 7, 6), h=normal(4, 3, 3), w=normal(4, 99, std=0.5)),
    case("logcumsumexp", "reduction", "x.logcumsumexp(1)", x=normal(2, 41, 3, std=30.0)),
    case("muon", "optimiser",
         "train(lambda w: F.mse_loss(F.linear(x, w).tanh(), y), [w], torch.optim.Muon, lr=0.02)",
         x=normal(12, 3), y=normal(12, 5), w=normal(5, 3, std=0.4), grad="", floor=BF16_STEPS),
]

ROUTED: dict[str, Any] = dict(x=normal(2, 9, 8), r=normal(6, 8, std=0.5), u=normal(6, 10, 8, std=0.4), d=normal(6, 8, 5, std=0.4))
SHARED: dict[str, Any] = dict(s=normal(14, 8, std=0.4), t=normal(8, 7, std=0.4))

EXPERTS = [
    case("experts_mixtral", "experts", "expert_blocks.mixtral(x, r, u, d)", **ROUTED),
    case("experts_granite", "experts", "expert_blocks.granite(x, r, u, d, s, t)", **ROUTED, **SHARED),
    case("experts_qwen2", "experts", "expert_blocks.qwen2(x, r, u, d, s, t, g)", **ROUTED, **SHARED, g=normal(1, 8)),
]

AGE = "(torch.arange(67)[:, None] - torch.arange(67))"
FUTURE = "torch.ones(5, 5).triu().bool()"
SQUARE: dict[str, Any] = dict(q=normal(2, 5, 4), k=normal(2, 5, 4), v=normal(2, 5, 4))
CROSS: dict[str, Any] = dict(q=normal(2, 5, 4), k=normal(2, 6, 4), v=normal(2, 6, 4))

VARIANTS = [
    case("alibi", "attention", f"(q @ k.mT * 0.3 - m * {AGE}).masked_fill({AGE} < 0, -inf).softmax(-1) @ v",
         q=normal(1, 2, 67, 8), k=normal(1, 1, 67, 8), v=normal(1, 1, 67, 8), m=uniform(2, 1, 1, low=0.01, high=0.2)),
    case("relative_bias", "attention",
         "(q @ k.mT + t[(torch.arange(9) - torch.arange(9)[:, None]).clamp(-3, 3) + 3].permute(2, 0, 1)).softmax(-1) @ v",
         q=normal(2, 2, 9, 8), k=normal(2, 2, 9, 8), v=normal(2, 2, 9, 4), t=normal(7, 2)),
    case("soft_cap", "attention", "((q @ k.mT / 3).tanh() * 3).softmax(-1) @ v",
         q=normal(1, 2, 9, 8), k=normal(1, 2, 11, 8), v=normal(1, 2, 11, 8)),
    case("prefix_and_padding", "attention",
         f"{SDPA}(q, k, v, (({AGE} >= 0) | (torch.arange(67) < p)) & (torch.arange(67) < n))",
         q=normal(2, 67, 4), k=normal(2, 67, 4), v=normal(2, 67, 4),
         p=values([[[65]], [[7]]], I64), n=values([[[67]], [[40]]], I64)),
    case("documents", "attention", f"{SDPA}(q, k, v, (d := torch.arange(131) // 65) == d[:, None])",
         q=normal(1, 1, 131, 4), k=normal(1, 1, 131, 4), v=normal(1, 1, 131, 4)),
    case("attention_sinks", "attention",
         "torch.cat([q @ k.mT / 2, z[:, None, None].expand(2, 2, 5, 1)], -1).softmax(-1)[..., :-1] @ v",
         q=normal(2, 2, 5, 4), k=normal(2, 2, 6, 4), v=normal(2, 2, 6, 4), z=normal(2)),
    case("written_row_without_keys", "masked-row", f"(q @ k.mT).masked_fill({FUTURE}, -inf).softmax(-1) @ v",
         **SQUARE, grad=""),
    case("written_row_of_lowest_scores", "masked-row", f"(q @ k.mT).masked_fill({FUTURE}, -3.4e38).softmax(-1) @ v",
         **SQUARE),
    case("written_twice_differentiated", "attention",
         "torch.func.grad(lambda q: ((q @ k.mT + b).tanh().softmax(-1) @ v).square().sum())(q)", **CROSS, b=normal(5, 6)),
    case("gradient_of_probabilities", "attention",
         "torch.func.grad(lambda p: (p @ v).square().sum())((q @ k.mT).softmax(-1))", **CROSS, grad=""),
]

CASES = [
    *ELEMENTWISE, *OVERFLOW, *SELECTION, *CASTS_AND_INTEGERS, *AUTODIFF, *REWRITES, *REDUCTIONS, *VIEWS,
    *MATMUL, *INDEXING, *SOFTMAX, *NORMS, *LOSSES, *ATTENTION, *CONVOLUTION, *OPTIMISERS,
    *FUNCTIONS, *ORDERING, *LAYERS, *EXPERTS, *VARIANTS,
]
