"""Threads, fork, Ctrl-C and faults of Magneto's own leave everything usable."""

import gc
import os
import signal
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import magneto
from magneto._record import sequences, session
from magneto._record.tensors import builder
from support import CountingBackend, run_python

PACKAGE = os.path.dirname(magneto.__file__)


def guarded(x, log):
    try:
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            y = x @ x
            log.append("first")
            y = y + 1 if y.sum() > 0 else y - 1
        return y.float() * x
    finally:
        log.append("last")


class Interrupter:
    """Raises KeyboardInterrupt as the nth function of Magneto's is entered, as a signal can."""

    def __init__(self, nth):
        self.left = nth

    def __call__(self, frame, event, arg):
        code = frame.f_code
        inside = code.co_filename.startswith((PACKAGE, "<magneto trace"))
        if event == "call" and inside and not code.co_flags & 0x20 and code.co_name != "__del__":
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt


def interrupt(compiled, nth, *args):
    sys.settrace(tracer := Interrupter(nth))
    try:
        compiled(*args)
    except KeyboardInterrupt:
        assert tracer.left == 0
    else:
        assert tracer.left > 0, "the interrupt was swallowed"
    finally:
        sys.settrace(None)
    return tracer.left <= 0


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.autocast_increment_nesting() and torch.autocast_decrement_nesting(),
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_dispatch_stack(),
    )


@pytest.mark.parametrize(("warm", "stride"), [(False, 149), (True, 1)], ids=["recording", "replay"])
def test_ctrl_c_at_any_point(warm, stride):
    x, before = torch.ones(2, 2, requires_grad=True), modes()
    compiled = magneto.compile(guarded, backend=(counter := CountingBackend()))
    compiled(x, [])
    for nth in range(1, 10**6, stride):
        if not warm:
            magneto.reset(compiled)
        interrupted = interrupt(compiled, nth, x, log := [])
        assert modes() == before, f"at call {nth}"
        # A `finally` can run twice: see the known differences from eager.
        assert log.count("first") <= 1 and log.count("last") <= 2, f"at call {nth}"
        if warm or nth % 5 == 0:
            compiled(x, [])
            runs = counter.runs
            torch.testing.assert_close(compiled(x, []), guarded(x, []))
            assert counter.runs == runs + 2
        if not interrupted:
            break
    assert nth > 20 * stride


@pytest.mark.parametrize("moment", ["compiling", "running"])
def test_ctrl_c_in_a_backend_releases_the_programs_lock(moment):
    lock, log = threading.Lock(), []

    def interrupted(*args):
        raise KeyboardInterrupt

    def fn(x):
        with lock:
            log.append("in")
            y = x.sin()
        return y

    backend = interrupted if moment == "compiling" else lambda gm, inputs: interrupted
    compiled = magneto.compile(fn, backend=backend)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(2):
            log.clear()
            compiled(torch.ones(2))
    assert not lock.locked() and log == ["in"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sequences, "new_tuple"),
        (builder.GraphBuilder, "add"),
        (builder.GraphBuilder, "finish"),
        (session.Builder, "replay_effects"),
    ],
)
@pytest.mark.parametrize("nth", [1, 2])
def test_a_fault_costs_one_warning_and_no_effect(owner, name, nth, monkeypatch):
    def fn(x, log):
        log.append((x.add_(1), "before"))
        y = x.add_(1) if x.sum() > 0 else x
        log.append((y, "after"))
        return y * 2

    calls, real = [], getattr(owner, name)

    def faulty(*args):
        calls.append(None)
        if len(calls) == nth:
            raise ZeroDivisionError("planted")
        return real(*args)

    monkeypatch.setenv("MAGNETO_STRICT", "0")
    monkeypatch.setattr(owner, name, faulty)
    compiled, x, log = magneto.compile(fn, backend="eager"), torch.zeros(()), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(x, log).item() for _ in range(3)] == [4, 8, 12]
    assert [text for _, text in log] == ["before", "after"] * 3
    assert ["planted" in str(w.message) for w in caught] == [True]


def test_many_threads_record_and_replay_at_once():
    counter, model = CountingBackend(), nn.Linear(3, 3)

    def fn(x, log):
        y = model(x)
        log.append(y.shape[0])
        return y.relu() if y.sum() > 0 else -y

    compiled, wrong, start = magneto.compile(fn, backend=counter), [], threading.Barrier(6)

    def work(rows):
        start.wait()
        log = []
        with torch.set_grad_enabled(rows % 2 == 0):
            for _ in range(40):
                x = torch.randn(rows, 3)
                got, want = compiled(x, log), fn(x, log)
                if not torch.allclose(got, want) or got.requires_grad != want.requires_grad:
                    wrong.append(rows)
        wrong.extend([] if log == [rows] * 80 else [log])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        threads = [threading.Thread(target=work, args=(rows,)) for rows in range(2, 8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and magneto.stats(compiled).calls == 240 and counter.runs > 300


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_during_a_compile_can_replay_and_compile():
    compiling, forked = threading.Event(), threading.Event()

    def slow_backend(gm, inputs):
        compiling.set()
        forked.wait(60)
        return gm.forward

    x, counter = torch.ones(2), CountingBackend()
    warm = magneto.compile(lambda x: x + 1, backend=counter)
    warm(x)
    thread = threading.Thread(
        target=magneto.compile(lambda x: x * 3, backend=slow_backend), args=(x,)
    )
    thread.start()
    compiling.wait(60)
    if (child := os.fork()) == 0:
        try:
            cold = magneto.compile(lambda x: x - 1, backend=counter)
            results = [f(x).tolist() for f in (warm, cold, cold)]
            os._exit(0 if results == [[2, 2], [0, 0], [0, 0]] and counter.runs == 2 else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dropping_a_model_that_breaks_frees_its_weights(backend):
    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * self.bias if y.sum() > 0 else y

    model = Net(3, 3)
    weights, compiled = weakref.ref(model.weight), magneto.compile(model, backend=backend)
    for rows in (2, 2, 3, 4):
        compiled(torch.ones(rows, 3))
    assert magneto.stats(compiled).graph_runs
    del model, compiled
    gc.collect()
    assert weights() is None


def test_recording_frees_intermediates_when_eager_does():
    alive, most = weakref.WeakSet(), []

    @torch.library.custom_op("interruptions::watched", mutates_args=())
    def watched(x: torch.Tensor) -> torch.Tensor:
        most.append(len(alive))
        alive.add((y := x + 1).untyped_storage())
        return y

    watched.register_fake(torch.empty_like)

    def fn(x):
        for _ in range(10):
            x = watched(x)
        return x

    gc.disable()
    try:
        compiled = magneto.compile(fn, backend="eager", fullgraph=True)
        assert compiled(torch.zeros(2)).tolist() == [10, 10]
    finally:
        gc.enable()
    assert max(most) == 1 and magneto.stats(compiled).graphs == 1


def test_a_program_that_is_interrupted_before_its_trace_is_saved_ends_by_the_signal(tmp_path):
    source = """
        import signal, torch, magneto

        magneto.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
        signal.raise_signal(signal.SIGINT)
    """
    assert run_python(source, tmp_path).returncode == -signal.SIGINT
