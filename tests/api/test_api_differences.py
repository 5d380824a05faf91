"""Known differences from eager in the runtime, the backends and the wrappers. Silent ones first."""

import io
import pickle
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import magneto


def replaying(function, *args, backend="eager"):
    """Records, and gives a callable that asserts that each of its calls replays one graph."""
    compiled = magneto.compile(function, backend=backend, fullgraph=True)
    compiled(*args)

    def replay(*args):
        runs = magneto.stats(compiled).graph_runs
        result = compiled(*args)
        stats = magneto.stats(compiled)
        assert (stats.recordings, stats.graph_runs) == (1, runs + 1)
        return result

    return replay


def leaf():
    return torch.ones(2, requires_grad=True)


def test_an_unused_result_with_an_infinite_slope_gives_nan():
    def function(x):
        return x.sum(), (x - 1).sqrt()

    def gradient(call):
        return torch.autograd.grad(call(x := leaf())[0], x)[0]

    assert gradient(function).tolist() == [1, 1]
    assert gradient(replaying(function, leaf(), backend="aot_eager")).isnan().all()


def test_a_written_input_gets_no_gradient_from_its_graph():
    def function(x):
        return (x.mul_(2) * 3).sum()

    def gradient(call):
        loss = call(hidden := leaf() * 1)
        return torch.autograd.grad(loss, hidden, allow_unused=True)[0]

    assert gradient(function).tolist() == [3, 3]
    assert gradient(replaying(function, leaf() * 1, backend="aot_eager")) is None


