"""The interpreter's own primitives, where tracing their bodies would be slow or circular."""

from __future__ import annotations

import builtins
import sys
from types import CellType, FunctionType, ModuleType

from magneto._bytecode import primitives
from magneto._record import attributes, fields, lazy_imports, sequences, settling, stops, tables
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import NONE, Constant, Made, Result, Value, boolean, reals
from magneto._trace import checks

_IMPORT = builtins.__import__


@handles(primitives.build_tuple)
def _build_tuple(r: Recorder, /, *items: Value) -> Value:
    return sequences.new_tuple(items)


@handles(primitives.build_list)
def _build_list(r: Recorder, /, *items: Value) -> Value:
    return sequences.new_list(items)


@handles(primitives.build_set)
def _build_set(r: Recorder, /, *items: Value) -> Result:
    made = tables.new_table(set(), set)
    try:
        for item in items:
            tables.store(r, made.content, item)
    except tables.CustomKey:
        return r.call(Constant(set), [sequences.new_tuple(items)], {})
    return made


@handles(primitives.build_dict)
def _build_dict(r: Recorder, /, *flat: Value) -> Result:
    pairs = list(zip(flat[::2], flat[1::2], strict=True))
    try:
        return tables.new_dict(r, pairs)
    except tables.CustomKey:
        return r.call(Constant(dict), [sequences.new_tuple(map(sequences.new_tuple, pairs))], {})


@handles(primitives.build_string)
def _build_string(r: Recorder, /, *parts: Value) -> Value:
    return r.compute(primitives.build_string, *parts)


@handles(primitives.load_global)
def _load_global(r: Recorder, function: Value, name: Value, /) -> Value:
    if (found := _known_global(function, name.real)) is not None:
        return found
    scope = fields.of_function(r, function, "__globals__")
    if type(scope) is Constant:
        return Constant(primitives.load_global(function.real, name.real))
    key = r.pin(name)
    lazy_imports.settle_global(r, function, scope, name)
    own = tables.model(r, scope)
    function.scopes = function.scopes or (own,)
    if found := tables.find_name(r, own, key):
        return found
    shared = tables.model(r, fields.of_function(r, function, "__builtins__"))
    function.scopes = own, shared
    return tables.find_name(r, shared, key) or r.fail(primitives.load_global, function, name)


def _known_global(function: Value, name: str) -> Value | None:
    """What the guards so far imply, or None if it takes a closer look."""
    for table in function.scopes:
        if name not in table.values:
            break
        if (found := table.values[name]) is not None:
            return None if type(found.real) is primitives.LAZY_IMPORT else found
    return None


@handles(primitives.store_global)
def _store_global(r: Recorder, value: Value, function: Value, name: Value, /) -> Value:
    tables.store(r, tables.model(r, fields.of_function(r, function, "__globals__")), name, value)
    return NONE


@handles(primitives.load_cell)
def _load_cell(r: Recorder, cell: Value, name: Value, is_free: Value, /) -> Value:
    found = fields.read(r, cell, CellType, "cell_contents")
    if found is None:
        r.fail(primitives.load_cell, cell, name, is_free)
    if found.step is not None and found.step.args[:1] == (r.own(cell).step,):
        found.step.label = name.real
    return found


@handles(primitives.store_cell)
def _store_cell(r: Recorder, value: Value, cell: Value, /) -> Value:
    fields.write(r, cell, CellType, "cell_contents", value)
    return NONE


@handles(primitives.unpack)
def _unpack(r: Recorder, iterable: Value, count: Value, /) -> Result:
    items = listed(r, iterable)
    if items is None or len(items) != count.real:
        return r.run(primitives.unpack, iterable, count)
    return sequences.new_tuple(items)


@handles(primitives.call_with)
def _call_with(r: Recorder, callee: Value, args: Value, kwargs: Value = NONE, /) -> Result:
    positional = listed(r, args)
    if positional is None:
        return r.run(protocols.call_with_iterable, callee, args, kwargs)
    named: dict[str, Value] = {}
    if not r.is_object(kwargs, None):
        entries = tables.entries_of(r, kwargs)
        if not all(type(key.real) is str for key, _ in entries):
            raise Stop(stops.UNSUPPORTED, "a keyword that is not a string")
        named = {key.real: value for key, value in entries}
    return r.call(callee, positional, named)


@handles(primitives.update_dict)
def _update_dict(r: Recorder, target: Value, mapping: Value, /) -> Result:
    return _merge(r, target, mapping, True) or r.run(primitives.update_dict, target, mapping)


