"""Compares runs of compiled code with what the uncompiled graph does on the same inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from magneto._backends import Backend
from magneto._backends.attempt import Compiled
from magneto._backends.torch_compilers import AotEager
from magneto._debug import outcomes
from magneto._debug.outcomes import GRADIENT, RESULT, SHARED, BackwardFailed, Outcome, Part
from magneto._debug.snapshots import Copies, Snapshot, has_memory
from magneto._debug.suspects import Suspect, are_close
from magneto._debug.variations import Shaken, Watched, Widened, generator_states
from magneto._torch import ambient

_RUNS_TO_SHOW_CHANCE = 16
_SHAKEN_RUNS = 16  # at most; only a difference that none of them explains pays for them all
VALUES, RAISES = "values", "raises"


class Difference(NamedTuple):
    part: Part
    aspect: str  # VALUES, RAISES, or the name of a fact such as "dtype"
    text: str  # it goes on from the part's name
    gap: float = 0.0


class Undecidable(Exception):
    """The uncompiled graph raises its cause."""


def draws_as_eager(backend: Backend) -> bool | None:
    """None if the backend does not say."""
    if backend.inductor_settings is not None:
        return bool(backend.inductor_settings.get("fallback_random", True))
    return True if isinstance(backend.compiler, AotEager) else None


class Comparison:
    """Make and use it inside `outcomes.sandbox`. It leaves the random generators as they are."""

    def __init__(
        self, plain: Compiled, snapshot: Snapshot, is_random: bool, same_draws: bool | None
    ) -> None:
        self._plain, self._snapshot, self._same_draws = plain, snapshot, same_draws
        self._is_random = is_random
        self.rewind = ambient.save_generators() if is_random else lambda: None
        self._first_states = self._states()
        self._expected: Outcome = {}
        self._makes_blanks = True  # for all that is known
        copies = snapshot.tracked(snapshot.values())
        before = _layouts(copies.inputs)
        with self._from_the_start():
            try:
                results, self._expected = outcomes.run_on(plain, copies)
            except Exception as error:
                raise Undecidable from error
            self._last_states = self._states()
            with contextlib.suppress(BackwardFailed):  # then the program cannot go back either
                self._expected |= outcomes.gradients_of(results, copies)
        self._has_gradients = any(part.kind == GRADIENT for part in self._expected)
        # Putting back the inputs' values would not take such marks back.
        leaves_marks = before != _layouts(copies.inputs)
        self.needs_rehearsal = self._has_gradients or leaves_marks or is_random

    def _states(self) -> list[torch.Tensor]:
        return generator_states() if self._is_random else []

    @contextlib.contextmanager
    def _from_the_start(self) -> Iterator[None]:
        rewind = ambient.save_generators() if self._is_random else lambda: None
        try:
            self.rewind()
            yield
        finally:
            rewind()

    def rehearse(self, compiled: Compiled) -> Difference | None:
        """Runs it on copies, and on through the backward pass. An error of its forward gets out."""
        copies = self._lent()
        with self._from_the_start():
            results, found = outcomes.run_on(compiled, copies)
            compares_draws = self.drew_alike() or self._never_draws(compiled, found)
            try:
                found |= outcomes.gradients_of(results, copies) if self._has_gradients else {}
            except BackwardFailed as failure:
                error, part = (
                    failure.__cause__,
                    next(p for p in self._expected if p.kind == GRADIENT),
                )
                first_line = str(error).strip().partition("\n")[0][:300]
                text = f"cannot be taken ({type(error).__name__}: {first_line})"
                return Difference(part, RAISES, text)
        return self.difference(found, compares_draws)

    def _lent(self) -> Copies:
        return self._snapshot.tracked(self._snapshot.values(lend=True))

    def _never_draws(self, compiled: Compiled, found: Outcome) -> bool:
        """A backend may draw other numbers, even from its own generator, but must draw some."""
        if not all(map(torch.equal, self._states(), self._first_states)):
            return False
        again = (outcomes.run_on(compiled, self._lent())[1] for _ in range(_RUNS_TO_SHOW_CHANCE))
        return all(_has_the_values(each, found) for each in again)

    def drew_alike(self) -> bool:
        """Whether the run that has just ended has had eager's random numbers."""
        if not all(map(torch.equal, self._states(), self._last_states)):
            return False
        # A GPU's generator only counts, so other ways to draw can leave it in the same state.
        used_gpu = not all(map(torch.equal, self._first_states[1:], self._last_states[1:]))
        return not used_gpu if self._same_draws is None else self._same_draws

    def difference(self, found: Outcome, drew_alike: bool) -> Difference | None:
        """The first part of `found` that nothing explains."""
        counts = [sum(part.kind == RESULT for part in each) for each in (found, self._expected)]
        if counts[0] != counts[1]:
            text = f"is one of {counts[0]} results, and of {counts[1]} uncompiled"
            return Difference(Part(RESULT, 0), "count", text)
        suspects: dict[Part, Suspect | None] = {}  # None for one of another shape
        for part, got in found.items():
            want = self._expected[part]
            if difference := _in_facts(part, got.facts, want.facts):
                return difference
            is_shaped_alike = got.layout.get("shape") == want.layout.get("shape")
            if is_shaped_alike and (difference := _in_facts(part, got.layout, want.layout)):
                return difference
            if got.values is None or want.values is None or are_close(got.values, want.values):
                continue
            if self._is_random and not drew_alike and self._is_drawn(part):
                continue
            exact = (self._widened or self._watched[1])[part].values
            if exact is not None and exact.shape == want.values.shape:
                suspects[part] = (
                    Suspect(got.values, want.values, exact) if is_shaped_alike else None
                )
        return self._unexplained(suspects, found)

    def _unexplained(
        self, suspects: dict[Part, Suspect | None], found: Outcome
    ) -> Difference | None:
        others = self._other_runs()
        while suspects and (other := next(others, None)) is not None:
            for part, suspect in list(suspects.items()):
                if (seen := other.get(part)) is None or seen.values is None:
                    continue
                if suspect:
                    suspect.compare_with(seen.values)
                if suspect.is_excused if suspect else seen.layout != self._expected[part].layout:
                    del suspects[part]
        if not suspects:
            return None
        part = next(iter(suspects))
        if suspect := suspects[part]:
            return Difference(part, VALUES, suspect.describe(bool(self._widened)), suspect.gap)
        return _in_facts(part, found[part].layout, self._expected[part].layout)

    def _other_runs(self) -> Iterator[Outcome]:
        """What eager leaves uninitialised would pass for its error, so it is zero in the first."""
        yield self._watched[1] if self._makes_blanks else self._expected
        yield from map(self._shaken, range(_SHAKEN_RUNS))

    def _is_drawn(self, part: Part) -> bool:
        watched, outcome = self._watched
        values = outcome[part].values
        return watched is None or values is None or watched.depends_on_draws(values)

    def _varied(self, mode: Any, copies: Copies) -> Outcome:
        """Empty if the graph cannot run so."""
        try:
            with self._from_the_start():
                results, outcome = outcomes.run_on(self._plain, copies, mode)
                if self._has_gradients:
                    outcome |= outcomes.gradients_of(results, copies, mode)
                return outcome
        except Exception:
            return {}

    @cached_property
    def _watched(self) -> tuple[Watched | None, Outcome]:
        mode = Watched()
        outcome = self._varied(mode, self._snapshot.tracked(self._snapshot.values()))
        return (mode, outcome) if outcome else (None, self._expected)

    @cached_property
    def _widened(self) -> Outcome:
        watched = self._watched[0] if self._is_random else Watched()
        if watched is None or not Widened.can_repeat(watched.draws):
            return {}
        copies = self._snapshot.tracked(self._snapshot.values(wide=True))
        outcome = self._varied(mode := Widened(watched.draws), copies)
        self._makes_blanks = mode.makes_blanks or not outcome
        return outcome

    def _shaken(self, seed: int) -> Outcome:
        mode, values = Shaken(seed), self._snapshot.values()
        for tensor in filter(has_memory, values):
            with torch.inference_mode(tensor.is_inference()):
                mode.shake(tensor)
        return self._varied(mode, self._snapshot.tracked(values))


def _layouts(inputs: list[Any]) -> list[Any]:
    return [(each.shape, each.stride(), each.grad_fn) for each in filter(has_memory, inputs)]


def _has_the_values(outcome: Outcome, other: Outcome) -> bool:
    pairs = ((outcome[part].values, seen.values) for part, seen in other.items())
    return all(one is None or two is None or are_close(one, two) for one, two in pairs)


def _in_facts(part: Part, got: dict[str, Any], want: dict[str, Any]) -> Difference | None:
    for name, value in want.items():
        if (found := got.get(name)) == value:
            continue
        if kind := SHARED.get(name):
            one, other = (f"no {kind}" if at is None else Part(kind, at) for at in (found, value))
            return Difference(part, name, f"shares memory with {one}, and with {other} uncompiled")
        return Difference(part, name, f"has {found} as {name}, and {value} uncompiled")
    return None
