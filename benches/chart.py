#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| ([\w-]+) \| ([\d,.]+) \| ([\d,.]+) \|", re.MULTILINE)
LEFT, UNIT, PITCH, TOP = 110, 130, 26, 44


def speedups() -> list[tuple[str, float]]:
    table = (DOCS / "performance.md").read_text().split("\n## ")[1]
    rows = [[cell.replace(",", "") for cell in row] for row in ROW.findall(table)]
    return [(name, float(peer) / float(ours)) for name, ours, peer in rows]


def main() -> None:
    rows = speedups()
    width = LEFT + round(UNIT * max(ratio for _, ratio in rows)) + 60
    bottom = TOP + PITCH * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Speed relative to the fastest peer, H100</text>',
    ]
    for number, (name, ratio) in enumerate(rows):
        top, length = TOP + PITCH * number, round(UNIT * ratio)
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="18" fill="#3b6ea5"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{ratio:.2f}&#215;</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3 3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">peer</text>',
        "</svg>",
    ]
    (DOCS / "performance.svg").write_text("\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
