"""`export` and `capture`. They check their arguments, and load the rest only then."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from magneto._capture.building import CaptureResult

Example = tuple[Sequence[Any], Mapping[str, Any] | None]


def export(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    examples: Sequence[Example] | None = None,
) -> ExportedProgram:
    """Records `model(*args, **kwargs)` as one graph that runs without Magneto or the model's code.

    `dynamic_shapes` declares with `torch.export.Dim`s which sizes may vary. Or else `examples`,
    more pairs of `(args, kwargs)`, shows it. Raises ExportError if one graph cannot hold the call.
    """
    if not callable(model):
        raise TypeError(f"export takes a module or a function, not a {type(model).__name__}.")
    if dynamic_shapes is not None and examples:
        raise ValueError("Pass either dynamic_shapes or examples, not both.")
    from magneto._torch import export_dims

    if (added := export_dims.examples_in(dynamic_shapes)) is not None:
        dynamic_shapes, examples = None, added
    others = []
    for index, example in enumerate(examples or ()):
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise TypeError(f"examples[{index}] must be a pair (args, kwargs), as in ((x,), {{}}).")
        others.append(_checked(*example, f" of examples[{index}]"))
    from magneto._export import program

    return program.export(model, _checked(args, kwargs, ""), dynamic_shapes, others)


def _checked(args: Any, kwargs: Any, where: str) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args{where} must be a tuple such as (x,), not a {type(args).__name__}.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs{where} must be a dict or None, not a {type(kwargs).__name__}.")
    return args, kwargs or {}


def capture(
    f: Callable[..., Any],
    *,
    aten_graph: bool = False,
    pre_dispatch: bool = False,
    decomposition_table: Mapping[Any, Callable[..., Any]] | None = None,
    tracing_mode: str = "symbolic",
    dynamic_shapes: Any = None,
    assume_static_by_default: bool = False,
    same_signature: bool = True,
) -> Callable[..., CaptureResult]:
    """`capture(f)(*args, **kwargs)` records that call, and gives `(graph_module, guards)`.

    The module takes the same arguments as `f`, and refuses those that it would be wrong for.
    Sizes from 2 on are dynamic, unless an option says otherwise. Raises ExportError if one graph
    cannot hold the call.
    """
    if not callable(f):
        raise TypeError(f"capture takes a module or a function, not a {type(f).__name__}.")
    if tracing_mode not in ("symbolic", "fake", "real"):
        raise ValueError(
            f"tracing_mode must be 'symbolic', 'fake' or 'real', not {tracing_mode!r}."
        )
    if decomposition_table is not None and not hasattr(decomposition_table, "items"):
        kind = type(decomposition_table).__name__
        raise TypeError(f"decomposition_table must map operators to functions, and is a {kind}.")
    if not aten_graph and (pre_dispatch or decomposition_table is not None):
        option = "pre_dispatch" if pre_dispatch else "decomposition_table"
        raise ValueError(f"{option} applies to ATen operators. Pass aten_graph=True too.")
    if dynamic_shapes and tracing_mode != "symbolic":
        raise ValueError(
            f"tracing_mode={tracing_mode!r} keeps sizes static, which contradicts dynamic_shapes. "
            "Leave one of them out."
        )

    def run(*args: Any, **kwargs: Any) -> CaptureResult:
        from magneto._capture import building

        return building.capture(
            f,
            args,
            kwargs,
            aten_graph=aten_graph,
            pre_dispatch=pre_dispatch,
            decomposition_table=decomposition_table and dict(decomposition_table.items()),
            dynamic_shapes=dynamic_shapes or None,
            is_static=assume_static_by_default or tracing_mode != "symbolic",
            same_signature=same_signature,
        )

    return run
