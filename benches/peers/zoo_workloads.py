"""The zoo in PyTorch, written as a careful user would for speed.

Each builder takes the weights and inputs that `gate --export` wrote, and returns a function of the inputs.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import linear_workloads
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Weights = dict[str, Tensor]
Function = Callable[..., Tensor]


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def conv(w: Weights, name: str, x: Tensor, stride: int = 1, padding: int = 0, groups: int = 1) -> Tensor:
    return F.conv2d(x, w[f"{name}.weight"], w.get(f"{name}.bias"), stride, padding, 1, groups)


def norm(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def batch_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    state = (w[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
    return F.batch_norm(x, *state, training=True)


def split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def block(w: Weights, name: str, x: Tensor, heads: int, mix: Callable[..., Tensor]) -> Tensor:
    parts = linear(w, f"{name}.qkv", norm(w, f"{name}.norm1", x)).chunk(3, -1)
    x = x + linear(w, f"{name}.proj", mix(*(split(t, heads) for t in parts)).transpose(1, 2).flatten(2))
    return x + linear(w, f"{name}.down", F.gelu(linear(w, f"{name}.up", norm(w, f"{name}.norm2", x))))


def vit(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        patches = conv(w, "patch", x, 16).flatten(2).transpose(1, 2)
        h = torch.cat([w["class"].expand(len(x), 1, 384), patches], 1) + w["positions"]
        for i in range(6):
            h = block(w, f"blocks.{i}", h, 6, F.scaled_dot_product_attention)
        return F.cross_entropy(linear(w, "out", norm(w, "norm", h[:, 0])), y)

    return loss


def resnet50(w: Weights, _: list[Tensor]) -> Function:
    def unit(name: str, number: str, x: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
        filters, own = (
            (f"{name}.conv{number}", f"{name}.bn{number}") if number else (f"{name}.0", f"{name}.1")
        )
        return batch_norm(w, own, conv(w, filters, x, stride, padding))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = F.max_pool2d(unit("net", "1", x, 2, 3).relu(), 3, 2, 1)
        for stage, blocks in enumerate((3, 4, 6, 3), 1):
            for i in range(blocks):
                name, stride = f"net.layer{stage}.{i}", 2 if i == 0 and stage > 1 else 1
                h = unit(name, "3", unit(name, "2", unit(name, "1", x).relu(), stride, 1).relu())
                x = (h + (x if i else unit(f"{name}.downsample", "", x, stride))).relu()
        return F.cross_entropy(linear(w, "net.fc", x.mean((2, 3))), y)

    return loss


def llama_hidden(w: Weights, x: Tensor, start: Tensor | int, attend: Function) -> Tensor:
    def rms(name: str, h: Tensor) -> Tensor:
        return F.rms_norm(h, h.shape[-1:], w[f"{name}.weight"], 1e-5)

    def rope(t: Tensor) -> Tensor:
        a, b = t.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(t.dtype)

    def heads(name: str, h: Tensor) -> Tensor:
        return linear(w, name, h).unflatten(-1, (-1, 128)).transpose(1, 2)

    places = torch.arange(x.shape[1], device=x.device) + start
    angles = places[:, None] * 1e4 ** (torch.arange(64, device=x.device) / -64)
    cos, sin, h = angles.cos(), angles.sin(), F.embedding(x, w["net.model.embed_tokens.weight"])
    for i in range(sum(name.endswith("input_layernorm.weight") for name in w)):
        name = f"net.model.layers.{i}"
        n = rms(f"{name}.input_layernorm", h)
        q, k, v = (heads(f"{name}.self_attn.{p}_proj", n) for p in "qkv")
        h = h + linear(
            w, f"{name}.self_attn.o_proj", attend(i, rope(q), rope(k), v).transpose(1, 2).flatten(2)
        )
        n = rms(f"{name}.post_attention_layernorm", h)
        gate, up = (linear(w, f"{name}.mlp.{p}_proj", n) for p in ("gate", "up"))
        h = h + linear(w, f"{name}.mlp.down_proj", F.silu(gate) * up)
    return rms("net.model.norm", h)


def causal(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def llama(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        logits = linear(w, "net.model.embed_tokens", llama_hidden(w, x, 0, causal))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    return loss


def sized(w: Weights, _: list[Tensor]) -> Function:
    return lambda x: llama_hidden(w, x, 0, causal)


def serve(w: Weights, _: list[Tensor]) -> Function:
    def logits(x: Tensor, position: Tensor) -> Tensor:
        def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys = w[f"cache.{i}.keys"].index_copy_(2, position[None], k)
            values = w[f"cache.{i}.values"].index_copy_(2, position[None], v)
            return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

        return linear(w, "net.model.embed_tokens", llama_hidden(w, x, position, attend))

    return logits


def masked(window: int | None, w: Weights, inputs: list[Tensor]) -> Function:
    """The mask is made once, outside the timed step, which favours PyTorch."""
    document = (inputs[0] == 0).cumsum(1)
    batch, length = document.shape

    def keep(b: Tensor, _: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (q - k < window if window else document[b, q] == document[b, k])

    mix: Function
    if document.is_cuda:
        mix = partial(flex_attention, block_mask=create_block_mask(keep, batch, None, length, length))
    else:  # FlexAttention has no gradient on the CPU.
        places = torch.arange(length)
        mask = keep(torch.arange(batch)[:, None, None, None], None, places[:, None], places)
        mix = partial(F.scaled_dot_product_attention, attn_mask=mask)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        h = F.embedding(x, w["tokens.weight"])
        for i in range(4):
            h = block(w, f"blocks.{i}", h, 12, mix)
        return F.cross_entropy(linear(w, "out", h).flatten(0, 1), y.flatten())

    return loss


def moe(w: Weights, _: list[Tensor]) -> Function:
    experts = torch.arange(32)

    def grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if x.is_cuda:
            return torch._grouped_mm(x.bfloat16(), weights.bfloat16(), ends)
        return torch.cat(
            [rows @ own for rows, own in zip(x.tensor_split(ends[:-1].tolist()), weights, strict=True)]
        )

    def loss(x: Tensor, y: Tensor) -> Tensor:
        for i in range(2):
            scores, chosen = linear(w, f"layers.{i}.router", x).float().topk(2, -1)
            sorted_experts, order = chosen.flatten().sort(stable=True)
            ends = torch.searchsorted(sorted_experts, experts, right=True).int()
            hidden = F.gelu(grouped(x[order // 2], w[f"layers.{i}.up"].mT, ends))
            hidden = hidden * scores.softmax(-1).flatten()[order, None]
            x = x.index_add(0, order // 2, grouped(hidden, w[f"layers.{i}.down"], ends).float())
        return F.mse_loss(x, y)

    return loss


def lstm(w: Weights, _: list[Tensor]) -> Function:
    net = torch.nn.LSTM(512, 512, 2, batch_first=True)
    net.load_state_dict({f"{name.split('.')[-1]}_l{name.split('.')[1]}": value for name, value in w.items()})
    w.clear()
    w.update(net.named_parameters())
    return lambda x, y: F.mse_loss(net(x)[0], y)


def mingru(w: Weights, _: list[Tensor]) -> Function:
    """The parallel form in log space, from the minGRU paper."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        for i in range(2):
            gate, new = linear(w, f"layers.{i}", x).float().chunk(2, -1)
            decay = F.logsigmoid(-gate).cumsum(1)
            x = x + (decay + (F.logsigmoid(gate) + F.logsigmoid(new) - decay).logcumsumexp(1)).exp()
        return F.mse_loss(x, y)

    return loss


