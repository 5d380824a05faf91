"""Torch's own patches of `nn.Module` do not get in the way."""

from support import run_python


def test_a_module_is_made_in_one_graph_after_torch_compile_has_run(tmp_path):
    source = """
        import torch, magneto

        original = torch.nn.Module.__init__
        torch.compile(torch.sin, backend="eager")(torch.ones(1))
        assert torch.nn.Module.__init__ is not original
        compiled = magneto.compile(lambda x: torch.nn.ReLU()(x), backend="eager", fullgraph=True)
        results = [compiled(torch.tensor([-1.0, n])).tolist() for n in (2.0, 3.0)]
        print(results, magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs)
    """
    run = run_python(source, tmp_path)
    assert run.stdout == "[[0.0, 2.0], [0.0, 3.0]] 1 1\n", run.stderr
