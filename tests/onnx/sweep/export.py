#!/usr/bin/env python3
"""Exports networks with both of PyTorch's exporters, and records ONNX Runtime's results.

Each folder that it makes is laid out as one of ONNX's node tests is. The `sweep` program runs them.
"""

import argparse
import shutil
import sys
from pathlib import Path

import huggingface_hub
import onnx
import onnxruntime
import torch
from networks import FULL_CALL, NETWORKS, TEXT, Input, Network

EXPORTERS = ["script", "dynamo"]
SMALL_CALLS = [{"B": 2, "T": 9}, {"B": 1, "T": 1}, {"B": 3, "T": 21}]
PUBLISHED = {"minilm": ("Xenova/all-MiniLM-L6-v2", TEXT | {"token_type_ids": Input(("B", "T"), "zeros")})}


def disturb(network: Network) -> None:
    """Makes every weight matter. Some start as zeros, and with fresh statistics a signal dies away."""
    for parameter in network.module.parameters():
        if parameter.dim() == 1 or not parameter.any():
            parameter.data += 0.2 * torch.randn_like(parameter)
    norms = [own for own in network.module.eval().modules() if isinstance(own, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            network.module(*(spec.sample({"B": 4}) for spec in network.inputs.values()))
    network.module.eval()


def export(network: Network, file: Path, dynamo: bool) -> None:
    samples = tuple(spec.sample(SMALL_CALLS[0]) for spec in network.inputs.values())
    axes = {
        name: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for name, spec in network.inputs.items()
    }
    shapes = tuple(axes.values())
    # A `forward` with `*inputs` has them as one argument.
    is_variadic = hasattr(network.module, "names")
    sizes = {"dynamic_shapes": (shapes,) if is_variadic else shapes} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        network.module, samples, file, input_names=list(axes), dynamo=dynamo, verbose=False, **sizes
    )


def record(folder: Path, inputs: dict[str, Input], calls: list[dict[str, int]]) -> None:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for number, sizes in enumerate(calls):
        given = {own.name: inputs[own.name].sample(sizes).numpy() for own in session.get_inputs()}
        results = session.run(None, given)
        call = folder / f"test_data_set_{number}"
        call.mkdir(exist_ok=True)
        for kind, arrays in [("input", list(given.values())), ("output", results)]:
            for place, array in enumerate(arrays):
                onnx.save_tensor(onnx.numpy_helper.from_array(array), call / f"{kind}_{place}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*PUBLISHED, *NETWORKS])
    parser.add_argument("--full", action="store_true", help="the published sizes, and one call")
    parser.add_argument("--batch", type=int, default=FULL_CALL["B"], help="of that call")
    parser.add_argument("--exporter", choices=EXPORTERS, help="only this one")
    options = parser.parse_args()
    calls = [FULL_CALL | {"B": options.batch}] if options.full else SMALL_CALLS
    for name in options.names:
        torch.manual_seed(0)
        if name in PUBLISHED:
            repository, inputs = PUBLISHED[name]
            folder = options.folder / name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(
                huggingface_hub.hf_hub_download(repository, "onnx/model.onnx"), folder / "model.onnx"
            )
            record(folder, inputs, calls)
            continue
        network = NETWORKS[name](options.full)
        disturb(network)
        for exporter in [options.exporter] if options.exporter else EXPORTERS:
            folder = options.folder / f"{name}_{exporter}"
            folder.mkdir(parents=True, exist_ok=True)
            try:
                export(network, folder / "model.onnx", exporter == "dynamo")
                record(folder, network.inputs, calls)
            except Exception as error:
                print(f"{folder.name} is left out: {str(error)[:300]}", file=sys.stderr)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
