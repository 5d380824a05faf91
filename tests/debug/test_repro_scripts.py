"""A backend's failure becomes a small script, which fails in a new process."""

import ast
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import debug_backends as faulty
import pytest
import torch
from debug_helpers import messages
from torch import nn

import magneto
from magneto._debug import shrinking
from support import CountingBackend, assert_same, run_python, seed

WITHOUT_MAGNETO = "import runpy, sys; sys.modules['magneto'] = None; del sys.argv[0]; "


def network(x, weight):
    for _ in range(3):
        x = (x @ weight).cos() + 1
    values, _ = x.max(1, keepdim=True)
    x = torch.tanh(torch.sin(x - values))
    return x.exp().sum(0), x * 2


def arguments(**options):
    seed()
    return torch.randn(4, 8), torch.randn(8, 8, **options)


def script_for(fn, make_args=arguments, **settings):
    compiled = magneto.compile(fn, **settings)
    with magneto.config.patch(repro=True), messages() as said:
        for _ in range(3):
            seen = [
                (callee(*(args := make_args())), args, torch.rand(1)) for callee in (compiled, fn)
            ]
            assert_same(*seen)
    assert magneto.stats(compiled).graph_runs == 2
    [message] = said
    return script_in(message)


def script_in(message):
    found = re.search(r"reproduces this: (.*repro\.py)", message)
    assert found, message
    return Path(found[1])


def nodes_of(script):
    """The targets of the calls in its graph."""
    calls = [node for node in ast.walk(ast.parse(script.read_text())) if type(node) is ast.Call]
    kinds = ("call_function", "call_method")
    return [ast.unparse(c.args[0]) for c in calls if getattr(c.func, "attr", "") in kinds]


def run(script, *args, prelude=WITHOUT_MAGNETO):
    code = prelude + "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", code, str(script), *args]
    return subprocess.run(command, cwd=script.parent, capture_output=True, text=True)


def check_here(script, backend=None):
    """Quicker than a new process."""
    names = {"__name__": "script", "__file__": str(script)}
    exec(script.read_bytes(), names)
    if backend:
        names["load_backend"] = lambda: backend
    names["check"]()


def mended(gm, example_inputs):
    return gm.forward


def test_a_failure_to_compile(lenient):
    script = script_for(network, backend=faulty.refuses_tanh_of_sin)
    assert nodes_of(script) == ["torch.sin", "torch.tanh"]
    assert os.listdir(script.parent) == ["repro.py"]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (script.parent, script)] == [0o700, 0o600]
    done = run(script)
    assert done.returncode == 1 and "cannot fuse sin into tanh" in done.stderr
    check_here(script, mended)


def test_code_that_raises_after_a_write(lenient):
    def fn(x, weight):
        return network(x.mul_(2), weight)

    script = script_for(fn, backend=faulty.crashes_in_tanh)
    assert nodes_of(script) == ["torch.tanh"]
    with pytest.raises(RuntimeError, match="the kernel for tanh crashed"):
        check_here(script)
    check_here(script, mended)


def test_a_wrong_result_that_needs_its_values(lenient):
    def fn(x, weight):
        return torch.tanh((x @ weight).abs() * 100).sum(1)

    script = script_for(fn, backend=faulty.wrong_for_huge_numbers, verify=True)
    assert nodes_of(script) == ["torch.tanh"]
    assert sorted(os.listdir(script.parent)) == ["inputs.pt", "repro.py"]
    done = run(script)
    assert done.returncode == 1 and "not close" in done.stderr
    check_here(script, mended)


def test_a_wrong_gradient(lenient):
    backend = faulty.wrong_slope_of_tanh
    script = script_for(
        network, lambda: arguments(requires_grad=True), backend=backend, verify=True
    )
    assert nodes_of(script) == ["torch.tanh"]
    with pytest.raises(AssertionError, match="not close"):
        check_here(script)
    check_here(script, mended)


