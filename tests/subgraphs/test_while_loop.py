"""`torch.while_loop` in one graph, against eager."""

import pytest
import torch
from subgraph_helpers import agree, backends
from torch import cond, nn, while_loop

GRADIENTS = pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])


@backends("eager", "aot_eager")
@GRADIENTS
def test_a_cond_in_a_loop_of_any_length(backend, grad):
    layer = nn.Linear(3, 3).requires_grad_(grad)

    def body(i, x):
        return i + 1, cond(i % 2 == 0, lambda t: layer(t).tanh(), lambda t: t * 2, (x,))

    def fn(x, count):
        return while_loop(lambda i, x: i < count, body, (torch.tensor(0), x))[1]

    x = torch.randn(2, 3, requires_grad=grad)
    calls = [(x, torch.tensor(count)) for count in (3, 0, 4)]
    weights = list(layer.parameters())
    agree(fn, *calls, backend=backend, weights=weights, holds=["cond", "while_loop"])


@backends("eager")
@GRADIENTS
def test_sizes_vary(backend, grad):
    def fn(x):
        count, y = while_loop(
            lambda i, y: i < x.shape[0],
            lambda i, y: (i + 1, y.sin() + x / y.shape[0]),
            (torch.tensor(0), x * 2),
        )
        return y.view(y.shape[0] * 3), count

    calls = [(torch.randn(rows, 3, requires_grad=grad),) for rows in (2, 4, 5)]
    agree(fn, *calls, backend=backend, recordings=2)


@backends("eager")
def test_one_tensor_is_carried_twice_and_closed_over(backend):
    def fn(x):
        state = torch.tensor(0), x, x
        return while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, a + x, b * 2), state)

    agree(fn, (torch.randn(3, requires_grad=True),), backend=backend)


@backends("eager")
def test_an_int_and_a_dict_are_carried(backend):
    def body(i, state):
        return i + 1, {"sum": state["sum"] + i, "power": state["power"] * 2}

    def fn(x):
        count, state = while_loop(lambda i, state: i < 4, body, (0, {"sum": x, "power": x + 1}))
        return count, state, x + count

    agree(fn, (torch.randn(3),), backend=backend)


@backends("eager")
def test_the_counter_is_an_index(backend):
    def fn(x):
        state = torch.tensor(0), torch.zeros(3)
        return while_loop(lambda i, y: i < len(x), lambda i, y: (i + 1, y + x[i]), state)[1]

    agree(fn, (torch.randn(4, 3),), backend=backend, like=lambda x: x.sum(0))


@backends("eager")
def test_a_loop_in_a_loop(backend):
    def fn(x):
        def outer(i, y):
            state = torch.tensor(0), y
            return i + 1, while_loop(lambda j, z: j < i, lambda j, z: (j + 1, z + x), state)[1] * 2

        return while_loop(lambda i, y: i < 3, outer, [torch.tensor(0), x + 1])

    agree(fn, (torch.randn(3),), backend=backend, holds=["while_loop", "while_loop"])
