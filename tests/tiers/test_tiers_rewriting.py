"""Generated code for a GPU, rewritten and run here with stand-ins for its kernels."""

import pytest
import torch

from magneto._torch.kernels.lean import HELPERS
from magneto._torch.kernels.rewriting import Duties, NotLean, rewrite

SOURCE = """
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.select_algorithm import extern_kernels
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
async_compile = AsyncCompile()
double = async_compile.triton("double", "")

class Runner:
    def call(self, args):
        total, x = args
        args.clear()
        assert_size_stride(x, (99,), (1,))
        double.run(total, stream=0)
        result = {}
        del x
        return (result, total)

runner = Runner()
call = runner.call
"""
DUTIES = Duties(2, 2, [0], [0], [0, 1], {1: 0}, {}, False, False)


def rewritten(expression):
    external = {"dot": torch.dot, "own": lambda: None}
    return rewrite(SOURCE.format(expression), DUTIES, ["double"], external, {"aten::sin"})


@pytest.mark.parametrize("offset", [0, 1])
def test_kernels_get_aligned_memory_and_writes_come_back(offset):
    def double(tensor, stream):
        assert tensor.data_ptr() % 16 == 0
        tensor.data.mul_(2)

    source, provided = rewritten("extern_kernels.dot(total, torch.ops.aten.sin.default(x))")
    namespace = {**HELPERS, "double": double}
    exec(source, namespace)
    total, x = torch.ones(4)[offset:][:3], torch.ones(3)
    result, returned = namespace["call"](total, x)
    assert provided == ["double"] and "_inductor" not in source
    assert returned is total and total.tolist() == [2, 2, 2] and total._version > 0
    torch.testing.assert_close(result, 6 * x[0].sin())


@pytest.mark.parametrize(
    "expression",
    ["extern_kernels.own(x)", "torch.ops.inductor.thing(x)", "async_compile.wait(x)", "unknown(x)"],
)
def test_code_that_needs_inductor_is_refused(expression):
    with pytest.raises(NotLean):
        rewritten(expression)
