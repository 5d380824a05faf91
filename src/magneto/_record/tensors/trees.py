"""Takes nests of containers apart and puts them together again, as torch's pytrees do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._record import nested, sequences
from magneto._record.polyfills import control_flow as polyfills
from magneto._record.values import NUMBER_TYPES, Constant, Value
from magneto._torch import higher_order

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Tree(NamedTuple):
    leaves: list[Value]
    form: Any  # None for a leaf, `tuple` or `list` for one of leaves, or else torch's own spec

    def rebuilt(self, r: Recorder, leaves: list[Value]) -> Value:
        if self.form is None:
            return leaves[0]
        if self.form is tuple:
            return sequences.new_tuple(leaves)
        if self.form is list:
            return sequences.new_list(leaves)
        unflatten = Constant(higher_order.tree_unflatten)
        return nested.call(r, unflatten, sequences.new_list(leaves), self.form)

    def is_like(self, r: Recorder, other: Tree) -> bool:
        if isinstance(self.form, Value) and isinstance(other.form, Value):
            return bool(r.pin(nested.call(r, Constant(polyfills.are_alike), self.form, other.form)))
        return self.form is other.form and len(self.leaves) == len(other.leaves)


def flatten(r: Recorder, value: Value) -> Tree:
    if _is_leaf(r, value):
        return Tree([value], None)
    if (kind := r.type_of(value)) in (tuple, list):
        items = list(sequences.values(r, value))
        if all(_is_leaf(r, item) for item in items):
            return Tree(items, kind)
    leaves, spec = sequences.values(r, nested.call(r, Constant(higher_order.tree_flatten), value))
    return Tree(list(sequences.values(r, leaves)), spec)


def _is_leaf(r: Recorder, value: Value) -> bool:
    kind = r.type_of(value)
    return issubclass(kind, torch.Tensor) or kind in NUMBER_TYPES
