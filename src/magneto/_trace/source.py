"""Renders a segment as the Python function that replays it."""

from __future__ import annotations

import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from magneto._torch import tensors
from magneto._trace import checks, steps
from magneto._trace.naming import short_name
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard, Name, Recall, Step, Weak, used_by

Replay = Callable[[Any, Any], Any]  # takes the frames, and what the top one is given

_PRINTABLE = frozenset({type(None), bool, int, str, bytes})
_serial = itertools.count(1)


class GraphFailed(Exception):
    """The graph raised. What it did has been undone, unless this has the error as its cause."""


class GuardFailed(Exception):
    """A guard was interrupted, or raised what it never should; the cause says which."""


def render(segment: Segment, instead: list[Step] | None = None) -> tuple[str, dict[str, Any]]:
    """The source of `replay(frames, result)`, and its globals other than `graph` and `learn`.

    `instead` stands in for the segment's checks. If a Recall among them fails, `learn` takes over.
    """
    sequence = segment.checks if instead is None else instead
    writer = Writer(segment.used(sequence))
    recalls = any(type(step) is Recall for step in sequence)
    if recalls:
        writer.open("while True:")
    outer = writer.depth
    writer.checks(sequence, segment.has_overrides)
    writer.steps(segment.draws)
    if segment.graph:
        _write_graph_call(writer, segment)
    writer.depth = outer
    writer.steps(segment.effects)
    writer.add(f"return {writer.operand(segment.operand)}")
    if recalls:
        writer.depth = 1
        writer.add("return learn(frames, result)")
    return writer.finish()


def _write_graph_call(writer: Writer, segment: Segment) -> None:
    writer.add(f"inputs = ({''.join(f'{writer.operand(each)}, ' for each in segment.inputs)})")
    results = "".join(f"{writer.name(output)}, " for output in segment.outputs) or "_ "
    if segment.undo:
        writer.open("try:")
    writer.add(f"try: {results}= graph.run(*inputs)")
    writer.add(f"except BaseException as error: {results}= graph.recover(error, inputs)")
    if segment.undo:
        writer.depth -= 1
        writer.open("except GraphFailed:")
        writer.steps(segment.undo)
        writer.add("raise")


def build_replay(segment: Segment, instead: list[Step] | None, **names: Any) -> Replay:
    source, namespace = render(segment, instead)
    return _define(source, namespace | names)


def build_test(segment: Segment) -> Replay:
    """Runs the checks alone, and gives MISS if they fail."""
    writer = Writer(used_by(segment.checks, roots=[]))
    writer.checks(segment.checks, segment.has_overrides)
    return _define(*writer.finish())


def _define(source: str, namespace: dict[str, Any]) -> Replay:
    filename = f"<magneto trace {next(_serial)}>"
    exec(compile(source, filename, "exec"), namespace)
    function: Replay = namespace.pop("replay")
    # Debuggers and tracebacks can show the source for as long as it can run.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(function, linecache.cache.pop, filename, None).atexit = False
    return function


