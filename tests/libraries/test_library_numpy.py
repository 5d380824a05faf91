import math
import random
import sys
import warnings

import numpy as np
import pytest
import torch

import magneto
from support import CountingBackend, assert_same, check, run_python, seed

OUTSIDE = np.arange(12, dtype=np.float32).reshape(3, 4)


def position_table(x):
    table = np.array([[p / np.power(100, 2 * (j // 2) / 4) for j in range(4)] for p in range(3)])
    table[:, 0::2] = np.sin(table[:, 0::2])
    table[:, 1::2] = np.cos(table[:, 1::2])
    return x + torch.FloatTensor(table).unsqueeze_(0)


def grid(x):
    columns, rows = np.meshgrid(np.linspace(-1, 1, x.shape[1]), np.arange(x.shape[0]))
    return x * torch.from_numpy(np.stack([columns, rows]).astype("float32")).to(x.device)


def decides_by_constants(x):
    counts = np.cumsum([0, 1, 2])
    if counts[-1] > 2 and (counts >= 0).all() and 3 in counts:
        x = x[int(counts[1]) :]
    return [x * count for count in counts], counts.tolist(), len(counts), counts.size


def written_by_the_graph(x):
    buffer = np.zeros((3, 4), np.float32)
    torch.from_numpy(buffer).add_(x)
    return buffer


def mixes_a_draw_into_a_table(x):
    table = np.ones(4, np.float32)
    row = table[:2]
    total = table.sum()
    table += np.random.rand(4)
    row *= 2
    return x * torch.from_numpy(table) + total, row


def shuffled(x):
    order = np.arange(4)
    np.random.shuffle(order)
    return x[:, order] + x[np.random.permutation(3)]


ON_THE_HOST = {
    "scalar function": lambda x: x / np.sqrt(x.size(-1)) * np.pi,
    "scalar on the left": lambda x: np.float32(2) * x + np.log(2.0) ** x,
    "product of a shape": lambda x: x.view(np.prod(x.shape)).view(-1, int(np.prod(x.shape[1:]))),
    "rounding": lambda x: x[: round(np.sqrt(5))] + math.floor(np.float32(1.5)) + np.ceil(0.2),
    "scalars escape": lambda x: (x + 1, np.float64(2) * 2, np.int8(3) // 2, [0] * np.int64(2)),
    "dtypes": lambda x: x + (OUTSIDE.dtype == np.float32) + np.dtype("i2").itemsize,
    "limits": lambda x: x.clamp(np.finfo(np.float32).eps, np.iinfo("int8").max),
    "formatting": lambda x: (x + 1, f"{np.sqrt(2):.2f}", isinstance(np.sqrt(2), float)),
    "position table": position_table,
    "grid": grid,
    "mask": lambda x: x.masked_fill(torch.from_numpy(np.triu(np.ones((3, 4)), k=1)) == 1, -np.inf),
    "constructors": lambda x: [
        x + make(np.eye(3, 4))
        for make in (torch.tensor, torch.as_tensor, torch.Tensor, torch.DoubleTensor, x.new_tensor)
    ],
    "scalars in a list": lambda x: x * torch.tensor([np.sqrt(i) for i in range(4)]),
    "index notation": lambda x: x * torch.tensor(np.mgrid[:3, :4]) + x.new(np.r_[0:3, 7]),
    "scalars as ints": lambda x: [[x, -x][i] * {0: 2, 1: 3}[i] for i in np.arange(np.int64(2))],
    "decisions": decides_by_constants,
    "outside": lambda x: x @ torch.from_numpy(OUTSIDE.T / OUTSIDE.max()) + OUTSIDE[1, 2],
    "written by the graph": written_by_the_graph,
    "draws": lambda x: x * np.random.uniform(1, 2) + torch.Tensor(np.random.normal(0, 1, x.shape)),
    "drawn scalars": lambda x: x * np.sqrt(np.random.beta(1, 2)) + np.random.randint(9),
    "drawn index": lambda x: x + torch.tensor(OUTSIDE[np.random.randint(3)]),
    "draw into a table": mixes_a_draw_into_a_table,
    "shuffle": shuffled,
}


def through_numpy(function):
    return lambda x: function(x.detach().cpu().numpy())


IN_THE_GRAPH = {
    "round trip": lambda a: torch.from_numpy(np.tanh(a) * 2 + 1),
    "promotion": lambda a: (a + np.float64(1), a * OUTSIDE, (a > 0) * 2, (a > 0) / 3, 2**a),
    "reductions": lambda a: (a.sum(), np.mean(a, axis=0), a.max(1, keepdims=True), a.std()),
    "indices": lambda a: (a.argmax(), np.argmin(a, axis=1), (a > 0).sum(0), (a > 9).any()),
    "scalar arithmetic": lambda a: (a - a.mean()) / (np.linalg.norm(a) + 1e-5),
    "views": lambda a: (a.T, a[1:, ::2], a[None, ..., 0], a.reshape(2, -1), np.expand_dims(a, 1)),
    "copies": lambda a: (a.T.flatten(), a.copy(), a.astype(np.float64), np.array(a), a[1, 2]),
    "layout": lambda a: (np.ascontiguousarray(a.T), np.ascontiguousarray(a) is a, a.T.ravel()),
    "selection": lambda a: (np.where(a > 0, a, 0), np.clip(a, -0.5, None), a[np.array([2, 0])]),
    "joining": lambda a: np.concatenate([a, np.ones((1, 4))]) @ np.stack([a[0], a[1]], axis=1),
    "products": lambda a: (np.dot(a, a.T), a.cumsum(1), np.zeros_like(a)),
    "numbers": lambda a: (float(a.sum()), a[0].tolist(), a.max().item(), a.shape, len(a), a.ndim),
    "to a tensor": lambda a: torch.tensor(a, dtype=torch.float64) * a.min() + torch.Tensor(a),
    "rows": lambda a: [row * 2 for row in a],
}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_host_arrays_leave_one_graph(name):
    check(ON_THE_HOST[name], torch.randn(3, 4), fullgraph=True)


@pytest.mark.parametrize("name", IN_THE_GRAPH)
def test_arrays_from_tensors_join_the_graph(name):
    program = through_numpy(IN_THE_GRAPH[name])
    check(program, torch.randn(3, 4), fullgraph=True)
    compiled = magneto.compile(program, backend="eager")
    for x in torch.randn(2, 3, 4):
        assert_same(compiled(x), program(x))


@pytest.mark.filterwarnings("ignore:__array")
def test_tensors_given_to_numpy():
    def program(x):
        return x * np.arange(4), x - OUTSIDE, np.exp(x), np.sqrt(x.sum().abs()), np.asarray(x) + 1

    check(program, torch.randn(3, 4), fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_backends(backend):
    def program(x):
        parts = [position_table, written_by_the_graph, mixes_a_draw_into_a_table, shuffled]
        return [part(x) for part in (*parts, *map(through_numpy, IN_THE_GRAPH.values()))]

    check(program, torch.randn(3, 4), backend=backend, fullgraph=True)


def agree(make, steps, backend="eager", **settings):
    """`make` gives a program and its state, which `steps` then calls and changes."""
    outcomes = []
    for compiling in (False, True):
        seed()
        program, *state = make()
        if compiling:
            program = magneto.compile(program, backend=backend, **settings)
        outcomes.append((steps(program, *state), np.random.rand(), random.random()))
    assert_same(outcomes[1], outcomes[0])
    return magneto.stats(program)


@pytest.mark.parametrize(
    "function",
    [np.sort, np.median, lambda a: a[::-1], lambda a: a.astype(int), lambda a: a // 2],
)
def test_what_torch_would_do_otherwise_runs_natively(function):
    check(lambda x: (function((x * 9).numpy()), x.cos()), torch.randn(3, 4), graphs=2)


def test_an_outside_array_may_change_between_calls():
    def make():
        weights = np.ones(3, np.float32)
        return (
            lambda x: x * torch.from_numpy(weights * 2) + float(weights[0]) / weights.sum(),
            weights,
        )

    def steps(program, weights):
        seen = []
        for _ in range(4):
            seen.append(program(torch.ones(3)))
            weights[0] += 1
        return seen

    stats = agree(make, steps, fullgraph=True)
    assert (stats.recordings, stats.graph_runs) == (1, 3)


def test_an_outside_array_is_guarded_as_far_as_it_decides():
    def program(x, a):
        return x * torch.tensor(a[a > 0]).sum() if a[0] > 1 else x - len(a)

    arrays = [np.array(each) for each in ([2, 1], [3, 4], [3, -4], [1, 1], [2.5, 1], [0, 1, 2])]
    stats = agree(lambda: [program], lambda f: [f(torch.ones(2), a) for a in arrays])
    assert (stats.recordings, stats.graph_breaks) == (5, 0)


def test_a_scalar_that_changes_is_computed_on_replay():
    def steps(program):
        return [program(torch.ones(2), np.float64(rate), rate) for rate in range(1, 7)]

    stats = agree(lambda: [lambda x, a, b: x * (a * 2) / np.sqrt(b)], steps, fullgraph=True)
    assert (stats.recordings, stats.graph_runs) == (2, 4)


def test_sizes_are_free_to_vary():
    def program(x):
        a = x.view(np.prod(x.shape)).numpy()
        return x / np.sqrt(x.size(1)), (a - a.mean()).reshape(x.shape[0], -1), a.shape

    def steps(f):
        return [f(torch.randn(shape)) for shape in [(2, 3), (4, 5), (7, 2)]]

    stats = agree(lambda: [program], steps, dynamic=True, fullgraph=True)
    assert (stats.recordings, stats.graph_runs) == (1, 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_what_escapes_is_new_on_each_call_and_shares_as_it_did(backend):
    def program(x):
        table = np.arange(4.0)
        y = x * 2
        return table, table[1:], torch.from_numpy(table), y, y.numpy()[1:]

    def steps(f):
        seen = [f(torch.ones(3)) for _ in range(3)]
        for index, (table, _, _, y, _) in enumerate(seen):
            table += index + 1
            y += index + 1
        return seen

    assert agree(lambda: [program], steps, backend, fullgraph=True).graph_runs == 2


def array_written_after_sharing(x, outside, alias):
    table = np.zeros(3, np.float32)
    shared = torch.from_numpy(table)
    before = x + shared
    table[0] = 5
    return before, x + shared


def array_read_after_the_graph_writes(x, outside, alias):
    table = np.zeros(3, np.float32)
    torch.from_numpy(table).add_(x)
    return x * table.sum()


def outside_array_written_through_a_new_tensor(x, outside, alias):
    first = outside.sum()
    torch.from_numpy(outside).add_(x)
    return x * first + outside.sum()


def outside_array_written_through_an_old_tensor(x, outside, alias):
    alias.add_(x)
    return x * outside.sum()


def outside_array_written(x, outside, alias):
    before = alias * 2
    outside += 1
    outside[0] = 0
    return before + alias


def two_tensors_over_one_array(x, outside, alias):
    table = np.zeros(4, np.float32)
    left, right = torch.from_numpy(table[:3]), torch.from_numpy(table[1:])
    left.add_(x)
    return right * 2


def new_and_old_tensor_over_one_array(x, outside, alias):
    new = torch.from_numpy(outside)
    alias.add_(x)
    return new * 2


def drawn_array_written_by_the_graph(x, outside, alias):
    noise = np.random.rand(3)
    torch.from_numpy(noise).add_(x)
    return x * noise.sum(), noise


def tensor_written_under_an_array(x, outside, alias):
    y = x * 2
    array = y.numpy()
    first = array[0]
    y.add_(1)
    array[1] = 7
    return first, array.sum(), y + 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "program",
    [
        array_written_after_sharing,
        array_read_after_the_graph_writes,
        outside_array_written_through_a_new_tensor,
        outside_array_written_through_an_old_tensor,
        outside_array_written,
        two_tensors_over_one_array,
        new_and_old_tensor_over_one_array,
        drawn_array_written_by_the_graph,
        tensor_written_under_an_array,
    ],
)
@pytest.mark.filterwarnings("ignore:Magneto runs .* writes to memory")
def test_shared_memory(program, backend):
    def steps(f):
        outside = np.ones(3, np.float32)
        alias = torch.from_numpy(outside)
        return [f(torch.randn(3), outside, alias) for _ in range(6)], outside

    stats = agree(lambda: [program], steps, backend)
    assert stats.replays >= 3
    assert stats.graph_runs >= 3


def test_memory_that_comes_to_be_shared_is_noticed():
    def steps(f):
        outside = np.ones(3, np.float32)
        aliases = [torch.ones(3)] * 2 + [torch.from_numpy(outside)] * 2
        return [f(torch.ones(3), outside, alias) for alias in aliases]

    assert agree(lambda: [outside_array_written_through_an_old_tensor], steps).graph_breaks == 1


def outcome_of(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(*args)
        except Exception as error:
            result = error
    return result, [(str(each.message), each.filename, each.lineno) for each in caught]


def test_errors_and_warnings_that_depend_on_values():
    def program(x, a, index):
        return x + torch.tensor(np.log(a[index]))

    def steps(f):
        a = np.array([1.0, 2.0, 0.0])
        return [outcome_of(f, torch.ones(1), a, np.array([i])) for i in (0, 1, 2, 3, 2, 1)]

    assert agree(lambda: [program], steps).graph_runs >= 2


def test_an_error_after_a_draw_takes_the_draws_back():
    def program(x):
        scale = random.random()
        try:
            return x * scale + torch.tensor(OUTSIDE[np.random.randint(5, size=1)])
        except IndexError:
            return x

    stats = agree(lambda: [program], lambda f: [f(torch.ones(4)) for _ in range(20)])
    assert stats.graph_runs >= 3


@pytest.mark.parametrize("new", [np.random.RandomState, np.random.default_rng])
def test_a_generator_of_the_programs_own(new):
    def make():
        generator = new(3)
        return [lambda x: x * torch.tensor(generator.normal(size=2)) + generator.uniform()]

    stats = agree(make, lambda f: [f(torch.ones(2)) for _ in range(4)], fullgraph=True)
    assert (stats.recordings, stats.graph_runs) == (1, 3)


def test_a_table_of_constants_is_not_computed_again():
    counter, x = CountingBackend(), torch.randn(3, 4)
    compiled = magneto.compile(position_table, backend=counter)
    compiled(x)
    compiled(x)  # the first replay also plans its guards
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert counter.runs == 2
    assert calls.count("with_guards") == 1  # which makes the tensor


def test_a_tensor_that_requires_grad_raises_as_in_eager():
    def steps(f):
        return [outcome_of(f, torch.ones(2, requires_grad=True)) for _ in range(2)]

    agree(lambda: [lambda x: (x * 2).numpy()], steps)


@pytest.mark.slow
def test_the_first_use_of_numpy_random_has_no_break(tmp_path):
    source = """
        import numpy as np, torch, magneto
        compiled = magneto.compile(lambda x: x * np.random.rand(), backend="eager", fullgraph=True)
        results = {compiled(torch.ones(())).item() for _ in range(5)}
        print(len(results), magneto.stats(compiled).replays)
    """
    finished = run_python(source, tmp_path)
    assert finished.stdout == "5 3\n", finished.stderr
