"""PyTorch's answers and gradients at zeros, poles, infinities, NaN and integer extremes.

    python singular.py    write singular.safetensors beside this file

Each family has a grid of inputs, `FAMILY.in.N`, and a table of expressions. For each expression:

    FAMILY.NAME.out       the result
    FAMILY.NAME.grad.N    the gradient of sum(out * cot) for input N, where the cotangent counts
                          1, 2, 3, 1, .. along the flattened result

A floating answer has a leading axis of two: PyTorch's in f32, and its answer in f64 rounded to
f32. They differ where an intermediate overflows or cancels in f32, and either is then accepted.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from math import inf, nan
from pathlib import Path

import torch
from make_cases import forward
from safetensors.torch import save_file
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max


def signed(*magnitudes: float) -> list[float]:
    return [*magnitudes, *(-x for x in magnitudes), nan]


def methods(names: str, arguments: str = "") -> dict[str, str]:
    return {name: f"a.{name}({arguments})" for name in names.split()}


def functionals(names: str, arguments: str = "") -> dict[str, str]:
    return {name: f"F.{name}(a, {arguments})" for name in names.split()}


UNARY = {
    **methods("abs acos asin atan ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2"),
    **methods("reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"),
    **methods("isfinite isinf isnan"),
    **functionals("gelu hardsigmoid hardswish logsigmoid mish relu silu softplus"),
    "neg": "-a",
    "gelu_tanh": "F.gelu(a, approximate='tanh')",
    "elu": "F.elu(a, 0.5)",
    "leaky_relu": "F.leaky_relu(a, 0.25)",
    "nan_to_num": "a.nan_to_num(7.0)",
    "clamp": "a.clamp(-1, 3)",
    "clamp_crossed": "a.clamp(1, -1)",
    "remainder": "a % 3",
    "floor_divide": "torch.div(a, -3, rounding_mode='floor')",
    **{f"pow_{power}": f"a ** {power}" for power in (-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3)},
    "to_bf16": "a.bfloat16().to(a.dtype)",
    "to_f16": "a.half().to(a.dtype)",
    "to_bool": "a.bool()",
}

BINARY = {
    **methods("add sub mul div remainder fmod pow maximum minimum atan2 logaddexp", "b"),
    **methods("eq ne lt le gt ge clamp_min clamp_max", "b"),
    "floor_divide": "torch.div(a, b, rounding_mode='floor')",
    "trunc_divide": "torch.div(a, b, rounding_mode='trunc')",
    "clamp_low": "a.clamp(b, torch.ones_like(b))",
    "clamp_high": "a.clamp(-torch.ones_like(b), b)",
    **{f"lerp_{weight}": f"a.lerp(b, {weight})" for weight in (0.0, 0.25, 0.75, 1.0)},
    "lerp_by": "torch.full_like(a, 2).lerp(a, b)",
    "glu": "F.glu(torch.stack([a, b]), 0)[0]",
}

# The mean that a loss takes would let one NaN hide the rest, so each pair is a batch of its own.
LOSSES = {
    **functionals("mse_loss l1_loss huber_loss kl_div", "b, reduction='none'"),
    "binary_cross_entropy": "F.binary_cross_entropy_with_logits(a, b, reduction='none')",
}

ROWS = {
    **methods("sum mean amax amin logsumexp prod cumsum cumprod argmax argmin any all", "1"),
    **methods("softmax log_softmax var std", "1"),
    "max": "a.max(1).values",
    "min": "a.min(1).values",
    "norm": "a.norm(dim=1)",
    "sort": "a.sort(dim=1, stable=True).values",
    "argsort": "a.argsort(dim=1, descending=True, stable=True)",
    "layer_norm": "F.layer_norm(a, (3,))",
    "rms_norm": "F.rms_norm(a, (3,), eps=1e-5)",
    "normalize": "F.normalize(a, dim=1)",
    "cosine_similarity": "F.cosine_similarity(a, a.flip(1).detach())",
    "cross_entropy": "F.cross_entropy(a, torch.ones(len(a), dtype=torch.int64), reduction='none')",
    "max_pool": "F.max_pool1d(a[:, None], 2, 1, 1)",
    "avg_pool": "F.avg_pool1d(a[:, None], 2, 1, 1)",
    "adaptive_pool": "F.adaptive_avg_pool2d(a[:, None, None], (1, 2))",
    "nearest": "F.interpolate(a[:, None, None], (1, 4))",
    "matmul": "a @ torch.tensor([[0.0], [1.0], [-2.0]], dtype=a.dtype)",
}

INTEGERS = {
    **methods("add sub mul div remainder fmod floor_divide maximum minimum lt eq", "b"),
    **methods("abs neg sign square bitwise_not"),
    "trunc_divide": "torch.div(a, b, rounding_mode='trunc')",
    "cube": "a ** 3",
    "tenths": "a // 10",
    "last_digit": "a % 10",
    "clamp": "a.clamp(2, 100)",
    "relu": "a.relu()",
    "to_f32": "a.float()",
    "to_i8": "a.to(torch.int8)",
    "to_u8": "a.to(torch.uint8)",
    "half": "a * 0.5",
    "above_fraction": "a > 0.5",
    **{
        name: f"torch.stack([a, b], 1).{name}(1)"
        for name in ("sum", "prod", "cumsum", "amax", "amin", "argmax", "argmin")
    },
    "sort": "torch.stack([a, b], 1).sort(dim=1, descending=True).values",
}


def grid(*axes: Sequence[float], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """One tensor for each axis, which together hold every combination."""
    return [torch.tensor(column, dtype=dtype) for column in zip(*itertools.product(*axes))]


def integer_grid(dtype: torch.dtype) -> list[Tensor]:
    """Without a divisor of zero or minus one, either of which can stop PyTorch."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = sorted(x for x in {low, low + 3, -7, -1, 0, 1, 2, 10, high - 1, high} if x >= low)
    return grid(values, [x for x in values if x not in (0, -1)], dtype=dtype)


