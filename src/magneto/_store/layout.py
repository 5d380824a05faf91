"""A segment as it lies on disk. Nothing in it is a live object."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from magneto._store.references import Reference
from magneto._torch.marks import Mark
from magneto._trace import steps
from magneto._trace.steps import Guard, Step

# How an entry of the pool is stored.
LITERAL, NAME, POSITION, PICKLED = range(4)
# What a pointer, in the pool or in a pickle, stands for.
REFERENCE, WEAK_REFERENCE, FILE, CHECK, CLASS_OF_CHECK = range(4, 9)
FINDING = (steps.IS, steps.TYPE_IS)  # guards that show what their second operand is here
HASH_WITNESS = "any text shows the seed"


class Checks(NamedTuple):
    """By column, since an object for each of thousands would keep the garbage collector busy."""

    are_guards: list[bool]
    expressions: list[str]
    counts: list[int]  # of operands
    required: list[bool]
    keywords: list[tuple[str, ...]]
    labels: list[str | None]


class Stored(NamedTuple):
    references: list[Reference]
    site: list[int]  # the code of the frames that it begins with
    pool: list[tuple[int, Any]]
    checks: Checks
    # Of all the checks. Each is the index of an earlier one, or the complement of one in the pool.
    operands: list[int]
    rest: bytes  # the segment's other fields and what came with it, pickled
    gpus: dict[str, str]
    filenames: dict[int, str]  # of code, if the program may have read them
    hash_of_witness: int | None  # if it depends on the hash seed
    marks: dict[int, dict[int, Mark]]  # by the check that reads the tensor
    has_overrides: bool


class Blank(NamedTuple):
    """The example for an input that only an effect can make."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any


def pointer(tag: int, index: int) -> NoReturn:
    """Pickles call this for what they do not hold. The reader puts its own function in place."""
    raise TypeError("only `decoding` can read a stored segment")


def new_step(
    is_guard: bool,
    expression: str,
    args: tuple[Any, ...],
    required: bool,
    keywords: tuple[str, ...],
    label: str | None,
) -> Step:
    step = (Guard if is_guard else Step)(expression, args, required, keywords)
    step.label = label
    return step


def without_predicates(marks: dict[int, Mark]) -> dict[int, Mark]:
    """A predicate is the program's own, so it is taken from the marks of the new process."""
    return {
        dim: mark._replace(specialize_on=tuple(None if callable(o) else o for o in options))
        if (options := mark.specialize_on)
        else mark
        for dim, mark in marks.items()
    }
