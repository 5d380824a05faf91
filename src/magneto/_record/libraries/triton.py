"""Launches of Triton kernels. Grids and heuristics are traced like any other Python."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import triton  # type: ignore[import-not-found]
from triton.runtime.autotuner import Autotuner  # type: ignore[import-not-found]

from magneto._record import attributes, pure, sequences, skipping, stops, tables
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Abandon, Stop, Thrown
from magneto._record.tensors import inputs, operations
from magneto._record.values import FALSE, Constant, Input, Keywords, Result, Value
from magneto._torch import tensors
from magneto._trace.graph import FIXED, FUNCTION


def _identify(r: Recorder, kernel: Value) -> Any:
    if type(kernel) not in (Input, Constant):
        raise Stop(stops.UNSUPPORTED, "a Triton kernel that was made in this call")
    return r.pin(kernel)


@handles(torch.library.wrap_triton)
def _wrap(r: Recorder, kernel: Value, /) -> Value:
    if not issubclass(r.type_of(kernel), (triton.JITFunction, Autotuner)):
        raise Stop(stops.RAISES, "wrap_triton")
    return kernel


@handles(triton.JITFunction.run)
def _run(
    r: Recorder, kernel: Value, /, *args: Value, grid: Value, warmup: Value, **kwargs: Value
) -> Result:
    real = _identify(r, kernel)
    hooks = attributes.get(r, kernel, "pre_run_hooks")
    if pure.literal(r, warmup) or not isinstance(hooks, Value) or sequences.values(r, hooks):
        raise Stop(stops.UNSUPPORTED, "a Triton warm-up, or a launch with hooks,")
    if type(real) is not triton.JITFunction:
        raise Stop(stops.UNSUPPORTED, f"launching a {type(real).__name__}")
    options = {name: value for name, value in kwargs.items() if name not in real.arg_names}
    try:
        named = {name: value for name, value in kwargs.items() if name not in options}
        given = real.signature.bind(*args, **named).arguments
    except TypeError:
        raise Stop(stops.RAISES, f"launching {real.__name__}") from None
    parameters: dict[str, inspect.Parameter] = real.signature.parameters
    arguments = {name: given.get(name) or Constant(p.default) for name, p in parameters.items()}
    return r.run(_with_grid, kernel, grid, *map(tables.new_namespace, (arguments, options)))


def _with_grid(kernel: Any, grid: Any, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    return launch(kernel, grid(arguments) if callable(grid) else grid, arguments, options)


def launch(kernel: Any, grid: Any, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    return kernel.run(grid=grid, warmup=False, **arguments, **options)


@handles(launch)
def _launch(r: Recorder, kernel: Value, grid: Value, given: Value, chosen: Value, /) -> Value:
    from magneto._torch import triton as adapter  # slow to import, and few programs need it

    name, arguments, options = kernel.real.__name__, _entries(r, given), _entries(r, chosen)
    skipping.refuse_own_operation(r)
    if r.graph.is_closed:
        raise Stop(stops.TIMED, name)
    options |= {key: value for key, value in arguments.items() if key in adapter.OPTIONS}
    settings = {key: pure.literal(r, value) for key, value in options.items()}
    settings = {key: value for key, value in settings.items() if value is not None}
    if unknown := settings.keys() - adapter.OPTIONS:
        raise Stop(stops.UNSUPPORTED, f"launching {name} with {min(unknown)}")
    if r.type_of(grid) not in pure.SEQUENCE_TYPES or not 1 <= len(grid.real) <= 3:
        raise Stop(stops.UNSUPPORTED, f"this grid for {name}")
    blocks = [_number(r, count, name) for count in sequences.values(r, grid)]
    operands: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for parameter in kernel.real.params:
        value = arguments[parameter.name]
        if parameter.name in settings:
            continue
        if r.type_of(value) in operations.PLAIN_TENSORS:
            operands[parameter.name] = inputs.inspect(r, value).node
        elif type(value.real) is int and not parameter.is_constexpr:
            operands[parameter.name] = r.graph.number(r, value)
        elif type(value.real) in (bool, int, float):
            operands[parameter.name] = r.pin(value)
        else:
            constants[parameter.name] = _constant(r, value, name)
    indices = (
        adapter.kernel_index(kernel.real, tuple(sorted(settings.items()))),
        adapter.constants_index(constants),
    )
    written = adapter.written_parameters(*indices, {key: given.real[key] for key in operands})
    r.ask(torch.cuda.current_device)
    node_kwargs = adapter.launch_arguments(*indices, (*blocks, 1, 1)[:3], operands)
    try:
        compiled = launch(kernel.real, grid.real, given.real, chosen.real)
    except Exception as error:
        raise Stop(stops.RAISES, f"launching {name}", Thrown(error)) from None
    try:
        r.graph.add(r, FUNCTION, adapter.LAUNCH, (), node_kwargs, FIXED)
    except (Stop, Abandon) as ending:
        ending.result = compiled
        raise
    for key in written:
        storage = tensors.storage_id(given.real[key])
        r.graph.writes.setdefault(storage, len(r.graph.nodes) - 1)
        r.graph.unknown_storages.add(storage)
    return r.adopt(compiled)


def _entries(r: Recorder, table: Value) -> Keywords:
    return {key.real: value for key, value in tables.entries_of(r, table)}


def _number(r: Recorder, value: Value, name: str) -> Any:
    if r.type_of(value) is not int:
        raise Stop(stops.UNSUPPORTED, f"this grid for {name}")
    return r.graph.number(r, value)


def _constant(r: Recorder, value: Value, name: str) -> Any:
    language = triton.language
    if not isinstance(value.real, (type(None), str, language.dtype, triton.JITFunction)):
        raise Stop(stops.UNSUPPORTED, f"passing a {type(value.real).__name__} to {name}")
    return r.pin(value)


# Autotuning


@handles(Autotuner.run)
def _run_tuned(r: Recorder, tuner: Value, /, *args: Value, **kwargs: Value) -> Result:
    """The graph launches the kernel with the config that Triton itself has chosen."""
    real = _identify(r, tuner)
    if pure.literal(r, kwargs.get("warmup", FALSE)):
        raise Stop(stops.UNSUPPORTED, "a Triton warm-up")
    named = {**dict(zip(real.arg_names, args, strict=False)), **kwargs}
    for name, value in named.items():
        if isinstance(value.real, torch.Tensor):
            inputs.inspect(r, value)
        elif name in real.arg_names and not pure.is_scalar(value.real):
            _constant(r, value, "an autotuned kernel")
        # Otherwise, a config that suits one key is right for all.
        if name in real.keys and (real.early_config_prune or real.reset_to_zero):
            r.pin(value)
    config = _choose_config(real, args, kwargs)
    rest = tables.packed(args, kwargs)
    return r.run(_with_config, tuner, r.adopt(config), *rest)


def _choose_config(tuner: Any, args: tuple[Value, ...], kwargs: Keywords) -> Any:
    if len(tuner.configs) == 1:
        return tuner.configs[0]
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    given = {name: value.real for name, value in named.items() if name in tuner.arg_names}
    dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
    key = (*(given[name] for name in tuner.keys if name in given), *dtypes)
    if key in tuner.cache:
        return tuner.cache[key]
    # Triton cannot tune without also launching, which must happen only once the grid is traced.
    storages: dict[int, Any] = {}
    known = len(tuner.cache)
    try:
        copies = [_copy(arg.real, storages) for arg in args]
        tuner.run(*copies, **{name: _copy(v.real, storages) for name, v in kwargs.items()})
    except Exception:
        raise Stop(stops.RAISES, "autotuning") from None
    if len(tuner.cache) > known:
        with torch.no_grad():
            for name in tuner.reset_to_zero:
                given[name].zero_()
    return tuner.best_config


def _copy(value: Any, storages: dict[int, Any]) -> Any:
    """With all of its storage, since a kernel may reach past a view."""
    if not isinstance(value, torch.Tensor):
        return value
    if (key := tensors.storage_id(value)) not in storages:
        storages[key] = value.untyped_storage().clone()
    layout = value.storage_offset(), value.shape, value.stride()
    return value.new_empty(0).set_(storages[key], *layout)


def _with_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args)), **kwargs, **settings})  # noqa: B905
    return tuner.fn.run(*args, **kwargs, **settings)
