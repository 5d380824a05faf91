"""Dynamic sizes: each assumption is proved, checked when the program runs, or an error."""

import re

import pytest
import torch
from export_helpers import check_export, line_with, reloaded
from torch import nn
from torch.export import Dim

import magneto
from magneto import ExportError

N = Dim("n")


def rows(*sizes, width=3):
    return [(torch.randn(size, width),) for size in sizes]


def test_sizes_flow_through_python_arithmetic():
    def function(x):
        y = torch.cat([x, x]).view(x.shape[0] * 2, -1)
        count = y.shape[0] // 2 + len(y.shape)
        return y.sum(0) / count * y.size(-1) ** -0.5, torch.arange(max(count, 3)), count

    check_export(function, *rows(4), others=rows(1, 2, 9), dynamic_shapes=({0: N},))


def test_an_example_of_size_one_is_no_constant():
    check_export(nn.Linear(3, 2), *rows(1), others=rows(5), dynamic_shapes={"input": {0: N}})


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
def test_a_branch_for_size_one_refuses_it(load):
    def function(x):
        return x * 2 if x.shape[0] == 1 else x + 1

    module = load(
        check_export(function, *rows(4), others=rows(2), dynamic_shapes=[{0: N}])
    ).module()
    with pytest.raises(Exception, match=r"x.shape\[0\]: expected at least 2, but got 1"):
        module(torch.ones(1, 3))


def test_that_refusal_outlives_a_file_and_a_decomposition():
    program = magneto.export(lambda x: x * (len(x) == 1), *rows(4), dynamic_shapes=[{0: N}])
    with pytest.raises(RuntimeError, match=r"x.shape\[0\] must be at least 2"):
        reloaded(program).run_decompositions().module()(torch.ones(1, 3))


def test_a_branch_for_an_empty_input_refuses_only_that():
    def function(x):
        return x.sum() if x.numel() > 0 else x.new_ones(())

    program = check_export(function, *rows(4), others=rows(1), dynamic_shapes=[{0: N}])
    with pytest.raises(ValueError, match="expected at least 1, but got 0"):
        program.module()(torch.ones(0, 3))


def branch_on_size(x):
    y = x.repeat(2, 1)
    if y.shape[0] > 8:
        return y.cos()
    return y.sin()


@pytest.mark.parametrize(
    ("size", "spec", "others"),
    [(6, "n = Dim('n', min=5)", (5, 40)), (3, "n = Dim('n', max=4)", (1, 4))],
)
def test_a_contradicted_range_gives_the_line_and_a_spec_that_works(size, spec, others):
    with pytest.raises(ExportError) as caught:
        magneto.export(branch_on_size, *rows(size), dynamic_shapes=[{0: N}])
    assert re.search(line_with(branch_on_size, "> 8"), str(caught.value))
    assert str(caught.value).splitlines()[-1].strip() == spec
    exec(spec, names := {"Dim": Dim})
    shapes = [{0: names["n"]}]
    program = check_export(branch_on_size, *rows(size), others=rows(*others), dynamic_shapes=shapes)
    for module in (program.module(), reloaded(program).module()):
        with pytest.raises(Exception, match=r"x.(shape|size\(\))\[0\]"):
            module(torch.ones(4 if size == 6 else 5, 3))


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (lambda x, y: x + y, "m = n|n = m"),
        (lambda x, y: x + torch.ones(4, 3) + y.sum(), "n = 4"),
        (lambda x, y: [row for row in x] + [y], "n = 4"),
    ],
)
def test_what_an_operation_or_a_loop_forces(function, spec):
    shapes = {"x": {0: N}, "y": {0: Dim("m")}}
    with pytest.raises(ExportError, match=rf"(?s)lambda x, y.*\n    ({spec})$"):
        magneto.export(function, (torch.ones(4, 3), torch.ones(4, 3)), dynamic_shapes=shapes)


def test_derived_sizes():
    def function(x, y, z):
        return x + y[1:], z.view(2, -1) + x

    def inputs(size):
        return torch.randn(size), torch.randn(size + 1), torch.randn(2 * size)

    shapes = ({0: N}, {0: N + 1}, {0: 2 * N})
    program = check_export(
        function, inputs(4), others=[inputs(1), inputs(7)], dynamic_shapes=shapes
    )
    wrong = torch.ones(4), torch.ones(6), torch.ones(8)
    with pytest.raises(
        ValueError, match=r"y.shape\[0\]: expected 5, as x.shape\[0\] is 4, but got 6"
    ):
        program.module()(*wrong)
    with pytest.raises((AssertionError, RuntimeError)):
        reloaded(program).module()(*wrong)


