"""Records transformers' Mamba-2 and gated delta rule layers in `mixers.safetensors`, beside this file.

Each has its weights under their own names, an input `x`, its result `out`, a cotangent `cot`, and
`gradients`: those of the input, `A_log`, `dt_bias` and the convolution's filters, end to end.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Mamba2Config, Qwen3_5TextConfig
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

WIDTH = 8


def record(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    weights = dict(layer.named_parameters())
    with torch.no_grad():
        for name, weight in weights.items():
            weight.normal_(-1.5 if name == "A_log" else 0, 0.5)
    x, cot = torch.randn(2, 70, WIDTH, requires_grad=True), torch.randn(2, 70, WIDTH)
    out = layer.eval()(x)
    sources = [x, *(weights[name] for name in ("A_log", "dt_bias", "conv1d.weight"))]
    gradients = torch.cat([own.flatten() for own in torch.autograd.grad(out, sources, cot)])
    return weights | {"x": x, "out": out, "cot": cot, "gradients": gradients}


def main() -> None:
    torch.manual_seed(0)
    mamba = Mamba2Config(hidden_size=WIDTH, num_heads=4, head_dim=4, state_size=8, n_groups=2, chunk_size=32)
    delta = Qwen3_5TextConfig(
        hidden_size=WIDTH,
        linear_num_value_heads=4,
        linear_num_key_heads=2,
        linear_value_head_dim=4,
        linear_key_head_dim=8,
    )
    layers = {"mamba": Mamba2Mixer(mamba, 0), "delta": Qwen3_5GatedDeltaNet(delta, 0)}
    tensors = {
        f"{kind}.{name}": value.detach().contiguous()
        for kind, layer in layers.items()
        for name, value in record(layer).items()
    }
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
