"""A segment as Python for people to read. It does what the replay does, bar undoing a failure."""

from __future__ import annotations

import builtins
import keyword
import linecache
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from magneto._bytecode.instructions import Marker
from magneto._trace import steps
from magneto._trace.graph import BY_VALUES, SUBGRAPH, Graph, Node, Scope
from magneto._trace.naming import describe, short_name
from magneto._trace.origins import is_library, short_path
from magneto._trace.segment import Leave, Segment
from magneto._trace.source import Writer, word_for
from magneto._trace.steps import Guard, Step, Weak
from magneto._trace.wording import one_line, spec_text, tensor_text

_RESERVED = {*keyword.kwlist, *vars(builtins), "frames", "result", "graph", "replay"}
_EXITS = {
    Leave.RETURN: "The result",
    Leave.RAISE: "The exception to raise",
    Leave.CALL: "A break: the open frames, and the call to make natively",
    Leave.HAND_BACK: "A break: the open frames, of which Python finishes the innermost",
}
_FREEING = re.compile(r";  (\w+ = )+None$")


def graph_text(segment: Segment) -> str:
    if segment.graph is None:
        return ""
    specs = {g.args[0]: g.args[1] for g in segment.checks if g.expression == steps.TENSOR_IS}
    return "\n".join(_function("graph", segment.graph, specs)) + "\n"


def _function(name: str, graph: Graph, specs: dict[Step, Any]) -> Iterator[str]:
    gm = graph.to_fx()
    nodes = dict(zip((n.name for n in gm.graph.nodes), graph.inputs + graph.nodes, strict=False))
    yield f"def {name}("
    for parameter, node in list(nodes.items())[: len(graph.inputs)]:
        spec = specs.get(node.target)
        kind = tensor_text(spec.shape, spec.dtype, spec.device) if spec else _kind(node)
        yield f'    {parameter}: "{kind}",' if kind else f"    {parameter},"
    yield "):"
    body = gm.code[gm.code.index("def forward(") :].splitlines()[1:]
    shown = None
    for line in filter(None, (_FREEING.sub("", line).strip() for line in body)):
        target, _, expression = line.partition(" = ")
        if (found := nodes.get(target)) is None:
            yield f"    {line}"
            continue
        if (place := _users_line(found.scope)) and place != shown:
            source = linecache.getline(*(shown := place)).strip()
            yield one_line(f"    # {short_path(place[0])}:{place[1]}: {source}")
        if found.kind == SUBGRAPH:
            yield from (f"    {each}" for each in _function(target, found.target, {}))
        elif kind := _kind(found):
            yield f'    {target}: "{kind}" = {expression}'
        else:
            yield f"    {line}"


def _users_line(scope: Scope | None) -> tuple[str, int] | None:
    while scope and scope.caller and is_library(scope.filename):
        scope = scope.caller
    return scope and (scope.filename, scope.line)


def _kind(node: Node) -> str:
    """Sizes that may vary are shown as they were recorded, after a tilde."""
    result = node.result
    if type(result) in (bool, int, float):
        return type(result).__name__
    if type(result) is not tuple or len(result) != 3:
        return ""
    if node.variance == BY_VALUES:
        return tensor_text([None] * len(result[0]), *result[1:])
    return tensor_text(*result).replace("[", "~[" if node.variance and result[0] else "[")


def replay_text(segment: Segment) -> tuple[str, dict[str, Any]]:
    """The source of `replay(frames, result)`, and its globals other than `graph`."""
    writer = _Readable(segment)
    writer.add("# Guards")
    writer.open("try:")
    writer.steps([step for step in segment.checks if step not in writer.inlined])
    if not segment.needed_checks:
        writer.add("pass")
    writer.depth -= 1
    writer.add("except Unreadable: return MISS")
    if segment.draws:
        writer.add("# Random draws, and inputs that have to be made")
        writer.steps(segment.draws)
    if segment.graph:
        writer.add("# The graph")
        call = f"graph({', '.join(map(writer.operand, segment.inputs))})"
        results = ", ".join(writer.name(output, "out") for output in segment.outputs)
        writer.add(f"[{results}] = {call}" if results else call)
    if effects := [step for step in segment.effects if step not in writer.inlined]:
        writer.add("# Effects")
        writer.steps(effects)
    writer.add(f"# {_EXITS[segment.leave]}")
    writer.add(f"return {writer.operand(segment.operand)}")
    return writer.finish()


