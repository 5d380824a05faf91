"""Draws the rows of timeline.py."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from tables import Rows

STYLES = {
    "eager": {"label": "eager", "color": "#777777", "linestyle": ":"},
    "torch": {"label": "torch.compile", "color": "#d55e00", "linestyle": "--"},
    "magneto": {"label": "Magneto", "color": "#0072b2"},
}


def draw(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        ends, milliseconds = zip(*row["points"], strict=True)
        # Each level spans the time that its calls took.
        axes.stairs(milliseconds, (0, *ends), baseline=None, linewidth=1.8, **STYLES[row["jit"]])
    axes.set(xlabel="Seconds since compile()", ylabel="Milliseconds per call", yscale="log")
    axes.set_title(f"{rows[0]['model']} from a cold start")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "timeline"}):
        figure.savefig(path, metadata={"Date": None})
