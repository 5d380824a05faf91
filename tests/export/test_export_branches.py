"""A Python branch on tensor values is exported as `cond`, or refused with its line."""

import collections
import copy
import dataclasses
import re

import pytest
import torch
from export_helpers import line_with, reloaded
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.utils import _pytree as pytree

import magneto
from support import assert_same

BASE = torch.arange(1.0, 7.0).view(2, 3) / 6
INPUTS = [BASE, -BASE, BASE * 10, -BASE * 10]


def count_conds(program):
    graphs = (module.graph for module in program.graph_module.modules())
    return sum(node.target is torch.ops.higher_order.cond for g in graphs for node in g.nodes)


def assert_like_eager(model, program, inputs):
    runs = program.module(), copy.deepcopy(model)
    for x in inputs:
        outcomes = []
        for run in runs:
            given = x.clone()
            with torch.no_grad():
                result = run(given)
            if dataclasses.is_dataclass(result):
                result = vars(result)
            buffers = list(run.buffers()) if isinstance(run, nn.Module) else []
            outcomes.append([*pytree.tree_leaves(result), given, *buffers])
        assert_same(*outcomes, loose=True)


def check(model, conds, inputs=INPUTS, decomposes=True, **options):
    program = magneto.export(model, (inputs[0],), **options)
    assert count_conds(program) == conds
    loaded = reloaded(program)
    assert_like_eager(model, loaded, inputs)
    if decomposes:
        assert_like_eager(model, reloaded(program.run_decompositions({})), inputs)
    return program


def chain(x):
    if x.sum() > 10:
        y = x.sin()
    elif x.sum() > 0:
        y = x.cos()
    else:
        y = x
    return y + 1


def no_else(x):
    if not x.sum() > 0:
        x = x.t().contiguous().t() * 2
    return x + 1


def expression(x):
    return torch.add(x, x.sin() if x.sum().relu() else x.cos(), alpha=2)


def logic(x):
    if (x.sum() > 0 and x.max() < 2) or x.min() < -5:
        x = x * 2
    return x - 1


def by_item(x):
    total = x.sum().item()
    if total > 0:
        return x * total
    return x - total


def kept_flags(x):
    is_positive, is_small = bool(x.sum() > 0), not x.abs().max() > 2
    if is_positive:
        x = x + 1
    return x * 2 if is_small else x


def numbers(x):
    if x.sum() > 0:
        scale, shift, flips, mode = 0.5, 1, True, "same"
    else:
        scale, shift, flips, mode = 2.0, 3, False, "same"
    x = x * scale + shift + len(mode)
    return -x if flips else x


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    rest: object


def containers(x):
    if x.sum() > 0:
        return Output(x, [Pair(x + 1, x[0]), {"a": x * 2}])
    y = x.sin()
    return Output(y, [Pair(y, y[1]), {"a": x}])


def captured(x):
    if x.sum() > 0:
        weight = x.sin()
        x = sum(weight * step for step in range(3))
    return torch.stack([x * step for step in range(2)])


def skipping(x):
    for step in range(3):
        if x.sum() > step * 4:
            continue
        x = x + 1
    return x


def breaking(x):
    for step, (scale, shift) in enumerate(zip([2, 3, 4], (1, 2, 3), strict=False)):
        if x.abs().sum() > 10:
            break
        x = x * scale + shift * step
    return x + 1


def _first_large(x):
    for scale in (1, 4):
        if x.sum() * scale > 10:
            return x * scale
    return -x


def returning(x):
    return _first_large(x) + 1


def leaving_no_grad(x):
    with torch.no_grad():
        if x.sum() > 0:
            return x + 1
        y = x * 2
    return y


def in_place(x):
    y = x * 2
    row = y[0]
    if x.sum() > 0:
        y += 1
        y[1] = x[0]
    else:
        y = x.mul_(3)
    return y, row + 1


def written_later(x):
    y = x + 1
    if y.sum() > 0:
        y = y * 2
    y += 1
    return y


def literal_tensors(x):
    if x.sum() > 0:
        x = x[[1, 0]] * torch.tensor([[1.0, 2.0, 3.0]])
        x[0] = 5
    return x


def by_builtins(x):
    return max(x.sum(), x.mean())


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.T
        if x.sum() > 0:
            y = y @ y + x @ x.T
        y = y @ x
    return y.float()


def caught(x):
    try:
        if x.sum() > 0:
            raise ValueError
        y = x + 1
    except ValueError:
        y = x * 2
    return y + 1


@pytest.mark.parametrize(
    ("function", "conds"),
    [
        (chain, 2),
        (no_else, 1),
        (expression, 1),
        (logic, 4),
        (by_item, 1),
        (kept_flags, 2),
        (numbers, 2),
        (containers, 1),
        (captured, 1),
        (skipping, 3),
        (breaking, 3),
        (returning, 2),
        (leaving_no_grad, 1),
        (in_place, 1),
        (written_later, 1),
        (literal_tensors, 1),
        (by_builtins, 1),
        (under_autocast, 1),
        (caught, 1),
    ],
)
def test_a_branch_becomes_cond(function, conds):
    check(function, conds, decomposes=function in (by_item, numbers, containers, in_place))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if x.mean() > 0:
            self.count.add_(1)
            return self.up(x).view(x.shape[0], -1)
        return self.down(x) + x