def test_second_order_gradients_go_past_results():
    def function(x):
        hidden = x * 2
        return hidden, (hidden**3).sum()

    def curvature(call):
        hidden, loss = call(leaf())
        (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
        return torch.autograd.grad(slope.sum(), hidden, allow_unused=True)[0]

    assert curvature(function).tolist() == [12, 12]
    assert curvature(replaying(function, leaf(), backend="aot_eager")) is None


def test_a_hook_inside_sees_first_and_second_order_gradients_apart():
    def function(x, hook):
        (hidden := x * 2).register_hook(hook)
        return (hidden**2).sum()

    def last_seen(call):
        loss = call(x := leaf(), note)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        seen.clear()
        (loss + slope.sum()).backward()
        return [gradient.tolist() for gradient in seen]

    seen = []
    note = lambda gradient: seen.append(gradient)
    assert last_seen(function) == [[8, 8]]
    assert last_seen(replaying(function, leaf(), note, backend="aot_eager")) == [[4, 4], [4, 4]]


def test_a_backward_from_one_result_frees_what_the_others_need():
    def function(a, b):
        return a.exp().sum(), b.exp().sum()

    for loss in function(leaf(), leaf()):
        loss.backward()
    first, second = replaying(function, leaf(), leaf(), backend="aot_eager")(leaf(), leaf())
    first.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        second.backward()


@pytest.mark.slow
def test_inductors_backward_ignores_an_autocast_block_around_it():
    def function(x, weight):
        return x @ weight

    def gradient(call):
        loss = call(x, weight).sum()
        with torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(loss, weight)[0]

    x, weight = torch.full((1, 1), 1.001), torch.ones(1, 1, requires_grad=True)
    assert gradient(function) == 1
    assert gradient(replaying(function, x, weight, backend="inductor")) == x


@pytest.mark.slow
def test_inductor_does_not_round_between_fused_operations():
    def function(x):
        return (x + 256) - 256

    x = torch.full((2,), 0.5, dtype=torch.bfloat16)
    assert function(x).tolist() == [0, 0]
    assert replaying(function, x, backend="inductor")(x).tolist() == [0.5, 0.5]


def test_output_comes_after_the_graph_has_run():
    def backend(gm, example_inputs):
        return lambda *inputs: (print("graph", file=stream), gm(*inputs))[1]

    def function(x):
        print("before", file=stream)
        return x + 1

    stream = io.StringIO()
    replay = replaying(function, leaf(), backend=backend)
    stream.seek(0)
    replay(leaf())
    assert stream.getvalue().split() == ["graph", "before"]


def test_ctrl_c_is_raised_by_the_next_tensor_operation():
    def interrupted(*inputs):
        raise KeyboardInterrupt

    def function(x):
        log.append("before")
        y = x + 1
        log.append("after")
        return y

    log, compiled = [], magneto.compile(function, backend=lambda gm, inputs: interrupted)
    compiled(leaf())
    log.clear()
    with pytest.raises(KeyboardInterrupt):
        compiled(leaf())
    assert log == ["before"]


def test_ctrl_c_among_the_effects_can_run_a_finally_block_twice():
    def function(x):
        try:
            magneto.graph_break()
            y = x + 1
        finally:
            log.append("finally")
        print("done", file=stream)
        return y

    def interrupt_the_print(frame, event, arg):
        if event == "c_call" and arg is print:
            raise KeyboardInterrupt

    def observe(call):
        log.clear()
        sys.setprofile(interrupt_the_print)
        try:
            with pytest.raises(KeyboardInterrupt):
                call(leaf())
        finally:
            sys.setprofile(None)
        return list(log)

    log, stream, compiled = [], io.StringIO(), magneto.compile(function, backend="eager")
    compiled(leaf())
    assert observe(function) == ["finally"]
    assert observe(compiled) == ["finally", "finally"]
    assert magneto.stats(compiled).recordings == 1


def during_a_compile(action):
    """Runs `action` in another thread while the backend is at work."""

    def backend(gm, example_inputs):
        thread = threading.Thread(target=lambda: results.append(action()))
        thread.start()
        thread.join()
        return gm.forward

    results = []
    replaying(lambda x: x + 1, leaf(), backend=backend)(leaf())
    return results[0]


def test_a_compile_takes_back_the_random_draws_of_other_threads():
    assert torch.equal(during_a_compile(lambda: torch.rand(4)), torch.rand(4))


def test_a_compile_shows_torchs_tracing_state_to_other_threads():
    from torch.fx import _symbolic_trace

    def tracing_state():
        return _symbolic_trace.is_fx_tracing(), nn.Module.__call__ is usual_call

    @torch.library.custom_op("api_differences::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @probe.register_fake
    def _(x):
        thread = threading.Thread(target=lambda: seen.append(tracing_state()))
        thread.start()
        thread.join()
        return torch.empty_like(x)

    seen, usual_call, x = [], nn.Module.__call__, torch.ones(2)
    replaying(lambda x: probe(x), x, backend="aot_eager")(x)
    flag_is_shared = hasattr(_symbolic_trace, "_is_fx_tracing_flag")  # later, each thread has one
    assert tracing_state() == (False, True) and (flag_is_shared, False) in seen


def test_a_pickled_compiled_method_loads_uncompiled():
    compiled, x = magneto.compile(nn.Tanh().forward, backend="eager"), leaf()
    loaded = pickle.loads(pickle.dumps(compiled))
    assert torch.equal(loaded(x), x.tanh()) and magneto.stats().calls == 0
    compiled(x)
    assert magneto.stats().calls == 1


def test_the_type_of_a_compiled_module_lags_after_a_class_swap():
    model = nn.Tanh()
    compiled, x = magneto.compile(model, backend="eager"), leaf()
    model.__class__ = nn.Sigmoid
    assert issubclass(type(compiled), nn.Tanh)
    assert torch.equal(compiled(x), x.sigmoid())
    assert issubclass(type(compiled), nn.Sigmoid) and type(compiled) is not nn.Sigmoid


def test_compiling_a_module_class_changes_it_for_existing_instances():
    class Double(nn.Module):
        def forward(self, x):
            return x * 2

    earlier = Double()
    assert magneto.compile(Double, backend="eager") is Double and "__call__" in vars(Double)
    earlier(leaf()), earlier(leaf())
    assert (magneto.stats(Double).recordings, magneto.stats(Double).graph_runs) == (1, 1)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def under_a_dispatch_mode(function, x):
    with Passing():
        return function(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize(
    "intercept",
    [
        under_a_dispatch_mode,
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.jit._trace.trace(lambda x: function(x), x, check_trace=False)(x),
    ],
    ids=["dispatch_mode", "vmap", "jit_trace"],
)
def test_an_intercepted_call_runs_uncompiled_even_with_fullgraph(intercept):
    compiled, x = magneto.compile(lambda x: x.sin(), backend="eager", fullgraph=True), torch.ones(2)
    assert torch.equal(intercept(compiled, x), x.sin())
    assert magneto.stats(compiled) == magneto.Stats(calls=1, native_calls=1)


def test_an_exponent_that_varies_is_not_special_cased():
    x, compiled = torch.tensor([-torch.inf]), magneto.compile(torch.pow, backend="aot_eager")
    results = [compiled(x, exponent) for exponent in (1.5, 2.5, 0.5)]
    assert magneto.stats(compiled).graph_runs == 1
    assert results[-1].item() == torch.inf and torch.pow(x, 0.5).isnan()


def test_a_patch_inside_torch_is_not_seen(monkeypatch):
    x = -torch.ones(1)
    compiled = replaying(lambda x: torch.nn.functional.relu(x), x, backend="aot_eager")
    monkeypatch.setattr(torch, "relu", torch.neg)
    assert (compiled(x).item(), torch.nn.functional.relu(x).item()) == (0, 1)


def test_a_pop_takes_effect_after_the_graph():
    pool, lengths = [torch.ones(1)] * 3, []

    def backend(gm, _):
        return lambda *args: lengths.append(len(pool)) or gm(*args)

    compiled = magneto.compile(lambda x: pool.pop() + x, backend=backend)
    compiled(torch.ones(1))
    pool.append(pool[0])
    compiled(torch.ones(1))
    assert (lengths, len(pool)) == ([3], 2)


def test_inductor_counts_writes_once_and_drops_a_detach():
    def step(x):
        y = x.add_(1).mul_(2).sin()
        return y, y.detach(), y.data

    def observe(callee):
        y, *others = callee(x := torch.ones(2))
        return x._version, [other is y for other in others]

    compiled = magneto.compile(step, background=False)
    assert observe(compiled) == observe(step) == (2, [False, False])
    assert observe(compiled) == (1, [True, True])


def test_inductor_does_not_tell_kinds_of_writes_apart():
    def bump(x, frozen):
        x.data.add_(1)
        frozen.add_(1)

    compiled, x = magneto.compile(bump, background=False), torch.ones(2)
    compiled(x, torch.ones(2))
    assert x._version == 0
    compiled(x, torch.ones(2))
    assert x._version == 1
    with torch.inference_mode():
        frozen = torch.ones(2)
    with pytest.raises(RuntimeError, match="inference tensor"):
        bump(x, frozen)
    compiled(x, frozen)
