"""Marks on tensors, Magneto's own and those of torch._dynamo."""

import io

import pytest
import torch
import torch._dynamo

import magneto
from support import CountingBackend

both_marks = pytest.mark.parametrize("marks", [magneto, torch._dynamo], ids=["own", "dynamo"])


def marked(mark, shape, *args, **kwargs):
    x = torch.randn(shape)
    mark(x, *args, **kwargs)
    return x


def serve(fn, inputs, backend="eager", **settings):
    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, **settings)
    for x in inputs:
        torch.testing.assert_close(compiled(x), fn(x))
    assert counter.runs == len(inputs) - magneto.stats(compiled).recordings > 0
    return counter, magneto.stats(compiled).recordings


def scaled(x):
    return x.reshape(x.shape[0] * x.shape[1]) / x.shape[0]


@both_marks
@pytest.mark.parametrize("name", ["mark_dynamic", "maybe_mark_dynamic"])
@pytest.mark.parametrize("dynamic", [None, False])
def test_a_marked_size_is_symbolic_at_once(marks, name, dynamic):
    first = marked(getattr(marks, name), (4, 3), 0)
    counter, recordings = serve(
        scaled, [first, torch.randn(9, 3), torch.randn(1, 3)], dynamic=dynamic
    )
    assert (len(counter.graphs), recordings) == (1, 1)


@both_marks
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_static_size_gets_a_graph_for_each_value(marks, dynamic):
    inputs = [marked(marks.mark_static, (n, 3), 0) for n in (2, 3, 4, 5, 5)]
    counter, recordings = serve(scaled, inputs, dynamic=dynamic)
    assert (len(counter.graphs), recordings) == (4, 4)


def forced_by_python(x):
    return sum(x[i] for i in range(len(x)))  # forces


def forced_by_a_branch(x):
    assert x.shape[0] == 4  # forces
    return x + 1


def forced_by_an_operation(x):
    y = x.sin()
    return y + torch.ones(4, 3)  # forces


@both_marks
@pytest.mark.parametrize("fn", [forced_by_python, forced_by_a_branch, forced_by_an_operation])
def test_a_forced_size_is_an_error_unless_the_mark_is_a_maybe(marks, fn):
    with pytest.raises(magneto.ShapeMarkError) as caught:
        magneto.compile(fn, backend="eager")(marked(marks.mark_dynamic, (4, 3), 0))
    for part in ("Dimension 0 of x", __file__, "# forces", "maybe_mark_dynamic"):
        assert part in str(caught.value)
    serve(fn, [marked(marks.maybe_mark_dynamic, (4, 3), 0)] * 2)


@both_marks
@pytest.mark.parametrize("warm", [False, True])
def test_a_size_outside_the_range_is_an_error(marks, warm):
    compiled = magneto.compile(scaled, backend="eager")
    if warm:
        compiled(marked(marks.mark_dynamic, (4, 3), 0, min=2, max=8))
    with pytest.raises(magneto.ShapeMarkError) as caught:
        compiled(marked(marks.mark_dynamic, (9, 3), 0, min=2, max=8))
    for part in ("Dimension 0 of x", "size 9", __file__, "max=9"):
        assert part in str(caught.value)


def test_the_error_leaves_modes_as_they_were():
    def fn(x):
        with torch.no_grad():
            return forced_by_a_branch(x)

    with pytest.raises(magneto.ShapeMarkError):
        magneto.compile(fn, backend="eager")(marked(magneto.mark_dynamic, (4, 3), 0))
    assert torch.is_grad_enabled()


@both_marks
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_chosen_sizes_get_their_own_kernels_with_no_recording(marks, backend):
    chosen = [lambda n: n == 8, lambda n: n == 16]
    first = marked(marks.mark_dynamic, (4, 3), 0, specialize_on=chosen)
    later = [torch.randn(n, 3) for n in (8, 5, 16, 8, 16)] + [torch.randn(3, 8).t()]
    counter, recordings = serve(scaled, [first, *later], backend)
    inputs = [len(gm.graph.find_nodes(op="placeholder")) for gm in counter.graphs]
    assert (inputs[:3], recordings) == ([2, 1, 1], 1)


def test_chosen_sizes_may_be_plain_ints():
    first = marked(magneto.mark_dynamic, (4, 3), -2, specialize_on=[6])
    counter, _ = serve(scaled, [first, torch.randn(6, 3), torch.randn(7, 3)])
    assert len(counter.graphs) == 2


@both_marks
def test_a_static_address_reaches_the_backend_and_binds_nobody(marks):
    inputs = [marked(marks.mark_static_address, (4, 3)), torch.randn(4, 3)]
    counter, recordings = serve(scaled, inputs)
    (node,) = counter.graphs[0].graph.find_nodes(op="placeholder")
    assert node.meta["magneto_input"].static and recordings == 1


def test_a_marked_tensor_can_still_be_saved():
    file = io.BytesIO()
    torch.save(x := marked(magneto.mark_dynamic, (4, 3), 0, max=9), file)
    file.seek(0)
    assert torch.equal(torch.load(file), x)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "text"),
    [
        (([1.0], 0), {}, TypeError, "only a tensor"),
        ((torch.ones(2), 1), {}, IndexError, "dimension 1"),
        ((torch.ones(2), "0"), {}, TypeError, "dim must be"),
        ((torch.ones(2), 0), {"min": 5, "max": 2}, ValueError, "greater"),
        ((torch.ones(2), 0), {"max": 2.5}, ValueError, "max must be"),
        ((torch.ones(2), 0), {"specialize_on": 8}, TypeError, "list of sizes"),
    ],
)
def test_bad_marks_are_refused(args, kwargs, error, text):
    with pytest.raises(error, match=text):
        magneto.mark_dynamic(*args, **kwargs)
