"""Turns the rows that the benchmarks print into the tables of docs/benchmarks.md."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

Row = dict[str, Any]
Rows = list[Row]


def _cell(value: Any) -> str:
    """Three significant digits."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def _table(header: str, lines: Iterable[Iterable[Any]]) -> str:
    names = header.split(" | ")
    every = [names, ["---"] * len(names), *lines]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in every)


def _pairs(rows: Rows, *keys: str) -> Iterator[tuple[Row, Row]]:
    """torch.compile's row and Magneto's, for each value of the keys."""
    groups: dict[Any, dict[str, Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), {})[row["jit"]] = row
    return ((group["torch"], group["magneto"]) for group in groups.values())


def _beside(theirs: Row, ours: Row, figure: str) -> tuple[float, float, float]:
    return theirs[figure], ours[figure], theirs[figure] / ours[figure]


def capture(rows: Rows) -> str:
    lines = [(pair[0]["model"], *_beside(*pair, "capture_s")) for pair in _pairs(rows, "model")]
    mean = statistics.geometric_mean(line[-1] for line in lines)
    header = "Model | `torch.compile` (s) | Magneto (s) | Times faster"
    return _table(header, [*lines, ("Geometric mean", "", "", mean)])


def overhead(rows: Rows) -> str:
    lines = [(pair[0]["model"], *_beside(*pair, "overhead_us")) for pair in _pairs(rows, "model")]
    return _table("Model | `torch.compile` (µs) | Magneto (µs) | Times lower", lines)


def inductor(rows: Rows) -> str:
    def versus(pair: tuple[Row, Row], figure: str) -> str:
        theirs, ours, ratio = map(_cell, _beside(*pair, figure))
        return f"{theirs} / {ours} = **{ratio}**"

    lines = [
        (
            *(pair[0]["model"], pair[0]["start"]),
            *(versus(pair, figure) for figure in ("first_s", "ready_s", "call_ms")),
            *(pair[1][figure] for figure in ("early_s", "early_ms", "eager_ms", "recordings")),
        )
        for pair in _pairs(rows, "model", "start")
    ]
    return _table(
        "Model | Start | First result (s) | Final speed after (s) | Per call (ms) | "
        "Sixth call ends (s) | and takes (ms) | Eager (ms) | Recordings",
        lines,
    )


def _columns(header: str, fields: str, rows: Rows) -> str:
    return _table(header, ([row[field] for field in fields.split()] for row in rows))


def steady(rows: Rows) -> str:
    return _columns(
        "Model | Eager (ms) | Magneto (ms) | Ratio", "model eager_ms call_ms ratio", rows
    )


def large(rows: Rows) -> str:
    return _columns(
        "Model | Way | Per call (ms) | Peak allocated (MB) | Peak reserved (MB) | "
        "Peak allocated before final speed (MB)",
        "model way call_ms peak_mb reserved_mb first_peak_mb",
        rows,
    )


def training(rows: Rows) -> str:
    ours = next(row["call_ms"] for row in rows if row["way"] == "magneto")
    return _columns(
        "Way | Per step (ms) | Times Magneto's | Peak allocated (MB) | Peak reserved (MB) | "
        "Peak allocated before final speed (MB) | Final speed after (s)",
        "way call_ms ratio peak_mb reserved_mb first_peak_mb ready_s",
        [row | {"ratio": row["call_ms"] / ours} for row in rows],
    )


def fine_tuning(rows: Rows) -> str:
    return _columns(
        "Backend | Eager's loss | Largest error of a loss | Error of the weights | "
        "Graphs after the first step | Steps that replayed",
        "backend losses loss_error weight_error graphs graph_runs",
        rows,
    )


def endurance(rows: Rows) -> str:
    [row] = rows
    names = {
        "mb": "Resident (MB)",
        "blocks": "Python's blocks",
        "gpu_mb": "Reserved on the GPU (MB)",
    }
    lines = [
        (title, f"{row[f'{name}_before']:,.0f}", f"{row[f'{name}_after']:,.0f}")
        for name, title in names.items()
        if row[f"{name}_after"]
    ]
    return _table(f"Memory | Before | After {row['calls']:,} calls", lines)


def generation(rows: Rows) -> str:
    header = "Way | Tokens per second | First request (s) | Eager's tokens"
    return _columns(header, "way tokens_per_s first_s same_tokens", rows)


def regions(rows: Rows) -> str:
    header = "Compiler | Form | Final speed after (s) | CPU time (s) | Per call (ms)"
    return _columns(header, "jit form wall_s cpu_s call_ms", rows)


def serving(rows: Rows) -> str:
    lines = [
        (
            theirs["run"] + ", `dynamic=True`" * bool(theirs["dynamic"]),
            *(theirs["graphs"], ours["graphs"], ours["last_graph_at"]),
            *_beside(theirs, ours, "capture_s"),
        )
        for theirs, ours in _pairs(rows, "run", "dynamic")
    ]
    return _table(
        "Run | Graphs, `torch.compile` | Magneto | Its last is in request | "
        "Capture, `torch.compile` (s) | Magneto (s) | Times faster",
        lines,
    )


def memory(rows: Rows) -> str:
    fields = "model eager_peak_mb recording_peak_mb peak_ratio"
    return _columns("Model | Eager (MB) | Recording (MB) | Ratio", fields, rows)


def scaling(rows: Rows) -> str:
    layers = _columns(
        "Layers | Recording (s) | Per layer (ms) | Memory (MB) | Per layer (MB)",
        "layers recording_s recording_ms_per_layer rise_mb rise_mb_per_layer",
        [row for row in rows if "layers" in row],
    )
    loop = _columns(
        "Steps of the loop | Eager (s) | Extra in the first call (s) | Later calls, against eager",
        "loop eager_s first_extra_s later_ratio",
        [row for row in rows if "loop" in row],
    )
    return f"{layers}\n\n{loop}"
