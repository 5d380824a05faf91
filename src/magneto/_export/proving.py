"""Runs a captured graph on symbolic sizes. Each assumption is proved, checked or an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from magneto._errors import ExportError
from magneto._export import places
from magneto._export.dims import SMALLEST_TRACED, Axis, Demand, Root, Rules
from magneto._export.forms import Leaf
from magneto._export.numbers import assume, message_for
from magneto._export.places import Line
from magneto._export.running import Runner
from magneto._export.translation import Captured
from magneto._torch import export_floats, higher_order, small_sizes, tensors, transforms
from magneto._torch import export_symbols as symbols
from magneto._torch.compile_errors import headline

_BY_VALUES_REMEDY = (
    "Keep the decision in tensors, with torch.where or torch.cond, or state what always holds "
    "with torch._check."
)


class Floor(NamedTuple):
    """The least that a size may be. torch's own figure takes every dynamic size for at least 2."""

    axis: Axis
    least: int
    line: Line | None


class _Known(NamedTuple):
    """Of a root."""

    value: Any  # an int, or an expression of symbols
    low: int
    high: int | None


class _Assumed(NamedTuple):
    holds: Any
    was_proved: bool  # for sizes from 2 on
    sources: frozenset[Any]
    line: Line | None


class Prover(Runner):
    _checks_floats = True  # in the graph, where torch would drop such a condition

    def __init__(self, captured: Captured, rules: Rules, leaves: Sequence[Leaf]) -> None:
        super().__init__(captured.root, graph=captured.graph)
        self.floors: dict[Axis, Floor] = {}
        self._rules, self._leaves = rules, leaves
        self._sizes: dict[Axis, Any] = {}
        self._firsts: dict[Root, Axis] = {}
        self._known: dict[Root, _Known] = {}
        self._declared: dict[Root, _Known] = {}
        self._blamed: dict[Root, Line | None] = {}
        self._operations: list[tuple[small_sizes.Operation, Line | None]] = []
        self._progress: Any = None
        self._symbols: dict[fx.Node, frozenset[Any]] = {}  # that each number was worked out from
        self._assumed: list[_Assumed] = []

    def prove(self, values: Sequence[Any]) -> Any:
        """`values` are the arguments' leaves, with a symbol of its own for each dynamic size."""
        self._declare(values)
        self._dropped = export_floats.Dropped(self._sizes.values())
        with fx.traceback.preserve_node_meta():
            results = self.run(*values, enable_io_processing=False)
        self._find_floors()
        self._check_ranges()
        self._assert_floors()
        return results

    def constants(self) -> list[Axis]:
        """The dynamic sizes that have turned out to be none."""
        return [axis for axis, size in self._sizes.items() if type(symbols.expression(size)) is int]

    def _declare(self, values: Sequence[Any]) -> None:
        self._sizes = {axis: axis.size(values) for axis in self._rules}
        # A root's own size comes first, so that the others are written in terms of it.
        for axis, rule in sorted(self._rules.items(), key=lambda each: each[1][1:]):
            size, root = self._sizes[axis], rule.root
            first = self._firsts.setdefault(root, axis)
            if first != axis:
                symbols.require(size == rule.of(self._root_of(first)))
                continue
            if rule.scale != 1:
                symbols.require((size - rule.offset) % rule.scale == 0)
            symbols.require(size >= rule.of(root.low))
            if root.high is not None:
                symbols.require(size <= rule.of(root.high))
        self._known = {root: self._know(root) for root in self._firsts}
        self._declared = dict(self._known)

    def _root_of(self, axis: Axis) -> Any:
        rule, size = self._rules[axis], self._sizes[axis]
        shifted = size - rule.offset if rule.offset else size
        return shifted // rule.scale if rule.scale != 1 else shifted

    def _know(self, root: Root) -> _Known:
        rule = self._rules[axis := self._firsts[root]]
        low, high = symbols.bounds(size := self._sizes[axis])
        low, high = (
            -((rule.offset - low) // rule.scale),
            high and (high - rule.offset) // rule.scale,
        )
        return _Known(symbols.expression(size), low, high)

    def run_node(self, node: fx.Node) -> Any:
        line = node.meta.get("line")
        try:
            with self._set_current_node(node):
                result = (self._assume if node.target is assume else super().run_node)(node)
                if self._checks_floats and _measures_a_result(node):
                    self._check_dropped(line)
        except symbols.DependsOnValues as error:
            cause = f"the operation needs to know whether {error.cond}, which depends on values"
            raise places.refusal(cause, line, _BY_VALUES_REMEDY) from None
        except ExportError:
            raise
        except Exception as error:
            cause = f"torch cannot trace an operation ({type(error).__name__}: {headline(error)})"
            raise places.refusal(cause, line, "Rewrite it with other operations.") from error
        if isinstance(result, torch.SymInt | torch.SymFloat | int | float | torch.SymBool):
            earlier = (self._symbols.get(each, ()) for each in node.all_input_nodes)
            self._dropped.note(result)
            self._symbols[node] = symbols.symbols_of(result).union(*earlier)
        if node.op in ("call_function", "call_method") and not _has_side_effects(node.target):
            arguments = self.fetch_args_kwargs_from_env(node)
            if operation := small_sizes.Operation.of(node.target, *arguments, result):
                self._operations.append((operation, line))
        self._blame(line)
        return result

    def _assume(self, node: fx.Node) -> None:
        (holds, message), line = self.fetch_args_kwargs_from_env(node)[0], node.meta["line"]
        if symbols.depends_on_values(holds) and not symbols.is_proved(holds):
            if not node.meta["is_asserted"]:
                cause = "Python decides by a size that depends on tensor values"
                raise places.refusal(cause, line, _BY_VALUES_REMEDY)
            checker = export_floats if export_floats.has_floats(holds) else symbols
            checker.check_when_run(holds, message)
            return
        sources = self._symbols[node.all_input_nodes[0]]
        self._assumed.append(
            _Assumed(symbols.expression(holds), symbols.is_proved(holds), sources, line)
        )
        if holds is False:
            raise places.refusal(
                "torch infers other sizes than the call had", line, _BY_VALUES_REMEDY
            )
        if self._checks_floats and export_floats.has_floats(holds):
            export_floats.check_when_run(holds, message)
        else:
            symbols.require(holds)

    def _check_dropped(self, line: Line | None) -> None:
        """torch may not read the size of a result, but work it out from what it has assumed."""
        for holds in self._dropped.take():
            export_floats.check_when_run(holds, message_for(line))

    def _blame(self, line: Line | None) -> None:
        """Notes the last line that has narrowed each root."""
        progress = next(map(symbols.progress, self._sizes.values()), None)
        if progress != self._progress:
            self._progress = progress
            for root, before in self._known.items():
                if (now := self._know(root)) != before:
                    self._known[root], self._blamed[root] = now, line

    def _check_ranges(self) -> None:
        corrections = {root: fix for root in self._firsts if (fix := self._correction(root))}
        if not corrections:
            return
        lines = ["Cannot export: the code contradicts dynamic_shapes."]
        for root, (fact, _) in corrections.items():
            lines += [f"It needs {fact}.", *map(str, filter(None, [self._line_for(root)]))]
        lines.append("Change the code, or the spec:")
        lines += [f"    {spec}" for _, spec in corrections.values()]
        raise ExportError("\n".join(lines))

    def _line_for(self, root: Root) -> Line | None:
        floor = self.floors.get(self._firsts[root])
        return self._blamed.get(root) or (floor.line if floor else None)

    def _correction(self, root: Root) -> tuple[str, str] | None:
        """What the code needs of the root, and the line that would declare so."""
        now, declared, name = self._known[root], self._declared[root], root.name
        if root.demand is Demand.NONE:
            return None
        if type(now.value) is int:
            if root.demand is Demand.RANGE:
                return f"{name} to be {now.low}", f"{_identifier(name)} = {now.low}"
            return f"{name} to be {now.value}", f"None for {name}"
        if root.demand is not Demand.RANGE:
            return None
        others = {
            other.name: self._declared[other].value
            for other in self._firsts
            if other is not root and self._known[other].value == self._declared[other].value
        }
        if now.value != declared.value and (formula := symbols.in_terms_of(now.value, others)):
            return f"{name} to be {formula}", f"{_identifier(name)} = {formula}"
        if floor := self.floors.get(axis := self._firsts[root]):
            rule = self._rules[axis]
            now = now._replace(low=max(declared.low, -((rule.offset - floor.least) // rule.scale)))
        if (now.low, now.high) == (declared.low, declared.high):
            return None
        low = now.low if now.low > declared.low else root.low
        bounds = [f"min={low}"] * bool(low) + [f"max={now.high}"] * (now.high is not None)
        limits = [f"at least {now.low}"] * (now.low > declared.low)
        limits += [f"at most {now.high}"] * (now.high != declared.high)
        spec = f"{_identifier(name)} = Dim({name!r}, {', '.join(bounds)})"
        return f"{name} to be {' and '.join(limits)}", spec

    def _assert_floors(self) -> None:
        """On a tensor, since any later tracing would drop it as true of every size."""
        done = set()
        for axis, least, line in self.floors.values():
            size = self._sizes[axis]
            if least == SMALLEST_TRACED and symbols.expression(size) not in done:
                done.add(symbols.expression(size))
                message = f"{axis.name(self._leaves)} must be at least {least}.\n{line or ''}"
                holds = torch.scalar_tensor(size, dtype=torch.int64, device="cpu") >= least
                tensors.assert_true(holds, message)

    def _find_floors(self) -> None:
        operations = [operation for operation, _ in self._operations]
        for symbol, (holds, at) in small_sizes.floors(operations, [*self._sizes.values()]).items():
            self._assumed.append(
                _Assumed(holds, False, frozenset([symbol]), self._operations[at][1])
            )
        for axis, size in self._sizes.items():
            rule = self._rules[axis]
            if axis.dim is None or type(symbols.expression(size)) is int:
                continue
            own = symbols.symbols_of(size)
            assumed = [
                each
                for each in self._assumed
                if not own.isdisjoint(map(symbols.current(size), each.sources))
            ]
            least, culprit = symbols.least(size, [each[:2] for each in assumed])
            line = self._blamed.get(rule.root) if culprit is None else assumed[culprit].line
            declared = rule.of(rule.root.low)
            self.floors[axis] = (
                Floor(axis, least, line) if least > declared else Floor(axis, declared, None)
            )


def _measures_a_result(node: fx.Node) -> bool:
    return node.target in ("size", "stride") and node.all_input_nodes[0].op != "placeholder"


def _has_side_effects(target: Any) -> bool:
    """On the tracing, if it were run again."""
    return (
        higher_order.is_operator(target) or getattr(target, "__module__", "") == transforms.__name__
    )


def _identifier(name: str) -> str:
    return name if name.isidentifier() else "dim"
