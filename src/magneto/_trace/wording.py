"""Guards, and the values that fail them, in the user's terms. None of the user's code is run."""

from __future__ import annotations

import enum
import re
import sys
import types
from typing import Any

import torch

from magneto._bytecode.instructions import EXHAUSTED, Marker
from magneto._torch import function_marks, modules, tensors
from magneto._torch.ambient import Ambient
from magneto._trace import checks, effects, steps
from magneto._trace.naming import describe, is_module_table, is_named, short_name
from magneto._trace.steps import Step, Weak

# By id, as hashing or comparing a class may run its metaclass.
_PRINTED = {*map(id, (type(None), type(...), bool, int, float, complex, str, bytes, Marker))}
_PRINTED |= {*map(id, (torch.dtype, torch.device, torch.layout, torch.memory_format))}
_SEQUENCES = {*map(id, (tuple, list, torch.Size))}
_LONGEST = 120
_MODES = {
    "grad": "grad mode",
    "inference": "inference mode",
    "autocast": "autocast",
    "default_dtype": "the default dtype",
    "deterministic": "the level of deterministic algorithms",
    "function_modes": "the number of torch function modes",
    "subclass_overrides": "whether __torch_function__ is enabled",
    "saved_tensor_hooks": "whether there are saved-tensor hooks",
    "forward_ad_level": "the level of forward-mode AD",
    "threads": "the number of threads",
}


