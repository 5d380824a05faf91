"""`verify=True` catches wrong code, lets right code pass, and leaves the program alone."""

import copy

import debug_backends as faulty
import pytest
import torch
import torch.nn.functional as F
from debug_helpers import messages
from torch import nn

import magneto
from support import CountingBackend, assert_same, run_python, seed


def changing(change):
    """A backend whose code is `change(graph, *inputs)`."""
    return lambda gm, example_inputs: lambda *inputs: change(gm.forward, *inputs)


def on_results(change):
    return changing(lambda graph, *inputs: [change(each) for each in graph(*inputs)])


def alarm(fn, backend, make_args, calls=3, **settings):
    """The one warning, after showing that each call gave eager's results and effects."""
    compiled = magneto.compile(fn, backend=backend, verify=True, **settings)
    with messages() as said:
        for _ in range(calls):
            assert_same(observe(compiled, make_args), observe(fn, make_args))
    assert magneto.stats(compiled).recordings == 1
    assert magneto.stats(compiled).graph_runs == calls - 1
    [message] = said
    return message


def observe(fn, make_args):
    seed()
    args = make_args()
    result = fn(*args)
    leaves = [each for each in args if getattr(each, "requires_grad", False)]
    gradients = torch.autograd.grad(result.square().sum(), leaves) if leaves else ()
    return result, args, gradients, torch.rand(1)


def passes(fn, backend, make_args, judged, calls=3, **settings):
    compiled = magneto.compile(fn, backend=backend, verify=True, **settings)
    with messages() as said:
        for _ in range(calls):
            compiled(*make_args())
    assert not said and len(judged) >= calls - 1 and not any(judged)
    assert magneto.stats(compiled).graph_runs >= calls - 1


def squash(x):
    y = x.sin() + 1
    return torch.tanh(y)


def one_tensor(**options):
    return lambda: [torch.randn(4, 8, **options)]


def test_a_wrong_result_is_replaced_and_named(lenient):
    backend = CountingBackend(faulty.sigmoid_for_tanh)
    message = alarm(squash, backend, one_tensor(), calls=4)
    assert "result 0 is" in message and "errors against a float64 run" in message
    assert f"{__file__}:{squash.__code__.co_firstlineno + 2}" in message
    assert "MAGNETO_REPRO=1" in message and not lenient.exists()
    assert backend.runs == 1


def test_strict_raises_it():
    compiled = magneto.compile(squash, backend=faulty.sigmoid_for_tanh, verify=True)
    compiled(x := torch.randn(8))
    with pytest.raises(magneto.MagnetoWarning, match="sigmoid_for_tanh is wrong: result 0"):
        compiled(x)
    assert_same(compiled(x), squash(x))


def test_the_setting_turns_it_on(lenient):
    with magneto.config.patch(verify=True), messages() as said:
        compiled = magneto.compile(squash, backend=faulty.slightly_off)
        for _ in range(2):
            assert_same(compiled(torch.ones(8)), squash(torch.ones(8)))
    assert len(said) == 1


def test_later_runs_and_other_sizes_are_checked_too(lenient):
    def fn(x):
        return torch.tanh(x)

    compiled = magneto.compile(fn, backend=faulty.wrong_for_huge_numbers, verify=True, dynamic=True)
    with messages() as said:
        for size in (4, 5, 6):
            compiled(torch.ones(size))
    assert not said
    with messages() as said:
        assert_same(compiled(torch.full((7,), 99.0)), torch.ones(7))
    assert len(said) == 1 and magneto.stats(compiled).recordings == 1


def test_a_wrong_gradient(lenient):
    message = alarm(squash, faulty.wrong_slope_of_tanh, one_tensor(requires_grad=True))
    assert "the gradient of x is" in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y.double(), "torch.float64 as dtype"),
        (lambda y: y[:2], "(2, 8) as shape"),
        (lambda y: y.t().contiguous().t(), "(1, 4) as strides"),
        (lambda y: y.requires_grad_(), "True as requires_grad"),
        (lambda y: y.index_fill(1, torch.tensor([3]), torch.nan), "is nan at [0, 3]"),
        (lambda y: y.index_fill(1, torch.tensor([3]), torch.inf), "is inf at [0, 3]"),
        (lambda y: y.bfloat16().float(), "float64 run"),
    ],
)
def test_each_aspect_of_a_result(lenient, change, words):
    assert words in alarm(squash, on_results(change), one_tensor())


def test_a_copy_in_place_of_a_view(lenient):
    message = alarm(lambda x: x[1:], on_results(torch.clone), one_tensor())
    assert "result 0 shares memory with no input, and with input 0 uncompiled" in message


