"""`magneto.passes`."""

import pytest
import torch
from export_helpers import reloaded
from torch import fx

import magneto
from magneto import passes
from support import assert_same

aten = torch.ops.aten


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.scale = torch.full((4,), 2.0)

    def forward(self, inputs):
        y = self.linear(inputs["x"])
        before = y * self.scale
        y.add_(self.shift)
        return {"before": before, "after": y.relu()}


def calls(gm):
    nodes = passes.find_nodes(gm, lambda node: node.op.startswith("call"))
    return [(node.target, node.meta.get("stack_trace")) for node in nodes]


@pytest.mark.parametrize(
    "make",
    [
        lambda model, inputs: fx.symbolic_trace(model),
        lambda model, inputs: magneto.capture(model)(inputs).graph_module,
        lambda model, inputs: magneto.export(model, (inputs,)).module(),
    ],
    ids=["traced", "captured", "exported"],
)
@pytest.mark.parametrize("starts", [lambda node: True, lambda node: "add" in node.name])
def test_split_and_inline(make, starts):
    model, inputs = Model(), {"x": torch.randn(3, 4)}
    gm = make(model, inputs)
    code, split = gm.code, passes.split_sequential(gm, starts)
    parts = passes.find_nodes(split, op="call_module")
    assert len(parts) > 1 and all(node.target.startswith("submod_") for node in parts)
    inlined = passes.inline_submodules(split)
    assert calls(inlined) == calls(gm) and gm.code == code
    assert list(inlined.state_dict()) == list(gm.state_dict())
    partly = passes.inline_submodules(split, lambda node: node is parts[0])
    assert not hasattr(partly, "submod_0") and hasattr(partly, "submod_1")
    for module in (gm, split, inlined, partly):
        assert_same(module(inputs), model(inputs))


def test_a_program_with_subgraphs():
    f = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2
    program = magneto.export(f, (x := torch.ones(3),))
    assert passes.count_nodes(program, target=aten.sin) == 0
    assert passes.count_nodes(program, target=aten.sin, recurse=True) == 1
    split = passes.split_sequential(program, lambda node: True)
    for module in (split, passes.inline_submodules(split)):
        assert_same(module(-x), (f(-x),))


def test_replacing_an_output_of_a_program():
    program = magneto.export(lambda x: x.relu(), (x := torch.randn(3),))
    [old] = passes.find_nodes(program, target=aten.relu)
    with program.graph.inserting_after(old):
        new = program.graph.call_function(aten.tanh.default, old.args)
    passes.replace_node(program, old, new)
    assert calls(program) == [(aten.tanh.default, old.meta["stack_trace"])]
    with program.graph.inserting_after(new):
        passes.replace_node(program, new, program.graph.call_function(aten.neg.default, (new,)))
    assert_same(reloaded(program).module()(x), -x.tanh())


def test_a_replacement_that_comes_too_late_changes_nothing():
    gm = fx.symbolic_trace(lambda x: x.sin().cos() + x.tan())
    sin, _, tan = passes.find_nodes(gm, op="call_method")
    before = str(gm.graph)
    with pytest.raises(ValueError, match="cos uses sin before tan"):
        passes.replace_node(gm, sin, tan)
    assert str(gm.graph) == before


def test_tensors_behind_placeholders():
    program = magneto.export(model := Model(), ({"x": torch.randn(3, 4)},))
    held = [passes.tensor_behind(program, n) for n in passes.find_nodes(program, op="placeholder")]
    assert held.pop() is None
    kinds = {"linear.weight": "parameter", "linear.bias": "parameter"}
    assert {e.name: e.kind for e in held} == kinds | {"shift": "buffer", "scale": "constant"}
    assert_same(held[0].tensor, model.linear.weight)
    assert_same(held[-1].tensor, model.scale)
