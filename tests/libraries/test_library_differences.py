"""Where compiled code that uses these libraries is known to differ from eager."""

import warnings

import einops
import numpy as np
import pytest
import torch

import magneto


def replaying(program, *args):
    compiled = magneto.compile(program, backend="eager", fullgraph=True)
    compiled(*args)
    return compiled


def warnings_of(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args)
    return [each.category for each in caught]


def test_arrays_from_tensors_round_as_torch_does():
    def program(x):
        return np.exp(x.numpy()), x.numpy().sum(axis=0)

    x = torch.randn(1000, 8)
    got, wanted = replaying(program, x)(x), program(x)
    assert np.array_equal(got[0], x.exp().numpy())
    assert np.array_equal(got[1], x.sum(0).numpy())
    assert not np.array_equal(got[1], wanted[1])
    np.testing.assert_allclose(got[1], wanted[1], atol=1e-3)


def test_arrays_from_tensors_give_no_floating_point_warning_on_replay():
    def program(x):
        return np.log(x.numpy())

    compiled = replaying(program, torch.ones(2))
    assert warnings_of(program, torch.zeros(2)) == [RuntimeWarning]
    assert warnings_of(compiled, torch.zeros(2)) == []


def test_other_warnings_about_constant_arrays_come_only_while_recording():
    def program(x):
        return x * torch.tensor(np.array([1j]).astype(float))

    compiled = magneto.compile(program, backend="eager", fullgraph=True)
    assert [len(warnings_of(compiled, torch.ones(1))) for _ in range(2)] == [1, 0]


def test_underflow_in_constant_arrays_goes_unnoticed_on_replay():
    def program(x):
        return x * np.exp(-1000.0)

    compiled = replaying(program, torch.ones(1))
    with np.errstate(under="raise"):
        assert compiled(torch.ones(1)).item() == 0
        with pytest.raises(FloatingPointError):
            program(torch.ones(1))


def test_an_array_computed_in_the_graph_does_not_own_its_memory():
    def program(x):
        return x.numpy() + 1

    x = torch.ones(2)
    assert program(x).flags.owndata
    assert isinstance(replaying(program, x)(x).base, torch.Tensor)


def test_einops_caches_are_not_filled():
    cache = einops.einops._reconstruct_from_shape
    cache.cache_clear()
    replaying(lambda x: einops.rearrange(x, "a b -> b a"), torch.ones(2, 3))
    assert cache.cache_info().currsize == 0


@pytest.fixture
def increment():
    pytest.importorskip("triton")
    return pytest.importorskip("test_library_triton").increment


@pytest.mark.gpu
def test_a_size_that_varies_keeps_the_config_that_was_tuned_first(increment):
    import triton

    configs = [triton.Config({"BLOCK": block}) for block in (32, 128)]
    kernel = triton.autotune(configs, key=["n"])(increment)

    def program(x):
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))
        return x

    compiled = magneto.compile(program, backend="eager", dynamic=True, fullgraph=True)
    for size in (50, 300):
        # Eager's tuning would also run the kernel on `x` many times over.
        assert compiled(torch.zeros(size, device="cuda")).tolist() == [1] * size
    assert len(kernel.cache) == 1


@pytest.mark.gpu
def test_a_launch_gives_the_binary_that_ran_while_recording(increment):
    def program(x):
        return increment[(1,)](x, len(x), BLOCK=64)

    first, second = torch.zeros(32, device="cuda"), torch.zeros(33, device="cuda")
    compiled = magneto.compile(program, backend="eager", dynamic=True, fullgraph=True)
    assert compiled(first) is compiled(second)
    assert program(first) is not program(second)
