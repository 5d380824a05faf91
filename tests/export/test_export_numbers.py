"""Arithmetic on dynamic sizes gives what Python gives, or the program refuses the size."""

import math

import pytest
import torch
import torch.nn.functional as F
from export_helpers import line_with, reloaded
from torch.export import Dim

import magneto
from support import assert_same

SIZES = (2, 3, 4, 5, 6, 9, 16)
SPEC = {"dynamic_shapes": ({0: Dim.AUTO},)}


def counting(size):
    return torch.arange(1, size + 1)


def sizes_served(run, function):
    served = []
    for size in SIZES:
        try:
            got = run(counting(size))
        except (AssertionError, RuntimeError, ValueError):
            continue
        assert_same(got, function(counting(size)))
        served.append(size)
    return tuple(served)


def halved(x):
    return F.interpolate(x.float()[None, None], scale_factor=0.5)


CASES = {
    "product decides": (lambda x: x + 1 if len(x) * 0.5 < 2.2 else x, (2, 3, 4)),
    "ratio decides": (lambda x: x + 1 if len(x) / 2 > 1.7 else x, (4, 5, 6, 9, 16)),
    "int of a float decides": (lambda x: x + 1 if int(len(x) * 0.5) == 2 else x, (4, 5)),
    "root decides": (lambda x: x + 1 if math.sqrt(len(x)) == 2 else x, (4,)),
    "remainder decides": (lambda x: x + 1 if len(x) / 4 % 1 else x, (4, 16)),
    "size decides": (lambda x: x + (halved(x).shape[2] * 2 == len(x)), None),
    "slice may be cut short": (lambda x: x * len(x[: int(len(x) * 1.3) - 2]), None),
    "int wins": (lambda x: x * max(len(x), 0.5), SIZES),
    "int or float wins": (lambda x: x * min(len(x), 4.5), (2, 3, 4)),
    "tie goes to the first": (lambda x: x * max(len(x) / 2, 2), (4, 5, 6, 9, 16)),
    "type follows the winner": (lambda x: x * (max(len(x), 4.5) + 1), (2, 3, 4)),
    "type is converted": (lambda x: x * int(max(1, len(x) * 0.4)), SIZES),
    "type does not matter": (lambda x: x.float() * min(1, len(x) / 5), SIZES),
    "float that is zero": (lambda x: x * (len(x) * 0.0), SIZES),
    "int rounded to tens": (lambda x: x * round(len(x), -1), (4,)),
    "ceiling twice": (lambda x: x * math.ceil(math.ceil(len(x) * 0.7) * 0.7), SIZES),
    "negative floor": (lambda x: x * math.floor(1 - len(x) * 0.5), SIZES),
    "float division": (lambda x: x * (-len(x) // 1.5) + len(x) % 1.5, SIZES),
    "inexact divisor": (lambda x: x * (len(x) // 0.1), (4,)),
    "absolute value": (lambda x: x * abs(3.5 - len(x)), SIZES),
}


@pytest.mark.parametrize("name", CASES)
def test_a_size_is_served_rightly_or_refused(name, request):
    if name == "root decides" and torch.__version__ >= "2.16":
        reason = "torch cannot load a condition on a square root"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=RuntimeError))
    function, expected = CASES[name]
    program = magneto.export(function, (counting(4),), **SPEC)
    captured = magneto.capture(function, **SPEC)(counting(4)).graph_module
    for run in (program.module(), reloaded(program).module(), captured):
        served = sizes_served(run, function)
        assert served == expected if expected else {4, 6} <= set(served)


def test_a_condition_with_a_float_outlives_a_decomposition_and_names_its_line():
    def function(x):
        if len(x) * 0.5 < 2.2:
            return x + 1
        return x

    module = magneto.export(function, (counting(4),), **SPEC).run_decompositions().module()
    assert_same(module(counting(3)), function(counting(3)))
    with pytest.raises(RuntimeError, match=line_with(function, "0.5")):
        module(counting(5))


def test_a_stated_fact_with_a_float_is_checked():
    def function(x):
        chosen = x[x > 2]
        torch._check(chosen.shape[0] * 0.5 < 2)
        return chosen

    module = magneto.export(function, (counting(4),), **SPEC).module()
    assert_same(module(counting(5)), function(counting(5)))
    with pytest.raises(RuntimeError):
        module(counting(6))
