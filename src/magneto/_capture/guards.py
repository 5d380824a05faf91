"""Refuses the inputs that a captured graph is not right for."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from magneto._capture.survey import FakeRun, Survey, tensors_of
from magneto._errors import ExportError
from magneto._export import dims
from magneto._export.checking import check_tensor, summary
from magneto._export.dims import Axis
from magneto._export.forms import Leaf, mismatch
from magneto._export.numbers import assume
from magneto._export.places import Line
from magneto._export.translation import Captured
from magneto._torch import capture_tracing as tracing
from magneto._torch.capture_tracing import Fakes, Layout

_REMEMBERED_SIZES = 256


class Guard(NamedTuple):
    """A condition on the arguments. If a line of code gave rise to it, that is named."""

    text: str
    filename: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return self.text + (f"  # {self.filename}:{self.line}" if self.filename else "")


class _Tensor(NamedTuple):
    layout: Layout
    shape: tuple[int | None, ...]  # None where it is dynamic
    unusual: torch.Tensor | None  # a fake of a sparse tensor or of a subclass


class Checks:
    """Tracing takes each dynamic size for at least 2, and notes what else it relies on.

    Other sizes are tried on fake tensors, once each: the recording's assumptions must hold, and
    the nodes in `relied_on` must give what tracing found.
    """

    def __init__(
        self,
        captured: Captured,
        rules: dims.Rules,
        leaves: Sequence[Leaf],
        survey: Survey,
        relied_on: Collection[fx.Node],
        is_aten: bool,
    ) -> None:
        self._captured, self._rules, self._is_aten = captured, rules, is_aten
        self._paths = [leaf._replace(value=None) for leaf in leaves]
        self._symbols, self._conditions = survey.symbols, survey.conditions
        self._floors = survey.floors
        self._names = {symbol: axis.name(leaves) for axis, symbol in self._symbols.items()}
        self._formulas = {
            node: tracing.formulas_in(survey.values[node])
            for node in relied_on
            if node not in survey.by_values and node.target is not assume
        }
        self._expected = [
            self._expect(index, leaf.value, survey.inputs[index])
            for index, leaf in enumerate(leaves)
        ]
        self._identities = {
            (a, b): leaves[a].value is leaves[b].value for a, b in captured.compared
        }
        conditions = [condition for condition, _ in self._conditions]
        self._meets_conditions = tracing.predicate_of(conditions, list(self._symbols.values()))
        self._try_once = functools.lru_cache(_REMEMBERED_SIZES)(self._try)
        self.may_copy_inputs = False

    def _expect(self, index: int, value: Any, fake: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape = (None if Axis(index, d) in self._rules else n for d, n in enumerate(value.shape))
        return _Tensor(Layout.of(value), tuple(shape), None if tracing.is_plain(value) else fake)

    def guards(self) -> list[Guard]:
        return list(dict.fromkeys(self._guards()))

    def _guards(self) -> Iterator[Guard]:
        for index, (leaf, expected) in enumerate(zip(self._paths, self._expected, strict=True)):
            if type(expected) is _Tensor:
                yield Guard(f"{leaf.path}.dtype == {expected.layout.dtype}")
                yield Guard(f"{leaf.path}.ndim == {len(expected.shape)}")
                for dim, size in enumerate(expected.shape):
                    if size is not None:
                        yield Guard(f"{leaf.path}.shape[{dim}] == {size}")
            elif expected is not None and Axis(index, None) not in self._rules:
                yield Guard(f"{leaf.path} == {expected!r}")
        for (a, b), is_same in self._identities.items():
            yield Guard(f"{self._paths[a].path} is {'not ' * (not is_same)}{self._paths[b].path}")
        for condition, line in self._conditions:
            yield Guard(tracing.text_of(condition, self._names), *(line or ()))
        for axis, least, line in self._floors.values():
            if line and least == dims.SMALLEST_TRACED:
                yield Guard(f"{axis.name(self._paths)} >= {least}", *line)

    def checked(self, leaves: Sequence[Leaf]) -> list[Any]:
        """The values for the graph."""
        self.check(leaves)
        if self._is_aten:
            return list(map(self._laid_out, leaves, self._expected))
        return [leaf.value for leaf in leaves]

    def check(self, leaves: Sequence[Leaf]) -> None:
        values = [leaf.value for leaf in leaves]
        for index, (leaf, expected) in enumerate(zip(leaves, self._expected, strict=True)):
            if type(expected) is _Tensor:
                _check_tensor(leaf, expected)
            elif Axis(index, None) in self._rules:
                if type(leaf.value) not in (int, torch.SymInt):
                    raise mismatch(leaf.path, "an int", summary(leaf.value))
            elif summary(leaf.value) != repr(expected):
                raise mismatch(leaf.path, f"{expected!r}, as in the capture", summary(leaf.value))
        for (a, b), is_same in self._identities.items():
            if (values[a] is values[b]) != is_same:
                options = f"the very tensor {leaves[a].path}", "another tensor"
                raise mismatch(leaves[b].path, options[not is_same], options[is_same])
        if problem := dims.violation(self._rules, leaves):
            raise mismatch(*problem)
        sizes = {axis: axis.size(values) for axis in self._symbols}
        small = (axis.dim is not None and n < dims.SMALLEST_TRACED for axis, n in sizes.items())
        if any(small) or not self._meets_conditions(*sizes.values()):
            self._try_once(tuple(map(int, sizes.values())))

    def _laid_out(self, leaf: Leaf, expected: Any) -> Any:
        """ATen operators have been chosen for the example's strides."""
        if type(expected) is not _Tensor or expected.unusual is not None:
            return leaf.value
        order, tensor = expected.layout.order, leaf.value
        is_usual = order == tuple(sorted(order))
        if (permuted := tensor if is_usual else tensor.permute(order)).is_contiguous():
            return tensor
        if not self.may_copy_inputs:
            wanted = "a contiguous tensor" if is_usual else f"the dimension order {order}"
            raise mismatch(leaf.path, wanted, f"the strides {tensor.stride()}")
        return permuted.contiguous().permute(list(map(order.index, range(len(order)))))

    def _try(self, sizes: tuple[int, ...]) -> None:
        known = dict(zip(self._symbols.values(), sizes, strict=True))
        broken = next((e for e in self._conditions if not tracing.value_of(e[0], known)), None)
        if broken and self._is_aten:
            raise self._refusal(known, *broken)
        try:
            with Fakes().running() as fakes:
                state = {name: fakes.like(t) for name, t in tensors_of(self._captured).items()}
                trial = _Trial(self._captured, {}, self._paths, state)
                trial.formulas, trial.known = self._formulas, known
                trial.prove([self._fake(fakes, at, known) for at in range(len(self._paths))])
        except ExportError:
            raise self._refusal(known, *(broken or (None, trial.line))) from None

    def _fake(self, fakes: Fakes, index: int, known: dict[Any, int]) -> Any:
        def number(dim: int | None, static: Any) -> Any:
            return known.get(self._symbols.get(Axis(index, dim)), static)

        if type(expected := self._expected[index]) is not _Tensor:
            return number(None, expected)
        if expected.unusual is not None:
            return fakes.like(expected.unusual)
        return fakes.tensor(expected.layout, [number(*each) for each in enumerate(expected.shape)])

    def _refusal(self, known: dict[Any, int], condition: Any, line: Line | None) -> ValueError:
        if condition is None:
            least = dims.SMALLEST_TRACED
            culprits = [symbol for symbol, size in known.items() if size < least]
            expected = f"at least {least}"
        else:
            culprits = [symbol for symbol in known if symbol in condition.free_symbols]
            expected = tracing.text_of(condition, self._names)
        paths = ", ".join(map(self._names.__getitem__, culprits))
        error = mismatch(paths, expected, ", ".join(str(known[each]) for each in culprits))
        return ValueError(f"{error} The graph relies on that here:\n{line}") if line else error


class _Trial(FakeRun):
    formulas: dict[fx.Node, list[Any]]
    known: dict[Any, int]
    line: Line | None = None

    def run_node(self, node: fx.Node) -> Any:
        self.line = node.meta.get("line") or self.line
        result = super().run_node(node)
        if node in self.formulas:
            expected = [tracing.value_of(each, self.known) for each in self.formulas[node]]
            if expected != tracing.formulas_in(result):
                raise ExportError("A size is not what tracing found.")
        return result


def _check_tensor(leaf: Leaf, expected: _Tensor) -> None:
    tensor, layout = leaf.value, expected.layout
    check_tensor(leaf, layout.dtype, len(expected.shape))
    if tensor.device != layout.device and layout.device.type != "meta":
        raise mismatch(f"{leaf.path}.device", str(layout.device), str(tensor.device))
    for dim, size in enumerate(expected.shape):
        if size is not None and tensor.shape[dim] != size:
            raise mismatch(f"{leaf.path}.shape[{dim}]", str(size), str(tensor.shape[dim]))
