"""Which graphs are captured, for how long, and within what memory."""

import gc
import threading
import weakref

import pytest
import torch
from replay_helpers import rig, simulated, work  # noqa: F401

import magneto
from magneto._cuda_graphs import memory, policy
from magneto._torch import cuda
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
    ("run", "replay", "pays"),
    [
        ((10, 10), (1, 3), True),
        ((10, 15), (1, 14), True),
        ((10, 50), (1, 49), False),
        ((10, 15), (1, 20), False),
        ((2, 2), (3, 1), False),
    ],
)
def test_timing_decides_only_where_it_may(simulated, may_time, run, replay, pays):
    simulated.may_time, gpu = may_time, simulated.simulated
    gpu.run_time, gpu.replay_time = ([each * 1e-10 for each in pair] for pair in (run, replay))
    call_often(simulated.compile(work), work, simulated.randn(4), times=12)
    kept = pays or not may_time
    simulated.expect(captures=1, replays=10 if kept else policy.TRIAL_REPLAYS)
    assert (memory.gpu(0).held() > 0) == kept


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


def test_a_capture_waits_while_another_thread_may_be_drawing(simulated):
    compiled, x = simulated.compile(work), simulated.randn(4)
    held = threading.Lock()
    held.acquire()
    thread = threading.Thread(target=lambda: held.acquire())
    thread.start()
    try:
        for _ in range(5):
            simulated.simulated.draws += 4
            call_often(compiled, work, x, times=1)
        simulated.expect(captures=0)
        call_often(compiled, work, x, times=1)
        simulated.expect(captures=1)
    finally:
        held.release()
        thread.join()


@torch.library.custom_op("replay_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "obstacle"),
    [
        (lambda x: double(x), "custom operator"),
        (lambda x: x[x > 0], "reads values"),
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


@pytest.mark.parametrize(
    ("fn", "obstacle"),
    [
        (lambda x, scale: x * scale.sqrt(), None),
        (lambda x, scale: x * torch.tensor(2.0), None),
        (lambda x, scale: x + torch.arange(4).to(x.device), "computes on the CPU"),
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


def test_it_imports_no_compiler(tmp_path):
    source = """
        import sys
        import magneto._cuda_graphs

        print([name for name in ("torch._dynamo", "torch._inductor.config") if name in sys.modules])
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "[]\n", done.stderr
