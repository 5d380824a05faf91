"""The known differences from eager in tensor code. The silent ones come first."""

import copy
import warnings

import pytest
import torch
from torch import nn

import magneto

SETTINGS = {"factor": 1.0}


@torch.library.custom_op("differences::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * SETTINGS["factor"]


scaled.register_fake(lambda x: torch.empty_like(x))


def replayed(function, *args, backend="eager", **settings):
    compiled = magneto.compile(function, backend=backend, **settings)
    compiled(*args)
    result = compiled(*args)
    assert magneto.stats(compiled).graph_runs == 1
    return result


def test_a_custom_operator_does_not_see_python_writes_from_the_same_graph():
    def function(x):
        SETTINGS["factor"] = 2.0
        y = scaled(x)
        SETTINGS["factor"] = 1.0
        return y

    assert function(torch.ones(1)) == 2
    assert replayed(function, torch.ones(1)) == 1


def test_backward_uses_the_values_of_the_forward_though_data_was_replaced_since():
    def gradient(call):
        weight, x = nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)
        call(weight, x)
        second = call(weight, x)
        call(weight, x)
        second.backward()
        return x.grad

    def function(weight, x):
        weight.data = weight.data * 2
        return weight * x

    assert gradient(function) == 8
    assert gradient(magneto.compile(function, backend="eager", fullgraph=True)) == 4


def test_a_script_function_follows_later_changes_to_what_it_calls():
    global _helper

    def _helper(x):
        return x + 1

    @torch.jit._script.script
    def scripted(x):
        return _helper(x)

    _helper = torch.neg
    assert scripted(torch.ones(1)) == 2
    assert replayed(lambda x: scripted(x), torch.ones(1)) == -1


def test_a_deep_copy_holds_only_the_tensors_own_part_of_the_storage():
    part = torch.arange(4.0)[2:]
    assert copy.deepcopy(part).storage_offset() == 2
    assert replayed(lambda x: copy.deepcopy(x), part).storage_offset() == 0


@pytest.mark.parametrize(("backend", "on_replay"), [("eager", 1), ("aot_eager", 0)])
def test_a_warning_from_cpp_names_another_line_and_may_not_repeat(backend, on_replay):
    compiled = magneto.compile(lambda x: torch.range(0, 2) + x, backend=backend)
    with warnings.catch_warnings(record=True, action="always") as first:
        compiled(torch.ones(3))
    with warnings.catch_warnings(record=True, action="always") as second:
        compiled(torch.ones(3))
    assert any("torch.range" in str(each.message) for each in first)
    assert __file__ not in [each.filename for each in first + second]
    assert len(second) == on_replay


def test_an_error_in_a_script_function_has_pythons_type():
    @torch.jit._script.script
    def scripted(x):
        assert x.dim() == 2
        return x

    with pytest.raises(torch.jit.Error):
        scripted(torch.ones(1))
    with pytest.raises(AssertionError):
        magneto.compile(lambda x: scripted(x), backend="eager")(torch.ones(1))


def test_fullgraph_drops_profiler_labels():
    def function(x):
        with torch.profiler.record_function("my label"):
            return x + 1

    with torch.profiler.profile() as profile:
        replayed(function, torch.ones(1), fullgraph=True)
    assert "my label" not in [event.name for event in profile.events()]
