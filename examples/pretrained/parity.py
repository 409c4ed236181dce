"""Compares Tensorweld in bf16 with PyTorch, on randomly initialised models of the published shapes.

    cargo build --release -p tensorweld-pretrained --features parity --example parity
    python parity.py target/release/examples/parity cuda

The reference is PyTorch in f32. A result passes if its relative error is at most twice that of
PyTorch itself in bf16. It needs transformers and torchvision, and no network.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.models import resnet18
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PretrainedConfig

Results = dict[str, Tensor]


def config(name: str) -> PretrainedConfig:
    return AutoConfig.for_model(**json.loads((Path(__file__).parent / f"configs/{name}.json").read_text()))


def add_adapter(a: Tensor, b: Tensor, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + 2.0 * F.linear(F.linear(inputs[0], a.to(output.dtype)), b.to(output.dtype))


def attach_adapters(llama: nn.Module) -> Results:
    adapters = {}
    for name, layer in llama.named_modules():
        if name.endswith(("q_proj", "v_proj")):
            a = (torch.randn(16, layer.in_features) * 0.02).requires_grad_()
            b = (torch.randn(layer.out_features, 16) * 0.02).requires_grad_()
            layer.register_forward_hook(partial(add_adapter, a, b))
            adapters[f"base_model.model.{name}.lora_A.weight"] = a
            adapters[f"base_model.model.{name}.lora_B.weight"] = b
    return adapters


def in_both_precisions(model: nn.Module, run: Callable[[nn.Module], Results]) -> tuple[Results, Results]:
    """Only the parameters are narrowed, as `from_pretrained` leaves rotary frequencies in f32."""
    exact = run(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return exact, run(model)


def main(binary: str, device: str, folder: Path) -> bool:
    torch.manual_seed(0)
    torch.set_default_device(device)
    torch.backends.cudnn.allow_tf32 = False
    ids, images = torch.randint(1, 30000, (2, 64)), torch.randn(2, 3, 224, 224)
    ids[1, 40:] = 0
    ids.cpu().numpy().tofile(folder / "ids.i64")
    images.cpu().numpy().tofile(folder / "images.f32")

    models = {
        "gpt2": AutoModelForCausalLM.from_config(config("gpt2")),
        "smollm2": AutoModelForCausalLM.from_config(config("smollm2-135m")),
        "minilm": AutoModel.from_config(config("minilm-l6")),
        "resnet18": resnet18(),
    }
    for name, model in models.items():
        for parameter in model.eval().requires_grad_(False).parameters():
            parameter.copy_(parameter.bfloat16())
        if name == "resnet18":
            save_file(model.state_dict(), folder / "resnet18.safetensors")
        else:
            model.save_pretrained(folder / name)
    adapters = attach_adapters(models["smollm2"])
    save_file({key: value.detach() for key, value in adapters.items()}, folder / "adapters.safetensors")
    ours = subprocess.Popen([binary, str(folder), device])

    def smollm2(model: nn.Module) -> Results:
        logits = model(ids).logits.float()
        loss = F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())
        gradients = torch.autograd.grad(loss, list(adapters.values()))
        return {"smollm2": logits.detach(), "lora_gradients": torch.cat([g.flatten() for g in gradients])}

    def minilm(model: nn.Module) -> Results:
        hidden = model(ids, attention_mask=(ids > 0).long()).last_hidden_state
        return {"minilm": F.normalize((hidden * (ids > 0)[..., None]).sum(1), dim=-1)}

    def resnet(model: nn.Module) -> Results:
        dtype = model.fc.weight.dtype
        return {"resnet18": model.to(dtype)(images.to(dtype))}

    runs = [lambda model: {"gpt2": model(ids).logits}, smollm2, minilm, resnet]
    pairs = [in_both_precisions(model, run) for model, run in zip(models.values(), runs)]
    if ours.wait() != 0:
        return False
    passed = True
    for exact, narrow in pairs:
        for name, wanted in exact.items():
            got = torch.from_numpy(np.fromfile(folder / f"{name}.f32", np.float32)).to(device)
            own, theirs = (
                (x.float().flatten() - wanted.flatten()).norm() / wanted.norm() for x in (got, narrow[name])
            )
            is_close = bool(own <= 2 * theirs)
            verdict = "ok" if is_close else "FAILED"
            print(f"{name}: relative error {own:.2e}, PyTorch's in bf16 {theirs:.2e}: {verdict}")
            passed &= is_close
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(sys.argv[1], sys.argv[2], Path(temporary)) else 1)
