"""The table of docs/performance.md and the README's chart, from the rows that scoreboard.py wrote with --out.

python benchmarks/report.py rows.jsonl docs/speed.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from matplotlib import pyplot

PEERS = {"torch": "PyTorch", "cupy": "CuPy", "jax": "JAX", "cutensor": "cuTENSOR", "cuquantum": "cuQuantum"}
Rows = list[dict[str, Any]]


def speedups(rows: Rows, peers: Any) -> list[float]:
    """Over the quickest of these peers, in the cases that any of them ran."""
    times = ([row["seconds"][peer] for peer in peers if peer in row["seconds"]] for row in rows)
    return [min(theirs) / row["seconds"]["tensorops"] for row, theirs in zip(rows, times) if theirs]


def print_table(suites: dict[str, Rows]) -> None:
    print("| suite | cases |", " | ".join(PEERS.values()), "| the best of them | its worst case | share of the floor |")
    print("|---" * (len(PEERS) + 5) + "|")
    for name, rows in suites.items():
        cells = [f"`{name}`", str(len(rows))]
        for ratios in (speedups(rows, [peer]) for peer in PEERS):
            cells.append(
                f"{geometric_mean(ratios):.2f}" + f" ({len(ratios)})" * (len(ratios) < len(rows)) if ratios else ""
            )
        best, floor = (
            speedups(rows, PEERS),
            geometric_mean(row["floor_seconds"] / row["seconds"]["tensorops"] for row in rows),
        )
        print("|", " | ".join([*cells, f"**{geometric_mean(best):.2f}**", f"{min(best):.2f}", f"{floor:.0%}"]), "|")


def draw(rows: Rows, file: str) -> None:
    series = {name: speedups(rows, [peer]) for peer, name in PEERS.items()} | {
        "the best of them": speedups(rows, PEERS)
    }
    series = {name: ratios for name, ratios in series.items() if ratios}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, ax = pyplot.subplots(figsize=(7.5, 3.4), layout="constrained")
    for y, ratios in enumerate(series.values()):
        ax.scatter(
            ratios, y + np.random.default_rng(0).uniform(-0.13, 0.13, len(ratios)), 12, "#0072B2", alpha=0.45, lw=0
        )
        ax.plot([geometric_mean(ratios)] * 2, [y - 0.25, y + 0.25], color="black")
        ax.annotate(f"{geometric_mean(ratios):.1f}x", (geometric_mean(ratios), y - 0.29), ha="center", weight="bold")
    ax.axvline(1, color="0.6", linewidth=1, zorder=0)
    ax.set(
        xscale="log",
        ylim=(len(series) - 0.6, -0.8),
        xlabel="their time over tensorops' time; the bar is the geometric mean",
    )
    ax.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    ax.set_yticks(range(len(series)), list(series))
    ax.set_title(f"{len(rows)} contractions from science and machine learning", loc="left")
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(which="minor", bottom=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    suites: dict[str, Rows] = defaultdict(list)
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        suites[row["suite"]].append(row)
    print_table(suites)
    draw(suites["apps"], sys.argv[2])
