import math

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Counting, as_float, assert_same, call, compile_fn, described, graph_of

both = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def with_float(backend, fn, *tensors, value=0.5):
    return compile_fn(backend, fn, described(as_float(value), is_float=True), *tensors)


def promotions(f, single, double, narrow, whole, scalar):
    v = f.item()
    results = []
    for x in (single, double, narrow, whole, scalar):
        results += [x * v, v - x, x / v, x > v, x.clamp(max=v), torch.where(x > 1, x, v)]
    return results


def other_uses(f, x):
    v = f.item()
    derived = call(f, math.sqrt, 1 - v**2)
    return (
        x.clone().add_(x, alpha=-v),
        torch.addcdiv(x, x, x + 2, value=derived),
        x.clone().addcmul_(x, x, value=v).lerp_(x, v),
        x.abs() ** v + x % v + x.detach() // v,
        x.masked_fill(x > 0, v) + torch.full_like(x, v) + x.new_full((4,), v),
        call(f, torch.full, (2,), v) + call(f, torch.tensor, v),
        F.leaky_relu(x, v) + x.clamp(-v, 1),
    )


@both
def test_floats_keep_their_precision_and_promotion(backend):
    x = torch.rand(4, dtype=torch.float64) * 3
    tensors = x.float(), x, x.bfloat16(), x.long(), x[0].float()
    counting = Counting(backend)
    compiled = with_float(counting, promotions, *tensors)
    for value in (0.1, 1 + 1e-12, -3.0):
        got, want = (fn(as_float(value), *tensors) for fn in (compiled, promotions))
        assert_same(got, want)
        assert_same(got[6:12], want[6:12], rtol=1e-15, atol=0)
    assert counting.graphs == 1


@both
def test_common_uses_need_no_second_compile(backend):
    x, counting = torch.tensor([-1.3, 0.7, 0.25, 2.2], requires_grad=True), Counting(backend)
    compiled = with_float(counting, other_uses, x)
    for value in (0.5, 0.3, 0.9):
        got, want = (run(as_float(value), x) for run in (compiled, graph_of(other_uses)))
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(sum(y.sum() for y in ys), x) for ys in (got, want)))
    assert counting.graphs == 1


def test_arithmetic_on_floats_raises_as_python_does():
    compiled = with_float("aot_eager", lambda f, x: (x * (1 / f.item()),), torch.ones(2))
    with pytest.raises(ZeroDivisionError):
        compiled(as_float(0.0), torch.ones(2))


def test_floats_combine_with_sizes():
    def mean(f, x, n):
        return (x.sum() * (f.item() / n),)

    counting = Counting("aot_eager")
    compiled = with_float(counting, mean, described(torch.ones(3), dynamic_dims={0: 2}), 3)
    for value, n in ((0.5, 3), (0.7, 6)):
        arguments = as_float(value), torch.ones(n), n
        assert_same(compiled(*arguments), mean(*arguments))
    assert counting.graphs == 1


def raw_aot_eager(gm, examples):
    return torch._dynamo.lookup_backend("aot_eager")(gm, examples)


@pytest.mark.parametrize("backend", ["aot_eager", raw_aot_eager])
def test_other_uses_get_a_variant_for_each_value(backend):
    def norm(f, x):
        return F.layer_norm(x, (4,), eps=f.item()), x * (x.size(0) * f.item())

    x, counting = torch.randn(4), Counting(backend)
    compiled = with_float(counting, norm, x)
    for value in (0.5, 0.1):
        assert_same(compiled(as_float(value), x), norm(as_float(value), x))
    graphs = counting.graphs
    assert_same(compiled(as_float(0.5), x), norm(as_float(0.5), x))
    assert (counting.graphs, counting.runs) == (graphs, 3)
