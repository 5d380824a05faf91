"""`flex_attention` in one graph, against eager."""

import logging

import pytest
import torch
from subgraph_helpers import agree, backends
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import magneto

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def qkv(length=16, batch=2, heads=2, key_heads=2, **options):
    return tuple(torch.randn(batch, n, length, 16, **options) for n in (heads, *[key_heads] * 2))


def causal(length, device="cpu"):
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device=device)


@backends("eager", "aot_eager")
def test_with_no_options(backend, caplog):
    with caplog.at_level(logging.INFO, "magneto.backends"):
        agree(flex_attention, qkv(), backend=backend, holds=["flex_attention"])
    assert "without its fused kernel" not in caplog.text


@backends("eager")
def test_both_functions_close_over_tensors(backend):
    slopes, table, document = torch.randn(2), torch.randn(2, 16, 16), torch.arange(16) // 5

    def same_document(b, h, i, j):
        return (i >= j) & (document[i] == document[j])

    mask = create_block_mask(same_document, None, None, 16, 16, device="cpu")

    def fn(q, k, v):
        steep = slopes * 2

        def score_mod(score, b, h, i, j):
            biases = table[h, i, j] + table[0][i][j] + table[1, i, j]
            return torch.tanh(score / 3) + steep[h] * (i - j) + biases

        return flex_attention(q, k, v, score_mod, mask, scale=0.3).sin()

    agree(fn, qkv(), backend=backend)


@backends("eager")
def test_lengths_and_masks_vary(backend):
    def fn(q, k, v, mask):
        length = q.shape[2]
        y = flex_attention(
            q, k, v, lambda s, b, h, i, j: s + (i - j) / length, mask, enable_gqa=True
        )
        return y.transpose(1, 2).reshape(y.shape[0], y.shape[2], -1)

    calls = [(*qkv(n, batch, heads=4), causal(n)) for n, batch in ((16, 2), (24, 3), (40, 5))]
    agree(fn, *calls, backend=backend, recordings=2)


@backends()
def test_the_log_of_the_sums_is_returned(backend):
    def fn(q, k, v):
        return flex_attention(q, k, v, return_aux=AuxRequest(lse=True))

    agree(fn, qkv(), backend=backend)


@backends()
def test_in_an_arm_of_cond(backend):
    def fn(q, k, v):
        def attend():
            return flex_attention(q, k, v, lambda s, b, h, i, j: s * 2)

        return torch.cond(q.sum() > 0, attend, lambda: q + k)

    calls = [tuple(each.abs() * sign for each in qkv()) for sign in (1, -1)]
    agree(fn, *calls, backend=backend, holds=["cond", "flex_attention"])


@backends()
def test_a_tensor_from_the_closure_gets_its_gradient(backend):
    gains = torch.randn(2, requires_grad=True)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s * gains[h])

    agree(fn, qkv(), backend=backend, weights=[gains])


@pytest.mark.slow
def test_inductor_compiles_the_rest_where_it_has_no_kernel(caplog):
    with caplog.at_level(logging.INFO, "magneto.backends"):
        agree(flex_attention, qkv(dtype=torch.float64), backend="inductor")
    assert "without its fused kernel" in caplog.text


def test_torchs_own_objection_gets_out():
    compiled = magneto.compile(flex_attention, backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="same number of heads"):
        compiled(*qkv(heads=4))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_gradients_on_a_gpu(backend, caplog):
    slopes, mask = torch.rand(2, device="cuda") / 64, causal(128, "cuda")

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)

    with caplog.at_level(logging.INFO, "magneto.backends"):
        agree(fn, qkv(128, device="cuda", requires_grad=True), backend=backend)
    assert "without its fused kernel" not in caplog.text
