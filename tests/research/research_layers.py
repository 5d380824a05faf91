"""Normalisation, attention and convolution layers."""

import collections
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable
from torch.nn.modules.utils import _pair
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


def unit(v):
    return v / (v.norm() + 1e-12)


@case()
class PowerIterationWrapper(nn.Module):
    def __init__(self, name="weight"):
        super().__init__()
        self.module, self.name = nn.Conv2d(4, 4, 1), name
        w = self.module._parameters.pop(name)
        self.module.register_parameter(name + "_bar", nn.Parameter(w.data))
        for suffix in ("_u", "_v"):
            vector = nn.Parameter(unit(torch.randn(4)), requires_grad=False)
            self.module.register_parameter(name + suffix, vector)
        self.module.weight = w.data

    def forward(self, *args):
        u, v, w = (getattr(self.module, self.name + s) for s in ("_u", "_v", "_bar"))
        flat = w.view(w.data.shape[0], -1)
        v.data = unit(torch.mv(torch.t(flat.data), u.data))
        u.data = unit(torch.mv(flat.data, v.data))
        setattr(self.module, self.name, w / u.dot(flat.mv(v)).expand_as(w))
        return self.module.forward(*args)


class ScaleByFanIn:
    def __call__(self, module, inputs):
        raw = module.weight_raw
        module.weight = raw * math.sqrt(2 / (raw.data.size(1) * raw.data[0][0].numel()))


@case(IMAGE, recordings=2)
class EqualisedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.conv.weight_raw = nn.Parameter(self.conv.weight.data)
        del self.conv._parameters["weight"]
        self.conv.register_forward_pre_hook(ScaleByFanIn())

    def forward(self, x):
        return self.conv(x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8))


@case()
class StandardisedConv(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, stride=2)

    def forward(self, x):
        pads = []
        for size, k, s in zip(x.size()[-2:], self.weight.size()[-2:], self.stride):
            need = max((math.ceil(size / s) - 1) * s + k - size, 0)
            pads = [need // 2, need - need // 2] + pads
        if any(p > 0 for p in pads):
            x = F.pad(x, pads)
        var, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
        return self._conv_forward(x, (self.weight - mean) / (var + 1e-5).sqrt(), self.bias)


@case()
class MaskedConv(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)
        self.register_buffer("mask", (torch.arange(9) < 4).float().view(3, 3))

    def forward(self, x):
        self.weight.data.mul_(self.mask)
        return super(MaskedConv, self).forward(x)


@case()
class SwitchableNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.ones(2))
        self.register_buffer("running_mean", torch.zeros(1, 4, 1))

    def forward(self, x):
        if x.dim() != 4:
            raise ValueError("wanted 4 axes, got {}".format(x.dim()))
        n, c, h, w = x.size()
        x = x.view(n, c, -1)
        own = x.mean(-1, keepdim=True)
        if self.training:
            shared = own.mean(0, keepdim=True)
            self.running_mean.mul_(0.9)
            self.running_mean.add_((1 - 0.9) * shared.data)
        else:
            shared = torch.autograd.Variable(self.running_mean)
        share = nn.Softmax(0)(self.mix)
        return (x - share[0] * own - share[1] * shared).view(n, c, h, w)


@case(IMAGE, MATRIX)
class AdaptiveInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.bias = None
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("var", torch.ones(4))

    def forward(self, x, style):
        for m in self.modules():
            if m.__class__.__name__.find("InstanceNorm") != -1:
                m.weight, m.bias = style.contiguous().view(-1), style.flip(1).view(-1)
        b, c = x.size(0), x.size(1)
        flat = x.contiguous().view(1, b * c, *x.size()[2:])
        statistics = self.mean.repeat(b), self.var.repeat(b)
        return F.batch_norm(flat, *statistics, self.weight, self.bias, True).view_as(x)


@case()
class SplitBatchNorm(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)

    def forward(self, x):
        self._check_input_dim(x)
        if not self.training:
            return super().forward(x)
        return torch.cat([nn.BatchNorm2d.forward(self, part) for part in x.chunk(2)], 0)


