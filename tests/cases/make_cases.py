"""Turn a table of PyTorch expressions into numeric test cases.

    python make_cases.py DIR            read DIR/table.py and write the cases into DIR
    python make_cases.py DIR --check    test PyTorch itself against the files in DIR

`table.py` defines `CASES`, a list built with `case`. Each case becomes `NAME.safetensors`:

    in.<name>    an input, in its declared dtype
    out          the result: f32 if it is floating, else its own integer or bool dtype
    cot          a random cotangent: f32, exact in the result's dtype (floating results only)
    grad.<name>  the gradient of sum(out * cot) with respect to that input: f32

Answers are computed in float64 from the stored inputs. The exception is a case whose point
is an intermediate that overflows in f32: it stores PyTorch's f32 answer (`"reference": "f32"`).

`cases.json` is the index. An element passes if `|got - want| <= atol + rtol * |want|`; a NaN
matches only a NaN, an infinity only the same infinity, and integers and bools are exact.
PyTorch, run in the declared dtypes, passes every case with at least a fourfold margin
(`"margin"`; null if it makes no error at all).

An expression sees its inputs, `torch`, `F` (torch.nn.functional), `inf`, `train` and
`expert_blocks`, which needs transformers.
"""

from __future__ import annotations

import argparse
import json
import math
import runpy
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import expert_blocks
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

F32, BF16, I32, I64, BOOL = torch.float32, torch.bfloat16, torch.int32, torch.int64, torch.bool
DTYPE_NAMES = {F32: "f32", BF16: "bf16", I32: "i32", I64: "i64", BOOL: "bool"}

MARGIN = 4.0  # the tolerance is at least this many times PyTorch's own error
DRAWS = 8  # input draws behind each tolerance, so that one lucky rounding cannot set it
STEPS = 5  # length of an optimiser trajectory

Tensors = dict[str, Tensor]
Input = Callable[[np.random.Generator], Tensor]


class Tolerance(NamedTuple):
    rtol: float
    atol: float


# The least a tolerance may be. The f32 floor leaves room for another maths library.
F32_FLOOR = Tolerance(5e-6, 1e-6)
BF16_FLOOR = Tolerance(1.6e-2, 1e-4)
EXACT = Tolerance(0.0, 0.0)


# Input specifications


def normal(*shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype = F32) -> Input:
    return lambda rng: torch.tensor(rng.normal(mean, std, shape)).to(dtype)


def uniform(*shape: int, low: float, high: float, dtype: torch.dtype = F32) -> Input:
    return lambda rng: torch.tensor(rng.uniform(low, high, shape)).to(dtype)


def integers(*shape: int, low: int = 0, high: int, dtype: torch.dtype = I64) -> Input:
    """Whole numbers in [low, high)."""
    return lambda rng: torch.tensor(rng.integers(low, high, shape)).to(dtype)


def coin(*shape: int, p: float = 0.5) -> Input:
    """Bools, each true with probability p."""
    return lambda rng: torch.tensor(rng.random(shape) < p)


def values(data: object, dtype: torch.dtype = F32) -> Input:
    return lambda _: torch.tensor(data, dtype=dtype)


# Cases


@dataclass(frozen=True)
class Case:
    name: str
    guards: str
    expression: str
    inputs: Mapping[str, Input]
    grad: tuple[str, ...] | None
    reference: Literal["f64", "f32"]
    floor: Tolerance | None


def case(
    name: str,
    guards: str,
    expression: str,
    /,
    *,
    grad: str | None = None,
    reference: Literal["f64", "f32"] = "f64",
    floor: Tolerance | None = None,
    **inputs: Input,
) -> Case:
    """One row of a table.

    `guards` is the kind of fault the case would catch. `grad` names the inputs that get
    gradients, separated by spaces; left out, it means every floating input.
    """
    names = None if grad is None else tuple(grad.split())
    return Case(name, guards, expression, inputs, names, reference, floor)


