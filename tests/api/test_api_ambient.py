"""State that no argument carries is guarded too."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import magneto
from support import assert_same


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


class FunctionSineIsCosine(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


class DispatchSineIsCosine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        return (aten.cos.default if func is aten.sin.default else func)(*args, **(kwargs or {}))


def sensitive(x, weight):
    y = torch.sin(x) @ weight
    scale = 2 if torch.are_deterministic_algorithms_enabled() else 1
    return y * scale, torch.ones(2) + 1


def observe(fn, context, x, weight):
    with context():
        y, made = fn(x, weight)
    gradient = torch.autograd.grad(y.sum(), weight) if y.requires_grad else None
    return [y, y.is_inference(), gradient, made.dtype, made.device]


CAPTURED = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default_dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": lambda: changed(torch.use_deterministic_algorithms, True, False),
}
# Under these a call may run natively, but it must not replay the plain trace.
INTERCEPTING = {
    "default_device": lambda: torch.device("meta"),
    "function_mode": FunctionSineIsCosine,
    "dispatch_mode": DispatchSineIsCosine,
    "saved_tensor_hooks": lambda: torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.detach() * 2, lambda packed: packed
    ),
}
CONTEXTS = CAPTURED | INTERCEPTING


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", CONTEXTS)
def test_change_of_ambient_state_is_noticed(name, backend):
    compiled = magneto.compile(sensitive, backend=backend)
    inputs = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)

    def compare(context):
        assert_same(observe(compiled, context, *inputs), observe(sensitive, context, *inputs))
        return magneto.stats(compiled)

    plain, special = contextlib.nullcontext, CONTEXTS[name]
    with pytest.raises(AssertionError):
        assert_same(observe(sensitive, special, *inputs), observe(sensitive, plain, *inputs))
    compare(plain)
    assert compare(plain).replays == 1
    assert compare(special).replays == 1
    before = compare(special)
    if name in CAPTURED:
        assert (before.recordings, before.replays) == (2, 2)
    after = compare(plain)
    assert (after.recordings, after.graph_runs) == (before.recordings, before.graph_runs + 1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_ad_level(backend):
    compiled = magneto.compile(lambda x: x.sin() * 2, backend=backend)
    x, tangent = torch.randn(3), torch.randn(3)
    for _ in range(2):
        assert_same(compiled(x), x.sin() * 2)
    assert magneto.stats(compiled).replays == 1
    for _ in range(2):
        with forward_ad.dual_level():
            result = compiled(forward_ad.make_dual(x, tangent))
            assert_same(forward_ad.unpack_dual(result).tangent, x.cos() * 2 * tangent)