def test_arms_call_submodules_with_dynamic_sizes():
    inputs = [*INPUTS, torch.ones(5, 3), -torch.ones(1, 3)]
    check(Gated(), 1, inputs, dynamic_shapes=[{0: Dim("batch")}])


def test_branches_in_a_row_cost_one_cond_each():
    check(nn.Sequential(*(Gated() for _ in range(12))), 12, decomposes=False)


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_without_values_has_both_arms(place):
    class Checked(Gated):
        def forward(self, x):
            if x.isnan().any():
                raise ValueError
            if x.max().item() >= 5:
                x = x / 2
            return super().forward(x + 1)

    with place():
        model, x = Checked(), torch.ones(2, 3)
    program = magneto.export(model, (x,))
    assert count_conds(program) == 2
    if not x.is_meta:
        real, module = Checked(), program.module()
        module.load_state_dict(copy.deepcopy(real.state_dict()), assign=True)
        for each in INPUTS:
            assert_same(module(each), real(each), loose=True)


def _fail():
    raise ValueError("too large")


def test_an_arm_that_raises_becomes_an_assertion():
    def function(x):
        if x.sum() > 0 and x.max() > 5:
            _fail()
        return x + 1

    program = check(function, 1, [BASE, -BASE, -BASE * 10])
    for each in (reloaded(program), program.run_decompositions({})):
        with pytest.raises(RuntimeError, match="assumes otherwise"):
            each.module()(BASE * 10)


def appends(x):
    found = []
    if x.sum() > 0:
        found.append(x)  # here
    return found


def unlike_shapes(x):
    if x.sum() > 0:  # here
        x = x[0]
    return x + 1


def unlike_dtypes(x):
    return x.double() if x.sum() > 0 else x  # here


def optional(x):
    extra = None
    if x.sum() > 0:  # here
        extra = x
    for _ in range(2):
        x = x + 1
    return x, extra


def half_set(x):
    if x.sum() > 0:  # here
        y = x
    for _ in range(2):
        x = x + y
    return x


def loops(x):
    while x.sum() > 0:  # here
        x = x - 1
    return x


def writes_merged(x):
    y = x if x.sum() > 0 else x * 2
    for _ in range(2):
        y += 1  # here
    return y


def writes_source(x):
    z = x + 1
    y = z if x.sum() > 0 else z * 2
    for _ in range(2):
        z += 1  # here
    return y


def writes_view(x):
    y = x + 1
    row = y[0]
    if x.sum() > 0:  # here
        row += 1
        x = y * 2
    return x


def reshapes_in_place(x):
    y = x + 1
    if x.sum() > 0:  # here
        y.t_()
    return y


def compares_identity(x):
    y = x if x.sum() > 0 else x * 2
    for _ in range(2):
        y = y + 1 if y is x else y  # here
    return y


def changes_list(x):
    old = [x]
    new = old if x.sum() > 0 else [x * 2]
    for _ in range(2):
        new.append(x)  # here
    return old


def reuses_iterator(x):
    steps = iter([1, 2, 3])
    for step in steps:
        if x.sum() > step:
            break
    for step in steps:  # here
        x = x + step
    return x


def nests_under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        if x.sum() > 0:  # here
            x = x + 1 if x.max() > 2 else x - 1
    return x


def _positive(x):
    if x.sum() < 0:  # raises
        raise ValueError
    return x


def catches_in_caller(x):
    try:
        return _positive(x)
    except ValueError:
        return -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (appends, "an object from outside is changed(?s:.*)after the `if`"),
        (unlike_shapes, r"shape \[3\] in one arm .* shape \[2, 3\] in the other"),
        (unlike_dtypes, "torch.float64 tensor .* torch.float32 tensor"),
        (optional, "`extra` is a torch.float32 tensor .* and None in the other"),
        (half_set, "`y` is set in only one arm"),
        (loops, "torch.while_loop"),
        (writes_merged, "written in place that shares memory"),
        (writes_source, "written in place that shares memory"),
        (writes_view, "writes in place to a view"),
        (reshapes_in_place, "changes a tensor's sizes"),
        (compares_identity, "whether two values are one object"),
        (changes_list, "a container is changed"),
        (nests_under_autocast, "a branch inside another, under autocast"),
        (reuses_iterator, "an iterator is used after a loop"),
    ],
)
def test_what_cannot_be_a_cond_is_refused_with_its_line(function, message):
    with pytest.raises(magneto.ExportError, match=message) as refused:
        magneto.export(function, (BASE.clone(),))
    assert re.search(line_with(function, "# here"), str(refused.value))


def test_an_error_that_a_caller_catches_is_no_assertion():
    with pytest.raises(magneto.ExportError, match="a caller may catch") as refused:
        magneto.export(catches_in_caller, (BASE,))
    assert re.search(line_with(_positive, "# raises"), str(refused.value))


def test_compile_still_breaks_at_the_branch():
    with pytest.raises(magneto.GraphBreakError, match="the truth of a tensor"):
        magneto.compile(chain, backend="eager", fullgraph=True)(BASE)


def test_a_loop_that_breaks_between_layers_keeps_its_gradients():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                if x.abs().sum() > 10:
                    break
                x = layer(x)
            return x

    model = Stack()
    module = check(model, 3, decomposes=False).module()
    x = BASE.clone().requires_grad_()
    assert_same(*(torch.autograd.grad(run(x).sum(), x) for run in (module, model)), loose=True)
