"""The sizes and strides of intermediates, read while the inputs' sizes vary."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import magneto
from support import CountingBackend, assert_same

BACKENDS = ["eager", "aot_eager"]
SIDES = [(16, 18), (21, 20), (22, 25), (27, 23), (24, 32), (35, 29), (30, 34), (19, 41)]


def recordings(fn, inputs, backend="eager", **settings):
    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=True, **settings)
    for x in inputs:
        assert_same(compiled(x), fn(x), loose=True)
    count = magneto.stats(compiled).recordings
    assert counter.runs == len(inputs) - count
    return count


def images(batch=2):
    return [torch.randn(batch, 3, *sides) for sides in SIDES]


RESIZING = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=(1.5, 0.7), mode="bilinear"),
    "recomputed": lambda x: F.interpolate(x, scale_factor=0.6, recompute_scale_factor=True),
    "to_size": lambda x: F.interpolate(x, size=(x.shape[3] + 1, 7), mode="bilinear"),
    "max_pool1d": lambda x: F.max_pool1d(x[0], 3, 2, ceil_mode=True),
    "max_pool2d": lambda x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], 3, 2, 1, ceil_mode=True),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2, 3, 1, ceil_mode=True),
    "pad": lambda x: F.pad(x, (1, x.shape[2] - 9)),
    "unfold": lambda x: F.unfold(x, 2),
    "rfft": lambda x: torch.fft.rfft(x).abs(),
    "irfft2": lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", RESIZING)
def test_reading_the_shape_does_not_record_again(name, backend):
    def fn(x):
        y = RESIZING[name](x)
        return y.reshape(-1, y.shape[-1]) / y.shape[-2], y.shape

    assert recordings(fn, images(), backend) == 2


@pytest.mark.parametrize("pool", [F.max_pool1d, F.avg_pool1d])
def test_pooled_sizes_hold_for_every_length(pool):
    settings = [
        (kernel, stride, padding, *rest)
        for kernel, stride, padding in itertools.product((1, 2, 3, 4), (1, 2, 3, 5), (0, 1, 2))
        for rest in ([(1, True), (2, True), (2, False)] if pool is F.max_pool1d else [(True,)])
        if 2 * padding <= kernel
    ]

    def fn(x):
        return x + 1, [pool(x, *each).shape for each in settings]

    assert recordings(fn, [torch.randn(2, n) for n in range(7, 40)]) == 2


class UNet(nn.Module):
    def __init__(self, ceil_mode):
        super().__init__()
        self.pool = nn.MaxPool2d(2, ceil_mode=ceil_mode)
        self.grow = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.down = nn.ModuleList(nn.Conv2d(n, 4, 3, padding=1) for n in (3, 4))
        self.up = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(2))

    def forward(self, x):
        skips = []
        for conv in self.down:
            skips.append(conv(x).relu())
            x = self.pool(skips[-1])
        for conv, skip in zip(self.up, reversed(skips)):
            x = self.grow(x)
            rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = conv(torch.cat([skip, x], dim=1)).relu()
        return x


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_a_unet_settles(ceil_mode, backend):
    assert recordings(UNet(ceil_mode), images(), backend) == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_divmod_of_a_size(backend):
    def fn(x):
        whole, rest = divmod(x.shape[2], 3)
        return x[:, :, :whole] * rest, divmod(-x.shape[3], 2.5), divmod(100, x.shape[3])

    assert recordings(fn, images(), backend) == 2


def test_divmod_by_a_number_that_becomes_zero():
    compiled = magneto.compile(lambda x, n: x * divmod(7, n)[1], backend="eager")
    for n in (2, 3, 4):
        assert compiled(torch.ones(1), n) == 7 % n
    with pytest.raises(ZeroDivisionError):
        compiled(torch.ones(1), 0)


def layout(y):
    last = y.is_contiguous(memory_format=torch.channels_last)
    return y + 1, y.is_contiguous(), last, y.stride(), y.stride(-1), y.stride(dim=0)


WEIGHT = torch.randn(4, 3, 3, 3)
PROVABLE = {
    "elementwise": lambda x: (x * 2 + x.mean(1, keepdim=True)).relu(),
    "convolved": lambda x: F.max_pool2d(F.conv2d(x, WEIGHT), 2),
    "reshaped": lambda x: x.flatten(2).unsqueeze(1),
    "transposed": lambda x: x.sin().transpose(1, 3),
    "channels_last": lambda x: x.sin().permute(0, 3, 1, 2),
    "made_contiguous": lambda x: x.permute(0, 2, 3, 1).contiguous() * 2,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", PROVABLE)
def test_reading_the_layout_does_not_record_again(name, batch, backend):
    assert recordings(lambda x: layout(PROVABLE[name](x)), images(batch), backend) == 2


STEPS = [
    *PROVABLE.values(),
    lambda x: x.contiguous(),
    lambda x: x.clone(memory_format=torch.channels_last),
    lambda x: x.transpose(0, 1),
    lambda x: x.transpose(-1, -2),
    lambda x: x[..., ::2],
    lambda x: x.double().float().softmax(1),
    lambda x: x.sum(2, keepdim=True),
    lambda x: x @ x.transpose(2, 3).contiguous(),
    lambda x: torch.cat([x, x], 1),
    lambda x: torch.where(x[:1] > 0, x, torch.ones(x.shape[-1])),
    lambda x: x.clone().add_(1),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.group_norm(x, 1),
]


def chain_of(steps):
    def fn(x):
        for step in steps:
            x = step(x)
        return layout(x)

    return fn


@pytest.mark.parametrize("seed", range(30))
def test_layouts_are_eagers_for_any_input(seed):
    rng = random.Random(seed)
    fn = chain_of(rng.choices(STEPS, k=rng.randint(1, 3)))
    compiled = magneto.compile(fn, backend="eager", dynamic=True)
    for call in range(16):
        shape = [rng.choice([0, 1, 1, 2, 4, 5, 6] if call > 1 else [4, 5]) for _ in range(4)]
        shape[1] = rng.choice([1, 3, 3]) if call > 1 else 3
        order = rng.sample(range(4), 4) if call % 3 == 2 else range(4)
        x = torch.empty_permuted(shape, list(order)).normal_()
        try:
            want = fn(x)
        except (RuntimeError, ValueError):
            continue
        assert_same(compiled(x), want, loose=True)
