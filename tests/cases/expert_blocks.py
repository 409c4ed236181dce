"""transformers' mixtures of experts, as functions of their weights. Each token uses two experts."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call


def sizes(down: Tensor) -> dict[str, Any]:
    _, width, hidden = down.shape
    return dict(hidden_size=width, intermediate_size=hidden, num_attention_heads=1, num_experts_per_tok=2)


def stacks(up: Tensor, down: Tensor) -> dict[str, Tensor]:
    return {"experts.gate_up_proj": up, "experts.down_proj": down}


def mixtral(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The result, flattened, and then the balancing loss."""
    from transformers.models.mixtral import modeling_mixtral as own

    block = own.MixtralSparseMoeBlock(own.MixtralConfig(num_local_experts=len(router), **sizes(down)))
    y = functional_call(block, {"gate.weight": router, **stacks(up, down)}, (x,))
    loss = own.load_balancing_loss_func((x.flatten(0, 1) @ router.T,), len(router), 2)
    return torch.cat([y.flatten(), torch.as_tensor(loss)[None]])


def granite(
    x: Tensor, router: Tensor, up: Tensor, down: Tensor, shared_up: Tensor, shared_down: Tensor
) -> Tensor:
    from transformers.models.granitemoeshared import modeling_granitemoeshared as own

    config = own.GraniteMoeSharedConfig(
        num_local_experts=len(router), shared_intermediate_size=shared_down.shape[1], **sizes(down)
    )
    routed = {"router.weight": router, **stacks(up, down)}
    shared = {"input_linear.weight": shared_up, "output_linear.weight": shared_down}
    y: Tensor = functional_call(own.GraniteMoeSharedMoE(config), routed, (x,))
    return y + functional_call(own.GraniteMoeSharedMLP(config), shared, (x,))


def qwen2(
    x: Tensor, router: Tensor, up: Tensor, down: Tensor, shared_up: Tensor, shared_down: Tensor, gate: Tensor
) -> Tensor:
    from transformers.models.qwen2_moe import modeling_qwen2_moe as own

    hidden = shared_down.shape[1]
    config = own.Qwen2MoeConfig(
        num_experts=len(router),
        moe_intermediate_size=down.shape[2],
        shared_expert_intermediate_size=hidden,
        norm_topk_prob=False,
        **sizes(down),
    )
    weights = {
        "gate.weight": router,
        "shared_expert.gate_proj.weight": shared_up[:hidden],
        "shared_expert.up_proj.weight": shared_up[hidden:],
        "shared_expert.down_proj.weight": shared_down,
        "shared_expert_gate.weight": gate,
        **stacks(up, down),
    }
    y: Tensor = functional_call(own.Qwen2MoeSparseMoeBlock(config), weights, (x,))
    return y
