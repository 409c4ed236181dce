"""Writes the files in this folder."""

import os
from collections import OrderedDict
from pathlib import Path

import torch

HERE = Path(__file__).parent


class Exits:
    def __reduce__(self) -> tuple[object, ...]:
        return os._exit, (1,)


def main() -> None:
    table, half = torch.arange(6.0).reshape(2, 3), torch.tensor([[0.5, -2.0]], dtype=torch.bfloat16)
    weights = OrderedDict(table=table, turned=table.t(), row=table[1:], half=torch.nn.Parameter(half))
    torch.save(weights, HERE / "archive.pt")
    torch.save(weights, HERE / "early.bin", _use_new_zipfile_serialization=False)
    training = {"model": weights, "optimizer": {0: {"mean": table}}, "rate": 0.1, "hook": Exits()}
    torch.save(training, HERE / "training.pt", pickle_protocol=4)
    torch.save(torch.nn.Linear(1, 1), HERE / "module.pt")
    torch.save({"table": torch.zeros(1).expand(1 << 20, 1 << 20)}, HERE / "expanded.pt")


if __name__ == "__main__":
    main()
