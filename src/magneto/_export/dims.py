"""Which sizes and ints of a call are dynamic: as declared, or as examples show."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from magneto._errors import ExportError
from magneto._export.calls import Call
from magneto._export.forms import Form, Kind, Leaf, join
from magneto._torch import export_dims, export_state, tensors
from magneto._torch.export_sizes import SMALLEST_TRACED
from magneto._torch.storages import span


class Demand(enum.Enum):
    NONE = enum.auto()  # the code may make it a constant
    VARIES = enum.auto()  # the code may narrow its range
    RANGE = enum.auto()  # the code must allow its whole range


@dataclass(eq=False)
class Root:
    """A number that the caller chooses."""

    name: str
    demand: Demand
    low: int = 0
    high: int | None = None


class Axis(NamedTuple):
    leaf: int
    dim: int | None  # None for an int

    def size(self, values: Sequence[Any]) -> Any:
        return values[self.leaf] if self.dim is None else values[self.leaf].shape[self.dim]

    def name(self, leaves: Sequence[Leaf]) -> str:
        return leaves[self.leaf].path + ("" if self.dim is None else f".shape[{self.dim}]")


class Rule(NamedTuple):
    root: Root
    scale: int = 1
    offset: int = 0

    def of(self, value: Any) -> Any:
        return value if (self.scale, self.offset) == (1, 0) else self.scale * value + self.offset


Rules = dict[Axis, Rule]


def declared(spec: Any, call: Call, leaves: Sequence[Leaf]) -> Rules:
    if isinstance(spec, torch.export.ShapesCollection):
        specs = [export_dims.spec_in(spec, leaf.value) for leaf in leaves]
    else:
        specs = list(_leaf_specs(_by_name(spec, call), call.form, ""))
    rules: Rules = {}
    roots: dict[str, Root] = {}
    for index, (leaf, each) in enumerate(zip(leaves, specs, strict=True)):
        for dim, given in _by_dim(leaf, each).items():
            axis = Axis(index, dim)
            size = axis.size([leaf.value for leaf in leaves])
            if rule := _rule(given, roots, axis.name(leaves), size):
                rules[axis] = rule
    for each in specs:
        if type(each) is _ForEveryTensor and each.untaken:
            raise ExportError(
                f"dynamic_shapes has {each!r} for {each.path}, in which no tensor has a dimension "
                f"{min(each.untaken)}. Give the dimensions that its tensors have."
            )
    _check_example(rules, leaves)
    return rules


def _by_name(spec: Any, call: Call) -> Any:
    """The arguments that `*args` takes may be given together."""
    rest, extra = call.rest
    if isinstance(spec, tuple | list):
        names, count = call.in_order, len(call.positional)
        grouped = [*names[: count - len(extra)], rest, *names[count:]]
        if extra and len(spec) == len(grouped):
            if len(extra) > 1 or _is_group_of_one(spec[count - 1], call.form.parts[extra[0]]):
                names = grouped
        spec = dict(zip(names, spec, strict=True)) if len(names) == len(spec) else spec
    if isinstance(spec, Mapping) and extra and isinstance(spec.get(rest), tuple | list):
        others = {name: each for name, each in spec.items() if name != rest}
        return others | dict(zip(extra, spec[rest], strict=False))
    return spec


def _is_group_of_one(spec: Any, form: Form) -> bool:
    """For a tensor, `(Dim,)` is its own entry."""
    if not isinstance(spec, tuple | list) or len(spec) != 1:
        return False
    return not issubclass(form.cls, torch.Tensor) or isinstance(spec[0], dict | list | tuple | None)


class _ForEveryTensor(dict[int, Any]):
    """Each tensor takes the dimensions that it has."""

    def __init__(self, spec: dict[int, Any], path: str) -> None:
        super().__init__(spec)
        self.path, self.untaken = path, set(spec)

    def taken_by(self, rank: int) -> dict[int, Any]:
        taken = {dim: each for dim, each in self.items() if -rank <= dim < rank}
        self.untaken.difference_update(taken)
        return taken


def _leaf_specs(spec: Any, form: Form, path: str) -> Iterator[Any]:
    if form.kind in (Kind.LEAF, Kind.OPAQUE):
        yield spec
    elif _is_for_every_tensor(spec, form):
        yield from _leaf_specs(_ForEveryTensor(spec, path or "the arguments"), form, path)
    elif spec is None or type(spec) is _ForEveryTensor:
        for part in form.parts.values():
            yield from _leaf_specs(spec if _has_tensors(part) else None, part, path)
    else:
        by_key = _by_key(spec, form, path or "the arguments")
        for key, part in form.parts.items():
            yield from _leaf_specs(by_key.get(key), part, join(path, form.kind, key))


def _has_tensors(form: Form) -> bool:
    return issubclass(form.cls, torch.Tensor) or any(map(_has_tensors, form.parts.values()))


def _is_for_every_tensor(spec: Any, form: Form) -> bool:
    if type(spec) is not dict or (
        form.kind is Kind.MAPPING and not spec.keys().isdisjoint(form.parts)
    ):
        return False
    return all(
        type(key) is int and not isinstance(each, dict | list | tuple) for key, each in spec.items()
    )


def _by_key(spec: Any, form: Form, path: str) -> Mapping[Any, Any]:
    if type(spec) is form.cls and form.kind is Kind.OBJECT:
        return {key: getattr(spec, key, None) for key in form.parts}
    if isinstance(spec, tuple | list) and len(spec) == len(form.parts):
        return dict(zip(form.parts, spec, strict=True))
    if isinstance(spec, Mapping) and form.parts.keys() >= spec.keys():
        return spec
    raise ExportError(
        f"dynamic_shapes has {spec!r} for {path}, whose parts are {list(form.parts)}. "
        "Give a dict with those keys, a sequence of that length, or one {dimension: Dim} for all."
    )


def _by_dim(leaf: Leaf, spec: Any) -> dict[int | None, Any]:
    if spec is None:
        return {}
    if type(leaf.value) is int and not isinstance(spec, dict | list | tuple):
        return {None: spec}
    if not isinstance(leaf.value, torch.Tensor):
        raise ExportError(
            f"dynamic_shapes has {spec!r} for {leaf.path}, which is {leaf.value!r}. "
            "Only a tensor's sizes and an int can be dynamic, so give None."
        )
    rank = leaf.value.ndim
    if type(spec) is _ForEveryTensor:
        spec = spec.taken_by(rank)
    by_dim = dict(enumerate(spec)) if isinstance(spec, list | tuple) and len(spec) == rank else spec
    if not isinstance(by_dim, dict) or not all(
        type(d) is int and -rank <= d < rank for d in by_dim
    ):
        raise ExportError(
            f"dynamic_shapes has {spec!r} for {leaf.path}, which has {rank} dimensions. "
            "Give a dict from dimensions to Dims, or a tuple with an entry for each."
        )
    return {dim % rank: each for dim, each in by_dim.items()}


def _rule(given: Any, roots: dict[str, Root], name: str, size: int) -> Rule | None:
    if given is None or given == Dim.STATIC or (type(given) is int and given == size):
        return None
    if hint := export_dims.hint_of(given):
        must_vary, low, high = hint
        if size < SMALLEST_TRACED and not must_vary:
            return None
        low = _least_for(size) if low is None else low
        return Rule(Root(name, Demand.VARIES if must_vary else Demand.NONE, low, high))
    if not isinstance(given, Dim):
        raise ExportError(
            f"dynamic_shapes has {given!r} for {name}, which is {size}. "
            "Give a torch.export.Dim, Dim.DYNAMIC, Dim.AUTO or None."
        )
    own_name, low, high, scale, offset = export_dims.parts_of(given)
    root = roots.setdefault(own_name, Root(own_name, Demand.RANGE, low, high))
    if (root.low, root.high) != (low, high):
        raise ExportError(f"Two Dims named {own_name!r} have different ranges. Rename one.")
    return Rule(root, scale, offset)


def _least_for(example: int) -> int:
    """An int is taken for a size, unless an example shows that it is none."""
    return 0 if example >= 0 else -sys.maxsize


def _check_example(rules: Rules, leaves: Sequence[Leaf]) -> None:
    if problem := violation(rules, leaves):
        path, expected, found = problem
        raise ExportError(
            f"The example does not fit dynamic_shapes: {path} should be {expected}, and is "
            f"{found}. Change the example or the Dim."
        )


def violation(rules: Rules, leaves: Sequence[Leaf]) -> tuple[str, str, str] | None:
    """A size that breaks a rule: its path, what was expected, and what it is."""
    values, seen = [leaf.value for leaf in leaves], dict[Root, tuple[Axis, int]]()
    for axis, rule in rules.items():
        size, root, name = axis.size(values), rule.root, axis.name(leaves)
        value, excess = (size - rule.offset) // rule.scale, (size - rule.offset) % rule.scale
        first, expected = seen.setdefault(root, (axis, value))
        if first != axis and (excess or value != expected):
            cause = f"as {first.name(leaves)} is {first.size(values)}"
            return name, f"{rule.of(expected)}, {cause}", str(size)
        if excess:
            return name, f"{rule.offset} more than a multiple of {rule.scale}", str(size)
        if value < root.low:
            return name, f"at least {rule.of(root.low)}", str(size)
        if root.high is not None and value > root.high:
            return name, f"at most {rule.of(root.high)}", str(size)
    return None


def inferred(examples: Sequence[Sequence[Leaf]]) -> Rules:
    """Sizes that are equal in every example are one. The code itself shows any other relation."""
    rules: Rules = {}
    roots: dict[tuple[int, ...], Root] = {}
    values = [[leaf.value for leaf in each] for each in examples]
    for index, leaves in enumerate(zip(*examples, strict=True)):
        _check_alike(leaves)
        first = leaves[0].value
        is_tensor = isinstance(first, torch.Tensor)
        for dim in range(first.ndim) if is_tensor else [None] * (type(first) is int):
            sizes = tuple(map((axis := Axis(index, dim)).size, values))
            if len(set(sizes)) > 1:
                root = Root(axis.name(examples[0]), Demand.VARIES, _least_for(min(sizes)))
                rules[axis] = Rule(roots.setdefault(sizes, root))
    return rules


def _check_alike(leaves: Sequence[Leaf]) -> None:
    def summary(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"a {value.dtype} tensor of rank {value.ndim} on {value.device}"
        return "an int" if type(value) is int else repr(value)

    if len(kinds := dict.fromkeys(summary(leaf.value) for leaf in leaves)) > 1:
        raise ExportError(
            f"The examples disagree on {leaves[0].path}: {' and '.join(kinds)}. Only sizes and "
            "ints can vary. Export one program for each, or pass the value as a tensor."
        )


def traceable(rules: Rules, values: Sequence[Any]) -> list[Any]:
    """Copies of the values, enlarged where a dynamic size is too small to be traced as one."""
    chosen: dict[Root, int] = {}
    for axis, rule in rules.items():
        given = (axis.size(values) - rule.offset) // rule.scale
        least = -((rule.offset - SMALLEST_TRACED) // rule.scale) if axis.dim is not None else given
        chosen[rule.root] = max(chosen.get(rule.root, given), least)
    copies = [_copy(each) if isinstance(each, torch.Tensor) else each for each in values]
    for axis, rule in rules.items():
        if (size := rule.of(chosen[rule.root])) == axis.size(values):
            continue
        if rule.root.high is not None and chosen[rule.root] > rule.root.high:
            raise ExportError(f"{rule.root.name} cannot be dynamic below 2. Give None for it.")
        tensor = copies[axis.leaf]
        copies[axis.leaf] = size if axis.dim is None else _repeated(tensor, axis.dim, size)
    return copies


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    made = tensor.detach().clone()
    if _has_strides(tensor) and made.stride() != tensor.stride():  # it has gaps or overlaps
        made = _laid_out_like(tensor, _memory_of(tensor).clone()).detach()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def with_history(copies: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Where a value has a gradient function, its copy gets one too. A program cannot keep those."""
    found = list(copies)
    for index, (made, value) in enumerate(zip(copies, values, strict=True)):
        if isinstance(value, torch.Tensor) and not value.is_leaf and _has_strides(made):
            with torch.enable_grad():
                found[index] = _laid_out_like(made, _memory_of(made).requires_grad_().clone())
    return found


def _has_strides(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensors.is_ordinary(tensor)
    return is_plain or export_state.is_fake(tensor)


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """From its first element to its last."""
    return tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))


def _laid_out_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride())


def _repeated(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    with torch.no_grad():
        if tensor.shape[dim]:
            made = torch.cat([tensor] * size, dim).narrow(dim, 0, size).clone()
        else:
            made = tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return made.contiguous().requires_grad_(tensor.requires_grad)
