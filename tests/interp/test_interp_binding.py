import itertools

import pytest

from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import NULL
from magneto._interp.binding import bind

FUNCTIONS = [
    lambda: (),
    lambda a, b: (a, b),
    lambda a, b=1, c=2: (a, b, c),
    lambda a, /, b=1, *, c: (a, b, c),
    lambda a=1, /, **more: (a, more),
    lambda *rest, c=3: (c, rest),
    lambda a, b=1, *rest, c, d=2, **more: (a, b, c, d, rest, more),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_binding_agrees_with_cpython(function):
    defaults = function.__defaults__ or ()
    hooks = (
        lambda k: defaults[-k] if k <= len(defaults) else NULL,
        lambda name: (function.__kwdefaults__ or {}).get(name, NULL),
        tuple,
        dict,
    )
    for count, size in itertools.product(range(5), range(4)):
        for names in itertools.permutations(("a", "b", "c", "d", "rest"), size):
            args, kwargs = list(range(10, 10 + count)), {name: name for name in names}
            try:
                expected = list(function(*args, **kwargs))
            except TypeError:
                expected = None
            assert bind(decode(function.__code__), args, kwargs, *hooks) == expected


def test_hooks_are_not_called_for_an_exact_call():
    def f(a, b=1):
        c = a + b
        return c

    assert bind(decode(f.__code__), [1, 2], {}, None, None, None, None) == [1, 2, NULL]
