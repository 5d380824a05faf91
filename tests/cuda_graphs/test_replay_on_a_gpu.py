"""What only a real device shows: streams, spoiled captures, the allocator and its libraries."""

import gc
import threading

import pytest
import torch
from replay_helpers import real, work, wrapper  # noqa: F401

import magneto
from magneto._backends import GraphInput
from magneto._cuda_graphs import memory, trial
from support import assert_same

# ruff: noqa: F811
pytestmark = pytest.mark.gpu


def wrap(run, x, **facts):
    return wrapper(GraphInput(x), **facts)(run)


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: torch.cuda.synchronize()],
)
@pytest.mark.parametrize("is_random", [False, True])
def test_a_spoiled_capture_leaves_cuda_usable(real, spoil, is_random):
    def run(x):
        y = work(x) + (torch.rand_like(x) if is_random else 1)
        spoil(y)
        return (y @ y,)

    def draws(call):
        torch.manual_seed(0)
        return [call(x) for _ in range(4)], real.randn(3)

    x, stream = real.randn(8, 8), torch.cuda.current_stream()
    assert_same(draws(wrap(run, x, is_random=is_random)), draws(run))
    real.expect(captures=0, failures=1)
    assert torch.cuda.current_stream() == stream and gc.isenabled()
    before = reserved()
    torch.empty(1 << 28, device="cuda")
    assert reserved() == before
    assert torch.ones(4).pin_memory().cuda(non_blocking=True).sum() == 4
    sound = wrap(lambda x: [work(x) @ x], x)
    for _ in range(3):
        assert_same(sound(x), [work(x) @ x])
    real.expect(captures=1, replays=2, failures=1)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_copy_from_the_cpu_is_never_replayed(real, pinned):
    host, x = torch.zeros(8, pin_memory=pinned), real.randn(8)

    def run(x):
        return [work(x) + host.to("cuda", non_blocking=True)]

    wrapped = wrap(run, x)
    for _ in range(4):
        assert_same(wrapped(x), run(x))
    real.expect(captures=0, failures=1)


def test_a_draw_that_nobody_declared_is_never_replayed(real):
    x = real.randn(8)
    wrapped = wrap(lambda x: [work(x) + torch.rand_like(x)], x)
    assert len({wrapped(x)[0].sum().item() for _ in range(6)}) == 6


@pytest.mark.parametrize("is_random", [False, True])
def test_an_interrupt_during_a_capture_gets_out(real, is_random):
    def run(x):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return (work(x),)

    x = real.randn(8)
    wrapped = wrap(run, x, is_random=is_random)
    wrapped(x)
    with pytest.raises(KeyboardInterrupt):
        wrapped(x)
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.rand(4, device="cuda").isfinite().all()


def test_streams_run_side_by_side(real):
    model = real.mlp(256)
    compiled, streams = real.compile(model), [torch.cuda.Stream() for _ in range(2)]
    inputs, results = [real.randn(64, 256) for _ in range(40)], []
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            results.append(compiled(x))
    torch.cuda.synchronize()
    assert_same(results, [model(x) for x in inputs])
    real.expect(captures=2, replays=37)


