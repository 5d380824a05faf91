"""A checkpoint whose function breaks, or does what eager would do twice, runs natively."""

import contextlib
import random
import time
import types
from functools import partial

import pytest
import torch
from checkpoint_helpers import trained
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import magneto
from support import assert_same

pytestmark = pytest.mark.filterwarnings("error::magneto.MagnetoWarning")


def counts(state, x):
    state.count += 1
    return state.layer(x).sin()


def keeps_a_tensor(state, x):
    state.last = state.layer(x).sin()
    return state.last * 2


def has_batch_statistics(state, x):
    return state.layer(state.norm(x)).sin()


def writes_to_a_buffer(state, x):
    state.total.data.add_(1)
    return state.layer(x).sin()


def sleeps(state, x):
    y = nn.functional.dropout(state.layer(x))
    time.sleep(0)
    return nn.functional.dropout(y).sin()


def branches(state, x):
    y = state.layer(x)
    return y.sin() if y.square().sum() > 0 else y


def draws_in_python(state, x):
    return (state.layer(x) * random.random()).sin()


def advances_an_iterator(state, x):
    return state.layer(x).sin() * (next(state.steps) >= 0)


def prints(state, x):
    print("layer")
    return state.layer(x).sin()


def differs_once_compiled(state, x):
    state.count += 1
    y = state.layer(x).sin()
    return y.exp().log() if torch.compiler.is_compiling() else y


def new_state():
    torch.manual_seed(0)
    layers = {"layer": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8), "total": torch.zeros(2)}
    return types.SimpleNamespace(count=0, last=None, steps=iter(range(99)), **layers)


def assert_runs_natively(function, capsys, cause):
    """`function` takes a state and a tensor, and has other work before and after its checkpoint."""
    compiled = magneto.compile(function, backend="eager")
    got, want = new_state(), new_state()

    def observe(call, state, x):
        outcome = trained(partial(call, state), list(state.layer.parameters()), x)
        seen = state.count, state.last, state.total, state.norm.state_dict(), next(state.steps)
        return outcome, seen, random.random(), capsys.readouterr().out

    for x in torch.randn(4, 4, 8):
        assert_same(observe(compiled, got, x), observe(function, want, x))
    counted = magneto.stats(compiled)
    assert (counted.recordings, counted.graph_runs) == (2, 4)
    with pytest.raises(magneto.GraphBreakError, match=f"(?s)inside a checkpoint.*{cause}"):
        observe(magneto.compile(function, backend="eager", fullgraph=True), got, x)
    assert torch.is_grad_enabled()
    assert x.requires_grad_().exp().grad_fn._raw_saved_result.unpack_hook is None


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (counts, "changes an object"),
        (keeps_a_tensor, "changes an object"),
        (has_batch_statistics, "writes to a tensor"),
        (writes_to_a_buffer, "writes to a tensor"),
        (sleeps, r"time.sleep\(0\)"),
        (branches, "truth of a tensor"),
        (draws_in_python, "draws from a generator"),
        (advances_an_iterator, "changes an object"),
        (prints, "prints"),
        (differs_once_compiled, "changes an object"),
    ],
)
def test_every_call_does_what_eager_does(body, cause, use_reentrant, capsys):
    def function(state, x):
        return checkpoint(body, state, x * 2, use_reentrant=use_reentrant) + 1

    assert_runs_natively(function, capsys, cause)


def test_a_change_to_an_object_from_the_same_call(capsys):
    def function(state, x):
        state.last = log = []
        return checkpoint(lambda a: log.append(1) or a.sin(), x * 2, use_reentrant=False) + 1

    assert_runs_natively(function, capsys, "changes an object")


def test_a_change_to_a_variable_of_the_caller(capsys):
    def function(state, x):
        scale = 1

        def body(a):
            nonlocal scale
            scale *= 2
            return (a * scale).sin()

        return checkpoint(body, x * 2, use_reentrant=False) + 1

    assert_runs_natively(function, capsys, "changes an object")


