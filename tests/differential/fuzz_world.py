"""The globals of a generated program. Each of the twin worlds runs this file afresh."""

import collections
import contextlib
import contextvars
import copy  # noqa: F401
import functools
import itertools  # noqa: F401
import logging
import math  # noqa: F401
import random  # noqa: F401
import types  # noqa: F401
import warnings  # noqa: F401

import torch

import magneto

LOGGER = logging.getLogger("differential")
Pair = collections.namedtuple("Pair", "left right")
RESULTS = []


class Base:
    def __init__(self, n):
        self.n, self.rate, self.flag, self.anything = n, 0.5, True, None
        self.items, self.table, self.seen = [n, 2], {"a": n}, {1}
        self.queue, self.stream = collections.deque([1, 2]), iter([4, 5, 6])
        self.row, self.peer = torch.ones(3), self

    @property
    def doubled(self):
        return self.n * 2

    @doubled.setter
    def doubled(self, value):
        self.n = value // 2

    def bump(self):
        self.n += 1
        return self.n

    def apply(self, t):
        return t * self.rate + self.level


class Derived(Base):
    def bump(self):
        return super().bump() + 10


class Slotted:
    __slots__ = ("extra", "items", "n")

    def __init__(self, n):
        self.n, self.items = n, [n]


class Key:
    def __init__(self, n):
        self.n = n

    def __hash__(self):
        return hash(self.n)

    def __eq__(self, other):
        return isinstance(other, Key) and self.n == other.n


class Stack(list):
    def __len__(self):
        return super().__len__() + 1


class Scope:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.log.append(7)
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(8 if kind is None else 9)
        return kind is KeyError


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.layers = torch.nn.Sequential(torch.nn.ReLU())
        self.register_buffer("scale", torch.full((3,), 0.5))
        self.steps = 0

    def forward(self, t):
        if self.training:
            self.steps += 1
        return self.layers(self.linear(t)) * self.scale


@contextlib.contextmanager
def setting(value):
    token = SETTING.set(value)
    try:
        yield
    finally:
        SETTING.reset(token)


def shifted(n, by=1):
    return n + by


def remembered(memory=[]):
    return memory


def counted(n):
    for step in range(3):
        n += yield_size(step)
        yield n


def yield_size(step):
    return step + COUNT


def tidy(log):
    """It may be left suspended between calls."""
    try:
        yield len(log)
        yield COUNT
    except KeyError:
        log.append(6)
    yield 2


@functools.lru_cache
def cached(n):
    return n * 2


def paused(value):
    magneto.graph_break()
    return value


def _meddler():
    """A generator that CPython started changes state where no trace can see it."""
    global COUNT
    while True:
        target = yield
        COUNT += 1
        if isinstance(target, list):
            target.append(3)
        elif isinstance(target, dict):
            target["c"] = 3
        else:
            vars(target)["n"] = 3


opaque = _meddler().send
opaque(None)


def spoil(results):
    """Changes what earlier calls gave, which would show in later ones if a trace shared it."""
    for result in results:
        for part in (result[2], *result[1], result[1]) if type(result) is tuple else ():
            if isinstance(part, torch.Tensor):
                if part.is_contiguous() and part.is_floating_point():
                    part.detach().fill_(4)
            elif isinstance(part, list):
                part.append(4)
            elif isinstance(part, dict):
                part["b"] = 4


def rows(count):
    """As many rows as the last call made, if `count` is None."""
    global ROW_COUNT
    ROW_COUNT = ROW_COUNT if count is None else count
    return torch.randn(ROW_COUNT, 3)


def overlapping(count):
    whole = torch.randn(count + 1, 3)
    return whole[:-1], whole[1:]


def _counter():
    count = 0

    def read():
        return count

    def bump():
        nonlocal count
        count += 1
        return count

    return read, bump


_BUMP = Base.bump
COUNT = ROW_COUNT = SETTING = None


def reset(alike=False):
    """New objects. Where they are `alike`, only an alias guard can tell that two became one."""
    for name in ("LATE", "len"):
        globals().pop(name, None)
    for cls, name in ((Base, "extra"), (Base, "n"), (Derived, "level")):
        if name in vars(cls):
            delattr(cls, name)
    Base.level, Base.row, Base.shared, Base.bump = 1, torch.ones(3), [1, 2], _BUMP
    shifted.__defaults__, remembered.__defaults__ = (1,), ([1],)
    read_cell, bump_cell = _counter()
    o = Base(1)
    o.peer = Derived(2)
    state = dict(x=rows(2), y=rows(2), k=1, z=0.5, v=2, o=o, p=Slotted(1))
    state |= dict(a=[1, 2, 0], b=[2, 1], d={"a": 1, "b": 2}, e={"a": 0, 1: 1})
    state |= dict(COUNT=0, RATE=0.25, FLAG=True, NAME="a", GRAD=True, AUTOCAST=False)
    state |= dict(ITEMS=[0, 1], TABLE={"b": 1}, SEEN={0, 2}, BAG=[None], MARKS={})
    state |= dict(QUEUE=collections.deque([0, 1], 3), ORDERED=collections.OrderedDict(a=1, b=2))
    state |= dict(TALLY=collections.Counter(a=1), GROUPS=collections.defaultdict(list))
    state |= dict(STREAM=iter([1, 0, 2, 3]), OTHER=Base(0), SLOTTED=Slotted(2))
    state |= dict(ROW=torch.rand(3), ROWS=[torch.rand(3)], INDEX=torch.tensor([2, 0, 1]))
    state |= dict(NET=Net(), ACTIVATION=torch.tanh, read_cell=read_cell, bump_cell=bump_cell)
    state |= dict(HELD=tidy([]))
    if alike:
        o.peer = Base(1)
        state |= dict(a=[1, 2], b=[1, 2], ITEMS=[1, 2], d={"a": 1}, e={"a": 1}, TABLE={"a": 1})
        state |= dict(OTHER=Base(1), SLOTTED=Slotted(1), SEEN={1}, STREAM=iter([4, 5, 6]))
        state |= dict(QUEUE=collections.deque([1, 2]))
    globals().update(state, SETTING=contextvars.ContextVar("setting", default=0))