@handles(primitives.merge_keywords)
def _merge_keywords(r: Recorder, target: Value, mapping: Value, callee: Value, /) -> Result:
    merged = _merge(r, target, mapping, False)
    return merged or r.run(primitives.merge_keywords, target, mapping, callee)


def _merge(r: Recorder, target: Value, mapping: Value, may_repeat: bool) -> Value | None:
    if r.type_of(mapping) is not dict:
        return None
    table, entries = tables.model(r, target), tables.entries_of(r, mapping)
    for key, _ in entries:
        if type(key.real) is not str or (not may_repeat and tables.find(r, table, key)):
            return None
    for key, value in entries:
        tables.store(r, table, key, value)
    return NONE


@handles(primitives.make_function)
def _make_function(r: Recorder, /, *parts: Value) -> Value:
    code, enclosing, defaults, keyword_defaults, annotations, closure = parts[:6]
    hints = [] if r.is_object(annotations, None) else sequences.values(r, annotations)
    made = Made(primitives.make_function(*reals(parts)), primitives.make_function, *parts)
    known = {
        name: fields.of_function(r, enclosing, name) for name in ("__globals__", "__builtins__")
    }
    known |= {"__defaults__": defaults, "__kwdefaults__": keyword_defaults, "__closure__": closure}
    if len(parts) > 6 and not r.is_object(parts[6], None):
        known["__annotate__"] = parts[6]
    else:
        pairs = zip(reals(hints[::2]), hints[1::2], strict=True)
        known["__annotations__"] = table = tables.new_namespace(dict(pairs))
        made.real.__annotations__ = table.real
        made.written = {"__annotations__": FunctionType}
    return fields.given(made, __code__=code, **known)


@handles(primitives.exception_matches)
def _exception_matches(r: Recorder, exception: Value, classes: Value, /) -> Value:
    options = sequences.values(r, classes) if issubclass(r.type_of(classes), tuple) else [classes]
    for option in options:
        if not issubclass(r.type_of(option), type) or not issubclass(option.real, BaseException):
            r.fail(primitives.exception_matches, exception, classes)
    kind = r.type_of(exception)
    return boolean(any(r.is_subclass(kind, option.real) for option in options))


@handles(primitives.special_method)
def _special_method(r: Recorder, obj: Value, name: Value, /) -> Result:
    cls = r.type_of(obj)
    found = r.lookup(cls, r.pin(name))
    return NONE if found is None else attributes.describe(r, found, obj, cls)


@handles(primitives.has_type_flag)
def _has_type_flag(r: Recorder, obj: Value, flag: Value, /) -> Value:
    # Registering a class with an ABC can set a flag.
    return boolean(r.ask(checks.has_flag, r.type_of(obj), r.pin(flag)))


@handles(primitives.claims_iteration)
def _claims_iteration(r: Recorder, obj: Value, /) -> Value:
    cls = r.type_of(obj)
    return boolean(r.lookup(cls, "__iter__") or r.lookup(cls, "__getitem__"))


@handles(primitives.import_name)
def _import_name(r: Recorder, level: Value, names: Value, function: Value, name: Value, /) -> Value:
    importer = tables.find_name(
        r, tables.model(r, fields.of_function(r, function, "__builtins__")), "__import__"
    )
    if importer is None or not r.is_object(importer, _IMPORT):
        raise Stop(stops.UNKNOWN_CALL, "a replaced __import__")
    target = name.real
    if level.real:
        package = tables.find_name(
            r, tables.model(r, fields.of_function(r, function, "__globals__")), "__package__"
        )
        if package is None or type(package.real) is not str:
            raise Stop(stops.UNSUPPORTED, "a relative import outside a package")
        base = r.pin(package).rsplit(".", level.real - 1)[0]
        target = f"{base}.{target}" if target else base
    if not _is_imported(target, names.real):
        settling.run_now(r, primitives.import_name, [level, names, function, name], {})
    module = loaded_module(r, target)
    return module if names.real else loaded_module(r, target.partition(".")[0])


def _is_imported(name: str, members: tuple[str, ...] | None) -> bool:
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return False
    scope = vars(module)
    return "__path__" not in scope or all(member in scope for member in members or ())


def loaded_module(r: Recorder, name: str) -> Value:
    if ModuleType not in r.memo:
        r.memo[ModuleType] = r.adopt(sys.modules)
    found = tables.find_name(r, tables.model(r, r.memo[ModuleType]), name)
    if found is None or r.is_object(found, None):
        raise Stop(stops.RAISES, f"importing {name}")
    return found