def test_a_write_to_a_tensor_from_the_same_call(capsys):
    def function(state, x):
        state.last = total = torch.zeros(8).add_(1)
        return checkpoint(lambda a: (a + total.add_(1)).sin(), x * 2, use_reentrant=False) + 1

    assert_runs_natively(function, capsys, "writes to a tensor")


def test_an_inner_checkpoint_takes_the_outer_one_with_it(capsys):
    def function(state, x):
        def outer(a):
            a = checkpoint(state.layer, a, use_reentrant=False).sin()
            return checkpoint(counts, state, a, use_reentrant=False).cos()

        return checkpoint(outer, x * 2, use_reentrant=False) + 1

    assert_runs_natively(function, capsys, "changes an object")


def counting_policy(state, context, operator, *args, **kwargs):
    state.count += operator is torch.ops.aten.sin.default
    return False


def own_contexts():
    return contextlib.nullcontext(), contextlib.nullcontext()


FORMS = {
    "fresh_draws": (
        lambda state, x: checkpoint(
            nn.functional.dropout, x, use_reentrant=False, preserve_rng_state=False
        ),
        "preserve_rng_state",
    ),
    "own_contexts": (
        lambda state, x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=own_contexts),
        "context_fn",
    ),
    "policy_with_effects": (
        lambda state, x: checkpoint(
            torch.sin,
            x,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(
                partial(counting_policy, state)
            ),
        ),
        "policy",
    ),
    "reentrant_list": (
        lambda state, x: checkpoint(lambda a: (a.sin(), [a.cos()]), x, use_reentrant=True)[1][0],
        "container",
    ),
    "reentrant_constant": (
        lambda state, x: checkpoint(lambda a: (a.sin(), a.detach() * 2), x, use_reentrant=True)[0],
        "no gradient",
    ),
    "reentrant_asks_for_grad_mode": (
        lambda state, x: checkpoint(
            lambda a: a * (1 + torch.is_grad_enabled()), x, use_reentrant=True
        ),
        "grad mode",
    ),
    "reentrant_asks_a_tensor": (
        lambda state, x: checkpoint(
            lambda a: a * (1 + a.sin().requires_grad), x, use_reentrant=True
        ),
        "other work",
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_that_break(name, capsys):
    form, cause = FORMS[name]
    assert_runs_natively(lambda state, x: form(state, x * 2) + 1, capsys, cause)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("body", [lambda a: a.view(7), lambda a: [a.sin()][1]])
def test_an_error_closes_the_checkpoint(body, use_reentrant):
    def function(x):
        try:
            return checkpoint(body, x, use_reentrant=use_reentrant)
        except (RuntimeError, IndexError):
            pass  # torch 2.11 leaves its hooks on for as long as the error lives
        return x.exp()

    compiled = magneto.compile(function, backend="eager")
    for x in torch.randn(4, 3):
        assert_same(trained(compiled, [], x), trained(function, [], x))
    assert magneto.stats(compiled).graph_runs > 0


def test_known_difference_the_backward_repeats_the_forward_that_ran():
    settings = {"scale": 2.0}

    def function(x):
        return checkpoint(lambda a: (a * settings["scale"]).sin(), x, use_reentrant=False)

    compiled = magneto.compile(function, backend="eager", fullgraph=True)
    x = torch.ones(3, requires_grad=True)
    results = [function(x), compiled(x), compiled(x)]
    settings["scale"] = 3.0
    slopes = [torch.autograd.grad(result.sum(), x)[0] for result in results]
    assert_same(slopes, [2 * (x.detach() * scale).cos() for scale in (3, 2, 2)])


def test_known_difference_a_reentrant_checkpoint_allows_autograd_grad():
    function = partial(checkpoint, torch.sin, use_reentrant=True)
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        torch.autograd.grad(function(x).sum(), x)
    compiled = magneto.compile(function, backend="eager", fullgraph=True)
    for _ in range(2):
        assert_same(torch.autograd.grad(compiled(x).sum(), x)[0], x.detach().cos())
