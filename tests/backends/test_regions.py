"""`nested_compile_region`: what is recorded, what is outlined, and what Inductor makes of it."""

import pytest
import torch

import magneto
from support import check

MARKS = [magneto.nested_compile_region, torch.compiler.nested_compile_region]
either_mark = pytest.mark.parametrize("mark", MARKS, ids=["magneto", "torch"])


def regions_of(gm):
    return [node.meta.get("region") for node in gm.graph.nodes if node.op.startswith("call")]


@either_mark
def test_each_outermost_marked_call_is_numbered_in_a_flat_graph(mark):
    inner = mark(lambda x: x.cos())

    @mark()
    def outer(x, log, *, function=2):
        log.append(function)
        return inner(x.sin()) * function

    def program(x, log):
        x = x + 1
        for _ in range(2):
            x = outer(x, log, function=3)
        return inner(x.relu())

    [gm] = check(program, torch.randn(3), [], fullgraph=True).graphs
    assert regions_of(gm) == [None, 0, 0, 0, 1, 1, 1, None, 2]


@either_mark
def test_a_function_can_be_marked_inside_compiled_code(mark):
    def program(x):
        wave = mark(lambda x: x.sin().cos())
        return wave(wave(x))

    [gm] = check(program, torch.randn(3), fullgraph=True).graphs
    assert regions_of(gm) == [0, 0, 1, 1]


@either_mark
def test_a_break_inside_a_marked_call(mark):
    @mark
    def halves(x):
        x = x.sin()
        magneto.graph_break()
        return x.cos()

    counter = check(lambda x: halves(halves(x).relu()), torch.randn(3), graphs=3)
    assert [regions_of(gm) for gm in counter.graphs] == [[0], [0, None, 1], [0]]


@either_mark
def test_a_marked_function_is_guarded_like_any_other(mark):
    class Scale(torch.nn.Module):
        act = torch.sin

        @mark
        def forward(self, x):
            return self.act(x)

    model, x = Scale(), torch.randn(3)
    compiled = magneto.compile(model, backend="eager", fullgraph=True)
    for model.act in (torch.sin, torch.sin, torch.cos, torch.cos):
        assert torch.equal(compiled(x), model.act(x))
    assert magneto.stats(compiled).recordings == 2


@pytest.mark.parametrize("wrong", [3, torch.nn.Linear])
def test_only_a_function_can_be_marked(wrong):
    with pytest.raises(TypeError, match="marks a function"):
        magneto.nested_compile_region(wrong)
