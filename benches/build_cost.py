#!/usr/bin/env python3
"""Measures what Tensorweld adds to the build of a new crate, and fails past a limit.

The crate has no profile settings and two cores. The first part builds its dependencies from clean;
with --keep, the others can be run later without that. NVRTC must be under CUDA_PATH.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

GPT2 = """
#[tensorweld::model(precision = bf16)]
pub mod net {
    use tensorweld::models::gpt::{Config, Gpt};
    use tensorweld::{optim::AdamW, prelude::*};

    #[init]
    fn init() -> (Gpt, AdamW) {
        let gpt = Gpt::new(Config {
            vocab: 50304, context: 1024, layers: LAYERS, heads: 12, width: 768, dropout: 0.0,
        });
        let optimizer = AdamW::new(gpt.params());
        (gpt, optimizer)
    }

    #[train]
    fn step(
        gpt: &Gpt, optimizer: &AdamW, ids: Tensor![i64; 8, 1024], next: Tensor![i64; 8, 1024],
    ) -> Tensor {
        let loss = gpt.loss(ids, next);
        optimizer.step(loss.backward().clip_norm(1.0), 3e-4);
        loss
    }
}
"""

RUNAWAY = """
#[tensorweld::model]
pub mod net {
    use tensorweld::prelude::*;
    fn deeper(x: Tensor) -> Tensor { deeper(x.sin()) }
    #[forward]
    fn run(mut x: Tensor![f32; 4]) -> Tensor { BODY x }
}
"""

RUNAWAYS = {
    "endless loop": "loop {}",
    "runaway recursion": "x = deeper(x);",
    "huge unroll": "for _ in 0..100_000_000 { x = x.softmax(0); }",
    "ever longer copies": "let (mut v, mut all) = (vec![0], vec![]); "
    "loop { all.push(v.clone()); v.push(1); }",
}


@dataclass
class Cost:
    seconds: float
    mebibytes: float


@dataclass
class Row:
    name: str
    cost: Cost
    most_seconds: float
    most_mebibytes: float = float("inf")


def measure(command: list[str], folder: Path, settings: dict[str, str], error: str = "") -> Cost:
    """The command's time, and the peak memory of its largest process."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, env=os.environ | settings, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        cost = Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)
        log.seek(0)
        printed = log.read()
    if (status != 0) != bool(error) or error not in printed:
        sys.exit(f"{' '.join(command)} ended unexpectedly:\n{printed}")
    return cost


class Crate:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digits = (ROOT / "examples/digits.rs").read_text()
        (folder / "src").mkdir(parents=True, exist_ok=True)
        (folder / "src/main.rs").write_text(self.digits)
        (folder / "Cargo.toml").write_text(
            '[package]\nname = "user"\nedition = "2024"\n[workspace]\n'
            f'[dependencies]\ntensorweld = {{ path = "{ROOT}" }}\n'
        )
        shutil.copy(ROOT / "Cargo.lock", folder)
        subprocess.run(["cargo", "fetch", "--quiet"], cwd=folder, check=True)

    def build(self) -> Cost:
        return measure(["cargo", "build", "--release", "--timings"], self.folder, {})

    def forget_models(self) -> None:
        shutil.rmtree(self.folder / "target/release/tensorweld.cache", ignore_errors=True)

    def expand(self, source: str, settings: dict[str, str], error: str = "") -> Cost:
        """Asked only for dependency information, rustc stops once macros are expanded."""
        command = ["cargo", "build", "--release", "-p", "tensorweld", "--message-format=json"]
        built = subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        library = json.loads(built.stdout.splitlines()[-2])["filenames"][0]
        (self.folder / "model.rs").write_text(source)
        command = ["rustc", "--edition=2024", "--crate-type=lib", "--emit=dep-info", "model.rs"]
        command += ["-L", "dependency=target/release/deps", "--extern", f"tensorweld={library}"]
        return measure(command, self.folder, {"CUDA_COMPUTE_CAP": "none"} | settings, error)


def clean(crate: Crate) -> Iterator[Row]:
    shutil.rmtree(crate.folder / "target", ignore_errors=True)
    yield Row("digits: clean release build", crate.build(), 90)


def edit(crate: Crate) -> Iterator[Row]:
    crate.forget_models()
    crate.build()
    (crate.folder / "src/main.rs").write_text(crate.digits.replace("128", "96"))
    yield Row("digits: rebuild with another width", crate.build(), 6)


def gpt2(crate: Crate) -> Iterator[Row]:
    source, hopper = GPT2.replace("LAYERS", "12"), {"CUDA_COMPUTE_CAP": "90"}
    crate.forget_models()
    yield Row("GPT-2: expansion with NVRTC for sm_90a", crate.expand(source, hopper), 60)
    yield Row("GPT-2: the same, unchanged", crate.expand(source, hopper), 2)
    editor = {"RUST_ANALYZER_INTERNALS_DO_NOT_USE": "1"}
    yield Row("GPT-2: under rust-analyzer", crate.expand(source, editor), 2)


def layers(crate: Crate) -> Iterator[Row]:
    crate.forget_models()
    usual = crate.expand(GPT2.replace("LAYERS", "12"), {})
    yield Row("GPT-2: expansion without NVRTC", usual, 15)
    deep = crate.expand(GPT2.replace("LAYERS", "120"), {})
    yield Row("GPT-2: the same, 120 layers", deep, 11 * usual.seconds, 11 * usual.mebibytes)


def runaways(crate: Crate) -> Iterator[Row]:
    for name, body in RUNAWAYS.items():
        cost = crate.expand(RUNAWAY.replace("BODY", body), {}, "while the model builds")
        yield Row(f"error: {name}", cost, 10, 2e9 / 2**20)


PARTS: dict[str, Callable[[Crate], Iterator[Row]]] = {
    part.__name__: part for part in (clean, edit, gpt2, layers, runaways)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the crate")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in ("CARGO_TARGET_DIR", "CUDA_COMPUTE_CAP"):
        os.environ.pop(name, None)

    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        crate = Crate((arguments.keep or Path(scratch)).resolve())
        for row in (row for part in arguments.parts or PARTS for row in PARTS[part](crate)):
            holds = row.cost.seconds < row.most_seconds and row.cost.mebibytes < row.most_mebibytes
            missed += not holds
            figures = f"{row.cost.seconds:6.1f} s {row.cost.mebibytes:6.0f} MiB"
            verdict = f"limit {row.most_seconds:.0f} s{'' if holds else ', MISSED'}"
            print(f"{row.name:42}{figures}  {verdict}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
