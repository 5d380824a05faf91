"""An argument that holds no tensor is a constant: its like is served, and any other is refused."""

import decimal
import functools
import logging

import pytest
import torch

import magneto
from support import assert_same


class Scale:
    def __init__(self, factor):
        self.factor, self.log = factor, logging.getLogger(__name__)

    def times(self, x):
        return x * self.factor

    def plus(self, x):
        return x + self.factor


class Slotted:
    __slots__ = ("factor", "unset")

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Exact(decimal.Decimal):
    def __call__(self, x):
        return x * 2


class Table(dict):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


def nested(slope):
    module = torch.nn.LeakyReLU(slope)
    for _ in range(6):
        module = torch.nn.Sequential(module)
    return module


MAKERS = {
    "partial's keyword": lambda n: functools.partial(torch.add, other=n),
    "partial's function": lambda n: functools.partial([torch.add, torch.mul][n - 2], other=5),
    "method's owner": lambda n: Scale(n).times,
    "method's function": lambda n: getattr(Scale(5), ["times", "plus"][n - 2]),
    "slot": Slotted,
    "subclass of a class in C": Exact,
    "attribute of a dict in a partial": lambda n: functools.partial(Table(n)),
    "deep in a module": nested,
}
MAKE_RUNNABLE = {
    "export": lambda function, *args: magneto.export(function, args).module(),
    "capture": lambda function, *args: magneto.capture(function)(*args).graph_module,
}


def apply(x, operation):
    return operation(x)


@pytest.mark.parametrize("how", MAKE_RUNNABLE)
@pytest.mark.parametrize("name", MAKERS)
def test_only_its_like_is_served(name, how):
    make, x = MAKERS[name], torch.tensor([-1.0, 2.0])
    run = MAKE_RUNNABLE[how](apply, x, make(2))
    logging.getLogger(f"{__name__}.{name}.{how}")  # the state of logging is no part of it
    assert_same(run(x, make(2)), apply(x, make(2)))
    with pytest.raises(ValueError, match="Wrong input for operation"):
        run(x, make(3))


def test_a_later_change_to_the_example_is_refused():
    operation, x = Slotted(2), torch.ones(2)
    run = magneto.export(apply, (x, operation)).module()
    operation.factor = 3
    with pytest.raises(ValueError, match="Wrong input for operation"):
        run(x, operation)