@pytest.mark.parametrize(
    ("fn", "backend"),
    [
        (lambda x: (x + 1, x + 1), changing(lambda graph, x: graph(x)[:1] * 2)),
        (lambda x: (y := x + 1, y[1:]), on_results(torch.clone)),
    ],
)
def test_results_that_share_memory_otherwise(lenient, fn, backend):
    assert "result 1 shares memory with" in alarm(fn, backend, one_tensor())


def test_results_side_by_side_in_one_buffer_are_no_error(judged):
    packing = changing(lambda graph, x: torch.stack(graph(x)).unbind())
    passes(lambda x: (x.sin(), x.cos()), packing, one_tensor(), judged)


def test_wrong_integers(lenient):
    message = alarm(lambda x: x.sin().argmax(1), on_results(lambda y: 7 - y), one_tensor())
    assert "4 of 4 elements differ" in message


def test_an_error_beside_huge_masked_elements(lenient):
    def fn(x):
        return torch.tanh(x) + torch.full_like(x, -3.3e9).triu(1)

    assert "result 0" in alarm(fn, faulty.slightly_off, one_tensor())


def test_an_error_after_random_draws(lenient):
    def fn(x):
        return torch.tanh(F.dropout(x) + torch.randn_like(x))

    assert "float64 run" in alarm(fn, faulty.slightly_off, one_tensor())


def test_an_error_under_autocast(lenient):
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.tanh(x @ x.t() / 8)

    assert "float64 run" in alarm(fn, on_results(lambda y: y * 1.1), one_tensor())


def test_an_error_in_inference_mode(lenient):
    with torch.inference_mode():
        assert "float64 run" in alarm(squash, faulty.slightly_off, one_tensor())


def test_an_error_in_a_subgraph(lenient):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    assert "result 0" in alarm(fn, on_results(lambda y: y * 1.001), one_tensor())


def test_a_write_that_is_lost_among_aliases(lenient):
    def fn(x, y):
        x.add_(1)
        return y * 2

    def aliases():
        memory = torch.randn(300)
        return [memory[100:110], memory[105:115]]

    on_copies = changing(lambda graph, *inputs: graph(*map(torch.clone, inputs)))
    assert "result 0" in alarm(fn, on_copies, aliases)


def test_a_stray_write_is_taken_back(lenient):
    scribbling = changing(lambda graph, x: (graph(x), x.zero_())[0])
    assert "after the graph, x is 0" in alarm(squash, scribbling, one_tensor())


def test_a_write_with_history_happens_once(lenient):
    def write(x):
        return torch.tanh(x.mul_(3))

    compiled = magneto.compile(write, backend=faulty.sigmoid_for_tanh, verify=True)
    with messages() as said:
        for _ in range(3):
            runs = [lambda x, fn=fn: fn(x * 2) for fn in (compiled, write)]
            assert_same(*(observe(run, one_tensor(requires_grad=True)) for run in runs))
    assert len(said) == 1


def training_step():
    seed()
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        loss = torch.tanh(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, model


def train(step, model, steps=4):
    seed()
    losses = [step(torch.randn(32, 8)) for _ in range(steps)]
    return losses, model.state_dict(), torch.rand(1)


def test_a_wrong_training_step_trains_as_eager(lenient):
    step, model = training_step()
    with messages() as said:
        got = train(magneto.compile(step, backend=faulty.wrong_slope_of_tanh, verify=True), model)
    assert_same(got, train(*training_step()))
    assert len(said) == 1


def test_a_right_training_step_is_left_alone(judged):
    runs = []
    for verify in (True, False):
        step, model = training_step()
        runs.append(train(magneto.compile(step, backend="aot_eager", verify=verify), model))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert len(judged) >= 2 and not any(judged)


def test_hooks_gradients_and_versions_are_left_alone(judged):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.append("backward")
            return gradient * 2

    def hooked(x, counter):
        y = x.sin()
        y.register_hook(lambda gradient: log.append("inner hook"))
        counter.add_(1)
        return y.cos()

    def custom(x, counter):
        return Doubled.apply(x.sin())

    for fn in (hooked, custom):
        seen = []
        for verify in (True, False):
            log, x, counter = [], torch.ones(4, requires_grad=True), torch.zeros(1)
            x.register_hook(lambda gradient: log.append("outer hook"))
            compiled = magneto.compile(fn, backend="aot_eager", verify=verify)
            for _ in range(3):
                result = compiled(x, counter).sum()
                log.append(copy.copy(x.grad))
                result.backward(retain_graph=True)
                result.backward()
            seen.append((log, counter, counter._version, x._version))
        assert_same(*seen)
    assert len(judged) >= 4 and not any(judged)


def test_saved_tensor_hooks_see_one_run(judged):
    packed = []
    compiled = magneto.compile(squash, backend="eager", verify=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(1) or x, lambda x: x):
        for _ in range(3):
            compiled(torch.ones(3, requires_grad=True))
    assert len(packed) == 6 and judged and not any(judged)


def in_float64(graph, *inputs):
    return [y.float() if y.is_floating_point() else y for y in graph(*(x.double() for x in inputs))]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x - x.mean()).sum(),
        lambda x: (x + 1e4) - 1e4,
        lambda x: (x.sin().square() + x.cos().square()).argmax(1),
        lambda x: x.sin().square() + x.cos().square() > 1,
        lambda x: (x.sin().square() + x.cos().square()).floor() * x,
        lambda x: (x * 100).exp() / (x * 100 + 1).exp(),
        lambda x: x.log(),
    ],
)
def test_more_precision_is_no_error(judged, fn):
    passes(fn, changing(in_float64), one_tensor(), judged, calls=6)


