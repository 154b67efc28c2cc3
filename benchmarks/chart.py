"""Draws attention's speed-ups."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import OURS


def _with_best_stock(row: Mapping[str, float]) -> dict[str, float]:
    stock = ("jax.nn", "heads first")
    others = {name: seconds for name, seconds in row.items() if name not in (*stock, "xla")}
    return {"stock JAX": min(row[name] for name in stock)} | others


def draw(times: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Draws a bar for each case and peer, from 1x, on a logarithmic axis."""
    times = {case: _with_best_stock(row) for case, row in times.items()}
    peers = list(dict.fromkeys(name for row in times.values() for name in row if name != OURS))
    figure = Figure(figsize=(9, 1.2 + 0.45 * len(times)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(peers)
    for i, peer in enumerate(peers):
        ratios = {y: row[peer] / row[OURS] for y, row in enumerate(times.values()) if peer in row}
        places = [y - 0.4 + (i + 0.5) * height for y in ratios]
        bars = axes.barh(places, [r - 1 for r in ratios.values()], height, left=1, label=peer)
        axes.bar_label(bars, [f"{r:.1f}x" for r in ratios.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"speed-up of {OURS}; left of 1x, the peer wins")
    axes.legend(title="against")
    # Text as text, and fixed ids, keep the file small and its changes readable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
