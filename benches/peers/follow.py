#!/usr/bin/env python3
"""Runs PyTorch from the weights and inputs that `gate --export FOLDER` wrote, and compares results.

Training workloads are compared by their first losses, the others by samples of each result.
"""

import argparse
import json
import sys
from pathlib import Path

import serving_workloads
import torch
import torch_workloads
import zoo_workloads
from safetensors.torch import load_file

Series = dict[str, list[float]]


def tolerance(name: str, kind: str) -> float:
    """As a fraction of the largest number in a series: rounding in f32, tf32 or bf16."""
    if name in zoo_workloads.ZOO:
        precision = zoo_workloads.ZOO[name][1]
        if (kind, name) == ("cpu", "resnet50"):
            return 2e-2  # With four images, PyTorch's own f32 and f64 differ by 1.5e-2 after two steps.
        if kind == "cpu" or precision == "f32" or name == "nucleus":
            return 1e-3  # Adam's first steps have the size of the rate, however small the gradient.
        return 1e-2 if precision else 5e-2
    if kind == "cpu":
        return 1e-4
    if name in serving_workloads.INFERENCE:
        return 5e-2
    return {"head": 2e-3, "mixer": 2e-2}.get(name, 3e-3)


def sample(tensor: torch.Tensor, count: int) -> list[float]:
    places = [i * (tensor.numel() - 1) // max(count - 1, 1) for i in range(count)]
    return tensor.flatten()[places].tolist()


def observe(folder: Path, kind: str, ours: Series) -> Series:
    if folder.name in zoo_workloads.ZOO:
        step = zoo_workloads.stepper(folder, kind, lambda function: function)
        [(label, values)] = ours.items()
        return {
            label: [step()[0].item() for _ in values] if label == "loss" else sample(step()[0], len(values))
        }

    torch.backends.cuda.matmul.allow_tf32 = True
    with torch.device(kind):
        net, inputs = torch_workloads.network(folder.name, kind == "cuda")
    weights = load_file(folder / "weights.safetensors")
    net.load_state_dict(net.adopt(weights) if hasattr(net, "adopt") else weights)
    stored = load_file(folder / "inputs.safetensors")
    for number, tensor in enumerate(inputs):
        given = stored[str(number)]
        if (given.shape, given.dtype) != (tensor.shape, tensor.dtype):
            sys.exit(f"{folder.name}: input {number} is not of the shape and type that PyTorch's is")
        tensor.copy_(given)
    step = torch_workloads.stepper(net, inputs, net)
    if "loss" in ours:
        return {"loss": [step()[0].item() for _ in ours["loss"]]}

    results = step()
    if isinstance(net, serving_workloads.Decoder):
        # Rounding can change which of two close logits wins, so a token is judged by its logit.
        results = [results[1], results[1].amax(-1)]
    labelled = zip(net.LABELS, results, strict=True)
    return {label: sample(tensor, len(ours[label])) for label, tensor in labelled}


def deviation(ours: list[float], theirs: list[float]) -> float:
    """NaN if any of ours is, which the gate writes as null."""
    mine = torch.tensor([float("nan") if x is None else x for x in ours])
    return ((mine - torch.tensor(theirs)).abs().max() / torch.tensor(theirs).abs().max()).item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--record", type=Path, help="add PyTorch's results to this expected.json")
    options = parser.parse_args()
    exports = sorted(options.folder.glob("*/results.json"))
    if not exports:
        parser.error(f"{options.folder} holds nothing that the gate exported")

    records, failed = {}, False
    for path in exports:
        name, exported = path.parent.name, json.loads(path.read_text())
        kind, ours = exported["kind"], exported["series"]
        theirs, allowed = observe(path.parent, kind, ours), tolerance(name, kind)
        for label, values in theirs.items():
            off = deviation(ours[label], values)
            failed |= not off <= allowed
            ends = f"ours {ours[label][0]} .. {ours[label][-1]}, PyTorch {values[0]:.7g} .. {values[-1]:.7g}"
            print(f"{name} {label}: off by {off:.1e}, {allowed:.0e} allowed ({ends})")
        rounded = {label: [float(f"{x:.7g}") for x in values] for label, values in theirs.items()}
        records[f"{kind}/{name}"] = {"tolerance": allowed, "series": rounded}

    if options.record:
        known = json.loads(options.record.read_text()) if options.record.exists() else {}
        lines = [f'  "{key}": {json.dumps(value)}' for key, value in sorted((known | records).items())]
        options.record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print("FAILED" if failed else "passed")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
