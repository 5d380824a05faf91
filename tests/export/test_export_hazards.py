"""Calls that an export could get silently wrong, or that could leave a trace of it."""

import functools

import numpy as np
import pytest
import torch
from export_helpers import check_export, reloaded
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import Dim
from torch.fx.experimental import symbolic_shapes

import magneto
from magneto import ExportError
from support import assert_same

N = Dim("n")


def weighted(a, b=0, c=0):
    return a + 2 * b + 3 * c


def test_keywords_given_by_position_bind_as_the_signature_has_them():
    a, b, c = torch.randn(3, 3)
    module = magneto.export(weighted, (a,), {"c": c, "b": b}).module()
    assert_same(module(a, b, c), weighted(a, b, c))


def test_a_position_does_not_skip_a_parameter():
    a, c = torch.randn(2, 3)
    with pytest.raises(TypeError, match="Pass c by keyword"):
        magneto.export(weighted, (a,), {"c": c}).module()(a, c)


def test_a_tuple_of_specs_follows_the_signature():
    given, spec = {"b": torch.ones(5), "a": torch.ones(3)}, ({0: N}, None)
    program = magneto.export(lambda a, b: a.sum() - b.sum(), (), given, dynamic_shapes=spec)
    assert program.module()(a=torch.ones(9), b=torch.ones(5)) == 4


@pytest.mark.parametrize("spec", [({0: N},), ((N,),), {0: N}, (N,)])
def test_the_spec_for_one_extra_argument(spec):
    given, other = (torch.randn(3), torch.randn(3)), (torch.randn(5), torch.randn(5))
    check_export(lambda a, *rest: a + rest[0], given, others=[other], dynamic_shapes=({0: N}, spec))


@pytest.mark.parametrize(
    "change",
    [lambda t: t.resize_(1), lambda t: t.resize_(99), lambda t: t.unsqueeze_(0), torch.Tensor.t_],
)
def test_a_refused_change_of_shape_is_taken_back(change):
    held = torch.randn(2, 3)
    before = held.clone()
    with pytest.raises(ExportError, match="in place"):
        magneto.export(lambda x: x + change(held).sum(), (torch.ones(1),))
    assert torch.equal(held, before)
    assert held.stride() == before.stride()
    assert held.untyped_storage().nbytes() == before.untyped_storage().nbytes()


def settings():
    return (
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.use_deterministic_algorithms(True),
        lambda: torch.set_num_threads(3),
    ],
)
def test_a_setting_is_refused_before_it_changes(change):
    before = settings()
    with pytest.raises(ExportError, match="a setting of the whole process"):
        magneto.export(lambda x: (change(), x + torch.ones(3))[1], (torch.ones(3),))
    assert settings() == before


def test_a_choice_of_kernels_is_put_back():
    def choose(x):
        torch.backends.mkldnn.enabled = False
        with torch.backends.cudnn.flags(enabled=False):
            return x + 1

    before = settings()
    assert magneto.export(choose, (torch.ones(()),)).module()(torch.ones(())) == 2
    assert settings() == before


@pytest.mark.parametrize(
    "x", [torch.randn(4, 6)[:, 1:4], torch.randn(3).expand(4, 3), torch.randn(3, 4).t()]
)
def test_the_example_keeps_its_strides(x):
    def by_layout(x):
        return x * x.stride(0) + x.is_contiguous()

    program = magneto.export(by_layout, (x,))
    for each in (program, reloaded(program), program.run_decompositions({})):
        assert_same(each.module()(x), by_layout(x))
        with pytest.raises((ValueError, AssertionError), match="asks about its layout"):
            each.module()(x.contiguous())


@pytest.mark.parametrize("spec", [None, ({0: N},)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.is_contiguous() else x,
        lambda x: x + 1 if x[:, None].is_contiguous() else x,
        lambda x: x + 1 if (x * 2).is_contiguous() else x,
        lambda x: x.as_strided((x.shape[0], 2), x.stride()) + 1,
    ],
)
def test_a_layout_that_the_code_asked_about_is_checked(function, spec):
    others = [(torch.randn(7, 3),)] if spec else []
    program = check_export(function, (torch.randn(4, 3),), others=others, dynamic_shapes=spec)
    for each in (program, reloaded(program)):
        with pytest.raises((ValueError, AssertionError), match="a contiguous tensor"):
            each.module()(torch.randn(3, 4).t())


def test_additional_inputs_are_examples():
    more = torch.export.AdditionalInputs()
    more.add((torch.randn(6, 3),))
    others = [(torch.randn(9, 3),)]
    check_export(torch.nn.Linear(3, 3), (torch.randn(4, 3),), others=others, dynamic_shapes=more)


