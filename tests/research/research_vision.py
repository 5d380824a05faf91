"""Blocks, generators and losses of the kind that vision repositories publish."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable


@case()
class GhostBlock(nn.Module):
    def __init__(self, inp=4, oup=5):
        super().__init__()
        self.oup, half = oup, math.ceil(oup / 2)
        self.primary = nn.Sequential(nn.Conv2d(inp, half, 1), nn.BatchNorm2d(half), nn.ReLU(True))
        self.cheap = nn.Conv2d(half, half, 3, 1, 1, groups=half, bias=False)

    def forward(self, x):
        x1 = self.primary(x)
        return torch.cat([x1, self.cheap(x1)], dim=1)[:, : self.oup, :, :]


@case()
class SelectiveKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1 + 2 * i, padding=i) for i in range(2))
        self.fcs = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for i, conv in enumerate(self.convs):
            fea = conv(x).unsqueeze_(dim=1)
            feas = fea if i == 0 else torch.cat([feas, fea], dim=1)  # noqa: F821
        pooled = torch.sum(feas, dim=1).mean(-1).mean(-1)
        vectors = torch.cat([fc(pooled).unsqueeze_(dim=1) for fc in self.fcs], dim=1)
        return (feas * nn.Softmax(dim=1)(vectors).unsqueeze(-1).unsqueeze(-1)).sum(dim=1)


@case()
class CrissCross(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.gamma = nn.Conv2d(4, 2, 1), nn.Parameter(torch.ones(1))

    def forward(self, x):
        b, _, h, w = x.size()
        q = self.query(x).permute(0, 3, 1, 2).contiguous().view(b * w, -1, h)
        inf = -torch.diag(torch.tensor(float("inf")).repeat(h), 0).unsqueeze(0).repeat(b * w, 1, 1)
        att = F.softmax(torch.bmm(q.permute(0, 2, 1), q) + inf, 2)
        v = x.permute(0, 3, 1, 2).contiguous().view(b * w, -1, h)
        return self.gamma * torch.bmm(v, att).view(b, w, -1, h).permute(0, 2, 3, 1) + x


@case(IMAGE, (4, 4, 7, 7))
class UpAndConcatenate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 4, 3, padding=1)

    def forward(self, x1, x2):
        x1 = F.upsample(x1, scale_factor=1.5, mode="bilinear")
        dy = torch.tensor([x2.size()[2] - x1.size()[2]])
        dx = torch.tensor([x2.size()[3] - x1.size()[3]])
        x1 = F.pad(x1, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
        return self.conv(torch.cat([x2, x1], dim=1))


@case()
class SamePaddingConv(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, stride=2)

    def forward(self, x):
        (ih, iw), (kh, kw) = x.size()[-2:], self.weight.size()[-2:]
        oh, ow = math.ceil(ih / self.stride[0]), int(np.ceil(iw / self.stride[1]))
        ph, pw = max((oh - 1) * 2 + kh - ih, 0), max((ow - 1) * 2 + kw - iw, 0)
        if ph > 0 or pw > 0:
            x = F.pad(x, [pw // 2, pw - pw // 2, ph // 2, ph - ph // 2])
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


@case()
class PartialConv(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)
        self.updater = torch.ones(1, 1, 3, 3)

    def forward(self, input):
        with torch.no_grad():
            if self.updater.type() != input.type():
                self.updater = self.updater.to(input)
            mask = torch.ones(1, 1, input.data.shape[2], input.data.shape[3]).to(input)
            self.update_mask = F.conv2d(mask, self.updater, padding=self.padding)
            self.ratio = 9 / (self.update_mask + 1e-8) * torch.clamp(self.update_mask, 0, 1)
        bias = self.bias.view(1, self.out_channels, 1, 1)
        return torch.mul(super().forward(input) - bias, self.ratio) + bias


@case()
class NetVlad(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.centroids = nn.Conv2d(4, 3, 1), nn.Parameter(torch.rand(3, 4))

    def forward(self, x):
        n, c = x.shape[:2]
        assign = F.softmax(self.conv(F.normalize(x, p=2, dim=1)).view(n, 3, -1), dim=1)
        vlad = torch.zeros([n, 3, c], dtype=x.dtype, layout=x.layout, device=x.device)
        for k in range(3):
            residual = x.view(n, c, -1) - self.centroids[k].view(1, c, 1)
            residual *= assign[:, k : k + 1, :]
            vlad[:, k, :] = residual.sum(dim=-1)
        return F.normalize(vlad.view(x.size(0), -1), p=2, dim=1)


@case((4, 3, 4))
class PointTransform(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv1d(3, 8, 1), nn.Linear(8, 9)

    def forward(self, x):
        batchsize = x.size()[0]
        x = self.fc(torch.max(F.relu(self.conv(x)), 2, keepdim=True)[0].view(-1, 8))
        iden = Variable(torch.from_numpy(np.eye(3).flatten().astype(np.float32)))
        iden = iden.view(1, 9).repeat(batchsize, 1)
        if x.is_cuda:
            iden = iden.cuda()
        return (x + iden).view(-1, 3, 3)


@case(SEQUENCE)
class EdgeFeatures(nn.Module):
    def forward(self, x, k=2):
        b, dims, n = x.size()
        xx = torch.sum(x**2, dim=1, keepdim=True)
        distance = -xx + 2 * torch.matmul(x.transpose(2, 1), x) - xx.transpose(2, 1)
        idx = distance.topk(k=k, dim=-1)[1] + torch.arange(0, b).view(-1, 1, 1) * n
        x = x.transpose(2, 1).contiguous()
        feature = x.view(b * n, -1)[idx.view(-1), :].view(b, n, k, dims)
        x = x.view(b, n, 1, dims).repeat(1, 1, k, 1)
        return torch.cat((feature - x, x), dim=3).permute(0, 3, 1, 2)


@case(IMAGE, (4, 2, 8, 8))
class SpatiallyAdaptiveNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm2d(4, affine=False)
        self.gamma, self.beta = nn.utils.spectral_norm(nn.Conv2d(2, 4, 1)), nn.Conv2d(2, 4, 1)

    def forward(self, x, segmap):
        segmap = F.interpolate(segmap, size=x.size()[2:], mode="nearest")
        return self.norm(x) * (1 + self.gamma(segmap)) + self.beta(segmap)


@case()
class MultiScaleCritic(nn.Module):
    def __init__(self):
        super().__init__()
        for i in range(2):
            self.add_module("D_%d" % i, nn.Sequential(nn.Conv2d(4, 2, 1), nn.LeakyReLU(0.2, True)))

    def forward(self, input):
        result = []
        for name, critic in self.named_children():
            outputs = [input]
            for layer in critic.children():
                outputs.append(layer(outputs[-1]))
            result.append(outputs[1:])
            input = F.avg_pool2d(input, 3, stride=2, padding=[1, 1], count_include_pad=False)
        return result


@case()
class NoiseInjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, image, noise=None):
        if noise is None:
            batch, _, height, width = image.shape
            noise = image.new_empty(batch, 1, height, width).normal_()
        out = image + self.weight * noise
        return out * torch.rsqrt(torch.mean(out**2, dim=1, keepdim=True) + 1e-8) * np.sqrt(2)


@case()
class ConvLstmUnrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, frames, state=None):
        size = [frames.data.size()[0], 2] + list(frames.data.size()[2:])
        h, c = state or (Variable(torch.zeros(size)), Variable(torch.zeros(size)))
        for frame in torch.split(frames, 1, dim=1):
            i, f, o, g = self.gates(torch.cat((frame, h), 1)).chunk(4, 1)
            c = F.sigmoid(f) * c + F.sigmoid(i) * F.tanh(g)
            h = F.sigmoid(o) * F.tanh(c)
        return h, c


@case(IMAGE, IMAGE)
class StereoCostVolume(nn.Module):
    def forward(self, left, right):
        b, c, h, w = left.size()
        cost = Variable(torch.FloatTensor(b, c * 2, 3, h, w).zero_(), volatile=not self.training)
        for i in range(3):
            cost[:, :c, i, :, i:] = left[:, :, :, i:]
            cost[:, c:, i, :, i:] = right[:, :, :, : w - i]
        disp = Variable(torch.Tensor(np.reshape(np.array(range(3)), [1, 3, 1, 1])))
        return torch.sum(F.softmax(cost.contiguous().mean(1), 1) * disp, 1)


@case()
class ShuffleUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.PReLU())

    def forward(self, x):
        n, c, h, w = x.data.size()
        assert c % 2 == 0, "got {} channels".format(c)
        out = torch.cat((x[:, : (c // 2)], self.branch(x[:, (c // 2) :])), 1)
        return torch.transpose(out.view(n, 2, int(c / 2), h, w), 1, 2).contiguous().view(n, c, h, w)


@case()
class ZeroPaddedShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 6, 3, 2, 1)

    def forward(self, x):
        out, shortcut = self.conv(x), F.avg_pool2d(x, 2)
        extra = out.size(1) - shortcut.size(1)
        pads = torch.Tensor(out.size(0), extra, out.size(2), out.size(3)).zero_()
        if isinstance(out.data, torch.cuda.FloatTensor):
            pads = pads.cuda()
        out += Variable(torch.cat([shortcut.data, pads], dim=1))
        return out


@case()
class PatchTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.cls = nn.Conv2d(4, 4, 2, 2), nn.Parameter(torch.zeros(1, 1, 4))
        self.pos = nn.Parameter(torch.randn(1, 9, 4))

    def forward(self, x):
        x = self.proj(x).flatten(2).transpose(1, 2)
        side = int(math.sqrt(self.pos.shape[1]))
        pos = self.pos.reshape(1, side, side, -1).permute(0, 3, 1, 2)
        pos = F.interpolate(pos, scale_factor=math.sqrt(x.shape[1] / 9) + 0.01, mode="bicubic")
        x = torch.cat((self.cls.expand(len(x), -1, -1), x + pos.flatten(2).transpose(1, 2)), 1)
        keep = 0.9 + torch.rand((x.shape[0],) + (1,) * (x.ndim - 1), dtype=x.dtype)
        return x.div(0.9) * keep.floor_() if self.training else x


@case()
class WeightedFusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, x):
        levels = [x, F.max_pool2d(x, 2), F.adaptive_max_pool2d(x, 1)]
        w = F.relu(self.w)
        w = w / (torch.sum(w, dim=0) + 1e-4)
        for i in range(len(levels) - 1, 0, -1):
            levels[i - 1] = w[0] * levels[i - 1] + w[1] * F.interpolate(levels[i], scale_factor=2)
        return tuple(levels)


@case()
class MixedOperation(nn.Module):
    def __init__(self):
        super().__init__()
        self._ops = nn.ModuleList([nn.Identity(), nn.AvgPool2d(3, 1, 1), nn.Conv2d(4, 4, 1)])
        self.alphas = Variable(1e-3 * torch.randn(3), requires_grad=True)

    def forward(self, x):
        return sum(w * op(x) for w, op in zip(F.softmax(self.alphas, dim=-1), self._ops))


@case(IMAGE, IMAGE)
class GuidedFilter(nn.Module):
    def box(self, x, r=1):
        for dim in (2, 3):
            x = x.cumsum(dim=dim).transpose(dim, 0)
            middle = x[2 * r + 1 :] - x[: -2 * r - 1]
            parts = [x[r : 2 * r + 1], middle, x[-1:] - x[-2 * r - 1 : -r - 1]]
            x = torch.cat(parts).transpose(dim, 0)
        return x

    def forward(self, x, y):
        n = self.box(Variable(x.data.new().resize_((1, 1, x.size(2), x.size(3))).fill_(1.0)))
        mean_x, mean_y = self.box(x) / n, self.box(y) / n
        a = (self.box(x * y) / n - mean_x * mean_y) / (self.box(x * x) / n - mean_x**2 + 0.1)
        return a * x + mean_y - a * mean_x


@case(IMAGE, IMAGE)
class GramStyleLoss(nn.Module):
    def gram(self, input):
        a, b, c, d = input.size()
        features = input.view(a * b, c * d)
        return torch.mm(features, features.t()).div_(a * b * c * d)

    def forward(self, input, target):
        self.loss = nn.MSELoss()(self.gram(input), self.gram(target).detach())
        return input.clone(), self.loss


@case(MATRIX, MATRIX)
class CompleteOverlapLoss(nn.Module):
    def forward(self, a, b):
        inter = (torch.min(a[:, 2:], b[:, 2:]) + 1 - torch.max(a[:, :2], b[:, :2])).clamp(min=0)
        iou = inter.prod(1) / (8 - inter.prod(1))
        v = (4 / math.pi**2) * torch.pow(torch.atan(a[:, 2] / (a[:, 3] + 1)) - b[:, 2].atan(), 2)
        with torch.no_grad():
            alpha = v / (1 - iou + v)
        if iou.shape[0] == 0:
            return a.sum() * 0
        return (1 - iou + alpha * v).mean()


@case(IMAGE, IMAGE, branches=True)
class CornerHeatmapLoss(nn.Module):
    def forward(self, pred, gt):
        pred = torch.clamp(pred.sigmoid(), min=1e-4, max=1 - 1e-4)
        pos, neg = gt.gt(0.9).float(), gt.le(0.9).float()
        pos_loss = (torch.log(pred) * torch.pow(1 - pred, 2) * pos).sum()
        neg_loss = (torch.log(1 - pred) * torch.pow(1 - gt, 4) * neg).sum()
        if pos.sum() == 0:
            return -neg_loss
        return -(pos_loss + neg_loss) / pos.sum()


@case(IMAGE, labels(4, 4, 4))
class PixelCrossEntropy(nn.Module):
    def forward(self, predict, target):
        assert not target.requires_grad and predict.dim() == 4
        n, c, h, w = predict.size()
        mask = (target >= 0) * (target != 3)
        target = target[mask]
        if not target.data.dim():
            return Variable(torch.zeros(1))
        predict = predict.transpose(1, 2).transpose(2, 3).contiguous()
        predict = predict[mask.view(n, h, w, 1).repeat(1, 1, 1, c)].view(-1, c)
        return F.cross_entropy(predict, target, size_average=False) / mask.data.sum()


@case(IMAGE, IMAGE)
class JointsLoss(nn.Module):
    def forward(self, output, target):
        batch, joints = output.size(0), output.size(1)
        preds = output.reshape((batch, joints, -1)).split(1, 1)
        truths = target.reshape((batch, joints, -1)).split(1, 1)
        loss = 0
        for idx in range(joints):
            loss += 0.5 * F.mse_loss(preds[idx].squeeze(), truths[idx].squeeze())
        return loss / joints


@case(IMAGE, IMAGE)
class ScaleInvariantDepth(nn.Module):
    def forward(self, pred, depth):
        valid = (depth > 0.1).detach()
        d = torch.log(pred[valid] + 1e-3) - torch.log(depth[valid])
        loss = torch.sqrt((d**2).mean() - 0.85 * (d.mean() ** 2)) * 10.0
        return loss, {"abs": float(d.abs().mean()), "n": int(valid.sum())}


@case(MATRIX, MATRIX)
class TemperedContrast(nn.Module):
    def forward(self, zi, zj):
        n = zi.shape[0]
        z = torch.cat([zj, zi], dim=0)
        sim = nn.CosineSimilarity(dim=-1)(z.unsqueeze(1), z.unsqueeze(0))
        same = np.eye(2 * n) + np.eye(2 * n, 2 * n, k=-n) + np.eye(2 * n, 2 * n, k=n)
        mask = (1 - torch.from_numpy(same)).type(torch.bool)
        positives = torch.cat([torch.diag(sim, n), torch.diag(sim, -n)]).view(2 * n, 1)
        logits = torch.cat((positives, sim[mask].view(2 * n, -1)), dim=1)
        logits /= 0.5
        return F.cross_entropy(logits, torch.zeros(2 * n).long(), reduction="sum") / (2 * n)


@case(SEQUENCE, SEQUENCE)
class ChamferByDiagonals(nn.Module):
    def forward(self, x, y):
        xx, yy, zz = (torch.bmm(a, b.transpose(2, 1)) for a, b in ((x, x), (y, y), (x, y)))
        dtype = (
            torch.cuda.LongTensor if torch.cuda.is_available() and x.is_cuda else torch.LongTensor
        )
        diag = torch.arange(0, x.size(1)).type(dtype)
        rx = xx[:, diag, diag].unsqueeze(1).expand_as(zz)
        p = rx.transpose(2, 1) + yy[:, diag, diag].unsqueeze(1).expand_as(zz) - 2 * zz
        return torch.sum(torch.min(p, 1)[0]) + torch.sum(torch.min(p, 2)[0])


@case(MATRIX)
class RadianceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.fns, self.out = [lambda x: x], nn.Linear(20, 4)
        for freq in 2.0 ** torch.linspace(0.0, 1, steps=2):
            for p_fn in (torch.sin, torch.cos):
                self.fns.append(lambda x, p_fn=p_fn, freq=freq: p_fn(x * freq))

    def forward(self, z):
        raw = self.out(torch.cat([fn(z) for fn in self.fns], -1))
        dists = torch.cat(
            [z[..., 1:] - z[..., :-1], torch.Tensor([1]).expand(z[..., :1].shape)], -1
        )
        alpha = 1.0 - torch.exp(-F.relu(raw) * dists)
        light = torch.cumprod(torch.cat([torch.ones((len(z), 1)), 1.0 - alpha + 1e-10], -1), -1)
        return alpha * light[:, :-1]


@case(MATRIX, labels(4))
class ConditionalGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.shape, self.embed = (1, 2, 2), nn.Embedding(4, 4)
        self.main = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4, 0.8), nn.Tanh())
        self.ngpu = 1

    def forward(self, mu, classes):
        z = mu + Variable(torch.FloatTensor(np.random.normal(0, 1, (mu.size(0), 4))))
        z = torch.cat((self.embed(classes), z), -1)
        if z.is_cuda and self.ngpu > 1:
            img = nn.parallel.data_parallel(self.main, z, range(self.ngpu))
        else:
            img = self.main(z)
        return img.view(-1, int(np.prod(self.shape))).view(img.size(0), *self.shape)
