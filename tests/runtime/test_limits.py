"""Past a limit: one message that names the cause, the right result, and native execution."""

import sys
import time
import warnings

import pytest
import torch

import magneto
from magneto._record import limits as recording_limits
from magneto._runtime import limits
from support import CountingBackend


def observe(fn, calls, **settings):
    counter = CountingBackend()
    compiled = magneto.compile(fn, backend=counter, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in calls:
            torch.testing.assert_close(compiled(*args), fn(*args))
    messages = [str(w.message) for w in caught if w.category is magneto.MagnetoWarning]
    return counter, magneto.stats(compiled), messages


def is_native(probe):
    """Natively, a frame's own variables can be seen; a stand-in has none of them."""
    return probe in sys._getframe(1).f_locals


def count_to(n):
    total = 0
    for i in range(n):
        total += i & 3
    return total


def loop_between_tensor_work(x):
    y = x.sin()
    total = 0
    for i in range(200_000):
        total += i & 3
    return y * total


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


HEAVY = {
    "loop": (loop_between_tensor_work, 1),
    "callee": (lambda x: (x.sin() * count_to(200_000)).cos(), 2),
    "builtin": (lambda x: (x.sin() * sum(i & 3 for i in range(200_000))).cos(), 2),
    "recursion": (lambda x: (x.sin() * fibonacci(23)).cos(), 2),
}


@pytest.mark.parametrize("name", HEAVY)
def test_plain_python_goes_native_and_tensor_work_stays_compiled(name):
    fn, graphs = HEAVY[name]
    counter, stats, messages = observe(fn, [(torch.randn(3),)] * 4)
    assert len(messages) == 1 and "no tensor work" in messages[0] and __file__ in messages[0]
    assert (stats.recordings, len(counter.graphs), counter.runs) == (2, graphs, 2 * graphs)


def test_a_loop_of_breaks_with_no_tensor_work_goes_native():
    def fn(x):
        y = x.sin()
        for _ in range(5 * limits.IDLE_SEGMENTS):
            time.gmtime(0)
        return y + is_native("y")

    counter, _, messages = observe(fn, [(torch.randn(3),)] * 3)
    assert len(messages) == 1 and "no tensor work" in messages[0]
    assert counter.runs == 2


def test_a_graph_that_grows_too_long(monkeypatch):
    monkeypatch.setattr(recording_limits, "GRAPH_NODES", 50)

    def fn(x):
        x = x.sin()
        for _ in range(200):
            x = x + 1
        return x

    counter, stats, messages = observe(fn, [(torch.randn(3),)] * 4)
    assert len(messages) == 1 and "past 50 nodes" in messages[0]
    assert (stats.recordings, counter.runs) == (2, 2)


def test_deep_recursion_and_endless_recursion():
    def descend(x, n):
        return x if n == 0 else descend(x + 1, n - 1)

    counter, stats, messages = observe(descend, [(torch.ones(2), 400)] * 3)
    assert len(messages) == 1 and f"{recording_limits.INLINE_DEPTH} deep" in messages[0]
    assert (stats.recordings, counter.runs) == (1, 2)
    with pytest.raises(RecursionError):
        magneto.compile(descend, backend="eager")(torch.ones(2), -1)


def test_too_many_traces_names_what_changed_and_keeps_the_old_ones():
    calls = [(torch.randn(n),) for n in range(2, magneto.config.recompile_limit + 6)]
    counter, stats, messages = observe(lambda x: x.sin(), calls + calls[:3], dynamic=False)
    assert len(messages) == 1 and "too often, and now x.shape changed" in messages[0]
    assert (stats.recordings, stats.native_calls, counter.runs) == (
        magneto.config.recompile_limit,
        4,
        3,
    )


def test_a_value_that_keeps_changing_becomes_a_break():
    table = {}

    def fn(x, key):
        table[key] = x.sin()
        return table[key].cos()

    counter, stats, messages = observe(fn, [(torch.randn(2), key) for key in range(60)])
    assert (
        not messages and stats.recordings <= 2 * limits.PATIENT_RECORDINGS + 1
    )  # two places need it
    assert counter.runs > 80 and len(counter.graphs) <= 3


def test_unlike_models_of_one_class_do_not_use_up_each_others_traces():
    counter = CountingBackend()
    for width in range(1, magneto.config.recompile_limit + 5):
        model = magneto.compile(torch.nn.Sequential(torch.nn.Linear(2, width)), backend=counter)
        for _ in range(2):
            model(torch.ones(2))
    assert counter.runs == magneto.config.recompile_limit + 4


def test_fullgraph_refuses_what_is_past_a_limit():
    with pytest.raises(magneto.GraphBreakError, match="no tensor work"):
        magneto.compile(loop_between_tensor_work, backend="eager", fullgraph=True)(torch.ones(2))


def test_graphs_grow_with_arms_and_not_with_layers():
    class Block(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.tanh() if y.sum() > 0 else y.sigmoid()

    graphs = []
    for depth in (8, 40):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*[Block(3, 3) for _ in range(depth)])
        counter, _, messages = observe(model, [(torch.randn(3),) for _ in range(8)])
        graphs.append(len(counter.graphs))
        assert not messages and counter.runs > 6 * depth
    assert max(graphs) <= 5
