"""Errors of the user's, and failures of the machinery."""

import json
import traceback
import warnings

import pytest
import torch

import magneto
from support import assert_same, run_python

X = torch.arange(4.0)


def mismatched(x, index):
    return x @ torch.ones(7)


def raising(x, index):
    raise KeyError("the user's own")


def indexing(x, index):
    return x.index_select(0, index)


def failure(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    frames = traceback.extract_tb(caught.tb)
    lines = [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]
    return type(caught.value), str(caught.value), lines


@pytest.mark.parametrize("inner", [mismatched, raising, indexing])
def test_users_error_is_eagers_with_the_users_lines(inner):
    def outer(x, index):
        return inner(x + 1, index) * 2

    compiled, index = magneto.compile(outer, backend="eager"), torch.tensor([9])
    for _ in range(2):
        assert failure(compiled, X, index) == failure(outer, X, index)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_error_on_replay_is_eagers(backend):
    compiled = magneto.compile(indexing, backend=backend)
    good, bad = torch.tensor([1]), torch.tensor([9])
    for _ in range(2):
        assert_same(compiled(X, good), X[1:2])
    assert magneto.stats(compiled).replays == 1
    assert failure(compiled, X, bad) == failure(indexing, X, bad)
    assert_same(compiled(X, good), X[1:2])


def test_wrong_arguments_give_pythons_error():
    assert failure(magneto.compile(indexing, backend="eager"), X) == failure(indexing, X)


def broken_backend(gm, example_inputs):
    raise NotImplementedError("no kernels today")


def effectful(x, log):
    log.append("before")
    y = x.add_(1).sin()
    magneto.graph_break()
    log.append("after")
    return y * 2


def test_failing_backend_warns_once_and_loses_nothing(monkeypatch):
    def observe(fn):
        x, log = X.clone(), []
        return [[fn(x, log) for _ in range(3)], x, log]

    monkeypatch.delenv("MAGNETO_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = observe(magneto.compile(effectful, backend=broken_backend))
    assert_same(got, observe(effectful))
    [warning] = [each for each in caught if each.category is magneto.MagnetoWarning]
    assert "no kernels today" in str(warning.message)


def test_failing_backend_raises_when_strict():
    with pytest.raises(NotImplementedError, match="no kernels today"):
        magneto.compile(effectful, backend=broken_backend)(X.clone(), [])


WITHOUT_COMPILER = """
    import json, warnings
    import torch, magneto

    log = []

    @magneto.compile
    def fn(x):
        log.append("called")
        return x * 2 + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fn(torch.arange(3.0)).tolist() for _ in range(3)]
        magneto.wait()
    ours = [str(each.message) for each in caught if each.category is magneto.MagnetoWarning]
    print(json.dumps([results, len(log), ours]))
"""


def run_without_compiler(folder, strict):
    return run_python(
        WITHOUT_COMPILER,
        folder,
        CXX=str(folder / "absent"),
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        MAGNETO_STRICT=strict,
    )


def test_missing_compiler_warns_once(tmp_path):
    done = run_without_compiler(tmp_path, strict=None)
    assert done.returncode == 0, done.stderr
    results, calls, [warning] = json.loads(done.stdout)
    assert (results, calls) == ([[1, 3, 5]] * 3, 3)
    assert "C++ compiler" in warning


def test_missing_compiler_raises_when_strict(tmp_path):
    done = run_without_compiler(tmp_path, strict="1")
    assert done.returncode == 1 and not done.stdout
    assert "C++ compiler" in done.stderr
