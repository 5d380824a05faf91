"""Graph breaks, `fullgraph`, side effects and `is_compiling`."""

import inspect
import threading
from pathlib import Path

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, check

X = torch.arange(4.0)


def explicit(x):
    y = x.sin()
    magneto.graph_break()  # breaks here
    return y.cos()


def branching(x):
    y = x.sin()
    if y.sum() > 0:  # breaks here
        return y.cos()
    return y.tan()


def test_intrinsics_outside_compiled_code():
    assert magneto.graph_break() is None
    assert magneto.is_compiling() is False


@pytest.mark.parametrize("fn", [explicit, branching])
def test_break_leaves_a_graph_on_each_side_at_any_depth(fn):
    def middle(x):
        with torch.no_grad():
            try:
                return fn(x + 1) * 2
            finally:
                x.add_(1)

    check(fn, X, graphs=2)
    assert magneto.stats().graph_breaks >= 1
    check(lambda x: middle(x * 3) - x, X, graphs=2)


@pytest.mark.parametrize(("fn", "cause"), [(explicit, "graph_break"), (branching, "tensor")])
def test_fullgraph_error_gives_the_line_the_cause_and_a_remedy(fn, cause):
    lines, first = inspect.getsourcelines(fn)
    [(number, line)] = [pair for pair in enumerate(lines, first) if "breaks here" in pair[1]]
    compiled = magneto.compile(lambda x: fn(x) + 1, backend="eager", fullgraph=True)
    for _ in range(2):
        with pytest.raises(magneto.GraphBreakError) as caught:
            compiled(X)
        message = str(caught.value)
        assert Path(__file__).name in message and str(number) in message
        assert line.partition("#")[0].strip() in message
        assert cause in message.lower()
        assert "fullgraph" in message


def test_fullgraph_does_not_borrow_a_trace_with_breaks():
    check(explicit, X, graphs=2)
    assert_same(magneto.compile(explicit, backend="eager")(X), explicit(X))
    with pytest.raises(magneto.GraphBreakError):
        magneto.compile(explicit, backend="eager", fullgraph=True)(X)


def test_side_effects_replay():
    class Box:
        pass

    def fn(x, log, table, box):
        log.append(x + 1)
        table["sum"] = x.sum()
        box.last = x.mul_(2)
        return x.cos()

    check(fn, X, [], {}, Box(), fullgraph=True)


@pytest.mark.parametrize("is_compiling", [magneto.is_compiling, torch.compiler.is_compiling])
def test_is_compiling_in_traced_code(is_compiling):
    counter = CountingBackend()
    compiled = magneto.compile(
        lambda x: x + 1 if is_compiling() else x - 1, backend=counter, fullgraph=True
    )
    for _ in range(3):
        assert_same(compiled(X), X + 1)
        assert not is_compiling()
    assert counter.runs >= 2 and magneto.stats(compiled).recordings == 1


def test_is_compiling_is_no_process_wide_flag():
    inside, answered, seen = threading.Lock(), threading.Lock(), []

    def bystander():
        inside.acquire(timeout=60)
        seen.append((torch.compiler.is_compiling(), magneto.is_compiling()))
        answered.release()

    def fn(x):
        y = x + 1
        inside.release()
        answered.acquire(timeout=60)
        return y * torch.compiler.is_compiling()

    inside.acquire(), answered.acquire()
    thread = threading.Thread(target=bystander)
    thread.start()
    assert_same(magneto.compile(fn, backend="eager")(X), X + 1)
    thread.join()
    assert seen == [(False, False)]
