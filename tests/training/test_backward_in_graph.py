"""`backward()` and `autograd.grad` inside compiled code."""

import operator

import pytest
import torch
from step_helpers import assert_one_graph, batch, compare, small_model, state_of
from torch import nn

import magneto
from support import run_python

BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_each_leaf_gets_a_gradient_of_its_own_in_its_own_layout(backend):
    def step(a, b, turned, summed, unused, seed):
        torch.autograd.backward([a + b + turned, summed.sum()], [seed, None])

    def program(jit):
        compiled = jit(step)
        for _ in range(3):
            leaves = leaf(2, 3), leaf(2, 3), torch.randn(3, 2).t().requires_grad_(), leaf(4)
            unused, seed = leaf(1), torch.randn(2, 3)
            compiled(*leaves, unused, seed)
            for index, each in enumerate(leaves):
                each.grad.add_(index)
        return [(each.grad, each.grad.stride()) for each in leaves], unused.grad, seed

    assert_one_graph(compare(program, backend))


@BACKENDS
def test_one_leaf_in_two_places(backend):
    def program(jit):
        step, seen = jit(lambda a, b: (a * b.sin()).sum().backward()), []
        for is_same in (False, False, True, True):
            a = leaf(3)
            step(a, b := a if is_same else leaf(3))
            seen.append((a.grad, b.grad))
        return seen

    assert_one_graph(compare(program, backend), recordings=2)


@BACKENDS
def test_a_returned_loss_looks_and_fails_as_eagers_does(backend):
    def step(x):
        loss = x.exp().sum()
        loss.backward()
        return loss

    def program(jit):
        compiled = jit(step)
        for _ in range(3):
            loss = compiled(leaf(3))
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        text = repr(loss)
        loss /= 2
        return text, loss, loss.is_leaf

    assert_one_graph(compare(program, backend))


def test_a_spent_result_refuses_a_backward_pass_along_any_path():
    def step(a, b):
        first = a.exp()
        first.sum().backward()
        return first + b

    b = leaf(3)
    assert torch.autograd.grad(step(leaf(3), b).sum(), b)[0].tolist() == [1, 1, 1]
    compiled = magneto.compile(step, backend="eager", fullgraph=True)
    compiled(leaf(3), b)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(compiled(leaf(3), b).sum(), b)


@BACKENDS
def test_history_that_is_retained_or_untouched_lives_on(backend):
    def step(a, b):
        loss = a.exp().sum()
        loss.backward(retain_graph=True)
        a.cos().sum().backward()
        return loss, b.sin() * a

    def program(jit):
        compiled = jit(step)
        for _ in range(3):
            loss, other = compiled(a := leaf(3), b := leaf(3))
            (loss + other.sum()).backward()
        return a.grad, b.grad

    assert_one_graph(compare(program, backend))


@BACKENDS
def test_state_that_is_carried_and_detached(backend):
    def program(jit):
        cell = nn.GRUCell(4, 4)
        opt = torch.optim.SGD(cell.parameters(), 0.1)

        def step(x, state):
            state = cell(x, state.detach())
            state.square().mean().backward()
            opt.step()
            opt.zero_grad()
            return state

        step, state = jit(step), torch.zeros(8, 4)
        for _ in range(5):
            state = step(batch()[0], state)
        return state, state_of(cell)

    assert_one_graph(compare(program, backend), recordings=2)


