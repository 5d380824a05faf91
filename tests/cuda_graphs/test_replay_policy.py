"""Which graphs are captured, for how long, and within what memory."""

import gc
import itertools
import sys
import threading
import time
import weakref

import pytest
import torch
from replay_helpers import real, rig, simulated, work, wrapper  # noqa: F401

import magneto
from magneto._backends import GraphInput
from magneto._cuda_graphs import memory, policy, trial
from magneto._cuda_graphs.results import Results
from magneto._tiers.contest import Contest
from magneto._torch import cuda, cuda_exclusion
from support import assert_same, run_python

# ruff: noqa: F811


def call_often(compiled, fn, *args, times=8):
    for _ in range(times):
        assert_same(compiled(*args), fn(*args))


def test_a_few_operations_are_not_worth_it(rig):
    def fn(x):
        return (x + 1).t().unsqueeze(0).squeeze(0).t().view(-1) * 2

    call_often(rig.compile(fn), fn, rig.randn(4, 4))
    rig.expect(captures=0)
    assert rig.facts[0].operations == 2


def test_large_results_are_not_worth_it(simulated):
    simulated.simulated.bytes_per_block = 64 << 20
    call_often(simulated.compile(work), work, simulated.randn(4))
    simulated.expect(captures=0)
    assert simulated.counts["refusals"] == 1


def test_what_a_first_run_allocates_for_tuning_is_overlooked(simulated):
    compiled, x = simulated.compile(work), simulated.randn(4)
    simulated.simulated.bytes_per_block = 64 << 20
    call_often(compiled, work, x, times=2)
    simulated.simulated.bytes_per_block = 1024
    call_often(compiled, work, x, times=3)
    simulated.expect(captures=1, replays=2)


@pytest.mark.parametrize("may_time", [True, False])
@pytest.mark.parametrize(
    ("run", "replay", "replays"),
    [
        ((10, 10), (1, 3), 18 - trial.RUNS),
        ((10, 15), (1, 14), 18 - trial.RUNS),
        ((10, 15), (1, 15), trial.WARM_UP + trial.REPLAYS),
        ((10, 15), (1, 20), trial.WARM_UP + trial.REPLAYS),
        ((2, 2), (3, 1), trial.WARM_UP + trial.REPLAYS),
        ((10, 50), (1, 49), 0),
    ],
)
def test_timing_decides_only_where_it_may(simulated, may_time, run, replay, replays):
    simulated.may_time, gpu = may_time, simulated.simulated
    gpu.run_time, gpu.replay_time = run, replay
    call_often(simulated.compile(work), work, simulated.randn(4), times=20)
    replays = replays if may_time else 18
    simulated.expect(captures=min(replays, 1), replays=replays)
    assert (memory.gpu(0).held() > 0) == (replays > trial.WARM_UP + trial.REPLAYS)


@pytest.mark.parametrize(("busy_run", "captures"), [((10, 50), 1), ((10, 15), 2)])
def test_a_refusal_on_a_busy_gpu_lapses(simulated, busy_run, captures):
    simulated.may_time, gpu = True, simulated.simulated
    compiled, x = simulated.compile(work), simulated.randn(4)
    gpu.run_time, gpu.replay_time = busy_run, (1, 50)
    call_often(compiled, work, x, times=20)
    assert memory.gpu(0).held() == 0
    gpu.run_time, gpu.replay_time = (10, 10), (1, 1)
    call_often(compiled, work, x, times=policy.FIRST_REST + 20)
    simulated.expect(captures=captures)
    assert memory.gpu(0).held() > 0


def test_a_device_that_is_behind_is_never_waited_for(simulated):
    simulated.may_time, gpu = True, simulated.simulated
    compiled, x = simulated.compile(work), simulated.randn(4)
    gpu.is_behind = True
    call_often(compiled, work, x)
    simulated.expect(captures=0)
    gpu.is_behind = False
    call_often(compiled, work, x, times=1)
    simulated.expect(captures=1, replays=1)


@pytest.mark.parametrize(("budget", "captures"), [("0", 0), ("0.1", 0), ("64", 1)])
def test_the_budget(rig, monkeypatch, budget, captures):
    monkeypatch.setenv("MAGNETO_CUDA_GRAPH_MB", budget)
    call_often(rig.compile(work), work, rig.randn(256, 256))
    rig.expect(captures)
    assert memory.gpu(0).held() <= float(budget) * 2**20


def test_sizes_beyond_the_budget_run_uncaptured(simulated, monkeypatch):
    monkeypatch.setenv("MAGNETO_CUDA_GRAPH_MB", "0.1")
    compiled = simulated.compile(work, dynamic=True)
    for size in range(2, 12):
        call_often(compiled, work, simulated.randn(size), times=4)
    assert 0 < simulated.counts["captures"] < 10
    assert 0 < memory.gpu(0).held() <= 0.1 * 2**20


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_bad_budget_is_explained(monkeypatch, text):
    monkeypatch.setenv("MAGNETO_CUDA_GRAPH_MB", text)
    monkeypatch.setattr("magneto._errors._warned", set())
    with pytest.warns(magneto.MagnetoWarning, match="MAGNETO_CUDA_GRAPH_MB.*number of megabytes"):
        assert memory.chosen_budget() is None


