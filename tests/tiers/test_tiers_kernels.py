"""What a worker builds behaves here as the graph does."""

import pytest
import torch
from torch import nn

import magneto
from magneto._backends import torch_compilers
from support import assert_same, seed


def built(fn, *calls, **settings):
    compiled = magneto.compile(fn, background=False, **settings)
    for args in calls:
        compiled(*args)
    return compiled


@pytest.mark.parametrize("views_what_it_writes", [False, True])
def test_writes_reach_the_input_and_its_version(kernels, views_what_it_writes):
    def step(x, y):
        x.mul_(2)
        return x, (x if views_what_it_writes else y)[1:], y.t(), x + 1

    def args():
        return torch.randn(4), torch.randn(2, 3)

    compiled = built(step, args())
    kernels.agree(compiled, step, args)
    x, y = args()
    same, tail, turned, _ = compiled(x, y)
    assert same is x and turned._base is y
    assert tail._base is (x if views_what_it_writes else y)
    assert x._version > 0 and y._version == 0
    assert views_what_it_writes or kernels.forms == ["LEAN"]


def test_a_view_of_an_input_follows_its_offset(kernels):
    def tail(x):
        return x[1:], x * 2

    whole = torch.randn(16)
    compiled = built(tail, [whole[:4]])
    for start in (0, 3):
        assert_same(compiled(whole[start : start + 4]), tail(whole[start : start + 4]))
    assert kernels.runs == 2


@pytest.mark.parametrize("first", [0, 2])
def test_as_strided_counts_from_the_start_of_the_storage(kernels, first):
    def window(x):
        return x.as_strided((2,), (1,), 5)

    whole = torch.arange(16.0)
    compiled = built(window, [whole[first : first + 8]])
    for start in (0, 2, 4):
        assert compiled(whole[start : start + 8]).tolist() == [5, 6]
    assert (magneto.stats(compiled).graph_runs, kernels.runs) == (3, 0 if first else 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_are_lazily_negated_or_conjugated(kernels, dynamic):
    def shift(x):
        return (x.imag if x.is_complex() else x) + 1

    conjugate = torch.randn(4, dtype=torch.complex64).conj()
    for x in (conjugate.imag, conjugate):
        compiled = built(shift, [x], dynamic=dynamic)
        assert_same(compiled(x), shift(x))
        assert magneto.stats(compiled).graph_runs == 1


def test_an_inputs_offset_is_no_part_of_the_key(kernels):
    @torch.no_grad()
    def square(x):
        return x @ x

    for x in torch.randn(2, 2, 2):
        magneto.reset()
        kernels.agree(built(square, [x]), square, lambda x=x: (x,), calls=1)
    assert kernels.built == 1


def test_overlapping_inputs(kernels):
    def step(a, b):
        a.add_(1)
        return a + b

    def args():
        whole = torch.arange(6.0)
        return whole[:4], whole[2:]

    kernels.agree(built(step, args()), step, args)


def test_floats_that_change(kernels):
    def scale(x, factor):
        return x * (factor + 1)

    compiled = built(scale, [torch.ones(4), 1.5], [torch.ones(4), 2.5])
    kernels.agree(compiled, scale, lambda: (torch.randn(4), 7.25))
    assert kernels.built == 2


def test_sizes_and_strides_that_change(kernels):
    def total(x):
        return x.sin().sum(-1)

    def rows(count, step):
        return (torch.randn(count, step)[:, :4],)

    compiled = built(total, rows(3, 7), dynamic=True)
    kernels.agree(compiled, total, lambda: rows(5, 7))
    assert kernels.built == 1


def test_a_size_outside_what_the_kernels_assumed_gets_more(kernels):
    compiled = built(torch.sum, [torch.randn(8)], dynamic=True)
    kernels.agree(compiled, torch.sum, lambda: (torch.ones(100_000),))
    assert (kernels.built, magneto.stats(compiled).recordings) == (2, 1)


def noisy(x):
    return nn.functional.dropout(x, 0.5) + torch.rand_like(x) * torch.randn(64)


def test_seeded_draws_are_eagers(kernels):
    kernels.agree(built(noisy, [torch.ones(64)]), noisy, lambda: (torch.ones(64),))


@pytest.mark.slow
def test_the_user_may_choose_inductors_own_draws(kernels):
    compiled = built(noisy, [torch.ones(64)], options={"fallback_random": False})
    found = []
    for callee in (compiled, compiled, noisy):
        seed()
        found.append(callee(torch.ones(64)))
    assert torch.equal(found[0], found[1]) and not torch.allclose(found[0], found[2])
    assert kernels.runs == 2


def test_weights_that_require_grad_under_no_grad_and_autocast(kernels):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())

    def infer(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return model(x)

    kernels.agree(built(infer, [torch.ones(2, 8)]), infer, lambda: (torch.randn(2, 8),))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_repeated_region_loads_with_no_compiler(kernels):
    weight = torch.randn(4, 4)
    block = magneto.nested_compile_region(lambda x: (x @ weight).sin() + x)

    def stack(x):
        return block(block(block(x)))

    kernels.agree(built(stack, [torch.ones(2, 4)]), stack, lambda: (torch.randn(2, 4),))
    assert kernels.forms == ["LEAN"]


def test_an_inference_block(kernels):
    @torch.inference_mode()
    def infer(x):
        return x.view(2, 2) * 2

    compiled = built(infer, [torch.ones(4)])
    kernels.agree(compiled, infer, lambda: (torch.randn(4),))
    assert compiled(torch.ones(4)).is_inference()


def test_gradients_of_first_and_second_order(kernels):
    def loss(x, other):
        return (x.sin() * x).sum(), other * 2

    def gradients(callee):
        x, other = (torch.linspace(0, 1, 4, requires_grad=True) for _ in range(2))
        first, unused = torch.autograd.grad(callee(x, other)[0], [x, other], allow_unused=True)
        [again] = torch.autograd.grad(callee(x, other)[0], x, create_graph=True)
        return first, unused, torch.autograd.grad(again.sum(), x)

    compiled = built(loss, [torch.ones(4, requires_grad=True) for _ in range(2)])
    assert_same(gradients(compiled), gradients(loss), loose=True)
    assert (kernels.forms, kernels.runs) == (["BUNDLED"], 2)


def test_an_error_in_a_kernel_is_eagers(kernels):
    def look_up(table, index):
        return table[index] + 1

    compiled = built(look_up, [torch.ones(4), torch.tensor([1])])
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.ones(4), torch.tensor([9]))
    kernels.agree(compiled, look_up, lambda: (torch.randn(4), torch.tensor([2])))


