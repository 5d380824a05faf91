"""What earlier recordings taught, for the next one."""

from __future__ import annotations

from dataclasses import dataclass, field

from magneto._bytecode.instructions import Routine


@dataclass(eq=False, repr=False)
class Lessons:
    """About code, wherever in a program it is met."""

    # What runs natively, each with the limit that it went past.
    native_routines: dict[Routine, str] = field(default_factory=dict)
    native_loops: dict[tuple[Routine, int], str] = field(default_factory=dict)
    native_operations: dict[tuple[Routine, int], str] = field(default_factory=dict)
    # Tensor operations that have raised. One that does so again becomes a stop.
    raising_operations: set[tuple[Routine, int]] = field(default_factory=set)


@dataclass(eq=False, repr=False)
class Hints:
    """About one place where segments begin. Values are named by `naming.path_of`."""

    lessons: Lessons
    fullgraph: bool
    dynamic: bool | None
    varying_values: set[str] = field(default_factory=set)
    varying_dims: dict[str, frozenset[int]] = field(default_factory=dict)
    fuses_backward: bool = False  # the backend may make a graph one node of autograd's
    notes_places: bool = False  # of the guards, so that a recompile can be explained
    impatient: bool = False  # break where a varying value would have to be guarded yet again
    no_guesses: bool = False  # a graph that guessed has failed here, so break in its place
    concrete: bool = False  # the backend cannot take sizes and numbers that come from tensor values
