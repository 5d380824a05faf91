"""Calls go on while kernels are built, and move to them when they are ready."""

import os
import signal
import sys
import threading
import time

import pytest
import torch

import magneto
from magneto._tiers import built, contest, tiers, waiting
from magneto._torch.inductor import USUAL_MODES
from magneto._workers import process
from magneto._workers.pool import pool
from support import assert_same


def wave(x):
    return (x.sin() * 2).cos() + 1


def ones():
    return (torch.ones(8),)


def test_calls_replay_the_recorded_graph_until_kernels_are_built(kernels):
    kernels.gate.clear()
    compiled, x = magneto.compile(wave), torch.randn(8)
    for _ in range(3):
        assert torch.equal(compiled(x), wave(x))
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.graph_runs, kernels.forms) == (1, 2, [])
    kernels.gate.set()
    magneto.wait()
    kernels.agree(compiled, wave, ones, calls=1)
    assert (kernels.forms, magneto.stats(compiled).recordings) == (["LEAN"], 1)


def test_kernels_are_taken_up_without_wait(kernels):
    compiled = magneto.compile(wave)
    compiled(*ones())
    while pool.pending:
        time.sleep(0.01)
    compiled(*ones())
    kernels.agree(compiled, wave, ones, calls=1)


@pytest.fixture(params=["argument", "variable", "deterministic", "distributed"])
def repeatable(request, monkeypatch):
    if request.param == "variable":
        monkeypatch.setenv("MAGNETO_BACKGROUND", "0")
    if request.param == "distributed":
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
    torch.use_deterministic_algorithms(request.param == "deterministic")
    yield {"background": request.param != "argument"}
    torch.use_deterministic_algorithms(False)


def test_a_run_that_must_repeat_waits_and_reads_no_clock(kernels, repeatable, monkeypatch):
    monkeypatch.delattr(tiers, "Contest")
    compiled = magneto.compile(wave, **repeatable)
    compiled(*ones())
    assert kernels.forms == ["LEAN"]
    kernels.agree(compiled, wave, ones, calls=30)


def test_identical_graphs_are_built_once(kernels):
    def twin(y):
        return (y.sin() * 2).cos() + 1

    pair = magneto.compile(wave), magneto.compile(twin)
    for compiled in pair:
        compiled(*ones())
    magneto.wait()
    for compiled in pair:
        kernels.agree(compiled, wave, ones, calls=1)
    assert kernels.built == 1


def test_settings_of_this_process_reach_the_worker_and_the_key(kernels):
    from torch._inductor import config

    for switch in (True, False, True):
        magneto.reset()
        with config.patch({"cpp.enable_loop_tail_vec": switch}):
            magneto.compile(wave, background=False)(*ones())
    assert (kernels.built, len(kernels.forms)) == (2, 3)


def test_a_killed_worker_is_replaced(kernels):
    magneto.compile(torch.tanh, background=False)(*ones())
    kernels.gate.clear()
    compiled = magneto.compile(wave)
    compiled(*ones())
    assert pool.workers
    for worker in list(pool.workers):
        os.kill(worker.pid, signal.SIGKILL)
    kernels.gate.set()
    magneto.wait()
    kernels.agree(compiled, wave, ones, calls=1)


def test_workers_that_keep_dying_cost_only_speed(kernels, monkeypatch):
    def die(self, request):
        raise process.Died

    monkeypatch.setattr(process.Worker, "ask", die)
    compiled = magneto.compile(wave)
    compiled(*ones())
    with pytest.warns(magneto.MagnetoWarning, match="keeps being killed"):
        magneto.wait()
    assert torch.equal(compiled(*ones()), wave(*ones()))
    assert (magneto.stats(compiled).graph_runs, kernels.forms) == (1, [])


def test_with_no_worker_this_process_compiles(kernels, monkeypatch):
    def refuse(self, request):
        raise process.CannotStart

    compiles, original = [], tiers.compile_variant
    monkeypatch.setattr(process.Worker, "ask", refuse)
    monkeypatch.setattr(
        tiers, "compile_variant", lambda *a, **k: compiles.append(1) or original(*a, **k)
    )
    compiled = magneto.compile(wave)
    compiled(*ones())
    magneto.wait()
    assert_same(compiled(*ones()), wave(*ones()), loose=True)
    assert compiles == [1]