@case()
class RenormalisedBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("std", torch.ones(4))
        self.register_buffer("seen", torch.tensor(0, dtype=torch.long))

    @property
    def limit(self):
        return (2 / 350 * self.seen + 25 / 35).clamp_(1.0, 3.0)

    def forward(self, x):
        x = x.transpose(1, -1)
        std = x.std([i for i in range(x.dim() - 1)], unbiased=False) + 1e-3
        ratio = (std.detach() / self.std).clamp_(1 / self.limit, self.limit)
        self.std += 1.0 / float(self.seen + 1) * (std.detach() - self.std)
        self.seen += 1
        return (x / std * ratio).transpose(1, -1)


@case()
class IterativeWhitening(nn.Module):
    def forward(self, x):
        rows = x.transpose(0, 1).reshape(1, x.size(1), -1)
        rows = rows - rows.mean(-1, keepdim=True)
        steps = [None] * 3
        steps[0] = torch.eye(4).to(x).expand(1, 4, 4)
        cov = torch.baddbmm(1e-3, steps[0], 1.0 / rows.size(-1), rows, rows.transpose(1, 2))
        cov = cov * (cov * steps[0]).sum((1, 2), keepdim=True).reciprocal_()
        for k in range(2):
            steps[k + 1] = 1.5 * steps[k] - 0.5 * torch.matrix_power(steps[k], 3) @ cov
        return steps[-1].matmul(rows)


@case()
class BlockDropout(nn.Module):
    def forward(self, x):
        if not self.training:
            return x * 0.9
        seeds = (torch.rand(x.shape[0], *x.shape[2:]) < 0.1 / 3**2).float().to(x.device)
        keep = 1 - F.max_pool2d(seeds[:, None], kernel_size=_pair(3), stride=(1, 1), padding=1)
        return x * keep * keep.numel() / keep.sum()


@case()
class ChannelAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.pools = nn.Sequential(nn.Flatten(), nn.Linear(4, 4)), ["avg", "max", "lp"]

    def forward(self, x):
        total, size = None, (x.size(2), x.size(3))
        for kind in self.pools:
            if kind == "lp":
                pooled = F.lp_pool2d(x, 2, size, stride=size)
            else:
                pooled = getattr(F, kind + "_pool2d")(x, size, stride=size)
            total = self.mlp(pooled) if total is None else total + self.mlp(pooled)
        return x * F.sigmoid(total).unsqueeze(2).unsqueeze(3).expand_as(x)


@case(SEQUENCE, SEQUENCE)
class ScaledAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList([nn.Linear(4, 4) for _ in range(3)])
        self.temperature, self.attn = np.power(2, 0.5), None

    def forward(self, query, memory):
        n = query.size(0)
        q, k, v = [
            layer(t).view(n, -1, 2, 2).transpose(1, 2)
            for layer, t in zip(self.linears, (query, memory, memory))
        ]
        future = np.triu(np.ones((1, q.size(2), k.size(2))), k=1).astype("uint8")
        scores = q @ k.transpose(-2, -1) / self.temperature / np.sqrt(q.size(-1))
        scores.data.masked_fill_(torch.from_numpy(future) == 1, -np.inf)
        self.attn = nn.Dropout(0.1)(scores.softmax(-1))
        return (self.attn @ v).transpose(1, 2).contiguous().view(n, -1, 4)


@case(SEQUENCE)
class RelativePositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 1)

    def forward(self, x):
        at = torch.arange(x.size(1), dtype=torch.long)
        gap = at[None, :] - at[:, None]
        bucket = 0
        bucket += (gap < 0).to(torch.long) * 4
        far = 2 + (torch.log(gap.abs().float().clamp(min=1) / 2) / math.log(8 / 2) * 2).long()
        bucket += torch.where(gap.abs() < 2, gap.abs(), torch.min(far, torch.full_like(far, 3)))
        padded = torch.cat([torch.zeros((x.size(0), 1, *x.size()[2:]), dtype=x.dtype), x], dim=1)
        return padded[:, 1:].view_as(x) + self.table(bucket).permute([2, 0, 1])