class Writer:
    def __init__(self, used: set[Step]) -> None:
        self.depth = 1
        self._used = used
        self._lines: list[str] = []
        self._names: dict[Step, str] = {}
        self._constants: dict[int, str] = {}
        self._weak: dict[int, str] = {}
        self._namespace: dict[str, Any] = {
            "__builtins__": steps.BUILTINS,
            "MISS": checks.MISS,
            "Unreadable": checks.Unreadable,
            "GraphFailed": GraphFailed,
            "GuardFailed": GuardFailed,
        }

    def add(self, line: str) -> None:
        self._lines.append("    " * self.depth + line)

    def open(self, line: str) -> None:
        self.add(line)
        self.depth += 1

    def finish(self) -> tuple[str, dict[str, Any]]:
        loads = [
            f"    if ({name} := {name}_ref()) is None: return MISS" for name in self._weak.values()
        ]
        return "\n".join(["def replay(frames, result):", *loads, *self._lines, ""]), self._namespace

    def checks(self, sequence: list[Step], has_overrides: bool) -> None:
        if has_overrides:
            self.open(f"with {self.constant(tensors.no_overrides)}():")
        self.open("try:")
        self.add("pass")
        self.steps(sequence)
        self.depth -= 1
        self.add("except Unreadable: return MISS")
        self.add("except BaseException as error: raise GuardFailed from error")

    def steps(self, sequence: list[Step]) -> None:
        for step in sequence:
            if type(step) is Guard:
                self.guard(step)
            elif type(step) is Recall:
                self.add(f"if (known := {self._expression(step)}) is None: break")
                if step.gives:
                    self.add(f"{''.join(f'{self.name(each)}, ' for each in step.gives)}= known")
            elif step in self._used:
                expression = self._expression(step)
                self.add(f"{self.name(step)} = {expression}")
            elif step.required:
                self.add(self._expression(step))

    def guard(self, guard: Guard) -> None:
        self.add(f"if not ({self._expression(guard)}): return MISS")

    def name(self, step: Step) -> str:
        self._names[step] = name = f"{word_for(step.label or 'v')}_{len(self._names)}"
        return name

    def operand(self, operand: Any) -> str:
        kind = type(operand)
        if kind is Step:
            return self._names[operand]
        if kind is Name:
            return str(operand)
        if kind in _PRINTABLE and (kind is not int or 0 <= operand < 1 << 63):
            return repr(operand)
        if kind is Weak and (operand.ref() is Tensor or operand.ref() is Parameter):
            return self.constant(operand.ref())
        if kind is Weak:
            if id(operand) not in self._weak:
                name = f"{word_for(operand.name)}_w{len(self._weak)}"
                self._weak[id(operand)] = name
                self._namespace[f"{name}_ref"] = operand.ref
            return self._weak[id(operand)]
        return self.constant(operand)

    def constant(self, obj: Any) -> str:
        if id(obj) not in self._constants:
            self._constants[id(obj)] = name = f"{word_for(short_name(obj))}_c{len(self._constants)}"
            self._namespace[name] = obj
        return self._constants[id(obj)]

    def _expression(self, step: Step) -> str:
        expression = step.expression
        if expression == steps.SAME_VALUE:
            return self._same_value(*step.args)
        if expression == steps.TENSOR_IS:
            return f"{self.constant(step.args[1].matches)}({self.operand(step.args[0])})"
        parts = list(map(self.operand, step.args))
        if expression in (steps.IS, steps.IS_NOT) and type(step.args[1]) in (int, str, bytes):
            parts[1] = self.constant(step.args[1])  # a literal would be another object
        if expression == steps.CALL:
            if step.keywords:
                count = len(step.keywords)
                pairs = zip(step.keywords, parts[-count:], strict=True)
                parts[-count:] = ["**{" + ", ".join(f"{k!r}: {v}" for k, v in pairs) + "}"]
            return f"{parts[0]}({', '.join(parts[1:])})"
        if expression == steps.TUPLE:
            return f"({''.join(f'{part}, ' for part in parts)})"
        if expression == steps.LIST:
            return f"[{', '.join(parts)}]"
        return expression.format(*parts)

    def _same_value(self, step: Step, literal: Any) -> str:
        value, kind = self.operand(step), type(literal)
        if kind is bool:
            return f"{value} is {literal}"
        if kind in (int, str) or (kind is float and literal and not math.isnan(literal)):
            return f"type({value}) is {self.constant(kind)} and {value} == {self.operand(literal)}"
        return f"{self.constant(checks.same_value)}({value}, {self.operand(literal)})"


_NOT_WORD = re.compile(r"[^0-9A-Za-z]+")


def word_for(text: Any) -> str:
    word = _NOT_WORD.sub("_", str(text)).strip("_")[:40]
    return word if word[:1].isalpha() else f"v{word}"