def test_no_tensor_is_kept_and_captures_go_with_the_weights(rig):
    def fn(model, x):
        return model(x)

    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(fn)
    results = [compiled(model, x) for _ in range(4)]
    rig.expect(captures=1, replays=2)
    assert memory.gpu(0).held() > 0
    storages = [weakref.ref(t.untyped_storage()) for t in (x, *results, *model.parameters())]
    del model, x, results
    gc.collect()
    assert [each() for each in storages] == [None] * len(storages)
    assert memory.gpu(0).held() == 0


def test_weights_that_are_replaced_often_are_captured_rarely(rig):
    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(model)
    for _ in range(20):
        model[0].bias.data = rig.randn(16)
        call_often(compiled, model, x, times=3)
    assert 1 <= rig.counts["captures"] <= 4


def test_settings_that_choose_kernels_are_noticed(rig):
    def fn(x):
        return torch.nn.functional.scaled_dot_product_attention(x, work(x), x) @ x.mT

    compiled, x = rig.compile(fn), rig.randn(1, 2, 64, 64)
    fn(x)  # torch settles its order of attention kernels on first use
    call_often(compiled, fn, x, times=4)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        call_often(compiled, fn, x, times=3)
    finally:
        matmul.fp32_precision = before
    rig.expect(captures=2, replays=4)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        call_often(compiled, fn, x, times=3)
    call_often(compiled, fn, x, times=1)
    rig.expect(captures=3, replays=8 - magneto.stats(compiled).recordings)


def test_a_capture_by_the_user_is_left_alone(simulated):
    compiled, x = simulated.compile(work), simulated.randn(4)
    simulated.simulated.stream = 7
    call_often(compiled, work, x, times=3)
    simulated.simulated.capturing = True
    call_often(compiled, work, x)
    simulated.expect(captures=1, replays=1)


