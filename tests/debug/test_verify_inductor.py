"""`verify=True` on real Inductor: no alarm for right kernels, and one for wrong ones."""

import pytest
import torch
from debug_helpers import messages
from torch import nn

import magneto
from support import assert_same

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50))


def tokens(device):
    return torch.randint(50, (4, 16), device=device)


def conv_net():
    blocks = [
        nn.Sequential(nn.Conv2d(inner, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        for inner in (3, 8)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(), nn.Linear(32, 10))


def images(device):
    return torch.randn(8, 3, 16, 16, device=device)


def stays_quiet(fn, make_input, judged, calls=8, **settings):
    compiled = magneto.compile(fn, verify=True, **settings)
    with messages() as said:
        for _ in range(calls):
            compiled(make_input())
    assert not said and len(judged) >= calls - 2 and not any(judged)
    assert magneto.stats(compiled).graph_runs >= calls - 2


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_and_its_gradients(judged, device, dtype):
    model = transformer().to(device, dtype)

    def fn(x):
        logits = model(x)
        return logits, logits.argmax(-1), logits.float().logsumexp(-1).mean()

    stays_quiet(fn, lambda: tokens(device), judged)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_whole_step_of_a_conv_net(judged, device, autocast):
    model = conv_net().to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    stays_quiet(step, lambda: images(device), judged)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_inductors_own_draws(judged, device):
    model, options = conv_net().to(device), {"fallback_random": False}
    stays_quiet(model, lambda: images(device), judged, options=options)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_wrong_kernels_are_caught_when_they_come_and_from_the_disk(lenient, monkeypatch, device):
    def fn(x):
        return (x.sin() * 2).relu() - 1

    monkeypatch.delenv("MAGNETO_BACKGROUND")
    option = f"{'cpp' if device == 'cpu' else 'triton'}.inject_relu_bug_TESTING_ONLY"
    x = torch.randn(64, device=device)
    for _ in range(2):
        magneto.reset()
        compiled = magneto.compile(fn, verify=True, options={option: "accuracy"})
        with messages() as said:
            for _ in range(4):
                assert_same(compiled(x), fn(x))
                magneto.wait()
        [message] = said
        assert "inductor is wrong: result 0" in message
    assert magneto.stats(compiled).cached_kernels == 1
