"""The cause and the remedy that a user is given for ordinary breaks."""

import dataclasses
import math
import random

import numpy as np
import pytest
import torch

import magneto


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


def message_for(function):
    with pytest.raises(magneto.GraphBreakError) as caught:
        magneto.compile(function, backend="eager", fullgraph=True)(torch.arange(300.0))
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "cause", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "the truth of a tensor", "torch.where"),
        (lambda x: [abs, abs][x.argmin()](x), "a number from a tensor", "torch.cond"),
        (lambda x: x.tolist(), "tolist() of over 256 elements", "Return the tensor"),
        (lambda x: x if random.random() < 0.5 else -x, "a random draw", "pass it in"),
        (lambda x: list(range(random.randint(1, 3))), "a random draw", "pass it in"),
        (lambda x: np.sort(x.numpy()), "only NumPy can compute", "torch's operation"),
        (lambda x: math.sqrt(x.sum()), "sqrt takes plain data", "item()"),
        (lambda x: math.floor(x.sum()), "floor takes plain data", "item()"),
        (lambda x: print(Settings()), "a Settings could change", "f-string"),
        (lambda x: x.to_sparse(), "result of to_sparse", "Move it out"),
        (lambda x: np.percentile(x.numpy(), 50), "effects of percentile", "Move it out"),
        (lambda x: torch._C._jit_get_inline_everything_mode(), "of _jit_get_inline", "Move it out"),
        (lambda x: f"{id(x)}", "this use of an id()", "Move it out"),
    ],
)
def test_the_message_names_the_cause_and_a_remedy_that_fits(function, cause, remedy):
    message = message_for(function)
    assert cause in message
    assert remedy in message


@pytest.mark.parametrize(
    "function",
    [lambda x: x * math.sqrt(x.sum().item()), lambda x: print(f"{Settings()}") or x + 1],
)
def test_following_the_remedy_removes_the_break(function):
    compiled = magneto.compile(function, backend="eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(torch.ones(3)), function(torch.ones(3)))
    assert magneto.stats(compiled).graph_runs == 1
