"""Every reason for which a segment ends early: its cause, and what the user can do.

`make docs` writes them into docs/breaks.md.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from magneto._bytecode.instructions import NULL, Routine
from magneto._bytecode.resume import span_of
from magneto._interp.standins import Place, is_hidden, place_of
from magneto._trace.origins import is_library
from magneto._trace.segment import Break


class Reason(NamedTuple):
    kind: str
    cause: str
    remedy: str
    inspects_stack: bool = True


_MOVE_OUT = "Move it out of the compiled function."

TENSOR_VALUE = Reason(
    "tensor-value",
    "Python needs a value that is known only once the graph has run ({})",
    "Choose with torch.where or torch.cond, or convert it to Python after the compiled call.",
    inspects_stack=False,
)
TO_LIST = TENSOR_VALUE._replace(
    cause="tolist() of {} is not recorded",
    remedy="Return the tensor, and convert it after the compiled call.",
)
ONLY_NUMPY = TENSOR_VALUE._replace(
    cause="only NumPy can compute this form of {}, and its operand comes from a tensor",
    remedy="Use torch's operation, or call it after the compiled call.",
)
TENSOR_FOR_NUMBER = Reason(
    "tensor-value",
    "{} takes plain data, and is given a tensor",
    "Use torch's operation, or pass the tensor's item().",
)
DRAWN_VALUE = Reason(
    "drawn-value",
    "Python needs a value that a random draw or a clock gives anew on each call ({})",
    "Get it before the compiled call and pass it in, or use it only in arithmetic.",
    inspects_stack=False,
)
VALUE_DEPENDENT = Reason(
    "value-dependent",
    "the result of {} depends on tensor values in a way that the graph cannot hold",
    "Use an operation with fixed sizes, such as torch.where with a mask.",
)
UNKNOWN_CALL = Reason("unknown-call", "the effects of {} are not known", _MOVE_OUT)
UNSUPPORTED = Reason("unsupported", "{} cannot be recorded", _MOVE_OUT)
UNPRINTABLE = Reason(
    "unsupported",
    "output waits for the graph, and a {} could change in the meantime",
    "Pass its text, as an f-string gives it.",
)
AUTOGRAD = Reason(
    "autograd", "{} works on the autograd graph itself", "Call it outside the compiled function."
)
BACKWARD = Reason(
    "autograd",
    "the backward pass cannot join the graph, since {}",
    "Compile the model alone, and call it outside.",
)
TENSOR_METADATA = Reason(
    "tensor-metadata",
    "{} changes a tensor's sizes, storage or requires_grad in place",
    "Do it before the compiled call, or use the out-of-place form.",
)
LAZY_MODULE = Reason(
    "lazy-module",
    "a lazy module makes its weights in its first call",
    "None is needed, as later calls do not break. For fullgraph=True, call the plain model once.",
)
RAISES = Reason("raises", "{} raises here", "Test for the condition instead of catching the error.")
TIMED = Reason(
    "timed",
    "a clock is read between earlier tensor operations and {}",
    "Read it only before the first of them and after the last.",
)
CHANGEABLE = Reason(
    "changeable",
    "{} gives a value that differs from call to call, and a graph would freeze it",
    "Pass the value as an input, or draw it with torch.rand.",
)
NOT_EXPORTABLE = Reason("not-exportable", "{} is no operation on tensors", "Call it outside.")
REQUESTED = Reason("requested", "{} asks for a break", "Remove it.")
DISABLED = Reason("disabled", "{}", "Remove the mark, or call it outside the compiled function.")
DISABLED_BLOCK = Reason(
    "disabled",
    "a `with magneto.disable()` block runs natively{}",
    "Remove the block, or move it out of the compiled function.",
)
SKIPPED = Reason(
    "skipped",
    "{} is skipped, so its own tensor operations run natively",
    "Remove the mark, or move them into a function that it calls.",
)
DISALLOWED = Reason(
    "disallowed",
    "{} is marked with disallow_in_graph",
    "Use another operation, or undo the mark with allow_in_graph.",
)
NOT_ALLOWED = Reason(
    "opaque-call",
    "allow_in_graph cannot make a node of this call: {}",
    "Have it take only tensors and plain values and return only tensors, or remove the mark.",
)
NOT_CONSTANT = Reason(
    "constant-call",
    "assume_constant_result cannot make a constant of this call: {}",
    "Pass plain values or objects from outside, detach the result, or remove the mark.",
)
NOT_COMPLIANT = Reason(
    "non-compliant-operator",
    "the operator {} is not PT2 compliant, and only_allow_pt2_compliant_ops is set",
    "Test it with torch.library.opcheck, and define it with tags=torch.Tag.pt2_compliant_tag.",
)
CHANGING_VALUE = Reason(
    "changing-value",
    "{} keeps changing, and the code needs its exact value",
    "Pass it as a tensor, or use it only in arithmetic.",
)
INNER_ERROR = Reason("raises", "{} is raised", "Correct what raises it.")
OUTSIDE_EFFECT = Reason("subgraph", "{}", "Do that before or after, and return what is needed.")
SUBGRAPH_WRITE = Reason(
    "subgraph",
    "a function writes to a tensor from outside it",
    "Write to a clone, and return that.",
)
SUBGRAPH_ALIAS = Reason("subgraph", "a function returns {}", "Return a clone.")
SUBGRAPH_SHARING = Reason(
    "subgraph", "two of the tensors that the functions use share memory", "Clone one of them."
)
SUBGRAPH_GRADIENT = Reason(
    "subgraph",
    "{}, and torch has no gradient for that",
    "Use float tensors, or call it under torch.no_grad().",
)
SUBGRAPH_RESULT = Reason(
    "subgraph", "{}", "Return tensors whose kind does not depend on what is decided at run time."
)
REPEATED = Reason(
    "checkpoint",
    "the function {}, which eager does again in the backward",
    "Do that outside the checkpoint.",
)
SHARDING_HOOKS = Reason(
    "distributed",
    "fully_shard gathers and frees a module's weights before and after its forward",
    "Compile only the forward of each layer: layer.forward = magneto.compile(layer.forward).",
    inspects_stack=False,
)
REDUCER = Reason(
    "distributed",
    "DistributedDataParallel works on its reducer before and after its module",
    "Compile the module, and wrap the result in DistributedDataParallel.",
    inspects_stack=False,
)
COLLECTIVE_AFTER_TEST = Reason(
    "distributed",
    "{} may talk to other ranks, after a test of tensor values that a replay would have to undo",
    "Move the test out of the compiled function.",
)
NESTED_COLLECTIVE = Reason("distributed", "{} may talk to other ranks", "Do that outside it.")
NATIVE_FRAME = Reason("native-frame", "only CPython can run the function from {}", _MOVE_OUT)
LIMIT = Reason("limit", "{}", "Compile the parts that do the tensor work on their own.")


class Lesson(str):
    """Why an operation runs natively, where that is no limit and needs no warning."""

    reason: Reason


def taught(cause: str) -> Stop:
    return Stop(cause.reason if isinstance(cause, Lesson) else LIMIT, str(cause))


def user_place(stack: Iterable[tuple[Routine, int]]) -> Place | None:
    """The innermost line of the user's own, or else of a library."""
    at = users_position(stack)
    place = at and place_of(*at)
    return place._replace(span=span_of(*at)) if at and place else None


