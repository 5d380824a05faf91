"""Transforms and checkpoints reach the workers and the disk cache."""

import pytest

from support import run_python

SCRIPT = """
    import os

    import torch
    from torch.func import grad, jvp, vmap
    from torch.utils.checkpoint import checkpoint

    import magneto
    from magneto._tiers import built

    forms, load = [], built.Built.load
    built.Built.load = lambda self: forms.append(self.form.name) or load(self)
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5), torch.nn.Tanh())

    def transformed(x):
        return jvp(vmap(grad(lambda row: row.sin().prod())), (x,), (x * 2,))[1]

    def checkpointed(x):
        return checkpoint(block, x * 2, use_reentrant=False)

    def observe(function, x):
        torch.manual_seed(1)
        result = function(x)
        return result, torch.autograd.grad(result.sum(), block[0].weight) if result.grad_fn else ()

    for function in (transformed, checkpointed):
        compiled = magneto.compile(function, backend=os.environ["BACKEND"], fullgraph=True)
        for index, x in enumerate(torch.randn(3, 5, 4)):
            torch.testing.assert_close(observe(compiled, x), observe(function, x))
            if index == 1:
                magneto.wait()
        print(magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs)
    print(len(forms))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kernels"), [("eager", "0"), ("inductor", "2")])
def test_a_new_process_records_nothing(backend, kernels, tmp_path):
    settings = {"MAGNETO_CACHE_DIR": str(tmp_path / "cache"), "MAGNETO_BACKGROUND": None}
    for counts in (["1", "2"], ["0", "3"]):
        done = run_python(SCRIPT, tmp_path, BACKEND=backend, **settings)
        assert done.stdout.split() == [*counts, *counts, kernels], done.stderr
