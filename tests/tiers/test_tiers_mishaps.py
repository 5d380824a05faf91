"""Interrupts, resets, forks and damage cost at most another build."""

import dataclasses
import gc
import os
import subprocess
import sys
import threading

import pytest
import torch

import magneto
from magneto._tiers import built, job
from magneto._torch.kernels import settings
from magneto._workers import process
from magneto._workers.pool import Outcome, Pool, Ticket, pool
from support import assert_same

ECHO = """
import os
def prepare(): pass
def identity(): return {!r}
def work(request): return os.environ.get(request.decode(), "unset").encode(), True
"""


def square(x):
    return x @ x


def eye():
    return (torch.eye(2),)


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """Makes requests for a quick worker, which replies with a variable of its environment."""
    (tmp_path / "echo_service.py").write_text(ECHO.format(job.worker_identity()))
    monkeypatch.syspath_prepend(tmp_path)

    def ticket(variable="UNSET_VARIABLE"):
        launch = job.worker_launch()
        launch = process.Launch(**{**vars(launch), "module": "echo_service"})
        return Ticket(launch, variable.encode(), lambda reply: None)

    return ticket


@pytest.fixture
def own_pool():
    yield (made := Pool())
    made._close()


def is_served(a_pool, ticket):
    """It gives up where the pool would hang."""

    def serve():
        a_pool.wait_for(a_pool.submit("name", ticket))

    (thread := threading.Thread(target=serve, daemon=True)).start()
    thread.join(30)
    return ticket.outcome is Outcome.REPLIED


def test_a_worker_starts_when_the_current_folder_is_gone(echo, own_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # as in a notebook
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert is_served(own_pool, echo())


def test_a_worker_has_the_environment_of_its_request(echo, own_pool, monkeypatch):
    ticket = echo("TORCHINDUCTOR_SET_LATER")
    monkeypatch.setenv("TORCHINDUCTOR_SET_LATER", "1")
    assert is_served(own_pool, ticket) and ticket.reply == b"unset"


def test_a_fork_while_a_worker_starts_holds_nothing_up(echo, own_pool, monkeypatch):
    def slow_start(*args):
        starting.set()
        forked.wait(0.2)
        return fork_exec(*args)

    starting, forked, fork_exec = threading.Event(), threading.Event(), subprocess._fork_exec
    monkeypatch.setattr(subprocess, "_fork_exec", slow_start)
    own_pool.start_early(echo().launch)
    starting.wait()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(0)
    forked.set()
    try:
        assert is_served(own_pool, echo())
    finally:
        os.write(writing, b".")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)


def test_wait_builds_nothing_that_reset_has_dropped(kernels, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    kernels.gate.clear()
    workers = 4  # at most, and each may have taken a request
    for size in range(2, workers + 3):
        magneto.compile(square, dynamic=False)(torch.eye(size))
    magneto.reset()
    taken = pool.pending
    kernels.gate.set()
    magneto.wait()
    assert (kernels.built, kernels.forms) == (taken, [])


@pytest.mark.parametrize("background", [False, True])
def test_stored_kernels_that_fail_to_load_are_built_again(kernels, monkeypatch, background):
    def fail_once(self):
        monkeypatch.setattr(built.Built, "load", load)
        raise ImportError("a library that they were linked with is gone")

    magneto.compile(square, background=False)(*eye())
    magneto.reset()
    load = built.Built.load
    monkeypatch.setattr(built.Built, "load", fail_once)
    compiled = magneto.compile(square, background=background)
    compiled(*eye())
    magneto.wait()
    kernels.agree(compiled, square, eye, calls=1)
    assert kernels.built == 2


def test_a_run_that_must_repeat_still_waits_after_an_interrupt(kernels, monkeypatch):
    def interrupt(ticket):
        monkeypatch.setattr(pool, "wait_for", open_gate_and_wait)
        raise KeyboardInterrupt

    def open_gate_and_wait(ticket):
        kernels.gate.set()
        Pool.wait_for(pool, ticket)

    compiled = magneto.compile(square, dynamic=True, background=False)
    compiled(torch.eye(3))
    kernels.gate.clear()
    monkeypatch.setattr(pool, "wait_for", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compiled(torch.eye(3).t())
    kernels.agree(compiled, square, lambda: (torch.eye(3).t(),), calls=1)
    assert magneto.stats(compiled).recordings == 1


def test_wait_does_not_compile_under_another_default_dtype(kernels, monkeypatch, request):
    def refuse(self, request):
        raise process.CannotStart

    def blank(x):
        return torch.empty(0), x @ x

    monkeypatch.setattr(process.Worker, "ask", refuse)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    kernels.gate.clear()
    compiled = magneto.compile(blank)
    compiled(*eye())
    kernels.gate.set()
    torch.set_default_dtype(torch.float64)
    magneto.wait()
    torch.set_default_dtype(torch.float32)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            found = compiled(*eye())
        assert_same(found, blank(*eye()))
    assert not any(event.name == "aten::matmul" for event in profile.events())
    assert magneto.stats(compiled).graph_runs == 2


def test_no_worker_builds_for_a_default_tensor_type_of_a_gpu(kernels, monkeypatch, caplog):
    monkeypatch.setattr(settings._C, "_get_default_device", lambda: "cuda")
    caplog.set_level("INFO", "magneto.tiers")
    compiled = magneto.compile(square)
    for _ in range(2):
        assert_same(compiled(*eye()), square(*eye()))
    assert "default tensor type" in caplog.text
    assert (magneto.stats(compiled).graph_runs, kernels.built) == (1, 0)


def test_a_worker_gives_way_only_while_calls_go_on(own_pool, echo):
    def niceness(in_background):
        ticket = echo()
        ticket.launch = dataclasses.replace(ticket.launch, gives_way=in_background)
        own_pool.wait_for(own_pool.submit(object(), ticket))
        [worker] = own_pool.workers
        assert os.getsid(worker.pid) == os.getsid(0)
        return os.getpriority(os.PRIO_PROCESS, worker.pid)

    assert niceness(True) == min(19, os.nice(0) + 10)
    assert niceness(False) == os.nice(0)
    assert job.worker_launch(in_background=True).gives_way != torch.cuda.is_initialized()
