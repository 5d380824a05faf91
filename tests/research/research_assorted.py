"""Models from many fields, with the odder habits of research code."""

import copy
import functools
import logging
import math
import operator
import time
from argparse import Namespace
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable

log = logging.getLogger(__name__)


@case()
class NamesMadeUp(nn.Module):
    def forward(self, x):
        a, b = x.chunk(2, 1)
        return "{a.shape}".format(**locals()), vars()["a"] * b


@case()
class TimedBlock(nn.Module):
    def forward(self, x):
        start = time.time()
        y = x.relu()
        log.debug("took %.3f s for %s", time.time() - start, y.size())
        return y


@case(recordings=2)
class DepthwiseBlur(nn.Module):
    def forward(self, x):
        row = np.array([1.0, 2.0, 1.0])
        kernel = torch.Tensor(row[:, None] * row[None, :])
        self.kernel = nn.Parameter((kernel / kernel.sum())[None, None].repeat(4, 1, 1, 1), False)
        return F.conv2d(nn.ReflectionPad2d([1] * 4)(x), self.kernel, stride=2, groups=x.shape[1])


@case()
class LearnableFromArray(nn.Module):
    def forward(self, x):
        kernel = torch.FloatTensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]]).unsqueeze(0).unsqueeze(0)
        return F.conv2d(x[:, :1], nn.Parameter(data=kernel), padding=1)


@case()
class InputAsVariable(nn.Module):
    def forward(self, x):
        state = Variable(torch.zeros(x.size(0), 4).view(-1, 4, 1, 1), requires_grad=True)
        return x + state


@case()
class GeneralisedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.ones(1) * 3)

    def forward(self, x):
        self.label = "p={:.4f}".format(self.p.data.tolist()[0])
        return F.avg_pool2d(x.clamp(min=1e-6).pow(self.p), (x.size(-2), x.size(-1))).pow(
            1.0 / self.p
        )


@case()
class MinMaxObserver(nn.Module):
    def forward(self, x):
        low, high = float(x.min()), float(x.max())
        scale = max((high - low) / 255.0, 1e-8)
        zero = int(round(-low / scale))
        return ((x / scale + zero).round().clamp(0, 255) - zero) * scale


@case()
class PowerOfTwoScale(nn.Module):
    def forward(self, x):
        top = x.abs().max().data.cpu().item()
        return x / 2 ** math.ceil(math.log2(top + 1e-12))


@case()
class NormalisedByNumpy(nn.Module):
    def forward(self, x):
        return x / np.sqrt(x.pow(2).sum().item()) + np.mean([t.mean().item() for t in x])


@case()
class MaxOutList(nn.Module):
    def forward(self, x):
        pieces = x.split(1, 1)
        return functools.reduce(torch.max, pieces), functools.reduce(operator.add, pieces[1:])


@case()
class OptionsObject(nn.Module):
    def __init__(self):
        super().__init__()
        self.opt = Namespace(mode="Concat_Sum", scales="1,2")

    def forward(self, x, **kwargs):
        opt = copy.deepcopy(self.opt)
        out = defaultdict(list)
        for scale in map(int, opt.scales.split(",")):
            if "sum" in opt.mode.lower() and kwargs.get("up", True):
                out["maps"].append(F.interpolate(x, scale_factor=1 / scale, mode="area"))
        return dict(out)


@case()
class HaarTransform(nn.Module):
    def forward(self, x):
        n, c, h, w = x.size()
        out = torch.zeros([n, int(c / 2**2), 2 * h, 2 * w]).float()
        for k, (i, j) in enumerate(np.ndindex(2, 2)):
            out[:, :, i::2, j::2] = x[:, k : k + 1] / 2
        return out


@case()
class FourierMixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 4, 2, 2, dtype=torch.cfloat))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        out = torch.zeros(4, 4, x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cfloat)
        out[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], self.weight)
        return torch.fft.irfft2(out, s=x.shape[-2:])


@case()
class ChannelRemap(nn.Module):
    def forward(self, x):
        index = [slice(None)] * x.dim()
        index[1] = torch.arange(x.size(1) - 1, -1, -1, dtype=torch.long)
        mean = torch.Tensor(np.array([0.4, 0.5, 0.6, 0.7]).reshape(1, 4, 1, 1))
        return x[tuple(index)] - mean, x[:, np.array([2, 0])], x[:, range(2), range(2)]


@case()
class CutOut(nn.Module):
    def forward(self, x):
        h, w = x.shape[-2:]
        mask = np.ones((h, w), np.float32)
        y, z = np.random.randint(h), np.random.randint(w)
        mask[np.clip(y - 1, 0, h) : np.clip(y + 1, 0, h), max(z - 1, 0) : z + 1] = 0.0
        return x * torch.from_numpy(mask).expand_as(x)


@case()
class RandomShift(nn.Module):
    def forward(self, x):
        top = torch.randint(0, 3, (1,)).item()
        return F.pad(x, (1, 1, 1, 1))[:, :, top : top + 4, 1:-1]


@case()
class StraightThroughData(nn.Module):
    def forward(self, x):
        y = x.clone()
        y.data.round_()
        z = x * 2
        z.data[z.data > 1] = 1
        return y + z