def answers(expression: str, inputs: Sequence[Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    leaves = [x.to(dtype).clone().requires_grad_() if x.is_floating_point() else x for x in inputs]
    out = forward(expression, dict(zip("ab", leaves)))
    found = {"out": out.detach()}
    if out.requires_grad:
        cotangent = (torch.arange(out.numel()) % 3 + 1).to(dtype).reshape(out.shape)
        gradients = torch.autograd.grad(out, leaves, cotangent, materialize_grads=True)
        found |= {f"grad.{place}": gradient for place, gradient in enumerate(gradients)}
    return found


def family(name: str, table: dict[str, str], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    tensors = {f"{name}.in.{place}": x for place, x in enumerate(inputs)}
    for row, expression in table.items():
        single, double = (answers(expression, inputs, t) for t in (torch.float32, torch.float64))
        for key, value in single.items():
            is_float = value.is_floating_point()
            both = torch.stack([value, double[key].float()]) if is_float else value
            tensors[f"{name}.{row}.{key}"] = both.contiguous()
    return tensors


def main() -> None:
    warnings.simplefilter("ignore")
    singles = signed(0.0, 1e-30, 1e-4, 0.5, 1, 2.5, 3, 20, 89, 104, 7e4, 1e20, LARGEST, inf)
    pairs = signed(0.0, 1e-30, 0.1, 1, 3, 1e8, LARGEST, inf)
    triples = [0.0, 1, -2, 1e30, inf, -inf, nan]
    tensors = family("unary", UNARY, grid(singles))
    tensors |= family("binary", BINARY, grid(pairs, pairs))
    tensors |= family("losses", LOSSES, grid([0.0, 1, -200, inf, -inf, nan], [0.0, 0.25, 1]))
    tensors |= family("rows", ROWS, [torch.stack(grid(triples, triples, triples), 1)])
    kinds = {"i8": torch.int8, "u8": torch.uint8, "i32": torch.int32, "i64": torch.int64}
    for name, dtype in kinds.items():
        tensors |= family(name, INTEGERS, integer_grid(dtype))
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
