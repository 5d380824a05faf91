"""What torch and ONNX make of an exported program."""

import runpy
from pathlib import Path

import pytest
import torch
from export_helpers import reloaded
from torch import nn
from torch.export import Dim

import magneto
from support import assert_same

aten = torch.ops.aten


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.scale = torch.arange(4.0)

    @torch.inference_mode()
    def forward(self, inputs, factor=2):
        x = self.linear(inputs["x"]) * self.scale
        x = nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        return {"y": x * factor + inputs["bias"][1:, None], "mean": x.sum(0) / x.shape[0]}


def inputs(size):
    return {"x": torch.randn(size, 4), "bias": torch.randn(size + 1)}


@pytest.fixture(scope="module")
def exported():
    n, model = Dim("n", max=64), Model()
    shapes = ({"x": {0: n}, "bias": {0: n + 1}},)
    return model, magneto.export(model, (inputs(3),), dynamic_shapes=shapes)


def test_decompositions_can_preserve_a_composite_operator(exported):
    model, program = exported
    table = torch.export.default_decompositions()
    del table[aten.linear.default]
    for lowered in (first := program.run_decompositions(table), reloaded(first)):
        targets = {node.target for node in lowered.graph.nodes}
        assert aten.linear.default in targets
        assert aten.scaled_dot_product_attention.default not in targets
        for given in (inputs(1), inputs(7)):
            with torch.no_grad():
                assert_same(lowered.module()(given), model(given), loose=True)


def test_its_module_can_be_compiled_and_exported_again(exported):
    model, program = exported
    given = inputs(5)
    compiled = magneto.compile(program.module(), backend="eager")
    again = torch.export.export(program.module(), (given,)).module()
    with torch.no_grad():
        for run in (compiled, compiled, again):
            assert_same(run(given), model(given), loose=True)


@pytest.mark.slow
def test_aot_inductor(exported, tmp_path):
    model, program = exported
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    loaded = torch._inductor.aoti_load_package(path)
    for given in (inputs(1), inputs(7)):
        assert_same(dict(loaded(given)), model(given), loose=True)


@pytest.mark.slow
def test_aot_inductor_takes_assertions(tmp_path):
    def function(x):
        assert (x > -100).all(), 'a "quoted" text'
        return x + 1 if len(x) > 1 and len(x) * 0.5 < 4 else x

    program = magneto.export(function, (torch.randn(4),), dynamic_shapes=({0: Dim("n")},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    loaded = torch._inductor.aoti_load_package(path)
    assert_same(loaded(x := torch.randn(7)), function(x))
    for refused in (torch.randn(8), torch.full((3,), -200.0)):
        with pytest.raises(RuntimeError):
            loaded(refused)


def test_onnx_runtime(exported):
    pytest.importorskip("onnxruntime")
    model, program = exported
    converted = torch.onnx.export(program, verbose=False)
    for given in (inputs(1), inputs(7)):
        assert_same(list(converted(given)), list(model(given).values()), loose=True)


def test_the_example(capsys):
    pytest.importorskip("onnxruntime")
    script = Path(__file__).parents[2] / "examples" / "export_to_onnx.py"
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("agrees with eager") == 2
