import einops
import pytest
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce

import magneto
from support import CountingBackend, assert_same, check, run_python


def pack_and_unpack(x):
    packed, shapes = einops.pack([x, x[:, 0] + 1, x[:, 0, 0]], "b *")
    return [part * 2 for part in einops.unpack(packed, shapes, "b *")]


def by_parsed_shape(x):
    sizes = einops.parse_shape(x, "b _ d")
    return einops.rearrange(x.sum(1).flatten(), "(b d) -> d b", **sizes)


LAYERS = torch.nn.Sequential(
    Rearrange("b n (h d) -> b h n d", h=2),
    EinMix("b h n d -> b h n e", weight_shape="d e", bias_shape="e", d=3, e=4),
    Reduce("b h n e -> b e", "max"),
)
PROGRAMS = {
    "rearrange": lambda x: einops.rearrange(x, "b n (h d) -> (b h) n d", h=2),
    "ellipsis": lambda x: einops.rearrange(x, "... d -> d (...)"),
    "size as length": lambda x: einops.rearrange(x.flatten(0, 1), "(b n) d -> n b d", b=len(x)),
    "list": lambda x: einops.rearrange([x, x + 1], "k b n d -> b (k n) d"),
    "reduce": lambda x: einops.reduce(x, "b n (d 2) -> b 1 d", "mean"),
    "reduce by a function": lambda x: einops.reduce(x, "b n d -> b", torch.logsumexp),
    "repeat": lambda x: einops.repeat(x, "b n d -> b (n k) d 3", k=2),
    "einsum": lambda x: einops.einsum(x, x, "batch i dim, batch j dim -> batch i j"),
    "pack": pack_and_unpack,
    "parse_shape": by_parsed_shape,
    "layers": lambda x: LAYERS(x),
    "new layer": lambda x: Rearrange("b n d -> n b d")(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph(name):
    check(PROGRAMS[name], torch.randn(2, 4, 6), fullgraph=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_sizes_are_free_to_vary(name):
    counter = CountingBackend()
    compiled = magneto.compile(PROGRAMS[name], backend=counter, dynamic=True, fullgraph=True)
    for batch, length in [(2, 4), (3, 5), (7, 9)]:
        x = torch.randn(batch, length, 6)
        assert_same(compiled(x), PROGRAMS[name](x))
    assert (magneto.stats(compiled).recordings, counter.runs) == (1, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_shape_that_does_not_fit_raises_einops_own_error(dynamic):
    program = PROGRAMS["rearrange"]
    compiled = magneto.compile(program, backend="eager", dynamic=dynamic)
    compiled(torch.randn(2, 4, 6))
    with pytest.raises(einops.EinopsError) as wanted:
        program(torch.randn(2, 4, 5))
    for _ in range(2):
        with pytest.raises(einops.EinopsError) as got:
            compiled(torch.randn(2, 4, 5))
        assert str(got.value) == str(wanted.value)


def test_a_changed_pattern_is_noticed():
    compiled = magneto.compile(einops.rearrange, backend="eager", fullgraph=True)
    x = torch.randn(2, 3, 4)
    for pattern in ["a b c -> c b a", "a b c -> (a c) b", "a b c -> b a c"] * 2:
        assert_same(compiled(x, pattern), einops.rearrange(x, pattern))
    assert magneto.stats(compiled).recordings == 3


@pytest.mark.slow
def test_the_first_call_in_a_process_has_no_break(tmp_path):
    source = """
        import sys, einops, torch, magneto
        fn = lambda x: einops.reduce(x, "b (n 2) -> n b", "sum")
        compiled = magneto.compile(fn, backend="eager", fullgraph=True)
        results = [compiled(torch.ones(1, 4)).tolist() for _ in range(3)]
        print(results[-1], magneto.stats(compiled).recordings, "torch._dynamo" in sys.modules)
    """
    finished = run_python(source, tmp_path)
    assert finished.stdout == "[[2.0], [2.0]] 1 False\n", finished.stderr
