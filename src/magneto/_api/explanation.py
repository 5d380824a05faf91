"""What `explain` gives: one screen of text, the same as HTML, and the data behind both."""

from __future__ import annotations

import html
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from magneto._trace.origins import short_path
from magneto._trace.wording import one_line

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from magneto._journal import Record
    from magneto._runtime.traces import GraphBreak, Guard, Trace

_SCREEN = 40  # lines
_LISTED = 3  # of the recompiles, or of the breaks that have no room for more than a line
_LISTED_GRAPHS = 12


class Explanation:
    def __init__(self, function: str, made: list[tuple[Record, Trace]]) -> None:
        self.traces: list[Trace] = [trace for _, trace in made]
        self.graphs: list[GraphModule] = [t.graph for t in self.traces if t.graph is not None]
        self.graph_count = len(self.graphs)
        self.ops_per_graph: list[list[Any]] = [
            [node.target for node in graph.graph.nodes if node.op.startswith("call_")]
            for graph in self.graphs
        ]
        self.op_count = sum(map(len, self.ops_per_graph))
        self.break_reasons: list[GraphBreak] = each_break_once(self.traces)
        self.graph_break_count = len(self.break_reasons)
        self.out_guards: list[Guard] = [guard for trace in self.traces for guard in trace.guards]
        self.compile_times: dict[str, float] = {
            "record": sum(record.trace_seconds for record, _ in made),
            "backend": sum(record.backend_seconds for record, _ in made),
        }
        self._function = one_line(function)
        first_changes = (record.recompile.partition("; ")[0] for record, _ in made)
        self._recompiles = list(dict.fromkeys(filter(None, first_changes)))

    def _headline(self) -> str:
        counts = (
            _count(self.graph_count, "graph"),
            _count(self.graph_break_count, "graph break"),
            _count(self.op_count, "operation"),
            _count(len(self.out_guards), "guard"),
        )
        return f"{self._function}: {', '.join(counts)}"

    def _footer(self) -> list[str]:
        lines = [f"Recorded again: {each}" for each in self._recompiles[:_LISTED]]
        if not self.traces:
            lines.append("It ran uncompiled, as code does under a dispatch mode or another tracer.")
        if self.graph_count > 1:
            sizes = [str(len(ops)) for ops in self.ops_per_graph[:_LISTED_GRAPHS]]
            sizes += ["..."] * (self.graph_count > _LISTED_GRAPHS)
            lines.append(f"Operations per graph: {', '.join(sizes)}")
        return [*lines, f"Recording took {self.compile_times['record']:.2f} s."]

    def __str__(self) -> str:
        lines, footer = [self._headline()], ["", *self._footer()]
        blocks = [["", *_lines(*each)] for each in enumerate(self.break_reasons, 1)]
        room = _SCREEN - len(lines) - len(footer)
        if sum(map(len, blocks)) > room:
            room -= _LISTED + 2
        shown = 0
        while shown < len(blocks) and len(blocks[shown]) <= room:
            lines, room, shown = lines + blocks[shown], room - len(blocks[shown]), shown + 1
        if rest := self.break_reasons[shown:]:
            lines.append("")
            for number, each in enumerate(rest[:_LISTED], shown + 1):
                lines.append(one_line(f"{number}. {_heading(each)}: {each.reason}"))
            lines += [f"... and {len(rest) - _LISTED} more in break_reasons"] * (
                len(rest) > _LISTED
            )
        return "\n".join(lines + footer)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """Notebooks strip style sheets and have dark themes, so it uses plain elements alone."""
        breaks = "".join(f"<li>{_break_html(each)}</li>" for each in self.break_reasons)
        graphs = "".join(
            f"<details><summary>Graph {number}: {_count(len(ops), 'operation')}</summary>"
            f"<pre>{html.escape(trace.graph_source)}</pre></details>"
            for number, (trace, ops) in enumerate(
                zip(self._with_graphs(), self.ops_per_graph, strict=True), 1
            )
        )
        footer = "<br>".join(map(html.escape, self._footer()))
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self._headline())}</b>'
            f"</p><ol>{breaks}</ol>{graphs}<p>{footer}</p></div>"
        )

    def _with_graphs(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.graph is not None]


def each_break_once(traces: list[Trace]) -> list[GraphBreak]:
    """The most often hit come first. Programs count apart, and their traces share a count."""
    totals: dict[GraphBreak, dict[int, int]] = {}
    for trace in traces:
        if found := trace.graph_break:
            totals.setdefault(replace(found, hits=0), {})[id(trace._hits)] = found.hits
    merged = (replace(found, hits=sum(hits.values())) for found, hits in totals.items())
    return sorted(merged, key=lambda found: -found.hits)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _heading(found: GraphBreak) -> str:
    times = "once" if found.hits == 1 else f"{found.hits:,} times"
    return one_line(f"{short_path(found.filename)}:{found.line}, hit {times}")


def _lines(number: int, found: GraphBreak) -> list[str]:
    source = [f"       {line}" for line in found.underlined()]
    advice = f"   Cause: {one_line(found.reason)}.", f"   Remedy: {found.remedy}"
    return [f"{number}. {_heading(found)}", *source, *advice]


def _break_html(found: GraphBreak) -> str:
    start, end = found.columns
    text = found.source
    before, marked, after = map(html.escape, (text[:start], text[start:end], text[end:]))
    source = f"<pre>{before}<u><b>{marked}</b></u>{after}</pre>" if text else "<br>"
    return (
        f"{html.escape(_heading(found))}{source}"
        f"Cause: {html.escape(found.reason)}.<br>Remedy: {html.escape(found.remedy)}"
    )