def test_a_shortcut_that_cannot_be_decided_is_not_taken():
    def total(x):
        chosen = x[x > 0]
        if symbolic_shapes.guard_or_false(chosen.shape[0] == 0):
            return x.new_zeros(())
        if symbolic_shapes.statically_known_true(x.shape[0] > 9):
            return chosen.flip(0).sum()
        return chosen.sum() if symbolic_shapes.guard_or_true(chosen.shape[0] > 0) else x.sum() * 0

    others = [(-torch.ones(4),), (torch.randn(12),)]
    check_export(total, (torch.ones(4),), others=others, dynamic_shapes=({0: N},))


def test_guard_or_false_decides_by_the_size_of_an_argument():
    def shifted(x):
        return x + 1 if symbolic_shapes.guard_or_false(x.shape[0] > 3) else x

    program = check_export(shifted, (torch.ones(5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    with pytest.raises(ValueError, match="at least 4"):
        program.module()(torch.ones(3))


@pytest.mark.parametrize(
    "constrain", [torch.sym_constrain_range, torch.sym_constrain_range_for_size]
)
def test_a_constrained_range_is_checked(constrain):
    def zeros(x):
        count = x.item()
        constrain(count, min=0, max=20)
        return torch.zeros(count)

    program = check_export(zeros, (torch.tensor(3),), others=[(torch.tensor(7),)])
    with pytest.raises(RuntimeError):
        program.module()(torch.tensor(21))


@pytest.mark.parametrize(
    "options", [{"dynamic_shapes": (None, Dim.DYNAMIC)}, {"examples": [((torch.ones(4), 2), {})]}]
)
def test_a_dynamic_int_may_be_negative(options):
    x = torch.randn(4)
    check_export(lambda x, k: x * k, (x, -3), others=[(x, 5), (x, 0), (x, -7)], **options)


def test_a_branch_on_a_negative_int_is_checked():
    x, spec = torch.randn(4), (None, Dim.DYNAMIC)
    program = check_export(lambda x, k: x * k if k < 2 else x, (x, -3), dynamic_shapes=spec)
    with pytest.raises(ValueError, match="Wrong input for k"):
        program.module()(x, 2)
    with pytest.raises(ExportError, match="needs a dynamic int to be negative"):
        magneto.export(lambda x, k: x * k if k < 0 else x, (x, -3), dynamic_shapes=spec)


def test_a_spec_for_every_tensor_skips_those_without_the_dimension():
    def scaled(state):
        return state["keys"] * state["scale"]

    first, other = ({"keys": torch.randn(2, n), "scale": torch.tensor(2.0)} for n in (3, 5))
    check_export(scaled, (first,), others=[(other,)], dynamic_shapes=({1: N},))
    with pytest.raises(ExportError, match="no tensor has a dimension 2"):
        magneto.export(scaled, (first,), dynamic_shapes=({2: N},))


def test_generators_do_not_advance():
    torchs, new, old = torch.Generator(), np.random.default_rng(0), np.random.RandomState(0)
    before = torchs.get_state()
    for draw in (
        lambda: torch.randn(3, generator=torchs),
        lambda: new.normal(),
        lambda: old.normal(),
    ):
        with pytest.raises(ExportError):
            magneto.export(lambda x, draw=draw: x + draw(), (torch.ones(3),))
    assert torch.equal(torchs.get_state(), before)
    assert new.normal() == np.random.default_rng(0).normal()
    assert old.normal() == np.random.RandomState(0).normal()


def test_an_example_with_a_history_requires_grad():
    def shifted(x):
        return x.add_(1) if x.requires_grad else x

    x = torch.ones(3, requires_grad=True) * 2
    assert magneto.export(shifted, (x,)).module()(x).tolist() == [3, 3, 3]


def test_what_is_kept_from_compiling_is_traced():
    def doubled(function):
        return functools.wraps(function)(lambda *args: function(*args) * 2)

    class Model(torch.nn.Module):
        @doubled
        @torch.compiler.disable
        def inner(self, x):
            return x + 1

        @torch.compiler.disable(recursive=False)
        def forward(self, x):
            return self.inner(x)

    check_export(Model(), (torch.randn(3),))


def test_a_function_may_close_over_a_fake_model():
    with FakeTensorMode():
        model = torch.nn.Linear(3, 5)
        program = magneto.export(lambda x: model(x), (torch.randn(4, 3),))
    assert [type(each) for each in program.state_dict.values()] == [FakeTensor] * 2
    assert type(model.weight) is FakeTensor


def test_a_mask_on_the_meta_device_is_explained():
    with pytest.raises(ExportError, match=r"(?s)meta device.*FakeTensorMode"):
        magneto.export(lambda x: x[x > 0].sum(), (torch.ones(4, device="meta"),))
    with FakeTensorMode():
        program = magneto.export(lambda x: x[x > 0].sum(), (torch.ones(4),))
    assert program.module()(torch.tensor([1.0, -1, 2, -2])) == 3
