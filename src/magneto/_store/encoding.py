"""Turns a segment into bytes, or finds that another process could not safely use it."""

from __future__ import annotations

import dataclasses
import enum
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import Routine
from magneto._interp.frames import Position
from magneto._interp.standins import Place, is_hidden
from magneto._store import layout
from magneto._store.environment import gpu_key
from magneto._store.fingerprints import Unsavable, is_alias, module_name
from magneto._store.references import References
from magneto._torch.tensors import TensorSpec
from magneto._trace import steps
from magneto._trace.checks import differs, mro_of, namespace_of
from magneto._trace.graph import Node, Scope
from magneto._trace.premises import Premises
from magneto._trace.segment import Break, Segment
from magneto._trace.steps import Guard, Name, Step, Weak, used_by

_PROTOCOL = 5
_LITERALS = frozenset({type(None), bool, int, float, complex, str, bytes})
_VALUES = _LITERALS | {tuple, list, slice, range, frozenset, type(...), type(NotImplemented)}
_VALUES |= {torch.Size, torch.device, torch.finfo, torch.iinfo, weakref.ref, Node, Name}
_VALUES |= {types.MethodWrapperType}
_NUMPY_VALUES = ("generic", "dtype", "ndarray", "finfo", "iinfo")
_BY_IDENTITY = (steps.IS, steps.IS_NOT, steps.NAMESPACE)  # a copy of an operand will not do
_STORED_APART = ("checks", "premises")


class _Pointer(NamedTuple):
    tag: int
    target: Any


def encode(segment: Segment, site: Sequence[Position], extras: Any) -> bytes:
    """`extras` is plain data that comes back with the segment. Raises Unsavable."""
    data = pickle.dumps(_Encoder(segment, site).encode(extras), _PROTOCOL)
    if b"<code object " in data:
        raise Unsavable("it holds the address of some code as text")
    return data


