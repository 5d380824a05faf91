"""What the stored programs call in another file."""

from torch import nn


def EDIT(before, after):
    raise AssertionError("each use is replaced as text")


def outer(x):
    return inner(x) + 1


def inner(x):
    return EDIT(x.sin(), x.cos())


def with_nested(x):
    return sum((lambda t: t * EDIT(2, 3))(row) for row in x)


def with_default(x, gain=EDIT(2, 3)):
    return x * gain


def after_break(x):
    return x - EDIT(1, 2)


def slope(grad):
    return grad * EDIT(2, 3)


def repeated(x):
    return x.repeat(EDIT(2, 3), 1)


class Base(nn.Module):
    def forward(self, x):
        return x + EDIT(1, 2)


class Derived(Base):
    def forward(self, x):
        return super().forward(x) * 2
