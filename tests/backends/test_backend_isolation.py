import gc
import os
import random
import signal
import threading
import weakref

import pytest
import torch
from backend_helpers import call, compile_fn, described
from torch.multiprocessing.reductions import StorageWeakRef

from magneto._backends.isolation import compile_lock


def test_running_the_examples_changes_nothing_of_the_users():
    def step(weight, low, high, hidden):
        low.add_(1)
        hidden.mul_(2)
        return ((weight * high * torch.rand_like(high)).sum() + hidden.sum(),)

    weight, base = torch.nn.Parameter(torch.ones(3)), torch.zeros(8)
    low, high, hidden = base[0:6:2], base[2:8:2], weight * 3
    seen = {}

    def backend(gm, examples):
        gm(*examples)[0].backward()
        random.random()
        seen.update(examples=examples)
        return gm.forward

    states = torch.get_rng_state(), random.getstate()
    inputs = weight, described(low, written=True), high, described(hidden, written=True)
    compile_fn(backend, step, *inputs)
    assert base.count_nonzero() == 0
    assert hidden.tolist() == [3, 3, 3]
    assert weight.grad is None
    assert (weight._version, base._version, hidden._version) == (0, 0, 0)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()

    examples = seen["examples"]
    assert type(examples[0]) is torch.nn.Parameter
    assert examples[0].data_ptr() == weight.data_ptr()
    assert examples[2].tolist() == [1, 1, 0]
    assert examples[2].stride() == (2,)
    assert not examples[3].is_leaf


def test_a_failed_trace_leaves_grad_mode_and_autocast_alone():
    def fails(x):
        call(x, torch._C._set_grad_enabled, False)
        call(x, torch.amp._enter_autocast, "cpu", torch.bfloat16, True, True)
        return (x.view(7),)

    with pytest.raises(RuntimeError):
        compile_fn(lambda gm, examples: gm(*examples), fails, torch.ones(2))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_keeps_no_tensor_alive(backend, dynamic):
    weight, x = torch.nn.Parameter(torch.ones(4, 4)), torch.ones(3, 4)
    inputs = [weight, described(x, dynamic_dims={0: 2} if dynamic else {})]
    if dynamic:
        compiled = compile_fn(backend, lambda w, x, n: (x @ w,), *inputs, 3)
    else:
        compiled = compile_fn(backend, lambda w, x: (x @ w,), *inputs)
    compiled(weight, x, *[3] * dynamic)[0].sum().backward()
    tensor = weakref.ref(weight)
    storages = [StorageWeakRef(value.untyped_storage()) for value in (weight, x)]
    del weight, x, inputs
    gc.collect()
    assert tensor() is None
    assert all(storage.expired() for storage in storages)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_compile_although_another_thread_held_the_lock():
    held, release = threading.Event(), threading.Event()

    def hold():
        with compile_lock():
            held.set()
            release.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            try:
                compile_fn(lambda gm, examples: gm.forward, lambda x: (x,), torch.ones(1))
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
    finally:
        release.set()
        thread.join()