def test_the_user_can_capture_a_compiled_call(real):
    model, x = real.mlp(), real.randn(4, 16)
    compiled, graph, stream = real.compile(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(4):
            compiled(x)
    with torch.cuda.graph(graph, stream=stream):
        y = compiled(x)
    x.copy_(real.randn(4, 16))
    graph.replay()
    assert_same(y, model(x))
    real.expect(captures=1, replays=2)


def test_another_thread_draws_and_waits_during_a_capture(real):
    x, outcomes = real.randn(8, 8), []
    worked = threading.Event()

    def other():
        total = (x + 1).sum().item()
        torch.rand(4, device="cuda")
        worked.set()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        outcomes.append(total)

    thread, start = threading.Thread(target=lambda: start.wait() and other()), threading.Event()

    def run(x):
        if torch.cuda.is_current_stream_capturing():
            start.set()
            assert worked.wait(10)
            thread.join(0.1)
        return [work(x)]

    wrapped = wrap(run, x)
    thread.start()
    try:
        for _ in range(3):
            assert_same(wrapped(x), [work(x)])
    finally:
        start.set()
        thread.join()
    assert outcomes == [(x + 1).sum().item()]
    real.expect(captures=1, replays=2)


def test_captures_may_go_while_the_user_captures(real):
    x, graph = real.randn(8), torch.cuda.CUDAGraph()
    wrapped = wrap(lambda x: [work(x)], x)
    for _ in range(3):
        wrapped(x)
    with torch.cuda.graph(graph):
        del wrapped
        y = work(x)
    graph.replay()
    assert_same(y, work(x))
    real.expect(captures=1, replays=2)


def test_a_new_thread_can_begin_with_a_replay(real):
    x, results = real.randn(8), []
    wrapped = wrapper(GraphInput(x, static=True))(lambda x: [work(x)])
    for _ in range(2):
        wrapped(x)
    thread = threading.Thread(target=lambda: results.extend(wrapped(x)))
    thread.start()
    thread.join()
    assert_same(results, [work(x)])
    real.expect(captures=1, replays=2)


def test_a_capture_that_finds_no_memory_costs_only_speed(real):
    def run(x):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(1 << 40, device="cuda")
        return [work(x)]

    x = real.randn(8)
    wrapped = wrap(run, x)
    for _ in range(4):
        assert_same(wrapped(x), run(x))
    real.expect(captures=0, failures=1)


def test_the_memory_of_earlier_code_is_returned(real):
    def wide(x):
        return [sum([work(x.repeat(1 << 17)) for _ in range(30)]).sum()]

    x = real.randn(8)
    wrap = wrapper(GraphInput(x))
    first = wrap(wide)
    for _ in range(3):
        first(x)
    before, held = reserved(), memory.gpu(0).held()
    second, first = wrap(lambda x: [work(x)]), None
    for _ in range(3):
        second(x)
    assert held > 100 << 20
    assert torch.cuda.memory_reserved() < before - 0.9 * held
    real.expect(captures=2, replays=4)


def test_scalars_on_the_cpu_are_never_stale(real):
    def fn(x, scale, shift):
        return work(x) * scale + shift

    compiled, x = real.compile(fn, dynamic=True), real.randn(4)
    for scale, shift in [(2.0, 0.25)] + [(2.0, 0.5)] * 5 + [(3.0, 0.5), (2.0, 1.5), (2.0, 0.5)]:
        assert_same(compiled(x, torch.tensor(scale), shift), fn(x, scale, shift))
    real.expect(captures=1, replays=4)


def test_large_results_are_left_uncaptured(real):
    compiled, x = real.compile(work), real.randn(4096, 4096)
    for _ in range(6):
        assert_same(compiled(x), work(x))
    real.expect(captures=0)
    assert real.counts["refusals"] == 1


def test_sizes_share_a_pool_that_goes_with_the_model(real):
    def fn(model, x):
        return model(x)

    def serve(sizes):
        for size in sizes:
            x = real.randn(size, 512)
            for _ in range(4):
                assert_same(compiled(model, x), model(x))
        return memory.gpu(0).held()

    compiled, model = real.compile(fn, dynamic=True), real.mlp(512)
    serve([2000])
    model = None
    before = reserved()
    model = real.mlp(512)
    first = serve([2000])
    assert serve(range(1990, 2000)) < 1.5 * first
    real.expect(captures=12)
    model = None
    assert reserved() <= before
    assert memory.gpu(0).held() == 0


def test_replays_survive_freed_caches_and_workspaces(real):
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3, padding=1), real.mlp(1024)).cuda()
    compiled, x = real.compile(model), real.randn(2, 4, 1024)
    for _ in range(3):
        compiled(x)
    torch._C._cuda_clearCublasWorkspaces()
    reserved()
    bystanders = [torch.ones(1 << 22, device="cuda") for _ in range(8)]
    assert_same(compiled(x), model(x))
    assert all(bool((each == 1).all()) for each in bystanders)
    real.expect(captures=1, replays=2)


def test_a_timed_capture_of_many_small_kernels_is_kept(real):
    def fn(x):
        for _ in range(40):
            x = work(x)
        return x

    real.may_time = True
    compiled, x = real.compile(fn), real.randn(16)
    for _ in range(20):
        assert_same(compiled(x), fn(x))
    real.expect(captures=1, replays=18 - trial.RUNS)
    assert magneto.stats(compiled).recordings == 1
