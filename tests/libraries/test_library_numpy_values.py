"""Whatever joins the graph must give NumPy's result for values that it was not recorded with."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import magneto
from magneto._record import handlers

handlers.load()
from magneto._record.libraries.arrays import graph  # noqa: E402

DTYPES = ["bool", "uint8", "int8", "int64", "float32", "float64"]
UFUNCS = sorted(graph._UFUNCS, key=lambda ufunc: ufunc.__name__)
OTHERS = {
    name: lambda a, b, name=name: [getattr(np, name)(a, axis=axis) for axis in (None, 0, -1)]
    for name in ["sum", "mean", "std", "var", "max", "min", "argmax", "argmin", "any", "cumsum"]
}
OTHERS |= {
    "scalars": lambda a, b: [a + 2, a * 0.1, a < 3, 1 / a, a**2, a == np.float64(0.1), a * True],
    "where": lambda a, b: np.where(a, a, b),
    "clip": lambda a, b: [np.clip(a, 1, b), a.clip(0.5, 2)],
    "casts": lambda a, b: [a.astype(dtype) for dtype in DTYPES],
    "joins": lambda a, b: [np.concatenate([a, b]), np.stack((a, b), -1)],
    "dot": lambda a, b: [a.dot(b), np.linalg.norm(a, axis=1)],
    "mask": lambda a, b: a[b > 1].sum(),
}


def sample(dtype, extreme):
    if not extreme:
        return np.linspace(0.1, 0.9, 9).reshape(3, 3).astype(dtype) + np.ones((), dtype)
    if dtype.startswith("float"):
        values = [np.nan, 0.1, 2.5, np.inf, -0.5, 0.0, -np.inf, -3, -3]
    else:
        limits = np.iinfo("uint8" if dtype == "bool" else dtype)
        values = [limits.max, 0, 1, limits.min, 2, 2, 100, 0, 7]
    return np.array(values).reshape(3, 3).astype(dtype)


def compare(function, left, right):
    """Gives whether it was all in one graph."""

    def program(x, y):
        return function(x.numpy(), y.numpy())

    magneto.reset()
    compiled = magneto.compile(program, backend="eager")
    for extreme in (False, True):
        x = torch.tensor(sample(left, extreme))
        y = torch.tensor(sample(right, extreme).T.copy())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            try:
                wanted = program(x, y)
            except (TypeError, ValueError):
                return False
            got = compiled(x, y)
        for mine, theirs in zip(*([r] if type(r) is not list else r for r in (got, wanted))):
            assert (type(mine), mine.dtype) == (type(theirs), theirs.dtype), (left, right)
            if theirs.dtype.kind == "f":
                np.testing.assert_allclose(mine, theirs, rtol=1e-5, err_msg=f"{left} {right}")
            else:
                np.testing.assert_array_equal(mine, theirs, err_msg=f"{left} {right}")
    stats = magneto.stats(compiled)
    return (stats.graph_breaks, stats.recordings) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs(ufunc):
    pairs = itertools.product(DTYPES, DTYPES if ufunc.nin == 2 else ["bool"])
    function = ufunc if ufunc.nin == 2 else lambda a, b: ufunc(a)
    assert sum(compare(function, *pair) for pair in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_functions(name):
    pairs = itertools.product(DTYPES, ["int8", "float32"])
    assert sum(compare(OTHERS[name], *pair) for pair in pairs)
