"""`magneto.config`. A setting is what was assigned or patched, else its variable, else its default.

Variables are read at each use, so no setting belongs on the path of a replayed call.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar, overload

from magneto import _stances
from magneto._blocks import OpenBlocks, Replaced, calling_within
from magneto._marks import control

T = TypeVar("T")

LOG_TOPICS = (
    *("breaks", "recompiles", "guards", "graphs"),
    *("cache", "tiers", "cuda_graphs", "backends", "distributed"),
)
_UNCHOSEN = object()
_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


def suggestion(name: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class _Kind(NamedTuple):
    """Both functions raise KeyError, TypeError or ValueError for what is not `wanted`."""

    wanted: str
    parse: Callable[[str], Any]
    check: Callable[[Any], Any]


def _of_type(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError
    return value


def _not_negative(number: Any) -> Any:
    if not 0 <= number < math.inf:
        raise ValueError
    return number


def _topics(text: Any) -> str:
    for topic in _of_type(text, str).replace(",", " ").split():
        if topic not in (*LOG_TOPICS, "all"):
            raise ValueError(suggestion(topic, LOG_TOPICS))
    return str(text)


_FLAG = _Kind(
    "True or False (1 or 0)", lambda text: _WORDS[text.lower()], lambda v: _of_type(v, bool)
)
_COUNT = _Kind("a whole number, 0 or more", int, lambda v: _not_negative(_of_type(v, int)))
_MEGABYTES = _Kind("a number of megabytes", float, lambda v: _not_negative(_of_type(v, int, float)))
_FOLDER = _Kind("the path of a folder", str, lambda v: _of_type(os.fspath(v), str))
_TOPICS = _Kind(f'"all", or some of {", ".join(LOG_TOPICS)}', str, _topics)


class _Setting(Generic[T]):
    def __init__(self, kind: _Kind, default: T, meaning: str, also: str | None = None) -> None:
        self.kind, self.default, self.__doc__, self._also = kind, default, meaning, also
        self.patches = OpenBlocks()

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.variable = name, f"MAGNETO_{name.upper()}"

    @overload
    def __get__(self, config: None, owner: type) -> _Setting[T]: ...
    @overload
    def __get__(self, config: Config, owner: type) -> T: ...
    def __get__(self, config: Config | None, owner: type) -> Any:
        if config is None:
            return self
        if self.name in config._chosen:
            return config._chosen[self.name]
        for variable in (self.variable, self._also):
            if variable and (text := os.environ.get(variable, "").strip()):
                return self._parsed(variable, text)
        return self.default

    def __set__(self, config: Config, value: T) -> None:
        config._choose(self.name, self.checked(value))

    def __delete__(self, config: Config) -> None:
        config._choose(self.name, _UNCHOSEN)

    def checked(self, value: Any, name: str | None = None) -> Any:
        if value is None and self.default is None:
            return None
        try:
            return self.kind.check(value)
        except (TypeError, ValueError) as error:
            name = name or f"magneto.config.{self.name}"
            message = f"{name} must be {self.kind.wanted}, not {value!r}."
            raise type(error)(message + _hint(error)) from None

    def _parsed(self, variable: str, text: str) -> Any:
        from magneto._errors import warn_once

        try:
            return self.kind.check(self.kind.parse(text))
        except (KeyError, TypeError, ValueError) as error:
            message = f"{variable}={text!r} is ignored. Set it to {self.kind.wanted}."
            warn_once((variable, text), message + _hint(error))
            return self.default


def _hint(error: Exception) -> str:
    return str(error) if str(error).startswith(" Did you mean") else ""


class Config:
    """Settings for the whole process. `MAGNETO_<NAME>` sets one from the environment.

        magneto.config.recompile_limit = 8
        with magneto.config.patch(strict=True):
            ...

    `del magneto.config.name` goes back to the variable or the default.
    """

    __slots__ = ("_chosen",)
    _chosen: dict[str, Any]

    disable = _Setting(_FLAG, False, "Everything runs uncompiled.", "TORCHDYNAMO_DISABLE")
    strict = _Setting(_FLAG, False, "Raise a fault of Magneto's or a backend's, rather than warn.")
    background = _Setting(_FLAG, True, "If off, as `background=False` everywhere.")
    verify = _Setting(_FLAG, False, "If on, as `verify=True` for what is compiled from now on.")
    recompile_limit = _Setting(
        _COUNT, 24, "Calls of one compiled callable that may record at one site."
    )
    only_allow_pt2_compliant_ops = _Setting(
        _FLAG, False, "A custom operator without `torch.Tag.pt2_compliant_tag` is a break."
    )
    log = _Setting(_TOPICS, "", "Topics to log to stderr, with commas between them.")
    record_limit = _Setting(_COUNT, 1000, "How many of the latest compiles `records()` keeps.")
    repro = _Setting(_FLAG, False, "Write a script that reproduces a backend's failure.")
    debug_dir = _Setting[str | None](_FOLDER, None, "Where such scripts and debug folders go.")
    cache = _Setting(_FLAG, True, "Whether the disk cache is used.")
    cache_dir = _Setting[str | None](_FOLDER, None, "Where the disk cache is.")
    cache_mb = _Setting[float](_MEGABYTES, 4096, "How large the disk cache may grow.")
    cuda_graph_mb = _Setting[float | None](
        _MEGABYTES, None, "The memory that CUDA graphs may hold on each device; 0 turns them off."
    )
    extension = _Setting(_FLAG, True, "Whether guards use the C extension.")

    def __init__(self) -> None:
        object.__setattr__(self, "_chosen", {})

    @control
    def patch(self, **settings: Any) -> Any:
        """Changes settings for a `with` block, or for the calls of a function that it decorates."""
        return _Patch({name: _named(name).checked(value) for name, value in settings.items()})

    def _choose(self, name: str, value: Any) -> None:
        if value is _UNCHOSEN:
            self._chosen.pop(name, None)
        else:
            self._chosen[name] = value
        _stances.note_whether_disabled(self._chosen.get("disable", False))

    def __setattr__(self, name: str, value: Any) -> None:
        _named(name).__set__(self, value)

    def __delattr__(self, name: str) -> None:
        _named(name).__delete__(self)

    def __reduce__(self) -> str:
        return "config"

    def __getattr__(self, name: str) -> _Setting[Any]:
        return _named(name)  # reached only by a name that is none

    def __repr__(self) -> str:
        return f"magneto.config({', '.join(f'{n}={getattr(self, n)!r}' for n in SETTINGS)})"


class _Patch:
    _changing = threading.RLock()

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._open: list[dict[str, Replaced]] = []

    @control
    def __enter__(self) -> None:
        replaced = {}
        with self._changing:
            for name, value in self._settings.items():
                replaced[name] = SETTINGS[name].patches.begin(config._chosen.get(name, _UNCHOSEN))
                config._choose(name, value)
            self._open.append(replaced)

    @control
    def __exit__(self, *error: object) -> None:
        with self._changing:
            for name, replaced in self._open.pop().items():
                now = config._chosen.get(name, _UNCHOSEN)
                config._choose(name, SETTINGS[name].patches.end(replaced, now))

    def __call__(self, fn: Any) -> Any:
        return calling_within(self, fn, "config.patch")


SETTINGS = {name: each for name, each in vars(Config).items() if isinstance(each, _Setting)}
config = Config()


def _named(name: str) -> _Setting[Any]:
    if name not in SETTINGS:
        remedy = suggestion(name, SETTINGS) or f" The settings are: {', '.join(SETTINGS)}."
        raise AttributeError(f"magneto.config has no setting {name!r}.{remedy}")
    return SETTINGS[name]


def misspelt_variables() -> list[str]:
    """A message for each variable that is nearly the name of a setting."""
    known = [each.variable for each in SETTINGS.values()]
    unknown = [name for name in os.environ if name.startswith("MAGNETO_") and name not in known]
    if not unknown:
        return []
    import difflib

    return [
        f"{name} is no setting of Magneto's, and is ignored. Did you mean {close}?"
        for name in unknown
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    ]