def test_other_draws_are_no_error_and_hide_nothing_else(judged, lenient):
    def fn(x):
        return F.dropout(x).sum(0), torch.tanh(x)

    def drawing_more(change):
        return changing(lambda graph, x: (torch.rand(1), change(*graph(x)))[1])

    passes(fn, drawing_more(lambda a, b: (a, b)), one_tensor(), judged)
    assert "result 1" in alarm(fn, drawing_more(lambda a, b: (a, b * 1.01)), one_tensor())


def test_code_that_leaves_out_the_draws(lenient):
    without_dropout = changing(lambda graph, x: [x.sin()])
    assert "result 0 is" in alarm(lambda x: F.dropout(x.sin()), without_dropout, one_tensor())


def test_draws_from_a_backends_own_generator_are_no_error(judged):
    own = torch.Generator()
    drawing = changing(lambda graph, x: [x + torch.rand(x.shape, generator=own)])
    passes(lambda x: x + torch.rand_like(x), drawing, one_tensor(), judged)


def test_a_draw_that_no_result_needs_may_go(judged):
    def fn(x):
        torch.rand(3)
        return x.sin()

    passes(fn, changing(lambda graph, x: [x.sin()]), one_tensor(), judged)


def test_what_is_uninitialised_is_no_error(judged, lenient):
    def fn(x):
        y = torch.empty(8, 8)
        y[:4] = x
        return y

    def filling(rows):
        return on_results(lambda y: y.index_fill(0, torch.tensor(rows), 7.5))

    passes(fn, filling([4, 5, 6, 7]), one_tensor(), judged)
    compiled = magneto.compile(fn, backend=filling([3, 4]), verify=True)
    with messages() as said:
        for _ in range(2):
            assert_same(compiled(torch.ones(4, 8))[:4], torch.ones(4, 8))
    assert len(said) == 1


def test_the_programs_own_error_is_its_own():
    compiled = magneto.compile(lambda x, at: x[at].sin(), backend="aot_eager", verify=True)
    for _ in range(2):
        compiled(torch.ones(3), torch.tensor([1]))
    with messages() as said, pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.ones(3), torch.tensor([5]))
    assert not said


def test_a_graph_that_communicates_runs_once():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def fn(x):
        operators = torch.ops._c10d_functional
        return operators.wait_tensor(operators.all_reduce(x + 1, "sum", group)) * 2

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    group = torch.distributed.group.WORLD.group_name
    try:
        compiled = magneto.compile(fn, backend=(backend := CountingBackend()), verify=True)
        compiled(torch.ones(2))
        with messages() as said, torch.profiler.profile() as profile:
            for _ in range(2):
                compiled(torch.ones(2))
    finally:
        torch.distributed.destroy_process_group()
    [message] = said
    assert backend.runs == 2 and "does not check" in message and "exactly once" in message
    assert [event.name for event in profile.events()].count("aten::mul") == 2


def test_without_verify_nothing_of_it_loads(tmp_path):
    source = """
        import sys, torch, magneto
        compiled = magneto.compile(lambda x: x + 1, backend="eager")
        for _ in range(3):
            compiled(torch.ones(2))
        print(magneto.stats(compiled).graph_runs, "magneto._debug" in sys.modules)
    """
    assert run_python(source, tmp_path).stdout == "2 False\n"


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_tf32_is_rounding_where_the_settings_allow_it(lenient, request, precision):
    def cut(tensor):
        return (tensor.view(torch.int32) & (-1 << 13)).view(torch.float32)

    def fn(x, weight):
        return F.conv2d(x, weight).square().mean()

    torch.backends.mkldnn.conv.fp32_precision = precision
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "none"))
    backend = changing(lambda graph, *inputs: graph(*map(cut, inputs)))
    compiled = magneto.compile(fn, backend=backend, verify=True)
    with messages() as said:
        for _ in range(3):
            compiled(torch.randn(4, 3, 8, 8), torch.randn(5, 3, 3, 3))
    assert len(said) == (precision == "ieee") and magneto.stats(compiled).graph_runs == 2
