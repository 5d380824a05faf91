import pytest
import torch

import magneto
from support import CountingBackend, assert_same, check

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.gpu
BACKENDS = ["eager", "aot_eager", "inductor"]


@triton.jit
def scaled_sum(x, y, out, n, scale, BLOCK: tl.constexpr, MODE: tl.constexpr = "add"):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    left, right = tl.load(x + at, mask=at < n), tl.load(y + at, mask=at < n)
    if MODE == "sub":
        right = -right
    tl.store(out + at, left + scale * right, mask=at < n)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) * 2, mask=at < n)


CONFIGS = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 128}, num_warps=4)]
tuned = triton.autotune(CONFIGS, key=["n"], restore_value=["x"])(increment)
guessed = triton.heuristics({"BLOCK": lambda named: triton.next_power_of_2(named["n"])})(increment)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def tuple_grid(x):
    out, n = torch.empty_like(x), x.numel()
    scaled_sum[(triton.cdiv(n, 64),)](x, x.sin(), out, n, 0.5, BLOCK=64)
    return out.cos()


def callable_grid_and_options(x):
    out = torch.zeros_like(x)
    scaled_sum[blocks](x, x * 3, out, x.numel(), 2.0, 32, MODE="sub", num_warps=2)
    return out + 1


def writes_its_input(x):
    before = x * 2
    increment[blocks](x, x.numel(), BLOCK=64)
    return before + x


def autotuned(x):
    y = x * 2
    tuned[blocks](y, y.numel())
    return y.sin()


def with_heuristics(x):
    y = x * 2
    guessed[(1,)](y, y.numel())
    return y.sin()


def wrapped(x):
    y = x * 2
    torch.library.wrap_triton(increment)[blocks](y, y.numel(), BLOCK=64)
    return y


@torch.library.triton_op("magneto_tests::doubled_and_one", mutates_args=())
def doubled_and_one(x: torch.Tensor) -> torch.Tensor:
    return wrapped(x)


def as_an_operator(x):
    return doubled_and_one(x.sin()) + torch.ops.magneto_tests.doubled_and_one(x)


PROGRAMS = [tuple_grid, callable_grid_and_options, writes_its_input, autotuned]
PROGRAMS += [with_heuristics, wrapped, as_an_operator]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_graph(program, backend):
    check(program, torch.randn(200, device="cuda"), backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", [tuple_grid, autotuned])
def test_sizes_are_free_to_vary(program, backend):
    counter = CountingBackend(backend)
    compiled = magneto.compile(program, backend=counter, dynamic=True, fullgraph=True)
    for size in (70, 333, 1000):
        x = torch.randn(size, device="cuda")
        assert_same(compiled(x), program(x), loose=True)
    assert (magneto.stats(compiled).recordings, counter.runs) == (1, 2)


def test_tuning_while_recording_launches_once_on_the_real_tensors():
    kernel = triton.autotune(CONFIGS, key=["n"])(increment)

    def program(x):
        kernel[blocks](x, 100)

    compiled = magneto.compile(program, backend="eager", fullgraph=True)
    x = torch.zeros(100, device="cuda")
    for _ in range(3):
        compiled(x)
    assert x.tolist() == [3.0] * 100
    assert (len(kernel.cache), magneto.stats(compiled).graph_runs) == (1, 2)


def test_another_kernel_is_noticed():
    def program(kernel, x):
        y = x.clone()
        kernel[(1,)](y, 8, BLOCK=8)
        return y

    compiled = magneto.compile(program, backend="eager", fullgraph=True)
    x = torch.full((8,), 5.0, device="cuda")
    assert [compiled(k, x)[0].item() for k in [increment, double] * 2] == [6, 10, 6, 10]
    assert magneto.stats(compiled).recordings == 2


def test_a_constant_that_a_kernel_writes_is_no_longer_one():
    def program(x):
        total = torch.zeros(1, device="cuda")
        scaled_sum[(1,)](x, x, total, 1, 1.0, BLOCK=8)
        return total.item()

    compiled = magneto.compile(program, backend="eager", fullgraph=True)
    assert [compiled(torch.full((1,), v, device="cuda")) for v in (1.0, 2.0)] == [2.0, 4.0]
    assert magneto.stats(compiled).recordings == 1


def test_an_option_that_no_graph_can_hold_is_a_break():
    def program(x):
        y = x * 2
        increment[blocks](y, y.numel(), BLOCK=64, enable_fp_fusion=False)
        return y.sin()

    check(program, torch.randn(200, device="cuda"), graphs=2)