def users_position(stack: Iterable[tuple[Routine, int]]) -> tuple[Routine, int] | None:
    in_library = None
    for routine, pc in reversed(list(stack)):
        if not is_hidden(routine.code):
            if not is_library(routine.code.co_filename):
                return routine, pc
            in_library = in_library or (routine, pc)
    return in_library


def explain(
    reason: Reason, detail: str, stack: Iterable[tuple[Routine, int]], place: Place | None = None
) -> Break:
    place = place or user_place(stack)
    filename, line = (place.filename, place.line) if place else ("<compiled call>", 0)
    cause, span = reason.cause.format(detail), place.span if place else None
    return Break(reason.kind, cause, reason.remedy, filename, line, reason.inspects_stack, span)


class Thrown(NamedTuple):
    """The result of an operation that raised."""

    exception: Exception


class Stop(Exception):
    """The current operation has to run natively. Unless `result` is given, it has not yet run."""

    def __init__(
        self, reason: Reason, detail: str, result: Any = NULL, *, place: Place | None = None
    ) -> None:
        self.place = place  # to blame, if that is inside the operation
        self.reason = reason
        self.detail = detail
        self.result = result


class Leaving(Exception):
    """The top frame has to run natively, from its current instruction to its end."""

    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason = reason
        self.detail = detail


class Unbuildable(Exception):
    """No replay can make an object that outlives the segment, so the segment is not kept."""


class Abandon(Exception):
    """The recording is worthless. The current operation may have run, and given or raised this."""

    def __init__(
        self,
        result: Any = NULL,
        thrown: Any = NULL,
        fault: Exception | None = None,
        limit: str | None = None,
        raised_at: Any = None,
        error: Exception | None = None,
        reason: Break | None = None,
    ) -> None:
        self.reason = reason  # a break at which no segment can end
        self.result = result
        self.thrown = thrown
        self.fault = fault
        self.limit = limit
        self.error = error  # for the caller, whatever the program would have done
        self.raised_at = raised_at  # the routine and pc of a tensor operation that raised


def name_of(obj: Any) -> str:
    """A name for a callable, found without running any of its code."""
    kind = type(obj)
    if kind.__module__ == "builtins" or (isinstance(kind, type) and issubclass(kind, type)):
        name = getattr(obj, "__qualname__", kind.__qualname__)
        if str(name).startswith("pybind11_"):  # the name of its record, which tells nothing
            name = getattr(obj, "__name__", name)
        return str(name).replace("_VariableFunctionsClass", "torch").replace("TensorBase", "Tensor")
    return f"a {kind.__qualname__} object"