def unet(w: Weights, _: list[Tensor]) -> Function:
    def residual(name: str, x: Tensor) -> Tensor:
        h = x
        for i in (1, 2):
            h = F.silu(F.group_norm(h, 32, w[f"{name}.norm{i}.weight"], w[f"{name}.norm{i}.bias"]))
            h = conv(w, f"{name}.conv{i}", h, 1, 1)
        return h + conv(w, f"{name}.skip", x)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        fine = residual("fine", conv(w, "stem", x, 1, 1))
        coarse = F.interpolate(residual("coarse", conv(w, "down", fine, 2, 1)), (64, 64))
        return F.mse_loss(conv(w, "out", residual("joined", torch.cat([coarse, fine], 1)), 1, 1), y)

    return loss


def convnext(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = conv(w, "stem", x, 4)
        for name in (f"blocks.{i}" for i in range(3)):
            h = norm(w, f"{name}.norm", conv(w, f"{name}.depthwise", x, 1, 3, 96).movedim(1, -1))
            x = x + linear(w, f"{name}.down", F.gelu(linear(w, f"{name}.up", h))).movedim(-1, 1)
        return F.cross_entropy(linear(w, "out", x.mean((2, 3))), y)

    return loss


def normed_conv(w: Weights, name: str, x: Tensor, stride: int = 1) -> Tensor:
    _, inputs, size, _ = w[f"{name}.conv.weight"].shape
    x = conv(w, f"{name}.conv", x, stride, size // 2, x.shape[1] // inputs)
    return batch_norm(w, f"{name}.norm", x)


def mobile(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = F.hardswish(normed_conv(w, "stem", x, 2))
        for i, stride in enumerate((2, 1, 2, 1, 2, 1)):
            name = f"blocks.{i}"
            h = F.hardswish(normed_conv(w, f"{name}.expand", x))
            h = F.hardswish(normed_conv(w, f"{name}.depthwise", h, stride))
            gate = linear(w, f"{name}.excite", linear(w, f"{name}.squeeze", h.mean((2, 3))).relu())
            h = normed_conv(w, f"{name}.project", h * gate.sigmoid()[..., None, None])
            x = x + h if x.shape == h.shape else h
        return F.cross_entropy(linear(w, "out", x.mean((2, 3))), y)

    return loss


def resnext(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = F.max_pool2d(normed_conv(w, "stem", x, 2).relu(), 3, 2, 1)
        for i, stride in enumerate((1, 2, 2, 2)):
            h = normed_conv(w, f"blocks.{i}.reduce", x).relu()
            h = normed_conv(w, f"blocks.{i}.grouped", h, stride).relu()
            h = normed_conv(w, f"blocks.{i}.restore", h)
            x = (h + normed_conv(w, f"blocks.{i}.skip", x, stride)).relu()
        return F.cross_entropy(linear(w, "out", x.mean((2, 3))), y)

    return loss


def translator(w: Weights, _: list[Tensor]) -> Function:
    def mirrored(name: str, x: Tensor, by: int) -> Tensor:
        return conv(w, name, F.pad(x, (by,) * 4, "reflect"))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = F.instance_norm(mirrored("stem", x, 3)).relu()
        for i in range(2):
            x = F.instance_norm(conv(w, f"down.{i}", x, 2, 1)).relu()
        for i in range(3):
            x = x + F.instance_norm(mirrored(f"blocks.{i}", x, 1)).relu()
        for i in range(2):
            x = F.instance_norm(F.conv_transpose2d(x, w[f"up.{i}.weight"], None, 2, 1)).relu()
        return F.mse_loss(mirrored("out", x, 3).tanh(), y)

    return loss


def mlp_mixer(w: Weights, _: list[Tensor]) -> Function:
    def mlp(name: str, x: Tensor) -> Tensor:
        return linear(w, f"{name}.down", F.gelu(linear(w, f"{name}.up", x)))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = conv(w, "patch", x, 16).flatten(2).transpose(1, 2)
        for i in range(4):
            x = x + mlp(f"blocks.{i}.0", norm(w, f"blocks.{i}.0.norm", x).transpose(1, 2)).transpose(1, 2)
            x = x + mlp(f"blocks.{i}.1", norm(w, f"blocks.{i}.1.norm", x))
        return F.cross_entropy(linear(w, "out", x.mean(1)), y)

    return loss


def wave(w: Weights, _: list[Tensor]) -> Function:
    def dilated(name: str, x: Tensor, by: int) -> Tensor:
        return F.conv1d(x, w[f"{name}.weight"], w[f"{name}.bias"], padding="same", dilation=by)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = dilated("stem", x, 1)
        for i in range(6):
            value, gate = dilated(f"blocks.{i}.0", x, 3**i).chunk(2, 1)
            x = x + dilated(f"blocks.{i}.1", value.tanh() * gate.sigmoid(), 1)
        return F.mse_loss(dilated("out", x, 1), y)

    return loss


def volume(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        for i in range(5):
            x = F.conv3d(x, w[f"blocks.{i}.0"], None, 1 + i % 2, 1)
            x = F.leaky_relu(F.group_norm(x, 8, w[f"blocks.{i}.1.weight"], w[f"blocks.{i}.1.bias"]), 0.1)
        return F.cross_entropy(linear(w, "out", x.mean((2, 3, 4))), y)

    return loss


def preactivated(w: Weights, name: str, x: Tensor, dilation: int = 1) -> Tensor:
    x, filters = batch_norm(w, f"{name}.norm", x).relu(), w[f"{name}.conv.weight"]
    return F.conv2d(x, filters, w[f"{name}.conv.bias"], 1, filters.shape[-1] // 2 * dilation, dilation)


def densenet(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = conv(w, "stem", x, 2, 2)
        for stage in ("stages.0", "stages.1"):
            for name in (f"{stage}.layers.{i}" for i in range(4)):
                x = torch.cat([x, preactivated(w, f"{name}.1", preactivated(w, f"{name}.0", x))], 1)
            x = F.avg_pool2d(preactivated(w, f"{stage}.transition", x), 2)
        return F.cross_entropy(linear(w, "out", x.mean((2, 3))), y)

    return loss


def segmenter(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        for i in range(3):
            x = conv(w, f"down.{i}", x, 2, 1).relu()
        x = torch.cat([preactivated(w, f"branches.{i}", x, by) for i, by in enumerate((1, 4, 8))], 1)
        scores = preactivated(w, "out", preactivated(w, "join", x))
        return F.cross_entropy(F.interpolate(scores, y.shape[1:], mode="bilinear"), y)

    return loss


def upscaler(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = conv(w, "stem", x, 1, 1)
        for i in range(4):
            x = x + conv(w, f"blocks.{i}.1", conv(w, f"blocks.{i}.0", x, 1, 1).relu(), 1, 1) * 0.1
        return F.l1_loss(conv(w, "out", F.pixel_shuffle(conv(w, "spread", x, 1, 1), 2), 1, 1), y)

    return loss


def tabular(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = linear(w, "stem", x)
        for name in (f"blocks.{i}" for i in range(5)):
            hidden = F.glu(linear(w, f"{name}.up", batch_norm(w, f"{name}.norm", x)))
            x = x + linear(w, f"{name}.down", hidden)
        return F.cross_entropy(linear(w, "out", x), y)

    return loss


def gnn(w: Weights, _: list[Tensor]) -> Function:
    def loss(x: Tensor, edges: Tensor) -> Tensor:
        h = x
        for i in range(3):
            h = linear(w, f"layers.{i}", h.index_add(0, edges[1], h.index_select(0, edges[0]) * 0.1)).relu()
        return F.mse_loss(h, x)

    return loss


def mixers(mix: Callable[[Weights, Tensor], Tensor], w: Weights, _: list[Tensor]) -> Function:
    def layer(prefix: str) -> Weights:
        return {name.removeprefix(prefix): weight for name, weight in w.items() if name.startswith(prefix)}

    layers = [(w[f"layers.{i}.0.weight"], layer(f"layers.{i}.1.")) for i in range(2)]

    def loss(x: Tensor, y: Tensor) -> Tensor:
        for scale, weights in layers:
            x = x + mix(weights, linear_workloads.rms_norm(x, scale, 1e-5))
        return F.mse_loss(x, y)

    return loss


def nucleus(w: Weights, _: list[Tensor]) -> Function:
    def candidates(logits: Tensor) -> Tensor:
        odds, order = (logits * 4 + w["Param"]).softmax(-1).sort(descending=True)
        is_kept = odds.cumsum(-1) - odds < 0.9
        drawn = order.gather(1, (odds * is_kept / torch.empty_like(odds).exponential_()).argmax(-1, True))
        return is_kept.sum(-1).float() + (drawn[:, 0] < 0)  # which keeps the draw from being optimised away

    return candidates


# Each builder, and the precision of its training step on a GPU, or `None` if it is not trained.
ZOO: dict[str, tuple[Callable[[Weights, list[Tensor]], Function], str | None]] = {
    "vit": (vit, "bf16"),
    "vit_tf32": (vit, "tf32"),
    "vit_f32": (vit, "f32"),
    "resnet50": (resnet50, "bf16"),
    "llama": (llama, "bf16"),
    "window": (partial(masked, 512), "bf16"),
    "packed": (partial(masked, None), "bf16"),
    "moe": (moe, "bf16"),
    "lstm": (lstm, "tf32"),
    "mingru": (mingru, "bf16"),
    "mamba2": (partial(mixers, linear_workloads.mamba2), "bf16"),
    "delta": (partial(mixers, linear_workloads.delta), "bf16"),
    "unet": (unet, "bf16"),
    "convnext": (convnext, "bf16"),
    "gnn": (gnn, "tf32"),
    "mobile": (mobile, "bf16"),
    "resnext": (resnext, "bf16"),
    "translator": (translator, "tf32"),
    "mlp_mixer": (mlp_mixer, "bf16"),
    "wave": (wave, "bf16"),
    "volume": (volume, "bf16"),
    "densenet": (densenet, "bf16"),
    "segmenter": (segmenter, "tf32"),
    "upscaler": (upscaler, "f32"),
    "tabular": (tabular, "f32"),
    "serve": (serve, None),
    "nucleus": (nucleus, None),
    **{f"{kind}_{tokens}": (sized, None) for kind in ("fixed", "bounded") for tokens in (1, 100)},
}


def stepper(folder: Path, device: str, prepare: Callable[[Function], Function]) -> Callable[[], list[Tensor]]:
    """One step of the workload that was exported to `folder`. `prepare` may compile its function."""
    build, precision = ZOO[folder.name]
    gpu = device == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "f32"

    def arranged(tensor: Tensor) -> Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if precision else {}
        return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))

    weights = {
        name: arranged(value).requires_grad_(
            bool(precision) and value.is_floating_point() and "running_" not in name
        )
        for name, value in load_file(folder / "weights.safetensors", device).items()
    }
    inputs = [
        arranged(value) for _, value in sorted(load_file(folder / "inputs.safetensors", device).items())
    ]
    with torch.device(device):
        function = prepare(build(weights, inputs))
    params = [param for param in weights.values() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=3e-4, fused=True, capturable=gpu) if params else None

    def step() -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16, gpu and precision == "bf16", cache_enabled=False):
            result = function(*inputs)
        if optimizer:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        return [result.detach()]

    return step