def test_a_failed_build_warns_once_and_the_graph_still_runs(kernels, monkeypatch):
    monkeypatch.setenv("MAGNETO_STRICT", "0")
    compiled = magneto.compile(wave, options={"cpu_backend": "missing"})
    compiled(*ones())
    with pytest.warns(magneto.MagnetoWarning, match="The backend inductor failed"):
        magneto.wait()
    assert torch.equal(compiled(*ones()), wave(*ones()))
    assert magneto.stats(compiled).graph_runs == 1


def test_kernels_that_fail_on_their_first_run_lose_no_write(kernels, monkeypatch):
    def bump(x):
        return x.add_(1) * 2

    def broken(x):
        x.add_(100)
        raise RuntimeError("broken kernel")

    monkeypatch.setenv("MAGNETO_STRICT", "0")
    monkeypatch.setattr(built.Built, "load", lambda self: broken)
    kernels.gate.clear()
    compiled, x = magneto.compile(bump), torch.zeros(8)
    for _ in range(3):
        compiled(x)
    kernels.gate.set()
    magneto.wait()
    with pytest.warns(magneto.MagnetoWarning, match="broken kernel"):
        assert compiled(x).tolist() == [8] * 8
    assert compiled(x).tolist() == [10] * 8


def test_a_graph_that_is_refused_later_is_recorded_again(kernels):
    def pick(x, count):
        return torch.nn.functional.avg_pool1d(x, count.item()) + 1

    compiled, args = magneto.compile(pick), (torch.randn(1, 8), torch.tensor(2))
    for _ in range(2):
        compiled(*args)
        magneto.wait()
    kernels.agree(compiled, pick, lambda: args, calls=1)
    assert magneto.stats(compiled).recordings == 2


def test_threads_call_while_kernels_are_swapped_in(kernels):
    compiled, x, errors = magneto.compile(wave), torch.randn(8), []
    compiled(x)

    def hammer():
        try:
            while kernels.runs < 2:
                torch.testing.assert_close(compiled(x), wave(x))
                time.sleep(0.001)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=hammer) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (errors, kernels.forms) == ([], ["LEAN"])


def test_a_fork_gets_kernels_of_its_own(kernels):
    kernels.gate.clear()
    compiled = magneto.compile(wave)
    compiled(*ones())
    if not (child := os.fork()):
        try:
            kernels.gate = threading.Event()
            kernels.gate.set()
            magneto.wait()
            compiled(*ones())
        finally:
            os._exit(0 if kernels.runs == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_wait_shows_progress_on_a_terminal_alone(kernels, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(waiting, "_REFRESH_SECONDS", 0.01)
    kernels.gate.clear()
    magneto.compile(wave)(*ones())
    threading.Timer(0.2, kernels.gate.set).start()
    magneto.wait()
    assert ("Magneto is compiling 1 graph (" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize("kernel_seconds", [0.5, 2.0])
def test_the_faster_tier_is_kept(kernels, monkeypatch, kernel_seconds):
    def clock():  # it moves by one second a reading, and further when the kernels run
        readings.append(None)
        return len(readings) + (kernel_seconds - 1) * kernels.runs

    readings = []
    monkeypatch.setattr(contest, "perf_counter", clock)
    compiled = magneto.compile(wave)
    compiled(*ones())
    magneto.wait()
    for _ in range(12):
        compiled(*ones())
    before = kernels.runs, len(readings)
    for _ in range(10):
        assert_same(compiled(*ones()), wave(*ones()), loose=True)
    assert (kernels.runs - before[0], len(readings)) == (10 * (kernel_seconds < 1), before[1])

    # Only a win of the kernels is remembered.
    magneto.reset()
    for _ in range(6):
        compiled(*ones())
    assert (len(readings) > before[1]) == (kernel_seconds > 1)


@pytest.mark.parametrize(
    ("gains", "kernels_win"),
    [
        ([-0.5, -0.5], None),
        ([-0.5] * 3, True),
        ([0.01] * 3, True),
        ([0.2] * 4, False),
        ([0.05] * 9, None),
        ([-0.1, 0.05] * 2 + [0.05] * 8, False),
    ],
)
def test_the_recorded_graph_needs_clear_evidence(gains, kernels_win):
    assert contest.verdict(gains) is kernels_win


def test_the_usual_modes_are_inductors():
    from torch._inductor import list_mode_options

    assert {mode: list_mode_options()[mode] for mode in USUAL_MODES} == USUAL_MODES


def test_background_must_be_a_flag():
    with pytest.raises(TypeError, match="background must be True or False"):
        magneto.compile(wave, background="no")