@case()
class DetachedInPlace(nn.Module):
    def forward(self, x):
        target = x.softmax(1)
        weight = (target * 2).detach_()
        return (weight * x).sum(), torch.zeros_like(x).detach_()


@case()
class GraphInspection(nn.Module):
    def forward(self, x):
        y = x * 2
        if y.requires_grad:
            y.retain_grad()
        return y + 1


@case(MATRIX)
class KernelDensity(nn.Module):
    def forward(self, x):
        cov = torch.cov(x.T) + torch.eye(4)
        root = torch.linalg.cholesky(cov)
        median = torch.median(torch.pdist(x))
        return torch.cholesky_solve(x, root) / median, torch.logdet(cov), torch.pinverse(cov)


@case(MATRIX, labels(4))
class PrototypeLoss(nn.Module):
    def forward(self, x, target):
        counts = np.bincount(target.cpu().numpy(), minlength=4)
        weight = torch.tensor((1 - 0.9) / (1 - np.power(0.9, counts + 1))).float()
        return F.cross_entropy(x, target, weight=weight / weight.sum())


@case(MATRIX, labels(4))
class OneHotByLoop(nn.Module):
    def forward(self, x, target):
        hot = torch.zeros(len(target), 4)
        for i in range(len(target)):
            hot[i][int(target[i])] = 1
            hot[i, target[i].item()] += 0.5
        return (hot * x).sum() + torch.eye(4)[target.data.cpu()].sum()


@case(SEQUENCE)
class GreaterOfTwo(nn.Module):
    def forward(self, x):
        return max(x.mean().item(), 0.4) * x, sum(x.sum(2).size()), min(x.shape)


@case(SEQUENCE)
class ResidualByTry(nn.Module):
    def forward(self, x):
        try:
            n, c, h, w = x.shape
        except ValueError:
            (n, c, h), w = x.shape, 1
        try:
            return self.missing(x)
        except AttributeError:
            return x.view(n, c, h * w)


@case(SEQUENCE, recordings=3)
class HistoryOfMeans(nn.Module):
    def __init__(self):
        super().__init__()
        self.means, self.total = [], 0.0

    def forward(self, x):
        self.means.append(x.mean().detach().cpu().numpy())
        self.total = 0.9 * self.total + 0.1 * x.mean().item()
        return x - self.total


@case(IMAGE, recordings=2, breaks="a lazy module")
class LazyLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.LazyConv2d(2, 1)

    def forward(self, x):
        return self.conv(x)


@case(breaks="are not known")
class ScriptedGate(nn.Module):
    class Gate(torch.jit._script.ScriptModule):
        @torch.jit._script.script_method
        def forward(self, x):
            return x * torch.sigmoid(x)

    def __init__(self):
        super().__init__()
        self.gate = [self.Gate()]

    def forward(self, x):
        return self.gate[0](x) + 1


@case()
class VersionChecks(nn.Module):
    def forward(self, x):
        major, minor = (int(part) for part in torch.__version__.split(".")[:2])
        if (
            torch.onnx.is_in_onnx_export()
            or torch.jit.is_tracing()
            or torch._C._get_tracing_state()
        ):
            return x
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return x
        with torch.cuda.device_of(x):
            return x * (major, minor)[0] + torch.cuda.device_count()


@case()
class FastWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)
        self.conv.weight.fast = None

    def forward(self, x):
        weight = self.conv.weight if self.conv.weight.fast is None else self.conv.weight.fast
        self.conv.dilation, self.conv.padding = (2, 2), (0, 0)
        self.zero_grad()
        return F.conv2d(x, weight[:3].contiguous()), self.conv(x)


@case()
class FrozenInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        for p in self.features.parameters():
            p.requires_grad = False
        y = self.features(x)
        for p in self.features.parameters():
            p.requires_grad = True
        return y


@case()
class BilinearPooling(nn.Module):
    def forward(self, x):
        assert list(x.size()) == [4, 4, 4, 4] and type(x) is torch.Tensor
        gram = torch.bmm(x.view(4, 4, 16), torch.transpose(x.view(4, 4, 16), 1, 2)).div(16)
        upper = torch.ones(4, 4).triu().reshape(16).nonzero()
        return torch.sign(gram.view(4, 16)[:, upper]) * np.e, torch.numel(x) ** -0.5


@case()
class SoftHistogram(nn.Module):
    def forward(self, x):
        edges = np.linspace(0, 1, 4).tolist()
        bins = [((x >= a) & (x < b)).sum().item() for a, b in zip(edges, edges[1:])]
        return torch.tensor(bins) / x.numel(), torch.histc(x.data, 4, 0, 1), x.kthvalue(2)[0]


@case()
class ThresholdByQuantile(nn.Module):
    def forward(self, x):
        ordered = x.view(-1).sort()[0]
        cut = ordered[int(0.7 * len(ordered))].item()
        return F.threshold(x, cut, 0.0) + F.hardtanh(x, 0.0, float(ordered[-2]))


@case()
class LocalBinaryPatterns(nn.Module):
    def forward(self, x):
        out = torch.Tensor()
        for angle in np.arange(0, np.pi, np.pi / 2):
            dx, dy = int(np.round(np.cos(angle))), int(round(math.sin(angle)))
            out = torch.cat([out, (x.roll((dx, dy), (2, 3)) > x) * x], 0)
        return out