def test_threads_get_their_own_results(rig):
    model = rig.mlp()
    compiled, outcomes = rig.compile(model), []
    call_often(compiled, model, rig.randn(4, 16), times=3)

    def serve(inputs):
        with torch.no_grad():
            outcomes.append(([compiled(x) for x in inputs], [model(x) for x in inputs]))

    batches = [[rig.randn(4, 16) for _ in range(25)] for _ in range(4)]
    threads = [threading.Thread(target=serve, args=(each,)) for each in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 4
    for got, want in outcomes:
        assert_same(got, want)
    rig.expect(captures=1, replays=101)


def test_which_threads_may_be_using_torch():
    release, held = threading.Event(), threading.Lock()
    held.acquire()
    idle, busy = (threading.Thread(target=f) for f in (release.wait, lambda: held.acquire()))
    try:
        idle.start()
        assert not cuda_exclusion.others_may_be_using_torch()
        busy.start()
        while sys._current_frames()[busy.ident].f_code.co_name != "<lambda>":
            busy.join(0.001)
        assert cuda_exclusion.others_may_be_using_torch()
    finally:
        release.set()
        held.release()
        idle.join()
        busy.join()


def test_a_trace_that_waits_to_be_saved_holds_up_no_capture():
    magneto.compile(work, backend="eager")(torch.ones(4))
    looks = [cuda_exclusion.others_may_be_using_torch() for _ in range(5) if not time.sleep(0.01)]
    assert not all(looks)


@pytest.mark.parametrize("writes", [False, True])
def test_running_out_of_memory_lets_captures_go(simulated, monkeypatch, writes):
    def run(x):
        return [work(x.add_(1) if writes else x)]

    def fail(*args):
        raise torch.OutOfMemoryError

    x = simulated.randn(4)
    wrapped = wrapper(GraphInput(x, written=writes))(run)
    for _ in range(3):
        wrapped(x)
    monkeypatch.setattr(Results, "take", fail)
    expected = x + writes
    if writes:
        with pytest.raises(torch.OutOfMemoryError):
            wrapped(x)
    else:
        assert_same(wrapped(x), [work(x)])
    assert_same(x, expected)
    assert memory.gpu(0).held() == 0


def test_later_code_is_captured_by_its_second_call_and_earlier_captures_go(rig):
    def tuned(x):
        if not tuning:
            tuning.append(torch.empty(1 << 28, device=x.device).shape)
            if rig.simulated:
                rig.simulated.bytes_per_block = 1 << 30
        return [work(x) + 1]

    sizes, tuning = range(2, 10), []
    wrap = wrapper(GraphInput(2), GraphInput(rig.randn(2), dynamic_dims={0: 0}))
    first = wrap(lambda size, x: [work(x)])
    for size in [*sizes] * 3:
        first(size, rig.randn(size))
    rig.expect(captures=len(sizes))
    second, first = wrap(lambda size, x: tuned(x)), None
    assert memory.gpu(0).held() == 0
    for size in [*sizes] * 2:
        x = rig.randn(size)
        assert_same(second(size, x), [work(x) + 1])
    rig.expect(captures=2 * len(sizes))


def test_later_code_is_captured_while_the_device_is_behind(simulated):
    x = simulated.randn(4)
    wrap = wrapper(GraphInput(x), may_time=True)
    for is_behind in (False, True):
        simulated.simulated.is_behind = is_behind
        call_often(wrap(lambda x: [work(x)]), lambda x: [work(x)], x, times=2)
    simulated.expect(captures=2, replays=2)


def test_kernels_do_not_lose_for_the_time_that_their_captures_take(simulated, monkeypatch):
    class Stopwatch:
        def __init__(self, device):
            self.device_seconds = lambda: 0

        def time(self, function, arguments):
            captures = simulated.counts["captures"]
            results = function(*arguments)
            is_slow = simulated.counts["captures"] > captures
            self.host_seconds = 100 if is_slow else 1 if function is kernels else 2
            return results

    weights, verdicts = [simulated.randn(4) for _ in range(30)], []
    wrap = wrapper(GraphInput(weights[0], static=True))
    recorded, kernels = (wrap(lambda x: [work(x)]) for _ in range(2))
    for weight in weights * 2:
        recorded(weight)
    monkeypatch.setattr(cuda, "Stopwatch", Stopwatch)
    contest = Contest(kernels, lambda: recorded, [], 0, verdicts.append)
    for weight in weights * 3:
        contest.run(weight)
    assert set(verdicts) == {True}


def test_code_of_a_few_kernels_is_not_replayed(rig):
    x = rig.randn(4)
    wrapped = wrapper(GraphInput(x))(lambda x: [x.sin().cos()])
    for _ in range(4):
        assert_same(wrapped(x), [x.sin().cos()])
    rig.expect(captures=0)
    assert memory.gpu(0).held() == 0


def test_calls_that_never_recur_are_not_all_remembered(simulated):
    def remembered():
        for _ in range(5000):
            wrapped(next(numbers), x)
        gc.collect()
        return len(gc.get_objects())

    x, numbers = simulated.randn(4), itertools.count()
    wrapped = wrapper(GraphInput(0), GraphInput(x))(lambda number, x: [x])
    first = remembered()
    assert remembered() < first + 100
    simulated.expect(captures=0)


@torch.library.custom_op("replay_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "obstacle"),
    [
        (lambda x: double(x), "custom operator"),
        (lambda x: x[x > 0], "reads values"),
        (lambda x: x * x.sum().item(), "reads values"),
        (lambda x: x[:, 0][x[:, 0] < 99].squeeze() + 1, "asserts on values"),
        (lambda x: torch.fft.fft(x), "fft_fft cannot"),
        (lambda x: torch.linalg.inv(x), "linalg_inv cannot"),
        (lambda x: x.as_strided((2,), (1,), 3), "as_strided cannot"),
    ],
)
def test_operations_that_rule_a_capture_out(rig, fn, obstacle):
    def both(x):
        return work(x), fn(x)

    call_often(rig.compile(both), both, rig.randn(4, 4), times=4)
    assert obstacle in rig.facts[0].obstacle
    rig.expect(captures=0)


ON_THE_CPU = torch.tensor([1, 0])


@pytest.mark.parametrize(
    ("fn", "obstacle"),
    [
        (lambda x, scale: x * scale.sqrt(), None),
        (lambda x, scale: x * torch.tensor(2.0), None),
        (lambda x, scale: x + torch.arange(4).to(x.device), None),
        (lambda x, scale: x[ON_THE_CPU], "computes on the CPU"),
        (lambda x, scale: x * torch.rand(()), "computes on the CPU"),
        (lambda x, scale: x * scale.add_(1), "results on the CPU"),
        (lambda x, scale: (x + 1, scale + 1), "results on the CPU"),
        (lambda x, scale: x * scale.to(x.device, non_blocking=True), "pinned"),
        (lambda x, scale: scale + 1, "one GPU"),
    ],
)
def test_tensors_on_the_cpu(simulated, monkeypatch, fn, obstacle):
    monkeypatch.setattr(cuda, "DEVICE_TYPE", "meta")
    simulated.compile(fn)(torch.ones(4, device="meta"), torch.tensor(4.0))
    [facts] = simulated.facts
    assert facts.obstacle is None if obstacle is None else obstacle in facts.obstacle


@pytest.mark.gpu
def test_a_checked_value_still_raises(real):
    def fn(x):
        if x.isnan().any():
            raise ValueError("not a number")
        return work(x)

    compiled = real.compile(fn)
    call_often(compiled, fn, real.randn(4))
    with pytest.raises(ValueError, match="not a number"):
        compiled(real.randn(4) * torch.nan)
    real.expect(captures=0)


def test_it_imports_no_compiler(tmp_path):
    source = """
        import sys
        import magneto._cuda_graphs

        print([name for name in ("torch._dynamo", "torch._inductor.config") if name in sys.modules])
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.slow
def test_inductors_idle_workers_hold_up_no_capture():
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    pool = SubprocPool(1)
    try:
        assert pool.submit(abs, -1).result() == 1
        assert not all(
            time.sleep(0.01) or cuda_exclusion.others_may_be_using_torch() for _ in range(5)
        )
    finally:
        pool.shutdown()
