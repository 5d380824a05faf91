"""Renders a segment as the Python function that replays it."""

from __future__ import annotations

import builtins
import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from magneto._torch import tensors
from magneto._trace import checks, shortcuts, steps
from magneto._trace.naming import is_module_member, short_name
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard, Name, Step, Weak

_PRINTABLE = frozenset({type(None), bool, int, str, bytes})
_serial = itertools.count(1)


class GraphFailed(Exception):
    """The graph raised. What it did has been undone, unless this has the error as its cause."""


class GuardFailed(Exception):
    """A guard was interrupted, or raised what it never should; the cause says which."""


def render(segment: Segment, *, fast: bool = False) -> tuple[str, dict[str, Any]]:
    """The source of `replay(frames, result)`, and its globals other than `graph`."""
    writer = _FastWriter() if fast else _Writer()
    inputs = [node.target for node in segment.graph.inputs] if segment.graph else []
    every_step = (*segment.checks, *segment.draws, *segment.undo, *segment.effects)
    writer.keep(every_step, roots=[*inputs, segment.operand])
    writer.add("def replay(frames, result):", 0)
    depth = 1
    if segment.has_overrides:
        writer.add(f"with {writer.constant(tensors.no_overrides)}():", 1)
        depth = 2
    writer.checks(segment.checks, depth)
    writer.steps(segment.draws, depth)
    if segment.graph:
        arguments = ", ".join(map(writer.operand, inputs))
        results = "".join(f"{writer.name(output)}, " for output in segment.outputs)
        call = f"{results}= graph({arguments})" if results else f"graph({arguments})"
        if segment.undo:
            writer.add("try:", depth)
            writer.add(call, depth + 1)
            writer.add("except GraphFailed:", depth)
            writer.steps(segment.undo, depth + 1)
            writer.add("raise", depth + 1)
        else:
            writer.add(call, depth)
    writer.steps(segment.effects, 1)
    writer.add(f"return {writer.operand(segment.operand)}", 1)
    return writer.finish()


def build_replay(segment: Segment, graph: Callable[..., Any] | None) -> Callable[[Any, Any], Any]:
    source, namespace = render(segment, fast=True)
    return _define(source, {**namespace, "graph": graph})


def build_comparison(segment: Segment) -> Callable[[Any, Any], list[tuple[Guard, Any]]]:
    """A function that lists the guards on numbers and tensors that fail, with what they found.

    It gives MISS if anything else differs too.
    """
    writer = _Writer(lenient=True)
    writer.keep(segment.checks, roots=[])
    writer.add("def replay(frames, result):", 0)
    writer.add("changed = []", 1)
    writer.add(f"with {writer.constant(tensors.no_overrides)}():", 1)
    writer.checks(segment.checks, 2)
    writer.add("return changed", 1)
    return _define(*writer.finish())


def _define(source: str, namespace: dict[str, Any]) -> Callable[[Any, Any], Any]:
    filename = f"<magneto trace {next(_serial)}>"
    exec(compile(source, filename, "exec"), namespace)
    function: Callable[[Any, Any], Any] = namespace.pop("replay")
    # Debuggers and tracebacks can show the source for as long as it can run.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(function, linecache.cache.pop, filename, None).atexit = False
    return function