def test_a_condition_that_is_no_range_is_checked_by_the_graph():
    def function(x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1

    program = check_export(function, *rows(4), others=rows(6), dynamic_shapes=[{0: Dim.DYNAMIC}])
    for each in (program, reloaded(program), program.run_decompositions()):
        with pytest.raises((RuntimeError, AssertionError, ValueError)):
            each.module()(torch.ones(5, 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((torch.ones(2, 4), 2), r"x.shape\[1\]: expected 3, but got 4"),
        ((torch.ones(9, 3), 2), r"x.shape\[0\]: expected at most 8, but got 9"),
        ((torch.ones(2, 3).double(), 2), "x.dtype: expected torch.float32, but got torch.float64"),
        ((torch.ones(3), 2), r"x: expected 2 dimensions, but got the shape \(3,\)"),
        ((torch.ones(2, 3), 5), "scale: expected 2, as in the export, but got 5"),
        (([], 2), "x: expected a tensor"),
    ],
)
def test_a_wrong_input_is_refused_with_its_path(given, message):
    shapes = {"x": {0: Dim("n", max=8)}}
    program = magneto.export(
        lambda x, scale: x * scale, (torch.ones(4, 3), 2), dynamic_shapes=shapes
    )
    with pytest.raises(ValueError, match=message):
        program.module()(*given)
    with pytest.raises((AssertionError, RuntimeError, ValueError, IndexError)):
        reloaded(program).module()(*given)


def test_an_int_may_be_dynamic():
    def function(x, count):
        return x.repeat(count, 1) + count

    x = torch.randn(2, 3)
    shapes = {"count": Dim.DYNAMIC}
    check_export(function, (x, 3), others=[(x, 5), (x, 1)], dynamic_shapes=shapes)


def test_examples_show_what_varies_and_what_goes_together():
    def function(ids, mask, past):
        return torch.cat([past, ids], 1) * mask

    def inputs(batch, new, old):
        return torch.randn(batch, new), torch.randn(batch, new + old), torch.randn(batch, old)

    examples = [(inputs(3, 4, 7), {}), (inputs(2, 5, 4), None)]
    others = [inputs(1, 2, 9), inputs(6, 1, 1)]
    program = check_export(function, inputs(1, 3, 6), others=others, examples=examples)
    with pytest.raises(ValueError, match=r"past.shape\[0\]: expected 2, as ids.shape\[0\] is 2"):
        program.module()(*inputs(2, 3, 4)[:2], torch.ones(3, 4))
    message = r"ids.shape\[1\] \+ past.shape\[1\]\)? == mask.shape\[1\], but got \(3, 8, 4\)"
    for each in (program, reloaded(program)):
        with pytest.raises((ValueError, AssertionError), match=message):
            each.module()(torch.ones(2, 3), torch.ones(2, 8), torch.ones(2, 4))


def test_examples_on_both_sides_of_a_branch_are_an_error():
    with pytest.raises(ExportError, match=r"cannot serve examples\[0\].*at most 4, but got 6"):
        magneto.export(branch_on_size, *rows(3), examples=[(*rows(6), {})])


def test_sizes_that_depend_on_values():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return chosen * 2, torch.zeros(chosen.shape[0] + 1)

    check_export(function, *rows(6), others=rows(9, 1), dynamic_shapes=[{0: N}])


def test_a_decision_by_such_a_size_is_not_frozen():
    def function(x):
        if x.nonzero().shape[0] > 2:
            return x + 1
        return x

    with pytest.raises(ExportError, match=line_with(function, "nonzero")):
        magneto.export(function, *rows(4))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": {0: N}}, r"whose parts are \['x'\]"),
        ([{5: N}], "which has 2 dimensions"),
        ([{0: "n"}], "Give a torch.export.Dim"),
        ([{0: Dim("n", max=3)}], "should be at most 3, and is 4"),
        ([{0: N, 1: N}], r"should be 4, as x.shape\[0\] is 4, and is 3"),
    ],
)
def test_a_bad_spec_is_explained(shapes, message):
    with pytest.raises(ExportError, match=message):
        magneto.export(lambda x: x + 1, *rows(4), dynamic_shapes=shapes)


@pytest.mark.parametrize("rows_taken", [1, 2])
def test_a_size_that_is_inferred_only_for_larger_inputs(rows_taken):
    def function(x):
        head = x[:rows_taken]
        return head.sum(0) + head.shape[0]

    program = check_export(function, *rows(4), others=rows(rows_taken, 7), dynamic_shapes=[{0: N}])
    with pytest.raises(ValueError, match=f"expected at least {rows_taken}"):
        program.module()(torch.ones(rows_taken - 1, 3))


def test_a_stated_fact_about_such_a_size_is_checked():
    def function(x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] > 1)
        return chosen[1] if chosen.shape[0] > 1 else x.sum()

    program = check_export(function, (torch.ones(3),), others=[(torch.arange(3.0),)])
    with pytest.raises(RuntimeError):
        program.module()(-torch.ones(3))


def test_a_slice_that_needs_a_long_input_contradicts_the_range():
    def function(x):
        return x[:6].sum(0) / x[:6].shape[0]

    with pytest.raises(ExportError, match=r"(?s)x\[:6\].*n = Dim\('n', min=6\)"):
        magneto.export(function, *rows(9), dynamic_shapes=[{0: N}])


@pytest.mark.parametrize(
    ("function", "least"),
    [(lambda x: x + int(len(x) > 1), 2), (lambda x: x.sum() + max(len(x), 1, 0), 1)],
)
def test_numbers_that_torch_folds_for_larger_inputs(function, least):
    program = check_export(function, *rows(4), others=rows(least), dynamic_shapes=[{0: N}])
    with pytest.raises(ValueError, match=f"expected at least {least}"):
        program.module()(torch.ones(least - 1, 3))
