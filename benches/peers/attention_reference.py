#!/usr/bin/env python3
"""Times FlexAttention, forward with backward, on the variants of `tune`'s `attention` subject.

A job is VARIANT:BATCH,HEADS,LENGTH,WIDTH, then perhaps :tf32 or :f32. Dropout and plain attention
are `scaled_dot_product_attention`'s. The block mask is made outside the timed step.
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from kernel_reference import microseconds
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def stepper(job: str) -> Callable[[], object]:
    variant, sizes, precision, *_ = [*job.split(":"), "bf16"]
    batch, heads, length, width = map(int, sizes.split(","))
    torch.set_default_device("cuda")
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    *qkv, upstream = (torch.randn(batch, length, heads, width, dtype=dtype).transpose(1, 2) for _ in range(4))
    document = (torch.rand(batch, length) < 1 / 512).cumsum(1)
    slopes, bias = 2 ** (-8 * (torch.arange(heads) + 1) / heads), torch.randn(heads, length, length)

    bias = torch.randn(32, heads) if variant == "buckets" else bias
    age = torch.arange(length)
    buckets = torch.where(age < 16, age, ((age / 16).log() * (16 / math.log(8)) + 16).long().clamp(max=31))

    masks = {
        "window": lambda b, h, i, j: (i >= j) & (i - j < 512),
        "documents": lambda b, h, i, j: (i >= j) & (document[b, i] == document[b, j]),
    }
    mask = masks.get(variant, lambda b, h, i, j: i >= j)
    block_mask = create_block_mask(mask, batch, None, length, length)
    flex = partial(torch.compile(flex_attention), block_mask=block_mask)

    def step() -> object:
        leaves = [
            t.detach().requires_grad_() for t in [*qkv, bias][: 4 if variant in ("bias", "buckets") else 3]
        ]
        scores = {
            "alibi": lambda s, b, h, i, j: s - slopes[h] * (i - j),
            "cap": lambda s, b, h, i, j: torch.tanh(s / 30) * 30,
            "bias": lambda s, b, h, i, j: s + leaves[3][h, i, j],
            "buckets": lambda s, b, h, i, j: s + leaves[3][buckets[(i - j).clamp(min=0)], h],
        }
        if variant in ("plain", "dropout"):
            out = F.scaled_dot_product_attention(*leaves, None, 0.1 if variant == "dropout" else 0, True)
        else:
            out = flex(*leaves[:3], score_mod=scores.get(variant))
        assert isinstance(out, Tensor)
        return torch.autograd.grad(out, leaves, upstream)

    return step


if __name__ == "__main__":
    for job in sys.argv[1:]:
        print(job, microseconds(stepper(job)), flush=True)
