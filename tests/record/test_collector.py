"""The garbage collector while a trace is made."""

import gc
import threading

import pytest
import torch

import magneto
from magneto._collector import collecting_seldom


@pytest.fixture(autouse=True)
def thresholds():
    usual = gc.get_threshold()
    gc.set_threshold(555)
    yield gc.get_threshold()
    gc.set_threshold(*usual)


def test_the_program_and_the_backend_see_their_own_settings(thresholds):
    seen = []

    def backend(gm, inputs):
        seen.append((gc.isenabled(), gc.get_threshold()))
        return gm.forward

    def look(x):
        x = x.sin()
        seen.append((gc.isenabled(), gc.get_threshold()))
        return x.cos()

    compiled = magneto.compile(look, backend=backend)
    for _ in range(3):
        compiled(torch.ones(2))
    assert magneto.stats(compiled).graph_runs == 4
    assert seen == [(True, thresholds)] * 5
    assert gc.get_threshold() == thresholds


def test_a_long_recording_sets_off_few_collections():
    def chain(x):
        for _ in range(1000):
            x = x.sin()
        return x

    def count(phase, details):
        phases.append(phase)

    phases = []
    magneto.compile(torch.sin, backend="eager")(torch.ones(2))  # imports
    compiled = magneto.compile(chain, backend="eager")
    gc.callbacks.append(count)
    try:
        compiled(torch.ones(2))
    finally:
        gc.callbacks.remove(count)
    assert magneto.stats(compiled).graphs == 1
    assert phases.count("start") < 10


def test_the_threshold_comes_back_after_an_error(thresholds):
    with pytest.raises(KeyboardInterrupt), collecting_seldom():
        raise KeyboardInterrupt
    assert gc.get_threshold() == thresholds


def test_a_threshold_that_is_set_meanwhile_stays():
    with collecting_seldom():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123


def test_a_collector_that_is_switched_off_stays_off():
    gc.set_threshold(0)
    with collecting_seldom():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0


def test_blocks_may_overlap_across_threads(thresholds):
    entered, may_leave = threading.Event(), threading.Event()

    def outlast():
        with collecting_seldom():
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=outlast)
    with collecting_seldom():
        thread.start()
        entered.wait()
    may_leave.set()
    thread.join()
    assert gc.get_threshold() == thresholds
