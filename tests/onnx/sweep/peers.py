#!/usr/bin/env python3
"""Times a peer on the sweep's full-sized networks, and prints a line of JSON for each.

ONNX Runtime runs on the CPU, on the folders that `export.py --full` made. torch.compile runs on the GPU,
on the networks of these names, in bf16 with the channels last and replayed as one CUDA graph.
"""

import argparse
import fcntl
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "benches/peers"))

from measure import microseconds


def time_onnxruntime(name: str) -> float:
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("TENSORWELD_THREADS", 0))
    session = onnxruntime.InferenceSession(Path(name) / "model.onnx", options)
    files = sorted(Path(name).glob("test_data_set_0/input_*.pb"))
    arrays = [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
    given = {own.name: array for own, array in zip(session.get_inputs(), arrays)}
    return microseconds(lambda: session.run(None, given), lambda _: None)


def time_compiled(name: str) -> float:
    import torch
    from networks import FULL_CALL, NETWORKS, TWINS

    def prepared(x: torch.Tensor) -> torch.Tensor:
        x = x.to("cuda", torch.bfloat16 if x.is_floating_point() else x.dtype)
        return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    with torch.device("cuda"):
        network = (NETWORKS | TWINS)[name](True)
    inputs = [prepared(spec.sample(FULL_CALL)) for spec in network.inputs.values()]
    forward = torch.compile(network.module.eval().to(torch.bfloat16, memory_format=torch.channels_last))
    for _ in range(3):
        forward(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        forward(*inputs)
    # Several may compile at once, and take turns here.
    with open(Path(tempfile.gettempdir()) / "tensorweld-sweep.lock", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        return microseconds(graph.replay, lambda _: torch.cuda.synchronize())


def main() -> None:
    peers = {"onnxruntime": time_onnxruntime, "compile": time_compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    for name in options.names:
        print(json.dumps({"name": Path(name).name, "peer": options.peer, "us": peers[options.peer](name)}))


if __name__ == "__main__":
    main()
