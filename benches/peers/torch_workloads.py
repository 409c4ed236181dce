"""The workloads in PyTorch. Parameters are named as in benches/src/definitions.rs.

With `gpu`, the large ones compute in bf16; otherwise everything is f32 and batches are small.
"""

from collections.abc import Callable
from dataclasses import dataclass

import serving_workloads
import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    batch: int
    context: int
    vocab: int
    layers: int
    heads: int
    width: int
    gated: bool = False


LANGUAGE_MODELS = {
    "gpt-mini": Shape(64, 256, 128, 6, 6, 384),
    "gpt2": Shape(16, 1024, 50304, 12, 12, 768),
    "gpt-deep": Shape(24, 512, 8192, 10, 8, 512),
    "gpt-odd": Shape(13, 1000, 50257, 4, 10, 640),
    "gpt-gated": Shape(20, 512, 32000, 6, 5, 640, gated=True),
}


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(768, 256)
        self.second = nn.Linear(256, 256)
        self.out = nn.Linear(256, 1)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = functional.gelu(self.second(functional.gelu(self.first(x))))
        return functional.mse_loss(self.out(hidden), y)


def norm(shape: Shape) -> nn.Module:
    return (nn.RMSNorm if shape.gated else nn.LayerNorm)(shape.width, eps=1e-5)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, biased = shape.width, not shape.gated
        self.shape = shape
        self.norm1, self.norm2 = norm(shape), norm(shape)
        self.qkv = nn.Linear(width, 3 * width, biased)
        self.proj = nn.Linear(width, width, biased)
        if shape.gated:
            self.gate_up = nn.Linear(width, 6 * width, biased)
        else:
            self.up = nn.Linear(width, 4 * width, biased)
        self.down = nn.Linear((3 if shape.gated else 4) * width, width, biased)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        heads = [part.unflatten(-1, (self.shape.heads, -1)).transpose(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        if self.shape.gated:
            gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
            return x + self.down(functional.silu(gate) * up)
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LanguageModel(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = norm(shape)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        logits = functional.linear(hidden, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Mixer(nn.Module):
    LABELS = ("out", "dx", "d_gate", "d_scale", "d_taps")

    def forward(self, x: Tensor, gate: Tensor, scale: Tensor, taps: Tensor) -> Tensor:
        normed = functional.pad(functional.rms_norm(x.float(), scale.shape, scale, 1e-5), (0, 0, 3, 0))
        mixed = sum(normed.narrow(1, i, x.shape[1]) * taps[i] for i in range(4))
        return (x + functional.silu(mixed) * gate).to(x.dtype)


def network(name: str, gpu: bool) -> tuple[nn.Module, list[Tensor]]:
    """A workload's network and random inputs, on the default device."""
    if name == "head":
        return Head(), [torch.randn(64, 768), torch.randn(64, 1)]
    if name == "mixer":
        size, dtype = ((8, 2048, 2048), torch.bfloat16) if gpu else ((1, 1024, 1024), torch.float32)
        x, gate, upstream = (torch.randn(size, dtype=dtype) for _ in range(3))
        return Mixer(), [x, gate, torch.randn(size[2]), torch.randn(4, size[2]), upstream]
    if name not in LANGUAGE_MODELS:
        return serving_workloads.network(name, gpu)
    shape = LANGUAGE_MODELS[name]
    batch = (shape.batch if gpu else 2, shape.context)
    return LanguageModel(shape), [torch.randint(shape.vocab, batch) for _ in range(2)]


def stepper(
    net: nn.Module, inputs: list[Tensor], forward: Callable[..., Tensor]
) -> Callable[[], list[Tensor]]:
    """One step, which returns the loss, or whatever else the workload computes.

    `forward` is the network itself, or its compiled form.
    """
    if isinstance(net, Mixer):
        leaves = [leaf.requires_grad_() for leaf in inputs[:4]]

        def mix() -> list[Tensor]:
            out = forward(*leaves)
            return [out.detach(), *torch.autograd.grad(out, leaves, inputs[4])]

        return mix

    params = [param for param in net.parameters() if param.requires_grad]
    if not params:
        return serving_workloads.stepper(net, inputs, forward)

    gpu, is_large = inputs[0].is_cuda, not isinstance(net, Head)
    optimizer = torch.optim.AdamW(params, lr=3e-4, fused=True, capturable=gpu)

    def train() -> list[Tensor]:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu and is_large, cache_enabled=False):
            loss = forward(*inputs)
        loss.backward()
        if is_large:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        return [loss.detach()]

    return train
