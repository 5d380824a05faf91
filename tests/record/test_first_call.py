"""Shortcuts on the way to a first result."""

import torch

from support import check, run_python


def test_a_global_that_was_read_before_follows_writes():
    scope = {"torch": torch}
    source = """
def shadow(x):
    global len
    seen = [len("ab"), len("ab")]
    len = str.upper
    seen += len("ab"), len("ab")
    len = str.title
    seen.append(len("ab"))
    del len
    return x + len("abc"), seen
"""
    exec(source, scope)
    assert scope["shadow"](torch.ones(1))[1] == [2, 2, "AB", "AB", "Ab"]
    check(scope["shadow"], torch.ones(1))


def test_slow_modules_load_only_when_they_are_needed(tmp_path):
    done = run_python(
        """
        import sys
        import torch
        import magneto

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 7)

        magneto.compile(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2))
        magneto.wait()
        slow = {"magneto._torch.custom_backward", "magneto._tiers", "magneto._backends.floats"}
        assert not slow & sys.modules.keys(), slow & sys.modules.keys()

        compiled = magneto.compile(lambda x: Double.apply(x).sum(), backend="eager", fullgraph=True)
        x = torch.ones(2, requires_grad=True)
        for _ in range(2):
            compiled(x).backward()
        assert x.grad.tolist() == [14, 14]
        assert magneto.stats(compiled).graph_runs == 1
        """,
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