@BACKENDS
def test_a_penalty_on_gradients(backend):
    def program(jit):
        model = small_model()

        def step(x):
            x = (x * 2).requires_grad_()
            [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward(inputs=[model[0].weight, x])
            return x.grad.sign(), x

        step, seen = jit(step), []
        for _ in range(3):
            model.zero_grad()
            signs, x = step(batch()[0])
            seen.append((signs, x.grad))
        return seen, state_of(model)

    assert_one_graph(compare(program, backend))


@BACKENDS
def test_gradients_of_varying_sizes_and_of_unused_inputs(backend):
    def slopes(x, unused):
        inner = x * 3
        total = inner.sin().sum()
        found = torch.autograd.grad(total, (x, inner, unused), allow_unused=True, retain_graph=True)
        [filled] = torch.autograd.grad(total, unused, materialize_grads=True)
        return found, filled, found[0].shape[0]

    def program(jit):
        compiled = jit(slopes)
        return [compiled(leaf(size), leaf(2)) for size in (3, 4, 5, 6)]

    assert_one_graph(compare(program, backend), recordings=2)


@BACKENDS
def test_an_input_that_gains_history_from_outside(backend):
    def program(jit):
        step, seen = jit(lambda x: x.exp().sum().backward()), []
        for is_leaf in (True, True, False, False):
            source = leaf(3)
            step(source if is_leaf else source * 2)
            seen.append(source.grad)
        return seen

    stats = compare(program, backend, fullgraph=False)
    assert (stats.recordings, stats.graph_breaks) == (2, 1)


def on_accumulator(weight, hook):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    return node, node.register_hook(lambda *args: hook(None))


@pytest.mark.parametrize(
    "register",
    [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook, on_accumulator],
)
def test_a_hook_that_is_added_later_is_called(register):
    def program(jit):
        model, calls = small_model(), []
        step = jit(lambda x: model(x).square().sum().backward())
        for index in range(6):
            if index == 3:
                held = register(model[0].weight, lambda _: calls.append(index))
            model.zero_grad()
            step(batch()[0])
        return calls, state_of(model), bool(held)

    stats = compare(program, "aot_eager", fullgraph=False)
    assert (stats.recordings, stats.graph_breaks, stats.graph_runs) == (2, 1, 4)


def test_sparse_gradients_are_a_break():
    def program(jit):
        table = nn.Embedding(5, 2, sparse=True)
        step = jit(lambda ids: table(ids).square().sum().backward())
        for _ in range(4):
            step(torch.randint(5, (3,)))
        return table.weight.grad.is_sparse, table.weight.grad.to_dense()

    assert compare(program, fullgraph=False).graph_breaks >= 1


@BACKENDS
def test_a_total_from_outside_that_gains_spent_history(backend):
    def step(x, total):
        loss = x.exp().sum()
        loss.backward()
        total += loss

    def program(jit):
        compiled = jit(step)
        for _ in range(3):
            compiled(x := leaf(3), total := torch.zeros(()))
        return x.grad, total

    assert_one_graph(compare(program, backend))


@BACKENDS
@pytest.mark.parametrize("add", [operator.add, operator.iadd])
@pytest.mark.parametrize("backward_is_inside", [True, False])
def test_a_running_total_of_losses_that_is_never_detached(backward_is_inside, add, backend):
    def program(jit):
        weight, totals = leaf(3), [0]

        def step(x):
            loss = (weight * x).exp().sum()
            totals[0] = add(totals[0], loss)
            if backward_is_inside:
                loss.backward()
            return loss

        step = jit(step)
        for _ in range(6):
            loss = step(torch.randn(3))
            if not backward_is_inside:
                loss.backward()
        return weight.grad, totals

    stats = compare(program, backend, fullgraph=False)
    assert (stats.recordings, stats.graph_runs) == (2, 4)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x.exp().backward(), "only for scalar outputs"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: [(y := x.exp().sum()).backward(), y.backward()], "a second time"),
        (lambda x: x.exp().add_(1).sum().backward(), "modified by an inplace"),
        (lambda x: x.sum().backward(speed=1), "unexpected keyword"),
    ],
)
def test_errors_are_eagers(step, message):
    compiled = magneto.compile(step, backend="aot_eager")
    for _ in range(3):
        with pytest.raises((RuntimeError, TypeError), match=message):
            compiled(leaf(3))


def test_the_break_names_its_cause():
    step = magneto.compile(lambda x: x.sum().backward(), backend="eager", fullgraph=True)
    with pytest.raises(magneto.GraphBreakError, match="history was made before a break"):
        step(leaf(3) * 2)


def test_inductor_keeps_equal_gradients_and_copies_apart():
    def step(a, b, x):
        ((a + b) * x.sin()).sum().backward()
        y = x.cos()
        return y.clone(), y.clone()

    def program(jit):
        compiled = jit(step)
        for _ in range(3):
            copies = compiled(a := leaf(3), b := leaf(3), torch.randn(3))
        return a.grad.mul_(2), b.grad, copies[0].add_(1), copies[1]

    assert_one_graph(compare(program, "inductor"))


def test_a_grad_dtype_that_is_set_later_is_honoured():
    def program(jit):
        weight, seen = leaf(3), []
        step = jit(lambda: torch.autograd.grad(weight.sin().sum(), (each for each in [weight])))
        for index in range(5):
            weight.grad_dtype = torch.bfloat16 if index > 2 else torch.float32
            seen.append(step())
        return seen

    stats = compare(program, "aot_eager", fullgraph=False)
    assert (stats.recordings, stats.graph_breaks, stats.graph_runs) == (2, 1, 3)


def test_clipping_needs_no_optimizer(tmp_path):
    source = """
        import torch, magneto

        @magneto.compile(backend="eager", fullgraph=True)
        def step(weight):
            weight.sum().backward()
            return torch.nn.utils.clip_grad_norm_([weight], 1.0)

        print(step(torch.ones(4, requires_grad=True)).item())
    """
    assert run_python(source, tmp_path).stdout == "2.0\n"
