"""When a capture is worth making. Nothing here touches a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

MIN_OPERATIONS = 5  # copying in, launching and copying out cost about as much as this many
MAX_CAPTURES = 1024  # of one graph
MAX_FAILURES = 2
LARGE_RESULT = 8 << 20  # bytes that take longer to compute than a kernel takes to launch
LOOKS = 3  # at what a run allocates, since a first run also allocates for autotuning
DEVICE_BOUND = 3  # times the host's time, from which the device hardly waits for launches
FIRST_REST, REST_GROWTH = 32, 8  # calls before a refusal by the clock is looked at again

_PROMPT_FORMS = 4
_REMEMBERED = 4096
_MANY_PLACES = 32
_WORTHWHILE_REPLAYS = 8
_MOST_PATIENCE = 512  # calls

T = TypeVar("T")


class Notes(dict[int, T], Generic[T]):
    """By hash, which is small: a collision costs only time. The oldest are forgotten."""

    def on(self, subject: Hashable, make: Callable[[], T]) -> T:
        key = hash(subject)
        if key not in self:
            if len(self) >= _REMEMBERED:
                self.pop(next(iter(self)), None)
            return self.setdefault(key, make())
        return self[key]


class Tally:
    count = 0


class Recurrence:
    """Counts the calls of one graph that no capture served, by their form and addresses."""

    def __init__(self) -> None:
        self._calls: Notes[Tally] = Notes()
        self._places: Notes[Tally] = Notes()  # for each form, how many sets of addresses it has had
        self._previous: tuple[int, ...] = ()
        self._patience = 1

    def sight(self, form: Hashable, addresses: tuple[int, ...]) -> int:
        """How many more such calls must come before one is captured."""
        calls = self._calls.on((form, addresses), Tally)
        calls.count += 1
        self._places.on(form, Tally).count += calls.count == 1
        # A capture costs a few runs, so among many sizes one must have come back twice.
        return self._patience + (1 if len(self._places) <= _PROMPT_FORMS else 2) - calls.count

    def restless(self, form: Hashable, addresses: tuple[int, ...]) -> list[int]:
        """Which addresses moved since the last call, once the form has been at many places."""
        previous, self._previous = self._previous, addresses
        if self._places.on(form, Tally).count <= _MANY_PLACES or len(previous) != len(addresses):
            return []
        return [at for at, address in enumerate(addresses) if address != previous[at]]

    def note_loss(self, form: Hashable, addresses: tuple[int, ...], replays: int) -> bool:
        """A capture's weights were freed. True if it had not paid for itself."""
        self._calls.pop(hash((form, addresses)), None)
        wasted = replays < _WORTHWHILE_REPLAYS
        self._patience = min(2 * self._patience**2, _MOST_PATIENCE) if wasted else 1
        return wasted

    def forget(self) -> None:
        self._calls, self._places, self._patience = Notes(), Notes(), 1
