"""Objects that switch a mode for as long as they live."""

import pytest
import torch
from heap_helpers import Box, replayed

import magneto


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


@pytest.mark.parametrize("stored", [False, True])
def test_a_break_in_inference_mode_leaves_the_modes_as_they_were(stored):
    def fn(x, box):
        block = torch.inference_mode()
        if stored:
            box.block = block
        with block:
            y = x + 1
            magneto.graph_break()
            return y, modes()

    call = replayed(fn)
    for run in (call.record, call):
        with torch.enable_grad():
            assert run(torch.ones(1), Box())[1] == (False, True)
            assert modes() == (True, False)


def test_a_finished_inference_block_that_escapes_switches_nothing():
    def fn(x):
        with (block := torch.inference_mode()):
            return x + 1, block

    call = replayed(fn)
    for run in (call.record, call):
        result = run(torch.ones(1))
        during = modes()
        del result
        assert during == (True, False)
