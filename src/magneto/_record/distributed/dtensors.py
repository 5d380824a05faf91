"""DTensors, and the pending results of collectives. An operation on one is an ordinary node."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from magneto._record import pure, sequences, stops
from magneto._record.distributed import communication
from magneto._record.distributed.groups import ask
from magneto._record.recorder import Recorder
from magneto._record.registry import gets, handles, sets
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, operations, sizes
from magneto._record.values import LITERAL_TYPES, Constant, Produced, Result, Value
from magneto._torch import tensors
from magneto._torch.distributed import dtensors
from magneto._torch.distributed.collectives import PendingTensor
from magneto._torch.distributed.dtensors import WRAPPERS
from magneto._torch.distributed.groups import members
from magneto._trace import steps
from magneto._trace.graph import FUNCTION

LITERAL_TYPES.update(dtensors.PLACEMENT_TYPES)

_MESHES = object()  # the key in the memo for the meshes met so far, by name


def _meshes(r: Recorder, what: str) -> dict[str, Value]:
    """The first call in a segment sets up all that a graph with DTensors needs."""
    communication.begin(r, what)
    if _MESHES not in r.memo:
        r.memo[_MESHES] = {}
        state = r.read(None, steps.CALL, dtensors.dispatch_state)
        r.guard(steps.EQUALS, state.step, dtensors.dispatch_state())
        r.graph.last_checks += [_check_writes, partial(_check_results, dtensors.gpu_draws())]
    return r.memo[_MESHES]  # type: ignore[no-any-return]


def _admit(r: Recorder, tensor: Value) -> None:
    real, name = tensor.real, type(tensor.real).__name__
    if tensor.node is not None:
        return communication.begin(r, f"a {name}")
    if tensor.step is None or not dtensors.is_supported(real):
        raise Stop(stops.UNSUPPORTED, f"this kind of {name}")
    meshes = _meshes(r, f"a {name}")
    layout = r.read(None, steps.CALL, dtensors.layout_of, tensor.step)
    r.guard(steps.EQUALS, layout.step, dtensors.layout_of(real))
    if type(real) is DTensor:
        mesh = r.read(real.device_mesh, steps.CALL, dtensors.mesh_of, tensor.step, required=False)
        meshes.setdefault(dtensors.name_of_mesh(mesh.real), mesh)


inputs.WRAPPERS.update(dict.fromkeys(WRAPPERS, _admit))


def _check_writes(r: Recorder) -> None:
    """Wrappers share memory through their local tensors."""
    graph = r.graph
    sources = [each for each in graph.sources.values() if isinstance(each, inputs.TensorInput)]
    written = []
    for index, source in enumerate(sources):
        first = graph.writes.get(tensors.storage_id(dtensors.innermost(source.example)))
        if first is not None:
            graph.writes.setdefault(tensors.storage_id(source.example), first)
            written.append(index)
    if written and len(sources) > 1:
        pattern = dtensors.sharing_pattern(tuple(written), *(each.example for each in sources))
        call = dtensors.sharing_pattern, tuple(written), *(each.step for each in sources)
        r.guard(steps.EQUALS, r.read(None, steps.CALL, *call).step, pattern)
        # AOTAutograd cannot follow a write from one subclass to its alias.
        graph.keeps_history |= any(type(sources[at].example) in WRAPPERS for at, _, _ in pattern)


def _check_results(draws_before: bytes, r: Recorder) -> None:
    # On a GPU, DTensor gives each shard its own part of the random stream, as the call runs.
    r.graph.keeps_history |= dtensors.gpu_draws() != draws_before
    results = [each for each in r.graph.results if type(each) is DTensor]
    r.graph.keeps_history |= any(map(dtensors.holds_state, results))
    if r.hints.fuses_backward and not r.graph.keeps_history:
        # A rank that replays moves these gradients, so one that records has to as well.
        for result in communication.results_with_history(r):
            if type(result) is DTensor:
                dtensors.settle_gradient(result)


def _register_conversion(method: Any, node_target: Any) -> None:
    signature, name = inspect.signature(method), method.__name__

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        refusal = Stop(stops.UNSUPPORTED, f"this form of DTensor.{name}")
        try:
            (_, tensor), *given = signature.bind(*args, **kwargs).arguments.items()
        except TypeError:
            raise Stop(stops.RAISES, name) from None
        makes_one = method is DTensor.from_local
        accepted = (*operations.PLAIN_TENSORS, PendingTensor) if makes_one else (DTensor,)
        if r.type_of(tensor) not in accepted or r.modes.mode_is_active():
            raise refusal
        _meshes(r, name)
        options = _options(r, dict(given), refusal)
        if makes_one and "device_mesh" not in options:
            raise refusal
        sizes.settle_layout(r, tensor)  # how DTensors are placed depends on their sizes
        operand = communication.opaque(r, tensor)
        result = operations.record(r, FUNCTION, node_target, node_target, name, [operand], options)
        if type(result) is Produced:
            result.known = False
        communication.note_exchange(r, result.real)
        return result

    handles(method)(handler)


def _options(r: Recorder, given: dict[str, Value], refusal: Stop) -> dict[str, Value]:
    """As plain data. `async_op` is dropped, since a graph waits for its collectives."""
    options: dict[str, Value] = {}
    for name, value in given.items():
        plain: Any
        if r.is_object(value, None):
            continue
        if name == "device_mesh":
            if r.type_of(value) is not DeviceMesh:
                raise refusal
            plain = r.pin(ask(r, dtensors.name_of_mesh, value))
            r.memo[_MESHES].setdefault(plain, value)
        elif name.endswith("placements"):
            if r.type_of(value) not in (tuple, list):
                raise refusal
            plain = dtensors.listed([pure.literal(r, each) for each in sequences.values(r, value)])
        else:
            plain = pure.literal(r, value)
        if plain is None or (name == "run_check" and plain):
            raise refusal
        if name != "async_op":
            options[name] = Constant(tuple(plain) if isinstance(plain, (list, tuple)) else plain)
    return options


_register_conversion(DTensor.from_local, dtensors.from_local)
_register_conversion(DTensor.to_local, dtensors.to_local)
_register_conversion(DTensor.redistribute, dtensors.redistribute)
_register_conversion(DTensor.full_tensor, dtensors.full_tensor)


def _inspected(r: Recorder, tensor: Value) -> DTensor:
    if r.type_of(tensor) is not DTensor:
        raise Stop(stops.UNSUPPORTED, f"a {type(tensor.real).__name__}")
    return inputs.inspect(r, tensor).real  # type: ignore[no-any-return]


@handles(*members(DTensor, "placements"))
def _placements(r: Recorder, tensor: Value, /) -> Value:
    real = _inspected(r, tensor)
    sizes.settle_layout(r, tensor)
    return Constant(real.placements)


@handles(*members(DTensor, "device_mesh"))
def _device_mesh(r: Recorder, tensor: Value, /) -> Value:
    name = dtensors.name_of_mesh(_inspected(r, tensor).device_mesh)
    if (mesh := _meshes(r, "a DTensor").get(name)) is None:
        raise Stop(stops.UNSUPPORTED, "a mesh that an operation made")
    return mesh


@handles(*members(PendingTensor, "wait"))
def _wait(r: Recorder, tensor: Value, /) -> Value:
    return operations.record(r, FUNCTION, dtensors.waited, dtensors.waited, "wait", [tensor], {})


def _compute(function: Any, r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    return r.compute(function, *args, **kwargs)


for _function in (*dtensors.CONSTRUCTED_PLACEMENTS, *dtensors.PLACEMENT_QUESTIONS):
    handles(_function)(partial(_compute, _function))


def _stop(name: str, r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Stop(stops.UNKNOWN_CALL, name)


for _function in dtensors.NATIVE_FUNCTIONS:
    handles(_function)(partial(_stop, name_of(_function)))
for _field in dtensors.INNER_FIELDS:
    sets(_field)(gets(_field)(partial(_stop, f"using {_field.__qualname__}")))


def _natively_for_dtensors(name: str) -> None:
    """A replay takes numbers after the graph, or not at all. For these that may be a collective."""
    usual = operations.SPECIAL_METHODS[name]

    def handler(r: Recorder, method: Any, args: list[Value], kwargs: dict[str, Value]) -> Any:
        if r.type_of(args[0]) is DTensor:
            raise Stop(stops.TENSOR_VALUE, f"{name} of a DTensor")
        return usual(r, method, args, kwargs)

    operations.SPECIAL_METHODS[name] = handler


for _name in ("item", "tolist", "__bool__", "is_nonzero", "__int__", "__index__", "__float__"):
    _natively_for_dtensors(_name)