@case(SEQUENCE, recordings=2)
class RotaryCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 1.0 / 100 ** (torch.arange(0, 4, 2).float() / 4))
        self.cache = {}

    def forward(self, x):
        key = (x.shape[1], str(x.device), x.dtype)
        if key not in self.cache:
            angles = torch.outer(torch.arange(x.shape[1]).type_as(self.rates), self.rates)
            self.cache[key] = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.cache[key]).flatten(2)


@case(SEQUENCE)
class SinusoidsByLoop(nn.Module):
    def forward(self, x):
        _, length, width = x.shape
        table = np.array(
            [[p / np.power(1e4, 2 * (j // 2) / width) for j in range(width)] for p in range(length)]
        )
        table[:, 0::2], table[:, 1::2] = np.sin(table[:, 0::2]), np.cos(table[:, 1::2])
        return x * width**0.5 + Variable(torch.FloatTensor(table), requires_grad=False)


@case()
class ShiftedWindows(nn.Module):
    def forward(self, x):
        b, h, w, c = x.shape
        regions, count = torch.zeros((1, h, w, 1)), 0
        cuts = (slice(0, -2), slice(-2, -1), slice(-1, None))
        for rows in cuts:
            for columns in cuts:
                regions[:, rows, columns, :] = count
                count += 1
        windows = torch.roll(x + regions, shifts=(-1, -1), dims=(1, 2))
        windows = (
            windows.view(b, h // 2, 2, w // 2, 2, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 4, c)
        )
        batch = int(windows.shape[0] / (h * w / 2 / 2))
        return windows.view(batch, int(np.ceil(h / 2)), -1)


@case()
class CoordinateChannels(nn.Module):
    def forward(self, x):
        n, _, h, w = x.size()
        xs, ys = np.meshgrid(np.linspace(-1, 1, w), np.linspace(-1, 1, h))
        grid = torch.tensor(np.stack([xs, ys], 0)[np.newaxis], dtype=torch.float32)
        radius = torch.sqrt(torch.pow(grid[:, :1] - 0.5, 2) + torch.pow(grid[:, 1:] - 0.5, 2))
        return torch.cat([x] + [t.repeat(n, 1, 1, 1).type_as(x) for t in (grid, radius)], dim=1)


@case()
class PyramidPooling(nn.Module):
    def forward(self, x):
        n, c, h, w = x.data.size()
        for i, level in enumerate([1, 2, 3]):
            size = int(math.ceil(h / float(level))), int(np.ceil(w / level))
            pool = nn.MaxPool2d(size, stride=(math.floor(h / level), w // level))
            if i == 0:
                out = pool(x).view(n, -1)
            else:
                out = torch.cat((out, pool(x).view(n, -1)), 1)
        return out


@case()
class NumberedBranches(nn.Module):
    def __init__(self):
        super().__init__()
        for i in range(3):
            self.add_module("conv%d" % i, nn.Conv2d(4, 4, 1))

    def forward(self, x):
        features = collections.OrderedDict()
        features["a"] = x = self._modules["conv0"](x)
        features["b"] = x = self.__getattr__("conv" + str(1))(x)
        features["c"] = list(self.children())[-1](x)
        return features, list(features.values())[::-1][0]


@case()
class BranchesByEval(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        for i in (1, 2):
            x = eval("self.conv%d" % i)(x)
        return eval("F.relu")(x)


@case(breaks="inside a checkpoint")
class DenseCheckpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        def bottleneck(*features):
            return self.conv(F.relu(self.norm(torch.cat(features, 1)), inplace=True))

        features = [x, x * 2]
        if any(f.requires_grad for f in features):
            return checkpoint(bottleneck, *features, use_reentrant=True)
        return bottleneck(*features)


@case(SEQUENCE)
class CheckpointedBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4), nn.GELU())

    def forward(self, x):
        x = checkpoint(self.blocks, x, use_reentrant=False)
        return checkpoint_sequential(self.blocks, 2, x, use_reentrant=False)


@case(MATRIX)
class NoisyLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.sigma = nn.Parameter(torch.full((4, 4), 0.1))
        self.register_buffer("noise", torch.zeros(4, 4))

    def forward(self, x):
        torch.randn(self.noise.size(), out=self.noise)
        signed = torch.randn(self.in_features)
        signed = signed.sign().mul_(signed.abs().sqrt_())
        return F.linear(x, self.weight + self.sigma * Variable(self.noise) * signed.ger(signed))


@case(SEQUENCE)
class CapsuleRouting(nn.Module):
    def __init__(self):
        super().__init__()
        self.route = nn.Parameter(torch.randn(2, 4, 4, 3))

    def forward(self, x):
        priors = x[None, :, :, None, :] @ self.route[:, None, :, :, :]
        logits = Variable(torch.zeros(*priors.size()))
        for i in range(3):
            summed = (F.softmax(logits, dim=2) * priors).sum(dim=2, keepdim=True)
            square = (summed**2).sum(dim=-1, keepdim=True)
            out = square / (1 + square) * summed / square.sqrt()
            if i != 2:
                logits = logits + (priors * out).sum(dim=-1, keepdim=True)
        return out.squeeze()


@case()
class TemporalShift(nn.Module):
    def forward(self, x):
        x = x.view((-1, 2) + x.size()[1:])
        out, fold = torch.zeros_like(x), x.size(2) // 4
        out[:, :-1, :fold] = x[:, 1:, :fold]
        out[:, 1:, fold : 2 * fold] = x[:, :-1, fold : 2 * fold]
        out[:, :, 2 * fold :] = x[:, :, 2 * fold :]
        return out.flatten(0, 1)


@case(IMAGE, labels(4))
class MixedExamples(nn.Module):
    def forward(self, x, y):
        share = np.random.beta(0.4, 0.4) if self.training else 1.0
        order = torch.randperm(x.size()[0])
        return share * x + (1 - share) * x[order, :], y[order], share


@case()
class RandomGain(nn.Module):
    def forward(self, x):
        noise = torch.from_numpy(np.random.normal(0, 0.1, size=tuple(x.shape))).float()
        return x * random.uniform(0.9, 1.1) + noise[np.random.permutation(len(x))]


@case()
class Reshaper(nn.Module):
    def forward(self, x):
        shape = [1] * x.ndimension()
        shape[1] = -1
        order = list(range(len(x.shape)))
        order[1], order[-1] = order[-1], order[1]
        gain = torch.linspace(0, 1, steps=x.shape[1]).view(*shape)
        y = (x * gain).permute(*order).permute(*np.argsort(order))
        return y.reshape(-1, int(np.prod(y.shape[1:]))), y.view(
            *(np.array(y.shape) // [2, 1, 1, 1]), 2
        )


@case(SEQUENCE)
class SparseMax(nn.Module):
    def forward(self, x):
        z = x.view(-1, x.size(-1))
        z = z - torch.max(z, dim=1, keepdim=True)[0].expand_as(z)
        ranked = torch.sort(input=z, dim=1, descending=True)[0]
        ranks = torch.arange(start=1, end=z.size(1) + 1, step=1, dtype=z.dtype).view(1, -1)
        inside = torch.gt(1 + ranks * ranked, torch.cumsum(ranked, 1)).type(z.type())
        cut = ((inside * ranked).sum(1, keepdim=True) - 1) / (inside * ranks).max(1, True)[0]
        self.output = torch.max(torch.zeros_like(z), z - cut)
        return self.output.view(x.size())


@case(IMAGE, recordings=2)
class BuiltOnFirstCall(nn.Module):
    def forward(self, x):
        x = x.view(x.size(0), -1)
        if not hasattr(self, "head"):
            self.head = nn.Linear(x.size(1), 3).to(x.device)
        return self.head(x)


@case(SEQUENCE, recordings=2)
class DroppedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4)
        self.raw = nn.Parameter(self.rnn.weight_hh_l0.data)
        del self.rnn._parameters["weight_hh_l0"]

    def forward(self, x):
        self.rnn.weight_hh_l0 = F.dropout(self.raw, p=0.3, training=self.training) * 1
        mask = x.data.new(1, x.size(1), x.size(2)).bernoulli_(0.7)
        return self.rnn(x * Variable(mask.div_(0.7), requires_grad=False).expand_as(x))[0]