class _Encoder:
    def __init__(self, segment: Segment, site: Sequence[Position]) -> None:
        self.segment = segment
        self.references = References()
        self.checks = {step: index for index, step in enumerate(_stored_checks(segment))}
        self.devices: set[torch.device] = set()
        self.files: dict[str, _Pointer] = {}  # names are taken from the new process's code
        self._uses: list[tuple[int, bool]] = []
        self._site = [position.routine.code for position in site]
        self._pool: list[tuple[int, Any]] = []
        self._slots: dict[Any, int] = {}
        codes = list(self._site)
        for step in self.checks:
            if step.expression == steps.IS and type(step.args[1]) is types.CodeType:
                codes.append(step.args[1])
            elif step.expression == steps.EQUALS and type(step.args[1]) is Position:
                codes.append(step.args[1].routine.code)
        for code in {id(code): code for code in codes}.values():
            self.references.note_code(code)
            self.files.setdefault(code.co_filename, _Pointer(layout.FILE, code))

    def encode(self, extras: Any) -> layout.Stored:
        segment, codes, premises = self.segment, self.references.codes, self.segment.premises
        if premises.assumed_results:
            raise Unsavable("it holds a result that is assumed constant, in this process")
        hash_of_witness = _hash_of_witness(premises)
        site = [self.refer(code, is_found=True) for code in self._site]
        checks = self._encode_checks()
        names = (each.name for each in dataclasses.fields(segment))
        fields = {name: getattr(segment, name) for name in names if name not in _STORED_APART}
        chosen = [(at, self._marked(options)) for at, options in segment.traits.specialize_on]
        fields["traits"] = segment.traits._replace(specialize_on=())
        # In the order of their making, so that pickling never recurses far.
        graph = segment.graph
        ordered = segment.draws, segment.undo, graph and graph.nodes, segment.effects
        rest = self._pickled((ordered, fields, chosen, extras))
        filenames = {}
        if any("co_filename" in code.co_names or "co_filename" in code.co_consts for code in codes):
            filenames = {self.refer(c): c.co_filename for c in codes if not is_hidden(c)}
        self.references.check_order(self._uses)
        gpus = gpu_key(self.devices) if torch.cuda.is_initialized() else {}
        marks = {self.checks[s]: layout.without_predicates(m) for s, m in premises.marks.items()}
        parts = self.references.table, site, self._pool, *checks, rest
        return layout.Stored(*parts, gpus, filenames, hash_of_witness, marks, segment.has_overrides)

    def refer(self, obj: Any, is_found: bool = False) -> int:
        index = self.references.index(obj)
        self._uses.append((index, is_found))
        return index

    def _marked(self, options: tuple[Any, ...]) -> tuple[int, int]:
        """The check that reads the tensor whose mark has these options, and the dimension."""
        return next(
            (self.checks[step], dim)
            for step, marks in self.segment.premises.marks.items()
            for dim, mark in marks.items()
            if mark.specialize_on is options
        )

    def _encode_checks(self) -> tuple[layout.Checks, list[int]]:
        checks = [self._by_value(s) if s.expression == steps.IS_NOT else s for s in self.checks]
        # The slots of operands, by id: of steps alone, then with those met in each kind of use.
        of_steps = {id(step): index for step, index in self.checks.items()}
        as_values, as_themselves = of_steps.copy(), of_steps.copy()
        by_expression = {steps.IS: as_themselves, steps.IS_NOT: as_themselves}
        by_expression |= {steps.NAMESPACE: of_steps, steps.TRUE: of_steps}
        operands = []
        for step in checks:
            args = step.args
            known = by_expression.get(step.expression, as_values)
            if args and args[0] is id:
                known = of_steps
            for arg in args:
                if (slot := known.get(id(arg))) is None:
                    slot = self._slot(step, arg)
                    if known is not of_steps:
                        known[id(arg)] = slot
                operands.append(slot)
        columns = layout.Checks(
            [type(step) is Guard for step in checks],
            [step.expression for step in checks],
            [len(step.args) for step in checks],
            [step.required for step in checks],
            [step.keywords for step in checks],
            [step.label for step in checks],
        )
        return columns, operands

    def _by_value(self, guard: Step) -> Step:
        """A stricter guard, if no other process could find the very object that it rules out."""
        literal = guard.args[1]
        if type(literal) not in (str, int, bytes):
            return guard
        if _is_unique(literal) or self.references.is_constant_of_code(literal):
            return guard
        return Guard(steps.CALL, (differs, *guard.args), True)

    def _slot(self, step: Step, operand: Any) -> int:
        kind, expression = type(operand), step.expression
        is_itself = expression in _BY_IDENTITY
        is_itself &= not (expression == steps.NAMESPACE and _is_numpy_limits(operand))
        is_itself |= expression == steps.TRUE and kind is list  # the recorder has adopted it
        is_itself |= expression == steps.CALL and step.args[0] is id
        is_found = expression in layout.FINDING and operand is step.args[1]
        entry: tuple[int, Any]
        if is_itself and kind is not Weak and is_value(operand) and not _is_unique(operand):
            return self._pooled((layout.REFERENCE, self.refer(operand, is_found)))
        if slot := self._slots.get(id(operand)):
            return slot
        if kind is Weak:
            entry = layout.WEAK_REFERENCE, self.refer(_alive(operand.ref), is_found)
        elif kind is Position and expression == steps.EQUALS:  # of a suspended generator
            entry = layout.POSITION, (self.refer(operand.routine.code, True), *operand[1:])
        elif kind is Name:
            entry = layout.NAME, str(operand)
        elif kind in _LITERALS or (kind is list and {*map(type, operand)} <= {str}):
            entry = layout.LITERAL, operand
        elif not is_value(operand):
            entry = layout.REFERENCE, self.refer(operand, is_found)
        elif kind is TensorSpec and operand in self._slots:
            return self._slots[operand]
        else:
            entry = layout.PICKLED, self._pickled(operand)
        slot = self._slots[id(operand)] = self._pooled(entry)
        if kind is TensorSpec:
            self._slots[operand] = slot
        return slot

    def _pooled(self, entry: tuple[int, Any]) -> int:
        is_shared = entry[0] != layout.LITERAL  # 1, 1.0 and True are equal
        if not (slot := self._slots.get(entry) if is_shared else None):
            self._pool.append(entry)
            slot = -len(self._pool)
            if is_shared:
                self._slots[entry] = slot
        return slot

    def _pickled(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        _Pickler(buffer, self).dump(value)
        return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Copies values, and points to everything else."""

    def __init__(self, buffer: io.BytesIO, encoder: _Encoder) -> None:
        super().__init__(buffer, _PROTOCOL)
        self._encoder = encoder
        self._modules: dict[int, tuple[Step, _Pointer]] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind, encoder = type(obj), self._encoder
        if kind is Node or kind is torch.Size or obj is layout.pointer:
            return NotImplemented
        if kind is Step or kind is Guard:
            if (index := encoder.checks.get(obj)) is not None:
                return layout.pointer, (layout.CHECK, index)
            args = tuple(map(self._operand, obj.args))
            fields = obj.expression, args, obj.required, obj.keywords, obj.label
            return layout.new_step, (kind is Guard, *fields)
        if kind is Scope:
            caller, filename, function, line, module, *more = obj
            file = encoder.files.get(filename, filename)
            return kind, (caller, file, function, line, module and self._module(module), *more)
        if kind is Place or kind is Break:
            return kind, tuple(obj._replace(filename=encoder.files.get(obj.filename, obj.filename)))
        if kind is _Pointer:
            is_check = obj.tag == layout.CLASS_OF_CHECK
            return layout.pointer, (obj.tag, obj.target if is_check else encoder.refer(obj.target))
        if kind is Weak:
            return layout.pointer, (layout.WEAK_REFERENCE, encoder.refer(_alive(obj.ref)))
        if kind is Routine:
            return decode, (obj.code,)
        if kind is weakref.ref:
            return weakref.ref, (_alive(obj),)
        if kind in (torch.finfo, torch.iinfo):
            return kind, (getattr(torch, obj.dtype),)
        if _is_numpy_limits(obj):
            return kind, (obj.dtype,)
        if kind is torch.device:
            encoder.devices.add(obj)
        if is_value(obj):
            return NotImplemented
        return layout.pointer, (layout.REFERENCE, encoder.refer(obj))

    def _operand(self, operand: Any) -> Any:
        """`pickle` copies containers without asking, and the program could tell for these."""
        kind = type(operand)
        if kind is tuple or kind is frozenset:
            is_shared = bool(operand) and self._encoder.references.is_constant_of_code(operand)
        else:
            is_shared = kind is dict or kind is set or kind is bytearray
        return _Pointer(layout.REFERENCE, operand) if is_shared else operand

    def _module(self, module: tuple[Step | None, Weak]) -> Any:
        """No guard need have looked at its class."""
        origin = module[0]
        if origin is None or (index := self._encoder.checks.get(origin)) is None:
            return module
        if index not in self._modules:
            self._modules[index] = origin, _Pointer(layout.CLASS_OF_CHECK, index)
        return self._modules[index]


def _stored_checks(segment: Segment) -> list[Step]:
    """Those that a replay needs, and those that read the modules which scopes name."""
    scopes: dict[int, Scope] = {}
    for node in segment.graph.all_nodes() if segment.graph else ():
        scope = node.scope
        while scope and id(scope) not in scopes:
            scopes[id(scope)], scope = scope, scope.caller
    origins = {scope.module[0] for scope in scopes.values() if scope.module} - {None}
    if origins <= {*segment.needed_checks}:
        return segment.needed_checks
    used = used_by(segment.checks, roots=[*origins, *segment.needed_checks])
    return [step for step in segment.checks if step.required or step in used]


def is_value(obj: Any) -> bool:
    """Whether a copy is as good as the object."""
    kind = type(obj)
    if kind in _VALUES:
        return True
    if issubclass(kind, (type, enum.Enum)):
        return False
    if is_alias(obj):
        return True
    package = module_name(kind).partition(".")[0]
    if package == "numpy":  # an array only ever comes from the program's constants
        return any(base.__name__ in _NUMPY_VALUES for base in mro_of(kind))
    if package != "magneto":
        return False
    own = namespace_of(kind)
    return issubclass(kind, tuple) or "__dataclass_fields__" in own or "__reduce__" in own


def _is_numpy_limits(obj: Any) -> bool:
    return module_name(type(obj)) == "numpy" and type(obj).__name__ in ("finfo", "iinfo")


def _alive(ref: Any) -> Any:
    if (target := ref()) is None:
        raise Unsavable("a class that it was recorded for is gone")
    return target


def _is_unique(obj: Any) -> bool:
    """Whether every process has just one object of this value."""
    kind = type(obj)
    if kind is int:
        return bool(-5 <= obj <= 256)
    if kind is str and len(obj) == 1:
        return obj is chr(ord(obj))
    return kind is bool or any(obj is each for each in (None, ..., NotImplemented, (), "", b""))


def _hash_of_witness(premises: Premises) -> int | None:
    if premises.addresses:
        raise Unsavable("it depends on the addresses of objects, through their hashes")
    if not premises.hash_seed:
        return None
    if sys.flags.ignore_environment or os.environ.get("PYTHONHASHSEED", "") in ("", "random"):
        raise Unsavable("it depends on the hashes of strings, and PYTHONHASHSEED is not set")
    return hash(layout.HASH_WITNESS)
