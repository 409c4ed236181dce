#!/usr/bin/env python3
"""Times flash-linear-attention on `tune`'s `linear_attention` subject, in bf16.

A job is KIND:PASSES:BATCH,LENGTH,HEADS,WIDTH,VALUES. The kind is `delta` or `mamba`, whose heads share
their queries and keys. The passes are `forward`, `both`, or `undecayed`: both without decays, which is
less work, and which the library does not refuse on an H100 with a Triton before 3.7.1.
"""

import sys
from collections.abc import Callable

import torch
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from kernel_reference import microseconds, normal


def stepper(job: str) -> Callable[[], object]:
    kind, passes, sizes = job.split(":")
    batch, length, heads, width, values = map(int, sizes.split(","))
    torch.set_default_device("cuda")
    # Its kernels take a copy of shared queries and keys for each head. Making them is not timed.
    q, k = (normal(batch, length, heads, width) * width**-0.5 for _ in range(2))
    v, upstream = (normal(batch, length, heads, values) for _ in range(2))
    gates = {"g": torch.rand(batch, length, heads) * -0.1} if passes != "undecayed" else {}
    gates |= {"beta": normal(batch, length, heads).sigmoid()} if kind == "delta" else {}
    chunked = (
        chunk_simple_gla if kind == "mamba" else chunk_gated_delta_rule if "g" in gates else chunk_delta_rule
    )
    recurrent = fused_recurrent_simple_gla if kind == "mamba" else fused_recurrent_gated_delta_rule
    state = torch.randn(batch, heads, width, values)

    def forward() -> object:
        attend = recurrent if length == 1 else chunked
        return attend(q, k, v, **gates, initial_state=state, output_final_state=True)

    def both() -> object:
        leaves = {name: x.detach().requires_grad_() for name, x in ({"q": q, "k": k, "v": v} | gates).items()}
        return torch.autograd.grad(chunked(**leaves)[0], list(leaves.values()), upstream)

    return forward if passes == "forward" else both


if __name__ == "__main__":
    for job in sys.argv[1:]:
        print(job, microseconds(stepper(job)), flush=True)