def one_line(text: str) -> str:
    """Names can come from data, and must not end a line of a log or a comment."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def value_text(value: Any, depth: int = 3) -> str:
    kind = type(value)
    if kind is Weak:
        return str(value.name)
    if kind is int and value.bit_length() > 256:
        return f"an int of {value.bit_length()} bits"
    if value is checks.ABSENT:
        return "absent"
    if id(kind) in _PRINTED:
        text = repr(value[: 2 * _LONGEST] if kind in (str, bytes) else value)
    elif (kind is range or kind is slice) and depth:
        text = kind.__name__ + value_text((value.start, value.stop, value.step), depth)
    elif id(kind) in _SEQUENCES and depth:
        items = ", ".join(value_text(item, depth - 1) for item in value[:_LONGEST])
        text = f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    elif kind is types.CodeType:
        return f"the code of {value.co_qualname}"
    elif issubclass(kind, enum.Enum):
        fields = object.__getattribute__(value, "__dict__")
        name, number = fields.get("_name_"), value_text(fields.get("_value_"), 0)
        return short_name(kind) + (f".{name}" if name else f"({number})")
    elif _is_numpy_scalar(kind):
        text = repr(value)
    else:
        name = short_name(value)
        return name if is_named(value) else f"{'an' if name[:1] in 'aeioAEIO' else 'a'} {name}"
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def _is_numpy_scalar(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    is_scalar = numpy is not None and issubclass(kind, (numpy.number, numpy.bool_))
    return is_scalar and any(kind is each for each in sys.modules["numpy"].sctypeDict.values())


def sizes_text(shape: Any) -> str:
    return ", ".join("?" if size is None else str(size) for size in shape)


def tensor_text(shape: Any, dtype: torch.dtype, device: torch.device) -> str:
    """For example `float32[?, 4] cuda:0`."""
    where = "" if device.type == "cpu" else f" {device}"
    return f"{str(dtype).removeprefix('torch.')}[{sizes_text(shape)}]{where}"


def spec_text(spec: tensors.TensorSpec) -> str:
    text = tensor_text(spec.shape, spec.dtype, spec.device)
    if spec.strides:
        text += f", strides {spec.strides}"
    return text + ", requires grad" * spec.requires_grad


def subject_of(check: Step) -> Any:
    """What a guard is about: its first operand that was read."""
    return next((arg for arg in check.args if type(arg) is Step), check.args[0])


def guard_text(guard: Step) -> str:
    expression, args = guard.expression, guard.args
    if expression == steps.TENSOR_IS:
        return f"{describe(args[0])} is {spec_text(args[1])}"
    if expression == steps.CALL and args[0] is function_marks.has_kind:
        return f"{describe(args[1])} {f'has the mark {args[2]!r}' if args[2] else 'has no mark'}"
    if module := _module_without_hooks(guard):
        return f"{module} has no hooks"
    if expression == steps.SAME_VALUE and type(args[1]) is bool and _is_worked_out(args[0]):
        return describe(args[0]) if args[1] else f"not ({describe(args[0])})"
    if expression in (steps.SAME_VALUE, steps.NAMES_ARE):
        return f"{describe(args[0])} == {value_text(args[1])}"
    if expression in (steps.IS, steps.IS_NOT) and args[1] is checks.ABSENT:
        return f"{describe(args[0])} {'is absent' if expression == steps.IS else 'exists'}"
    if expression in (steps.IS, steps.EQUALS) and type(args[1]) is not Step:
        return expression.format(describe(args[0]), value_text(args[1]))
    return describe(guard)


def _is_worked_out(step: Step) -> bool:
    return (
        step.expression == steps.CALL
        and step.label is None
        and step.args[0] is not effects.read_field
    )


def _module_without_hooks(guard: Step) -> str | None:
    if guard.expression == steps.CALL and guard.args[0] is modules.has_no_hooks:
        return describe(guard.args[1]).removesuffix(".__dict__")
    return None


def _changed(name: str, before: Any, now: Any) -> str:
    was, has_become = value_text(before), value_text(now)
    if was == has_become:
        has_become = re.sub("^an? |^(?=.)", "another ", has_become.removeprefix("the "), count=1)
    return f"{name} changed from {was} to {has_become}"


def change_text(check: Step, found: Any) -> str:
    """For a guard that has failed for `found`, its first operand."""
    expression, args = check.expression, check.args
    name = describe(args[0])
    if name == steps.RESULT and args[0].expression == steps.RESULT:
        name = "the value at the break"
    if expression == steps.TENSOR_IS:
        with tensors.no_overrides():
            return _tensor_change(name, args[1], found)
    if args[-1] is EXHAUSTED and expression in (steps.IS, steps.IS_NOT):
        had_item = expression == steps.IS_NOT
        return _changed("whether the loop has another item", had_item, not had_item)
    if expression == steps.NAMES_ARE and args[0].expression == steps.CALL:
        return _changed(f"the keys of {describe(args[0].args[-1])}", args[1], found)
    if expression == steps.TYPE_IS:
        return _changed(f"type({name})", args[1], type(found))
    if expression == steps.LENGTH_IS and type(found) in (tuple, list, dict, set, str):
        return _changed(f"len({name})", args[1], len(found))
    if expression == steps.IS_NOT and args[1] is checks.ABSENT:
        return f"{name} is no longer there"
    if expression in (steps.SAME_VALUE, steps.IS, steps.EQUALS, steps.NAMES_ARE):
        if type(args[1]) is not Step:
            return _changed(name, args[1], found)
    if expression == steps.IS_NOT and type(args[1]) is not Step:
        return f"{name} changed from something else to {value_text(args[1])}"
    return _failure_text(check, name)


def _failure_text(check: Step, name: str) -> str:
    """Of a guard that compares with no constant."""
    expression, args = check.expression, check.args
    if expression == steps.LACKS and type(table := args[0]) is Step:
        is_namespace = table.expression in (steps.NAMESPACE, steps.GLOBALS) or is_module_table(
            table
        )
        if is_namespace and type(args[1]) is str:
            return f"{describe(Step(steps.ITEM, args))} has been added"
        return f"{describe(args[1])} has been added to {name}"
    if expression == steps.HAS:
        return f"{describe(args[1])} is no longer in {name}"
    if expression in (steps.IS, steps.IS_NOT):
        when = "no longer" if expression == steps.IS else "now"
        return f"{name} and {describe(args[1])} are {when} the same object"
    if expression in (steps.TRUE, steps.FALSE):
        return _changed(f"bool({name})", expression == steps.TRUE, expression != steps.TRUE)
    if expression == steps.CALL and args[0] is function_marks.has_kind:
        return f"the mark on {describe(args[1])} has changed"
    if module := _module_without_hooks(check):
        return f"{module} has gained a hook, or has been disabled or compiled in place"
    return _changed(f"`{guard_text(check)}`", True, False)


def _tensor_change(name: str, spec: tensors.TensorSpec, tensor: torch.Tensor) -> str:
    if not tensors.is_ordinary(tensor):
        layout = "nested" if tensor.is_nested else tensor.layout
        return f"{name}.layout changed from torch.strided to {layout}"
    shape = tuple(tensor.shape)
    pairs = zip(spec.shape, shape, strict=False)
    if len(shape) != len(spec.shape) or any(was not in (None, now) for was, now in pairs):
        return f"{name}.shape changed from [{sizes_text(spec.shape)}] to [{sizes_text(shape)}]"
    properties = (
        ("dtype", spec.dtype, tensor.dtype),
        ("device", str(spec.device), str(tensor.device)),
        ("requires_grad", spec.requires_grad, tensor.requires_grad),
        ("is_neg()", spec.negated, tensor.is_neg()),
        ("is_conj()", spec.conjugated, tensor.is_conj()),
    )
    for label, was, now in properties:
        if was != now:
            return _changed(f"{name}.{label}", was, now)
    return _changed(f"{name}.stride()", spec.strides, tensor.stride())


def modes_text(modes: Ambient) -> str:
    """The unusual ones, and grad mode."""
    texts = [f"grad mode {'on' if modes.grad else 'off'}", *["inference mode"] * modes.inference]
    texts += [f"autocast to {dtype} on {device}" for device, dtype in modes.autocast]
    texts += ["deterministic algorithms"] * bool(modes.deterministic)
    if modes.default_dtype is not torch.float32:
        texts.append(f"the default dtype {modes.default_dtype}")
    return ", ".join(texts)


def mode_changes(before: Ambient, now: Ambient) -> list[str]:
    pairs = ((words, getattr(before, name), getattr(now, name)) for name, words in _MODES.items())
    return [
        f"{words} changed from {_mode_text(was)} to {_mode_text(has_become)}"
        for words, was, has_become in pairs
        if was != has_become
    ]


def _mode_text(mode: Any) -> str:
    if type(mode) is tuple:  # autocast
        return " and ".join(f"{dtype} on {device}" for device, dtype in mode) or "off"
    return value_text(mode)