def test_a_wrong_gradient_inside_a_step(lenient):
    def step(x, weight):
        weight.grad = None
        torch.tanh(x.sin() @ weight).sum().backward()
        return weight.grad

    backend = faulty.wrong_slope_of_tanh
    script = script_for(step, lambda: arguments(requires_grad=True), backend=backend, verify=True)
    assert (
        "gradients" in nodes_of(script) and "magneto" not in script.read_text().partition("\n\n")[2]
    )
    with pytest.raises(AssertionError, match="not close"):
        check_here(script)
    check_here(script, mended)


def test_a_failure_for_symbolic_sizes(lenient):
    script = script_for(network, backend=faulty.refuses_symbols, dynamic=True)
    assert "torch.tanh" in nodes_of(script) and len(nodes_of(script)) <= 2
    with pytest.raises(NotImplementedError, match="fixed sizes"):
        check_here(script)


def test_blocks_subgraphs_and_modules(lenient):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.ReLU(inplace=True))

    def fn(x, weight):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            x = torch.tanh(model(x)).float()
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    assert nodes_of(script_for(fn, backend=faulty.refuses_tanh)) == ["torch.tanh"]
    magneto.reset()

    def refuses_subgraphs(gm, example_inputs):
        if list(gm.children()):
            raise NotImplementedError("no subgraphs")
        return gm.forward

    script = script_for(fn, backend=refuses_subgraphs)
    assert len(nodes_of(script)) <= 4
    with pytest.raises(NotImplementedError, match="no subgraphs"):
        check_here(script)


def test_a_backend_that_cannot_be_imported_is_asked_for(lenient):
    script = script_for(network, backend=CountingBackend(faulty.refuses_tanh))
    assert "module:name" in script.read_text()
    with pytest.raises(NotImplementedError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["repro.py", "debug_backends:refuses_tanh"])
        check_here(script)


def test_a_failure_that_does_not_come_again_keeps_the_whole_graph(lenient):
    errors = iter([MemoryError("just once")])

    def flaky(gm, example_inputs):
        for error in errors:
            raise error
        return gm.forward

    script = script_for(network, backend=flaky)
    assert len(nodes_of(script)) > 15 and "did not show again" in script.read_text()
    check_here(script, mended)


def test_text_stays_text(lenient, tmp_path):
    text = "'''\"\"\"\r\nraise SystemExit(7) # \\"

    def refuses_text(gm, example_inputs):
        if text in [arg for node in gm.graph.nodes for arg in node.args]:
            raise ValueError(text.replace("\n", ""))
        return gm.forward

    @torch.library.custom_op("magneto_tests::labelled", mutates_args=())
    def labelled(x: torch.Tensor, label: str) -> torch.Tensor:
        return x + len(label)

    labelled.register_fake(lambda x, label: torch.empty_like(x))
    names = {"labelled": labelled, "text": text}
    exec(compile("fn = lambda graph, _: labelled(graph.sin(), text)", text, "exec"), names)
    script = script_for(names["fn"], backend=refuses_text)
    assert not any(type(node) is ast.Raise for node in ast.parse(script.read_text()).body)
    with pytest.raises(ValueError, match="SystemExit"):
        check_here(script)


@pytest.mark.parametrize("text", ["rotary encoding: unknown", "coding=utf-7 +AAo-exit(7)"])
def test_a_message_does_not_set_the_scripts_encoding(lenient, text):
    def no(gm, example_inputs):
        raise ValueError(text)

    with pytest.raises(ValueError, match=re.escape(text)):
        check_here(script_for(network, backend=no))


MAIN_SCRIPT = """
import functools, sys, torch
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten
DTYPE, UNKNOWN, LIMIT, calls = torch.float32, {aten.tanh.default, torch.tanh}, 1, 0

def compiler(gm, example_inputs, least=LIMIT, *, dtype=DTYPE, word="plain"):
    global calls
    calls += 1
    found = [node for node in gm.graph.nodes if node.target in UNKNOWN | {aten.erf.default}]
    if len(found) >= least and dtype is DTYPE is torch.float32 and sys.maxsize:
        raise NotImplementedError(f"no {word} tanh")
    return gm.forward

del LIMIT
partial = functools.partial(compiler, word="partial")
aot = aot_autograd(fw_compiler=functools.partial(compiler, word="aot"))
plain = compiler
"""