class _Writer:
    def __init__(self, lenient: bool = False) -> None:
        self._lenient = lenient
        self._lines: list[str] = []
        self._names: dict[Step, str] = {}
        self._used: set[Step] = set()
        self._constants: dict[int, str] = {}
        self._weak: dict[int, str] = {}
        self._namespace: dict[str, Any] = {
            # A copy, since a program may patch builtins.
            "__builtins__": dict(_BUILTINS),
            "MISS": checks.MISS,
            "Unreadable": checks.Unreadable,
            "GraphFailed": GraphFailed,
            "GuardFailed": GuardFailed,
        }

    def keep(self, sequence: Iterable[Step], roots: list[Any]) -> None:
        """Finds the steps whose results are needed."""
        used = self._used
        used.update(root for root in roots if isinstance(root, Step))
        for step in reversed(tuple(sequence)):
            if step.required or step in used:
                used.update([arg for arg in step.args if isinstance(arg, Step)])

    def add(self, line: str, depth: int) -> None:
        self._lines.append("    " * depth + line)

    def finish(self) -> tuple[str, dict[str, Any]]:
        header, *body = self._lines
        loads = [f"    {name} = {name}_ref()" for name in self._weak.values()]
        if loads:
            names = " or ".join(f"{name} is None" for name in self._weak.values())
            loads.append(f"    if {names}: return MISS")
        return "\n".join([header, *loads, *body, ""]), self._namespace

    def checks(self, sequence: list[Step], depth: int) -> None:
        self.add("try:", depth)
        self.add("pass", depth + 1)
        self.steps(sequence, depth + 1)
        self.add("except Unreadable:", depth)
        self.add("return MISS", depth + 1)
        self.add("except BaseException as error:", depth)
        self.add("raise GuardFailed from error", depth + 1)

    def steps(self, sequence: list[Step], depth: int) -> None:
        indent, lines, used = "    " * depth, self._lines, self._used
        for step in sequence:
            if type(step) is Guard:
                failure = "return MISS"
                if self._lenient and step.expression in (steps.SAME_VALUE, steps.TENSOR_IS):
                    found = self.operand(step.args[0])
                    failure = f"changed.append(({self.constant(step)}, {found}))"
                    kind = self.constant(_expected_type(step))
                    lines.append(f"{indent}if type({found}) is not {kind}: return MISS")
                lines.append(f"{indent}if not ({self._expression(step)}): {failure}")
            elif step in used:
                expression = self._expression(step)
                lines.append(f"{indent}{self.name(step)} = {expression}")
            elif step.required:
                lines.append(indent + self._expression(step))

    def name(self, step: Step) -> str:
        self._names[step] = name = f"{_word(step.label or 'v')}_{len(self._names)}"
        return name

    def operand(self, operand: Any) -> str:
        kind = type(operand)
        if kind is Step:
            return self._names[operand]
        if kind is Name:
            return str(operand)
        if kind in _PRINTABLE and (kind is not int or 0 <= operand < 1 << 63):
            return repr(operand)
        if kind is Weak:
            if id(operand) not in self._weak:
                name = f"{_word(operand.name)}_w{len(self._weak)}"
                self._weak[id(operand)] = name
                self._namespace[f"{name}_ref"] = operand.ref
            return self._weak[id(operand)]
        return self.constant(operand)

    def constant(self, obj: Any) -> str:
        if id(obj) not in self._constants:
            self._constants[id(obj)] = name = f"{_word(short_name(obj))}_c{len(self._constants)}"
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


class _FastWriter(_Writer):
    """Says the same by way of shortcuts, which are harder to read."""

    def checks(self, sequence: list[Step], depth: int) -> None:
        self._instead: dict[Step, Step] = {}
        self._lookups: dict[int, tuple[shortcuts.ClassLookups, Step]] = {}
        weights = [step for step in sequence if _guards_a_weight(step)]
        batched = set(weights) if len(weights) > 2 else set()
        rewritten: list[Step] = []
        for step in sequence:
            if step not in batched:
                self._add_check(step, rewritten)
            elif step is weights[-1]:
                together = shortcuts.ManyTensors([guard.args[1] for guard in weights])
                operands = (together.match, *(guard.args[0] for guard in weights))
                rewritten.append(Guard(steps.CALL, operands, True))
        super().checks(rewritten, depth)

    def _add_check(self, step: Step, rewritten: list[Step]) -> None:
        args = step.args
        if step.expression is steps.CALL and args[0] is checks.inherited and len(args) == 3:
            if type(args[1]) is Weak and shortcuts.VERSIONS_WORK and (cls := args[1].ref()):
                self.operand(args[1])  # the replay holds the class while it reads its version
                if id(cls) not in self._lookups:
                    lookups = shortcuts.ClassLookups(args[1].ref)
                    rewritten.append(getters := Step(steps.CALL, (lookups.getters,)))
                    self._used.add(getters)
                    self._lookups[id(cls)] = lookups, getters
                lookups, getters = self._lookups[id(cls)]
                self._instead[step] = Step("{0}[{1}]()", (getters, len(lookups.names)))
                lookups.names.append(args[2])
        rewritten.append(step)

    def _expression(self, step: Step) -> str:
        return super()._expression(self._instead.get(step, step))


def _guards_a_weight(step: Step) -> bool:
    """No other check depends on these, so they can wait for the last of them."""
    if step.expression is not steps.TENSOR_IS or step.args[1].strides is None:
        return False
    return is_module_member(step.args[0]) and step.args[1].cls() in (Tensor, Parameter)


_BUILTINS = {name: vars(builtins)[name] for name in ("type", "len", "map", "str", "BaseException")}
_NOT_WORD = re.compile(r"[^0-9A-Za-z]+")


def _word(text: Any) -> str:
    word = _NOT_WORD.sub("_", str(text)).strip("_")[:40]
    return word if word[:1].isalpha() else f"v{word}"


def _expected_type(guard: Step) -> type:
    expected = guard.args[1]
    return expected.cls() if guard.expression == steps.TENSOR_IS else type(expected)  # type: ignore[no-any-return]