def test_each_number_of_threads_has_its_own_kernels(kernels, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    compiled = built(torch.sum, [torch.ones(1 << 20)])
    for count in (16, 2):
        torch.set_num_threads(count)
        compiled(torch.ones(1 << 20))
        kernels.agree(compiled, torch.sum, lambda: (torch.ones(1 << 20),))
    assert kernels.built == 2


def test_torchs_own_cache_is_told_the_number_of_threads(monkeypatch):
    """Older releases leave it out of their keys."""
    tag = torch_compilers._cache_tag([])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert torch_compilers._cache_tag([]) != tag


def test_saved_tensor_hooks_see_eagers_tensors(kernels):
    def saved_by(callee):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), print):
            callee(torch.ones(3, requires_grad=True))
        return shapes

    def fn(x):
        return x.sin().cos().exp()

    compiled = magneto.compile(fn, background=False)
    assert saved_by(compiled) == saved_by(compiled) == saved_by(fn)
    assert (magneto.stats(compiled).graph_runs, kernels.built) == (1, 0)


def test_a_custom_operator_is_compiled_in_this_process(kernels, caplog):
    @torch.library.custom_op("tiers_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    caplog.set_level("INFO", "magneto.tiers")
    compiled = magneto.compile(lambda x: triple(x) + 1)
    for _ in range(2):
        assert compiled(torch.ones(2)).tolist() == [4, 4]
    assert "compiled in this process" in caplog.text
    assert (magneto.stats(compiled).graph_runs, kernels.built) == (1, 0)


def test_a_chosen_size_uses_the_general_kernels_until_it_has_its_own(kernels):
    def double(x):
        return x * 2

    x, compiled = torch.ones(5), magneto.compile(double)
    magneto.mark_dynamic(x, 0, specialize_on=[8])
    compiled(x)
    magneto.wait()
    kernels.gate.clear()
    kernels.agree(compiled, double, lambda: (torch.randn(8),), calls=1)
    kernels.gate.set()
    magneto.wait()
    kernels.agree(compiled, double, lambda: (torch.randn(8),), calls=1)
    assert kernels.forms == ["LEAN", "LEAN"]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_kernels_load_with_no_compiler(kernels, dynamic):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Dropout()).cuda()

    @torch.no_grad()
    def step(x, total):
        total += (y := model(x)).sum(0)
        return y, x[1:]

    def args(offset=0):
        x = torch.randn(8 * 64 + 1, device="cuda")[offset:][: 8 * 64].view(8, 64)
        return x, torch.zeros(65, device="cuda")[offset:][:64]

    compiled = built(step, args(), dynamic=dynamic, options={"triton.cudagraphs": False})
    kernels.agree(compiled, step, args)
    kernels.agree(compiled, step, lambda: args(offset=1))
    assert set(kernels.forms) == {"LEAN"}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_training_on_a_gpu(kernels, mode):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).cuda()
    compiled = built(model, [torch.ones(8, 64, device="cuda")], mode=mode)
    for _ in range(4):
        x, weights = torch.randn(8, 64, device="cuda"), list(model.parameters())
        found, wanted = (torch.autograd.grad(m(x).sin().sum(), weights) for m in (compiled, model))
        assert_same(found, wanted, loose=True)
    assert (magneto.stats(compiled).graph_runs, kernels.built) == (4, 1)