def _nameless(segment: Segment) -> set[Step]:
    """The steps that are written out in the one place that uses them."""
    used = segment.used(segment.checks)
    later = [s for s in segment.draws + segment.effects if s.required or s in used]
    by_checks = Counter(a for s in segment.needed_checks for a in s.args if type(a) is Step)
    operands = [*(arg for step in later for arg in step.args), *segment.inputs, segment.operand]
    by_others = Counter(operand for operand in operands if type(operand) is Step)
    reads = (s for s in segment.checks if s.label is None or s.expression == steps.FRAME)
    tuples = (step for step in segment.effects if step.expression == steps.TUPLE)
    return {
        *(step for step in reads if by_checks[step] == 1 and not by_others[step]),
        *(step for step in tuples if by_others[step] == 1),
    }


class _Readable(Writer):
    _DEEPEST = 20  # Python's parser and this writer both recurse

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment.used(segment.checks))
        self.inlined: set[Step] = set()
        depths: Counter[Step] = Counter()
        nameless = _nameless(segment)
        for step in (step for step in segment.checks + segment.effects if step in nameless):
            depth = 1 + max((depths[arg] for arg in step.args if type(arg) is Step), default=0)
            if depth < self._DEEPEST:
                self.inlined.add(step)
                depths[step] = depth
        self._taken = Counter({*_RESERVED, *self._namespace})

    def _fresh(self, text: str) -> str:
        name = word = word_for(text)
        while self._taken[name]:
            self._taken[word] += 1
            name = f"{word}_{self._taken[word] - 1}"
        self._taken[name] += 1
        return name

    def name(self, step: Step, otherwise: str | None = None) -> str:
        is_path = step.expression not in (steps.CALL, steps.TUPLE, steps.LIST)
        words = re.findall(r"[0-9A-Za-z]+", step.label or (describe(step) if is_path else "value"))
        self._names[step] = name = self._fresh(otherwise or "_".join(words[-4:]))
        return name

    def operand(self, operand: Any) -> str:
        if type(operand) is Step and operand in self.inlined:
            text = self._expression(operand)
            return text if _is_tight(operand) else f"({text})"
        if type(operand) is Weak:
            return self.constant(target if (target := operand.ref()) is not None else operand)
        return repr(operand) if _is_literal(operand) else super().operand(operand)

    def constant(self, obj: Any) -> str:
        if id(obj) not in self._constants:
            name = _name_of_constant(obj)
            if vars(builtins).get(name) is not obj:
                name = self._fresh(name)
            self._constants[id(obj)], self._namespace[name] = name, obj
        return self._constants[id(obj)]

    def guard(self, guard: Guard) -> None:
        if guard.expression != steps.TENSOR_IS:
            return super().guard(guard)
        tensor, spec = guard.args
        name = self._constants.get(hash(spec), "")
        if self._namespace.get(name) != spec:
            name = self._constants[hash(spec)] = self._fresh("layout")
            self._namespace[name] = spec
        self.add(f"if not {name}.matches({self.operand(tensor)}): return MISS  # {spec_text(spec)}")


def _is_tight(step: Step) -> bool:
    """Whether its expression needs no brackets around it."""
    tight = steps.FRAME, steps.RESULT, steps.ITEM, steps.NAMESPACE, steps.GLOBALS, steps.ATTRIBUTE
    calls = steps.CALL, steps.LENGTH, steps.TYPE, steps.SIZE, steps.TUPLE, steps.LIST
    return step.expression in tight + calls


def _is_literal(obj: Any) -> bool:
    if type(obj) is float:
        return math.isfinite(obj) and math.copysign(1, obj) > 0
    return type(obj) is tuple and all(type(item) in (int, str, bool) for item in obj)


def _name_of_constant(obj: Any) -> str:
    if type(obj) is Weak:
        return obj.name
    if type(obj) is Marker:
        return repr(obj)
    if type(obj) is list and all(type(item) is str for item in obj):
        return "_".join(["names", *obj]) if obj else "no_names"
    return short_name(obj)
