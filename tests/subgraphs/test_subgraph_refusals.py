"""Functions that cannot be subgraphs: the message, and that trying them leaves no mark."""

import copy
import inspect
import itertools
import random
import types
from unittest import mock

import pytest
import torch

import magneto
from magneto._torch import ambient
from support import CountingBackend, assert_same, seed

TRUE = torch.tensor(True)


def writes_operand(x, state):
    x.add_(1)  # here
    return x + 1


def writes_a_view(x, state):
    x[0] = 5  # here
    return x + 1


def updates_statistics(x, state):
    return state.norm(torch.stack([x, x * 2])).sum(0)  # here


def returns_operand(x, state):
    return x  # here


def returns_a_view(x, state):
    return state.weight.view(3)  # here


def appends(x, state):
    state.items.append(1)  # here
    return x + 1


def pops(x, state):
    return x + state.items.pop()  # here


def clears(x, state):
    state.table.clear()  # here
    return x + 1


def sets_attribute(x, state):
    state.count = 1  # here
    return x + 1


def advances(x, state):
    return x + next(state.counter)  # here


def draws(x, state):
    return x + torch.rand(3) + random.random()  # here


def seeds(x, state):
    torch.manual_seed(5)  # here
    return x + 1


def prints(x, state):
    print("inside")  # here
    return x + 1


def sets_data(x, state):
    state.weight.data = x * 2  # here
    return x + 1


def branches_in_modes(x, state):
    with torch.inference_mode(), torch.autocast("cpu"):
        if x.sum() > 0:  # here
            x = x + 1
    return x + 1


def transforms(x, state):
    return torch.vmap(torch.sin)(x)  # here


CAUSES = {
    writes_operand: "writes to a tensor from outside",
    writes_a_view: "writes to a tensor from outside",
    updates_statistics: "writes to a tensor from outside",
    returns_operand: "returns a tensor from outside",
    returns_a_view: "returns a tensor from outside",
    appends: "an object from outside is changed",
    pops: "an object from outside is changed",
    clears: "an object from outside is changed",
    sets_attribute: "an object from outside is changed",
    sets_data: "an object from outside is changed",
    advances: "an iterator",
    draws: "random is called",
    seeds: "manual_seed is called",
    prints: "print is called",
    branches_in_modes: "the truth of a tensor",
    transforms: "torch.func transform",
}
EACH_ARM = pytest.mark.parametrize("arm", CAUSES, ids=lambda arm: arm.__name__)


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if "# here" in line)


def new_state():
    norm = torch.nn.BatchNorm1d(3).requires_grad_(False)
    return types.SimpleNamespace(
        items=[1, 2], table={"a": 1}, counter=iter(range(9)), weight=torch.ones(3), norm=norm
    )


@EACH_ARM
def test_the_message_has_the_cause_and_the_line(arm):
    @magneto.compile(backend="eager", fullgraph=True)
    def fn(x, state):
        return torch.cond(TRUE, torch.sin, lambda t: arm(t, state), (x,))

    with pytest.raises(magneto.GraphBreakError) as caught:
        fn(torch.ones(3), new_state())
    assert "inside torch.cond" in str(caught.value)
    assert CAUSES[arm] in str(caught.value)
    assert f'{__file__}", line {line_of(arm)}\n' in str(caught.value)


@EACH_ARM
@pytest.mark.parametrize("is_new", [False, True], ids=["given", "made"])
def test_the_native_call_finds_everything_as_it_was(arm, is_new, capsys):
    def fn(x, state):
        if is_new:
            made = {"items": [1, 2], "table": {"a": 1}, "counter": iter(range(9))}
            state = types.SimpleNamespace(**made, weight=x + 1, norm=state.norm)
        y = torch.cond(TRUE, torch.sin, lambda t: arm(t, state), (x * 2,))
        return y + x, state

    def observe(call):
        seed()
        y, state = call(torch.ones(3), new_state())
        state.counter, state.norm = list(state.counter), dict(state.norm.state_dict())
        return y, vars(state), torch.rand(1), random.random(), ambient.current()

    # In place of Dynamo, which refuses these arms too.
    with mock.patch("torch.compile", lambda function, **settings: function):
        backend = CountingBackend()
        compiled, want = magneto.compile(fn, backend=backend), observe(fn)
        for _ in range(2):
            assert_same(observe(compiled), want)
    assert (magneto.stats(compiled).graph_breaks, backend.runs) == (1, 2)
    assert not capsys.readouterr().out


def test_where_eager_raises_so_does_the_break():
    def fn(x):
        return torch.cond(TRUE, lambda t: t.add_(1) * 2, torch.sin, (x,))

    x = torch.ones(3)
    with pytest.raises(Exception) as eager:
        fn(x)
    with pytest.raises(eager.type):
        magneto.compile(fn, backend="eager")(x)
    assert torch.equal(x, torch.ones(3))


def test_an_arm_may_change_what_it_has_made():
    def arm(x):
        parts, named = [], {}
        for index, part in zip(itertools.count(), (row * 2 for row in x)):
            parts.append(part.add_(index))
            named[index] = copy.copy(parts)
        return torch.stack(named[1])

    backend, x = CountingBackend(), torch.ones(2, 3)
    compiled = magneto.compile(
        lambda x: torch.cond(TRUE, arm, torch.sin, (x,)), backend=backend, fullgraph=True
    )
    for _ in range(2):
        assert_same(compiled(x), arm(x))
    assert backend.runs == 1


ZERO = torch.tensor(0)
FORMS = {
    "unlike rank": lambda x: torch.cond(TRUE, torch.sum, torch.sin, (x,)),
    "unlike containers": lambda x: torch.cond(TRUE, lambda: [x + 1], lambda: (x + 1,)),
    "returns a NoneType": lambda x: torch.cond(TRUE, lambda: None, lambda: None),
    "two tensors that share": lambda x: torch.cond(TRUE, *[lambda: (x + 1).chunk(3)] * 2),
    "use share memory": lambda x: torch.cond(TRUE, torch.add, torch.sub, (x, x[:])),
    "no gradient for that": lambda x: torch.cond(TRUE, *[lambda: (x + 1, x.argmax())] * 2),
    "body returns unlike": lambda x: torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, y.double()), (ZERO, x)
    ),
    "condition is not a bool": lambda x: torch.while_loop(lambda y: y < 3, torch.exp, (x,)),
    "returns a tensor from outside": lambda x: torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, y), (ZERO, x)
    ),
}


@pytest.mark.parametrize("cause", FORMS)
def test_results_that_torch_does_not_take(cause):
    compiled = magneto.compile(FORMS[cause], backend="eager", fullgraph=True)
    with pytest.raises(magneto.GraphBreakError, match=cause):
        compiled(torch.ones(3, requires_grad=True))
