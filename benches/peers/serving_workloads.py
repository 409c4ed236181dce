"""The workloads of published models in PyTorch, with sibling projections merged for speed.

Each network's `adopt` turns the weights that the gate exports into its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = dict[str, Tensor]
HEAD = 64


@dataclass(frozen=True)
class Shape:
    vocab: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int


SMOL_135M = Shape(49152, 30, 576, 9, 3, 1536)
LLAMA_1B = Shape(128256, 16, 2048, 32, 8, 8192)

# The shape, the batch, the length, the first position and the cache's capacity.
DECODERS = {
    "decode-135m": (SMOL_135M, 1, 1, 512, 1024),
    "decode-1b": (LLAMA_1B, 1, 1, 512, 1024),
    "decode-int8": (LLAMA_1B, 1, 1, 512, 1024),
    "decode-int4": (LLAMA_1B, 1, 1, 512, 1024),
    "decode-batch": (SMOL_135M, 8, 1, 512, 1024),
    "decode-far": (SMOL_135M, 1, 1, 4000, 4096),
    "prefill": (SMOL_135M, 1, 512, 0, 1024),
}
INFERENCE = [*DECODERS, "encoder", "resnet18"]


def joined(weights: Weights, pattern: str, parts: list[str]) -> Tensor:
    return torch.cat([weights[pattern.format(part)] for part in parts])


def widened(weights: Weights, key: str) -> Tensor:
    """The weight, or what its codes and scales stand for if it is quantised."""
    codes, scales = weights[key], weights.get(f"{key}.scale")
    if scales is None:
        return codes
    if codes.dtype == torch.int8:
        return (codes * scales).bfloat16()
    pairs = codes.unflatten(1, (-1, 16))
    groups = torch.cat([pairs & 15, pairs >> 4], -1).float() - 8
    return (groups * scales[..., None]).flatten(1).bfloat16()


class LlamaBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.widths = [HEAD * heads for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.norm1, self.norm2 = nn.RMSNorm(shape.width, 1e-5), nn.RMSNorm(shape.width, 1e-5)
        self.qkv = nn.Linear(shape.width, sum(self.widths), bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate_up = nn.Linear(shape.width, 2 * shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)
        self.adapters = nn.ModuleDict()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        normed = self.norm1(x)
        parts = dict(zip("qkv", self.qkv(normed).split(self.widths, -1), strict=True))
        for part, adapter in self.adapters.items():
            parts[part] = parts[part] + 2.0 * adapter(normed)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts.values())
        x = x + self.out(attend(rotate(q), rotate(k), v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)

    def adopt(self, weights: Weights, at: str) -> Weights:
        own = {
            "norm1.weight": weights[f"{at}.input_layernorm.weight"],
            "norm2.weight": weights[f"{at}.post_attention_layernorm.weight"],
            "qkv.weight": joined(weights, at + ".self_attn.{}_proj.weight", ["q", "k", "v"]),
            "out.weight": weights[f"{at}.self_attn.o_proj.weight"],
            "gate_up.weight": joined(weights, at + ".mlp.{}_proj.weight", ["gate", "up"]),
            "down.weight": weights[f"{at}.mlp.down_proj.weight"],
        }
        for part in self.adapters:
            for number, factor in enumerate("ab"):
                own[f"adapters.{part}.{number}.weight"] = weights[f"{at}.self_attn.{part}_proj.lora.{factor}"]
        return own


class Llama(nn.Module):
    def __init__(self, shape: Shape, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(LlamaBlock(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        angles = torch.arange(context)[:, None] / 1e5 ** (torch.arange(0, HEAD, 2) / HEAD)
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)
        self.to(dtype).requires_grad_(False)

    def logits(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.tokens.weight)

    def adopt(self, weights: Weights) -> Weights:
        own = {"tokens.weight": weights["model.embed_tokens.weight"]}
        own["norm.weight"] = weights["model.norm.weight"]
        for i, block in enumerate(self.blocks):
            for key, value in block.adopt(weights, f"model.layers.{i}").items():
                own[f"blocks.{i}.{key}"] = value
        return own


class Adapted(Llama):
    def __init__(self, context: int, dtype: torch.dtype) -> None:
        super().__init__(SMOL_135M, context, dtype)
        for block in self.blocks:
            for part, width in [("q", block.widths[0]), ("v", block.widths[2])]:
                factors = nn.Linear(SMOL_135M.width, 16, bias=False), nn.Linear(16, width, bias=False)
                block.adapters[part] = nn.Sequential(*factors)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids)
        attend = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        for block in self.blocks:
            x = block(x, self.cos, self.sin, attend)
        return functional.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten())


class Decoder(Llama):
    LABELS = ("logits", "chosen")

    def __init__(self, shape: Shape, batch: int, capacity: int, dtype: torch.dtype) -> None:
        super().__init__(shape, capacity, dtype)
        for block in self.blocks:
            for name in ("keys", "values"):
                block.register_buffer(name, torch.randn(batch, shape.kv_heads, capacity, HEAD, dtype=dtype))

    def forward(self, ids: Tensor, start: Tensor) -> list[Tensor]:
        positions = start + torch.arange(ids.shape[1], device=ids.device)
        unseen = torch.arange(len(self.cos), device=ids.device) > positions[:, None]

        def attend(block: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            block.keys[:, :, positions] = k
            block.values[:, :, positions] = v
            if q.shape[2] > 1:
                fused = functional.scaled_dot_product_attention
                return fused(q, block.keys, block.values, ~unseen, enable_gqa=True)
            scores = q.reshape(*k.shape[:2], -1, HEAD) @ block.keys.mT * HEAD**-0.5
            return (scores.masked_fill(unseen, -torch.inf).softmax(-1) @ block.values).reshape(q.shape)

        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, self.cos[positions], self.sin[positions], partial(attend, block))
        logits = self.logits(x[:, -1:])
        return [logits.argmax(-1), logits]

    def adopt(self, weights: Weights) -> Weights:
        own = super().adopt({key.removeprefix("net."): widened(weights, key) for key in weights})
        cached = {key: value for key, value in weights.items() if key.startswith("cache.")}
        return own | {key.replace("cache.", "blocks."): value for key, value in cached.items()}


class Encoder(nn.Module):
    """MiniLM-L6, pooled as sentence-transformers pools it."""

    LABELS = ("embeddings",)

    def __init__(self) -> None:
        super().__init__()

        def block() -> nn.Module:
            sides = {"qkv": (384, 1152), "out": (384, 384), "up": (384, 1536), "down": (1536, 384)}
            linears = {name: nn.Linear(*pair) for name, pair in sides.items()}
            return nn.ModuleDict({"norm1": nn.LayerNorm(384), "norm2": nn.LayerNorm(384), **linears})

        self.tokens, self.positions, self.segments = (nn.Embedding(n, 384) for n in (30522, 128, 2))
        self.norm = nn.LayerNorm(384)
        self.blocks = nn.ModuleList(block() for _ in range(6))

    def forward(self, ids: Tensor, keep: Tensor) -> list[Tensor]:
        x = self.norm(self.tokens(ids) + self.segments.weight[0] + self.positions.weight)
        for block in self.blocks:
            heads = block.qkv(x).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads, keep[:, None, None])
            x = block.norm1(x + block.out(mixed.transpose(1, 2).flatten(2)))
            x = block.norm2(x + block.down(functional.gelu(block.up(x))))
        return [functional.normalize((x * keep[..., None]).sum(1), dim=-1)]

    def adopt(self, weights: Weights) -> Weights:
        own = {key.replace("attention.out_proj", "out"): value for key, value in weights.items()}
        for key in [key for key in own if ".q_proj." in key]:
            merged = joined(weights, key.replace("q_proj", "{}_proj"), ["q", "k", "v"])
            own[key.replace("attention.q_proj", "qkv")] = merged
        return {key: value for key, value in own.items() if ".attention." not in key}


class Classifier(nn.Module):
    LABELS = ("logits",)

    def __init__(self) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.net = resnet18().eval().to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.net(images.permute(0, 3, 1, 2))]

    def adopt(self, weights: Weights) -> Weights:
        counters = {key: value for key, value in self.state_dict().items() if key.endswith("_tracked")}
        return counters | {f"net.{key}": value for key, value in weights.items()}


def network(name: str, gpu: bool) -> tuple[nn.Module, list[Tensor]]:
    dtype = torch.bfloat16 if gpu else torch.float32
    if name in DECODERS:
        shape, batch, length, start, capacity = DECODERS[name]
        ids = torch.randint(shape.vocab, (batch, length))
        return Decoder(shape, batch, capacity, dtype), [ids, torch.tensor(start)]
    if name == "lora":
        size = (4, 512) if gpu else (1, 128)
        return Adapted(size[1], dtype), [torch.randint(SMOL_135M.vocab, size) for _ in range(2)]
    if name == "encoder":
        batch = 32 if gpu else 8
        inputs = [torch.randint(30522, (batch, 128)), torch.arange(128) < torch.randint(96, 129, (batch, 1))]
        return Encoder().to(dtype).requires_grad_(False), inputs
    if name == "resnet18":
        images = torch.randn(32 if gpu else 2, 224, 224, 3, dtype=dtype)
        return Classifier().to(dtype).requires_grad_(False), [images]
    raise SystemExit(f"there is no workload named {name}")


def stepper(net: nn.Module, inputs: list[Tensor], forward: Callable) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        results = forward(*inputs)
        if isinstance(net, Decoder) and results[0].shape == inputs[0].shape:
            inputs[0].copy_(results[0])
        return results

    return step