@pytest.mark.parametrize("name", ["plain", "partial", "aot"])
def test_a_copied_backend_brings_what_it_names(lenient, tmp_path, name):
    (path := tmp_path / "main.py").write_text(MAIN_SCRIPT)
    exec(compile(MAIN_SCRIPT, path, "exec"), names := {"__name__": "__main__"})
    script = script_for(network, backend=names[name])
    assert nodes_of(script) == ["torch.tanh"]
    with pytest.raises(NotImplementedError, match=f"no {name} tanh"):
        check_here(script)


def test_results_that_wrongly_share_memory(lenient):
    def merging(gm, example_inputs):
        return lambda *inputs: gm(*inputs)[:1] * len(gm(*inputs))

    script = script_for(lambda x, _: (x.sin(), x.sin()), backend=merging, verify=True)
    with pytest.raises(AssertionError, match=r"\[True, True\] compiled"):
        check_here(script)
    check_here(script, mended)


def test_under_strict_the_error_names_the_script(tmp_path):
    with magneto.config.patch(repro=True, debug_dir=tmp_path):
        with pytest.raises(NotImplementedError) as caught:
            magneto.compile(network, backend=faulty.refuses_tanh)(*arguments())
    [note] = caught.value.__notes__
    assert nodes_of(script_in(note)) == ["torch.tanh"]


def test_without_the_setting_nothing_is_written(lenient):
    with messages() as said:
        magneto.compile(network, backend=faulty.refuses_tanh)(*arguments())
    assert "MAGNETO_REPRO=1" in said[0] and not lenient.exists()


def test_shrinking_is_minimal_and_bounded(monkeypatch):
    def fails(items):
        return {3, 40, 41, 77} <= set(items)

    assert shrinking.shrink(range(100), fails) == ([3, 40, 41, 77], True)
    monkeypatch.setattr(shrinking, "MOST_TRIES", 12)
    kept, is_minimal = shrinking.shrink(range(100), fails)
    assert fails(kept) and len(kept) < 100 and not is_minimal


@pytest.mark.slow
def test_a_backend_in_the_main_script_is_copied(tmp_path):
    source = """
        import torch, magneto
        UNKNOWN = ("tanh",)

        def knows(node):
            return node.target not in UNKNOWN

        @magneto.register_backend
        def mine(gm: torch.fx.GraphModule, example_inputs):
            if not all(map(knows, gm.graph.nodes)):
                raise KeyError("an unknown method")
            return gm.forward

        print("the program ran")
        magneto.compile(lambda x: (x + 1).tanh() * 2, backend="mine")(torch.ones(3))
    """
    done = run_python(source, tmp_path, MAGNETO_STRICT=None, MAGNETO_REPRO="1")
    (tmp_path / "script.py").unlink()
    done = run(script_in(done.stderr))
    assert "an unknown method" in done.stderr and not done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bug", ["compile_error", "accuracy"])
def test_a_bug_in_inductor(lenient, bug, device):
    def fn(x):
        return ((x.sin() * 2).relu() - 1).cos()

    def make_args():
        seed()
        return [torch.randn(64, device=device)]

    options = {f"{'cpp' if device == 'cpu' else 'triton'}.inject_relu_bug_TESTING_ONLY": bug}
    script = script_for(fn, make_args, options=options, verify=True)
    assert nodes_of(script) == ["'relu'"]
    done = run(script)
    assert done.returncode == 1 and ("not close" if bug == "accuracy" else "Error") in done.stderr
    script.write_text(script.read_text().replace(repr(bug), "None"))
    assert run(script).returncode == 0


def test_a_failure_that_names_a_generated_file_is_shrunk(lenient):
    def backend(gm, example_inputs):
        if any(node.target is torch.tanh for node in gm.graph.nodes):
            name = "".join(filter(str.isalpha, gm.code))
            raise RuntimeError(f"Failed to import /kernels/{name}.py")
        return gm.forward

    assert nodes_of(script_for(network, backend=backend)) == ["torch.tanh"]
