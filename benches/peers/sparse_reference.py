#!/usr/bin/env python3
"""Adds PyTorch's microseconds to the lines that `cargo bench --bench sparse` printed.

On a GPU each call is one replay of a CUDA graph, unless it waits for the device and so cannot be
captured. Scatters are timed there in PyTorch's deterministic mode too.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]


def operation(name: str, rows: int, length: int, slots: int, device: str) -> Work:
    shape = (rows, length) if rows > 1 else (length,)
    x, index = torch.rand(shape, device=device) - 0.5, torch.randint(slots, shape, device=device)
    steps = torch.linspace(-0.5, 0.5, length, device=device)
    operations: dict[str, Work] = {
        "cumsum": lambda: x.cumsum(-1),
        "logcumsumexp": lambda: x.logcumsumexp(-1),
        "topk": lambda: x.topk(5),
        "sort": lambda: x.sort(stable=True),
        "sort_integers": lambda: index.sort(stable=True),
        "searchsorted": lambda: torch.searchsorted(steps, x),
        "bincount": lambda: index.bincount(minlength=slots),
        "histogram": lambda: x.new_zeros(slots).scatter_add_(0, index, x),
        "scatter": lambda: x.scatter(-1, index, x),
        "scatter_add": lambda: x.scatter_add(-1, index, x),
        "scatter_max": lambda: x.scatter_reduce(-1, index, x, "amax", include_self=False),
        "scatter_mean": lambda: x.scatter_reduce(-1, index, x, "mean", include_self=False),
    }
    return operations[name]


def replayed(work: Work) -> Work:
    work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError:
        return work
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def microseconds(work: Work, device: str) -> float:
    """The least of batches of about 2 ms, which take about 100 ms in all but are at least five."""
    run = replayed(work) if device == "cuda" else work

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / count

    batch(3)
    once = batch(1)
    return min(batch(math.ceil(2e3 / once)) for _ in range(min(max(int(1e5 / once), 5), 50)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    print(f"{'':<32}{'ours':>10}{'PyTorch':>10}{'ratio':>7}")
    for line in options.lines.read_text().splitlines():
        name, *sizes, ours = line.split()
        rows, length, slots = map(int, sizes)
        work = operation(name, rows, length, slots, options.device)
        theirs = microseconds(work, options.device)
        label = f"{name} {rows} x {length}"
        row = f"{label:<32}{ours:>10}{theirs:>10.1f}{theirs / float(ours):>7.2f}"
        if options.device == "cuda" and name.startswith(("scatter", "histogram")):
            torch.use_deterministic_algorithms(True)
            row += f"  deterministic {microseconds(work, options.device):.1f}"
            torch.use_deterministic_algorithms(False)
        print(row, flush=True)


if __name__ == "__main__":
    main()
