#!/usr/bin/env python3
"""Times the peers, each in a process of its own, and prints a line of JSON for each.

A job is WORKLOAD:PEER. The peers are `eager` (PyTorch), `graph` (the same, replayed as one CUDA
graph), `compile` (torch.compile, as a graph on a GPU), `autotune` (the same with max-autotune) and
`jax`. `us` is the median over seven batches of the wall time of a step. The zoo's workloads start
from what `gate --export FOLDER` wrote, and have no `jax`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

PEERS = ["eager", "graph", "compile", "autotune", "jax"]

T = TypeVar("T")


def microseconds(step: Callable[[], T], wait: Callable[[T], object]) -> float:
    def per_step(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps - 1):
            step()
        wait(step())
        return (time.perf_counter() - start) * 1e6 / steps

    per_step(2)
    steps = max(2, int(150_000 / per_step(3)))
    return round(statistics.median(per_step(steps) for _ in range(7)), 1)


def time_torch(name: str, peer: str, exported: Path) -> dict[str, float]:
    import torch
    import torch_workloads
    import zoo_workloads

    gpu = torch.cuda.is_available()
    if gpu:
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        torch.cuda.set_stream(torch.cuda.Stream())
    device, modes = "cuda" if gpu else "cpu", {"compile": "default", "autotune": "max-autotune-no-cudagraphs"}

    def prepare(function: zoo_workloads.Function) -> zoo_workloads.Function:
        return torch.compile(function, mode=modes[peer]) if peer in modes else function

    if name in zoo_workloads.ZOO:
        step = zoo_workloads.stepper(exported / name, device, prepare)
    else:
        with torch.device(device):
            net, inputs = torch_workloads.network(name, gpu)
        step = torch_workloads.stepper(net, inputs, prepare(net))
    if not gpu:
        return {"us": microseconds(step, lambda _: None)}

    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step()
    peak_mib = torch.cuda.max_memory_allocated() >> 20
    if peer != "eager":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        step = graph.replay
    return {"us": microseconds(step, lambda _: torch.cuda.synchronize()), "peak_mib": peak_mib}


def time_jax(name: str) -> dict[str, float]:
    import jax_serving
    import jax_workloads

    if name in jax_serving.STEPPERS and jax_workloads.GPU:
        raise SystemExit(f"JAX has only the CPU's variant of {name}")
    step = jax_serving.STEPPERS[name]() if name in jax_serving.STEPPERS else jax_workloads.stepper(name)
    return {"us": microseconds(step, lambda result: result.block_until_ready())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="WORKLOAD:PEER")
    parser.add_argument(
        "--exported", type=Path, default=Path(), metavar="FOLDER", help="where the zoo was exported"
    )
    options = parser.parse_args()
    jobs, command = options.jobs, [sys.executable, __file__, "--exported", options.exported]
    if len(jobs) > 1:
        return max(abs(subprocess.call([*command, job])) for job in jobs)
    name, _, peer = jobs[0].partition(":")
    if peer not in PEERS:
        parser.error(f"{jobs[0]} does not end in one of {', '.join(PEERS)}")
    figures = time_jax(name) if peer == "jax" else time_torch(name, peer, options.exported)
    print(json.dumps({"workload": name, "peer": peer, **figures}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