def train(
    loss: Callable[..., Tensor],
    start: Sequence[Tensor],
    optimizer: Callable[..., torch.optim.Optimizer],
    *,
    lr: float | Sequence[float],
    clip: float | None = None,
    **options: object,
) -> Tensor:
    """Take STEPS optimiser steps; row i holds all parameters, flattened, after step i.

    `lr` is one rate or one rate per step. `clip` bounds the global L2 norm of the gradients.
    """
    rates = lr if isinstance(lr, Sequence) else [lr] * STEPS
    params = [p.detach().clone().requires_grad_() for p in start]
    stepper = optimizer(params, lr=rates[0], **options)
    rows = []
    for step in range(STEPS):
        stepper.param_groups[0]["lr"] = rates[step]
        stepper.zero_grad()
        loss(*params).backward()
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(params, clip)
        stepper.step()
        rows.append(torch.cat([p.detach().flatten() for p in params]))
    return torch.stack(rows)


# Evaluation


def seeded(*key: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def forward(expression: str, inputs: Tensors) -> Tensor:
    """Evaluate on copies, so that an op that updates its argument leaves `inputs` alone."""
    scope: dict[str, Any] = {"torch": torch, "F": F, "inf": math.inf, "train": train}
    scope["expert_blocks"] = expert_blocks
    out: Tensor = eval(expression, scope | {name: x.clone() for name, x in inputs.items()})
    return out


def evaluate(expression: str, inputs: Tensors, grad: Sequence[str], cot: Tensor | None) -> Tensors:
    """`out` and `grad.<name>`, in the precision that follows from `inputs`."""
    leaves = {name: x.detach().requires_grad_(name in grad) for name, x in inputs.items()}
    out = forward(expression, leaves)
    results = {"out": out.detach()}
    if grad and cot is not None:
        wrt = [leaves[name] for name in grad]
        grads = torch.autograd.grad(out, wrt, cot.to(out.dtype), materialize_grads=True)
        results |= {f"grad.{name}": g for name, g in zip(grad, grads)}
    return results


def floats_as(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


@dataclass(frozen=True)
class Sample:
    """One draw of a case: the answer to store (`want`) and PyTorch's own (`got`)."""

    inputs: Tensors
    cot: Tensor | None
    grad: tuple[str, ...]
    want: Tensors
    got: Tensors


def sample(row: Case, draw: int) -> Sample:
    inputs = {name: spec(seeded(row.name, name, draw)) for name, spec in row.inputs.items()}
    out = forward(row.expression, inputs)
    cot: Tensor | None = None
    grad: tuple[str, ...] = ()
    if out.is_floating_point():
        cot = normal(*out.shape, dtype=out.dtype)(seeded(row.name, "cot", draw)).float()
        floating = tuple(name for name, x in inputs.items() if x.is_floating_point())
        grad = floating if row.grad is None else row.grad
    got = want = evaluate(row.expression, inputs, grad, cot)
    if row.reference == "f64":
        want = evaluate(row.expression, floats_as(torch.float64, inputs), grad, cot)
    return Sample(inputs, cot, grad, floats_as(F32, want), got)


# Tolerances


def error_ratio(got: Tensors, want: Tensors, tolerance: Tolerance) -> float:
    """The worst error as a fraction of the tolerance: at most 1 is a pass."""
    worst = 0.0
    for key, expected in want.items():
        actual = got[key]
        if actual.shape != expected.shape:
            return math.inf
        differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
        if not differs.any():
            continue
        a, e = actual[differs].double(), expected[differs].double()
        if not (expected.is_floating_point() and a.isfinite().all() and e.isfinite().all()):
            return math.inf
        ratios = (a - e).abs() / (tolerance.atol + tolerance.rtol * e.abs())
        worst = max(worst, ratios.max().item())
    return worst


def ladder(floor: Tolerance) -> Iterator[Tolerance]:
    """The floor, then the same rtol with ever larger round values of atol."""
    yield floor
    if floor.atol > 0:
        rungs = (float(f"{m}e{e}") for e in range(-6, 0) for m in (1, 1.5, 2, 3, 5, 7))
        yield from (Tolerance(floor.rtol, atol) for atol in rungs if atol > floor.atol)


def fit_tolerance(row: Case, samples: Sequence[Sample]) -> Tolerance:
    out = samples[0].got["out"]
    if not out.is_floating_point():
        floor = EXACT
    elif row.floor is not None:
        floor = row.floor
    else:
        narrow = any(x.dtype == BF16 for x in (out, *samples[0].inputs.values()))
        floor = BF16_FLOOR if narrow else F32_FLOOR
    for tolerance in ladder(floor):
        if all(error_ratio(s.got, s.want, tolerance) * MARGIN <= 1 for s in samples):
            return tolerance
    raise ValueError(f"{row.name}: PyTorch disagrees with the reference answer")


# Files


def describe(x: Tensor) -> dict[str, Any]:
    return {"shape": list(x.shape), "dtype": DTYPE_NAMES[x.dtype]}


def write_case(row: Case, directory: Path) -> dict[str, Any]:
    """Write one case's tensors and return its index entry."""
    samples = [sample(row, draw) for draw in range(DRAWS)]
    tolerance = fit_tolerance(row, samples)
    kept = samples[0]
    tensors = {f"in.{name}": x for name, x in kept.inputs.items()} | kept.want
    if kept.cot is not None:
        tensors["cot"] = kept.cot
    dense = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    save_file(dense, directory / f"{row.name}.safetensors")
    ratio = error_ratio(kept.got, kept.want, tolerance)
    return {
        "name": row.name,
        "guards": row.guards,
        "expression": row.expression,
        "inputs": [{"name": name, **describe(x)} for name, x in kept.inputs.items()],
        "out": describe(kept.got["out"]),
        "grad": list(kept.grad),
        "reference": row.reference,
        "rtol": tolerance.rtol,
        "atol": tolerance.atol,
        "margin": round(1 / ratio, 1) if ratio else None,
    }


def write(directory: Path) -> None:
    rows: list[Case] = runpy.run_path(str(directory / "table.py"))["CASES"]
    if len({row.name for row in rows}) != len(rows):
        raise ValueError("two cases share a name")
    entries = ",\n".join(json.dumps(write_case(row, directory)) for row in rows)
    version = json.dumps(str(torch.__version__).partition("+")[0])
    (directory / "cases.json").write_text(f'{{"torch": {version}, "cases": [\n{entries}\n]}}\n')
    print(f"wrote {len(rows)} cases")


def check(directory: Path) -> None:
    """Run each case from its files alone, as a test suite would."""
    entries = json.loads((directory / "cases.json").read_text())["cases"]
    ratios = {}
    for entry in entries:
        stored = load_file(directory / f"{entry['name']}.safetensors")
        inputs = {spec["name"]: stored[f"in.{spec['name']}"] for spec in entry["inputs"]}
        got = evaluate(entry["expression"], inputs, entry["grad"], stored.get("cot"))
        want = {key: stored[key] for key in got}
        ratios[entry["name"]] = error_ratio(got, want, Tolerance(entry["rtol"], entry["atol"]))
    if failed := [name for name, ratio in ratios.items() if ratio > 1]:
        raise SystemExit(f"failed: {', '.join(failed)}")
    print(f"{len(ratios)} cases pass; the worst uses {max(ratios.values()):.0%} of its tolerance")


def main() -> None:
    parser = argparse.ArgumentParser(description="Make numeric test cases with PyTorch.")
    parser.add_argument("directory", type=Path, help="the directory that contains table.py")
    parser.add_argument("--check", action="store_true", help="verify the files; write nothing")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message=r"var\(\): degrees of freedom")
    torch.set_num_threads(1)  # keeps the order of summation, and so the files, reproducible
    (check if args.check else write)(args.directory)


if __name__ == "__main__":
    main()
