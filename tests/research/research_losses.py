"""Losses and metrics."""

import math
from functools import reduce
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable


@case(IMAGE, labels(4, 4, 4))
class FocalLoss(nn.Module):
    def __init__(self, gamma=2, alpha=(0.1, 0.2, 0.3, 0.4)):
        super().__init__()
        self.gamma, self.alpha = gamma, torch.Tensor(alpha)

    def forward(self, logits, target):
        if logits.dim() > 2:
            logits = logits.permute(0, 2, 3, 1).contiguous().view(-1, logits.size(1))
        picked = F.log_softmax(logits).gather(1, target.view(-1, 1)).view(-1)
        chance = Variable(picked.data.exp())
        if self.alpha.type() != logits.data.type():
            self.alpha = self.alpha.type_as(logits.data)
        weight = Variable(self.alpha.gather(0, target.data.view(-1)))
        return (-1 * (1 - chance) ** self.gamma * picked * weight).mean()


@case(IMAGE, IMAGE)
class DicePerClass(nn.Module):
    def forward(self, guess, truth, weights=None):
        assert guess.shape == truth.shape, "{} against {}".format(guess.shape, truth.shape)
        weights = np.ones(truth.shape[1]) if weights is None else weights
        total, scores = 0, []
        for c in range(truth.shape[1]):
            a, b = guess[:, c].flatten(1), truth[:, c].flatten(1)
            dice = (2.0 * (a * b).sum(1) + 1) / (a.sum(1) + b.sum(1) + 1)
            scores.append(dice.mean().item())
            total += weights[c] * (1 - dice.mean())
        return total / truth.shape[1], scores


@case(IMAGE, IMAGE, recordings=2)
class StructuralSimilarity(nn.Module):
    def __init__(self, size=3):
        super().__init__()
        self.size, self.channels = size, 1
        self.window = self.make_window(1)

    def make_window(self, channels):
        bell = torch.Tensor(
            [math.exp(-((i - self.size // 2) ** 2) / 4.5) for i in range(self.size)]
        )
        bell = (bell / bell.sum()).unsqueeze(1)
        square = bell.mm(bell.t()).float()[None, None]
        return Variable(square.expand(channels, 1, self.size, self.size).contiguous())

    def forward(self, a, b):
        _, channels, _, _ = a.size()
        if channels != self.channels or self.window.data.type() != a.data.type():
            self.window, self.channels = self.make_window(channels).type_as(a), channels
        blur = lambda t: F.conv2d(t, self.window, padding=self.size // 2, groups=channels)
        ma, mb = blur(a), blur(b)
        top = (2 * ma * mb + 1e-4) * (2 * (blur(a * b) - ma * mb) + 9e-4)
        return (top / (ma.pow(2) + mb.pow(2) + 1e-4)).mean()


@case(MATRIX, labels(4))
class HardTripletLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.ranking = nn.MarginRankingLoss(margin=0.3)

    def forward(self, features, ids):
        n = features.size(0)
        distance = features.pow(2).sum(1, keepdim=True).expand(n, n)
        distance = distance + distance.t()
        distance.addmm_(1, -2, features, features.t())
        distance = distance.clamp(min=1e-6).sqrt()
        same = ids.expand(n, n).eq(ids.expand(n, n).t())
        far = torch.cat([distance[i][same[i]].max().unsqueeze(0) for i in range(n)])
        near = (distance + 10 * same.float()).min(1)[0]
        ones = near.data.new().resize_as_(near.data).fill_(1)
        precision = (near.data > far.data).sum() * 1.0 / ones.size(0)
        return self.ranking(near, far, Variable(ones)), precision


@case(MATRIX, labels(4))
class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, ids):
        distance = torch.cdist(x, self.centres)
        mask = ids.unsqueeze(1).expand(4, 4).eq(torch.arange(4).long().expand(4, 4))
        parts = []
        for i in range(x.size(0)):
            parts.append(distance[i][mask[i]].clamp(min=1e-12, max=1e12))
        return torch.cat(parts).mean()


@case(MATRIX, labels(4))
class AngularMargin(nn.Module):
    def __init__(self, margin=0.5):
        super().__init__()
        self.weight, self.margin = nn.Parameter(torch.randn(4, 4)), margin

    def forward(self, x, label):
        cosine = F.linear(F.normalize(x), F.normalize(self.weight))
        sine = torch.sqrt((1.0 - cosine**2).clamp(1e-4, 1))
        shifted = cosine * math.cos(self.margin) - sine * np.sin(self.margin)
        shifted = torch.where(cosine > math.cos(math.pi - self.margin), shifted, cosine - 0.2)
        hot = torch.zeros(cosine.size(), device=x.device)
        hot.scatter_(1, label.view(-1, 1).long(), 1)
        out = hot * shifted + (1.0 - hot) * cosine
        out *= 30
        return out


@case(MATRIX, labels(4), recordings=2)
class AnnealedMargin(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.weight = 0, 1500.0
        self.multiples = [lambda c: c**0, lambda c: c, lambda c: 2 * c**2 - 1]

    def forward(self, cosine, target):
        self.step += 1
        self.weight = max(5.0, 1500.0 / (1 + 0.1 * self.step))
        index = cosine.data * 0.0
        index.scatter_(1, target.data.view(-1, 1), 1)
        index = Variable(index.byte()).bool()
        out = cosine * 1.0
        out[index] -= cosine[index] / (1 + self.weight)
        out[index] += self.multiples[2](cosine)[index] / (1 + self.weight)
        return F.cross_entropy(out, target)


@case(MATRIX, labels(4))
class SmoothedLabels(nn.Module):
    def forward(self, x, target):
        wanted = x.data.clone()
        wanted.fill_(0.1 / (x.size(1) - 2))
        wanted.scatter_(1, target.data.unsqueeze(1), 0.9)
        wanted[:, 0] = 0
        padding = torch.nonzero(target.data == 0)
        if padding.dim() > 0:
            wanted.index_fill_(0, padding.squeeze(), 0.0)
        self.wanted = wanted
        return nn.KLDivLoss(size_average=False)(x, Variable(wanted, requires_grad=False))


@case(IMAGE, IMAGE)
class SortedHinge(nn.Module):
    @staticmethod
    def steps(truth):
        p = len(truth)
        overlap = 1.0 - (truth.sum() - truth.cumsum(0)) / (truth.sum() + (1 - truth).cumsum(0))
        if p > 1:
            overlap[1:p] = overlap[1:p] - overlap[0:-1]
        return overlap

    def one(self, logits, truth):
        errors, order = torch.sort(1.0 - logits * (2 * truth - 1), dim=0, descending=True)
        return torch.dot(F.relu(errors), Variable(self.steps(truth[order.data])))

    def forward(self, logits, truth):
        losses = iter(self.one(a.view(-1), b.view(-1).round()) for a, b in zip(logits, truth))
        try:
            total = next(losses)
        except StopIteration:
            return 0
        for n, value in enumerate(losses, 2):
            total = total + value
        return total / n


@case()
class TotalVariation(nn.Module):
    def count(self, t):
        return np.prod(t.size()[1:])

    def forward(self, x):
        h, w = x.size()[2], x.size()[3]
        down = torch.pow(x[:, :, 1:, :] - x[:, :, : h - 1, :], 2).sum() / self.count(x[:, :, 1:])
        across = (x[..., 1:] - x[..., : w - 1]).abs().sum()
        return 2 * (down + across / reduce(lambda a, b: a * b, x.shape)) / x.size()[0]


@case(IMAGE, recordings=2)
class AdversarialLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.Tensor, self.real, self.loss = torch.FloatTensor, None, nn.MSELoss()

    def target(self, like):
        if self.real is None or self.real.numel() != like.numel():
            self.real = Variable(self.Tensor(like.size()).fill_(1.0), requires_grad=False)
        return self.real

    def __call__(self, guess):
        return self.loss(guess, self.target(guess))


@case(IMAGE, IMAGE)
class WingLoss(nn.Module):
    def forward(self, guess, truth):
        gap = (truth - guess).abs()
        small, large = gap[gap < 0.5], gap[gap >= 0.5]
        offset = 0.5 - 0.5 * np.log(1 + 0.5 / 2)
        total = (0.5 * torch.log(1 + small / 2)).sum() + (large - offset).sum()
        return total / (len(small) + len(large))


@case(IMAGE, IMAGE)
class ReverseHuber(nn.Module):
    def forward(self, guess, truth):
        gap = (truth - guess)[(truth > 0.1).detach()].abs()
        edge = 0.2 * torch.max(gap).item()
        self.loss = torch.where(gap < edge, gap, (gap**2 + edge**2) / (2 * edge)).mean()
        return self.loss


@case(MATRIX, MATRIX)
class KernelDiscrepancy(nn.Module):
    def forward(self, source, target):
        n = int(source.size()[0]) + int(target.size()[0])
        both = torch.cat([source, target], dim=0)
        distance = ((both.unsqueeze(0) - both.unsqueeze(1)) ** 2).sum(2)
        width = torch.sum(distance.data) / (n**2 - n)
        width /= 2.0 ** (5 // 2)
        kernels = sum([torch.exp(-distance / (width * 2.0**i)) for i in range(5)])
        return torch.mean(kernels[:4, :4] + kernels[4:, 4:] - 2 * kernels[:4, 4:])


@case(MATRIX, MATRIX)
class ContrastivePairs(nn.Module):
    def forward(self, a, b):
        n = 2 * len(a)
        keep = np.eye(n) + np.eye(n, n, k=-len(a)) + np.eye(n, n, k=len(a))
        keep = (1 - torch.from_numpy(keep)).type(torch.bool)
        z = torch.cat([a, b])
        similar = nn.CosineSimilarity(dim=-1)(z.unsqueeze(1), z.unsqueeze(0))
        positive = torch.cat([torch.diag(similar, len(a)), torch.diag(similar, -len(a))])
        logits = torch.cat((positive.view(n, 1), similar[keep].view(n, -1)), dim=1) / 0.5
        return F.cross_entropy(logits, torch.zeros(n).long(), reduction="sum") / n


@case(IMAGE, IMAGE)
class HardExampleMining(nn.Module):
    def forward(self, logits, truth):
        losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").view(-1)
        positives = int((truth > 0.8).float().sum())
        negatives = min(int((truth <= 0.8).sum()), positives * 3)
        return torch.topk(losses, negatives)[0].sum() / (positives + negatives + 1e-6)


@case(IMAGE, IMAGE)
class BalancedEdges(nn.Module):
    def forward(self, logits, truth):
        marks = truth.data.cpu().numpy() > 0.5
        share = marks.sum() / float(marks.size)
        weight = np.where(marks, 1 - share, share).astype("float32")
        return nn.BCEWithLogitsLoss(torch.from_numpy(weight))(logits, truth)


@case(IMAGE, IMAGE)
class PeakRatio(nn.Module):
    def forward(self, a, b):
        error = torch.mean((a - b) ** 2)
        return 10 * math.log10(1 / error.item()), 20 * torch.log10(255.0 / torch.sqrt(error))


@case(MATRIX, labels(4))
class TopAccuracy(nn.Module):
    @torch.no_grad()
    def forward(self, scores, target, ranks=(1, 2)):
        best = scores.topk(max(ranks), 1, True, True)[1].t()
        right = best.eq(target.view(1, -1).expand_as(best))
        return [right[:k].reshape(-1).float().sum(0).mul_(100.0 / len(target)) for k in ranks]


@case(IMAGE, IMAGE)
class WeightedTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_vars = nn.Parameter(torch.zeros(2))
        self.terms = {"l1": F.l1_loss, "huber": nn.SmoothL1Loss()}

    def forward(self, guess, truth):
        total, report = torch.zeros(1), {}
        for i, (name, term) in enumerate(sorted(self.terms.items())):
            value = term(guess, truth)
            total += torch.exp(-self.log_vars[i]) * value + self.log_vars[i]
            report["loss_%s" % name] = float(value.detach().cpu().numpy())
        return total, report


@case(SEQUENCE)
class PairwiseDiversity(nn.Module):
    def forward(self, heads):
        pairs = list(combinations(range(heads.size(1)), 2))
        left, right = map(torch.LongTensor, zip(*pairs))
        gram = torch.bmm(heads, heads.transpose(1, 2)) - Variable(torch.eye(heads.size(1)))
        return F.pairwise_distance(heads[:, left], heads[:, right]).mean() + gram.norm(p="fro")


@case(MATRIX, MATRIX)
class CovarianceAlignment(nn.Module):
    def forward(self, source, target):
        d = source.data.shape[1]
        centred = [torch.mean(t, 0, keepdim=True) - t for t in (source, target)]
        a, b = (t.t() @ t for t in centred)
        off = (a - b).flatten()[:-1].view(d - 1, d + 1)[:, 1:].flatten()
        return off.pow(2).sum() / (4 * d * d) + torch.trace(a) + torch.diagonal(b).add(-1).sum()


@case(SEQUENCE, labels(4, 4))
class MaskedSequenceLoss(nn.Module):
    def forward(self, logits, target):
        lengths = (target > 0).sum(1) + 1
        steps = torch.arange(0, lengths.data.max()).long()
        mask = (steps.unsqueeze(0).expand(len(lengths), -1) < lengths.unsqueeze(1))[:, :2]
        losses = -torch.gather(logits.log_softmax(-1), 2, target[..., None]).squeeze(2)
        return (losses[:, :2] * mask.float()).sum() / lengths.float().sum()


@case(MATRIX, MATRIX)
class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    @torch.enable_grad()
    def forward(self, real, fake):
        share = torch.rand(real.size(0), 1).expand_as(real)
        mixed = Variable((share * real + (1 - share) * fake).data, requires_grad=True)
        score = self.critic(mixed)
        slope = torch.autograd.grad(score, mixed, torch.ones(score.size()), create_graph=True)[0]
        return ((slope.norm(2, dim=1) - 1) ** 2).mean()


@case(IMAGE, IMAGE)
class SobelLoss(nn.Module):
    def forward(self, a, b):
        kernel = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]])
        conv = nn.Conv2d(1, 2, kernel_size=3, padding=1, bias=False)
        stacked = torch.from_numpy(np.stack((kernel, kernel.T))).float().view(2, 1, 3, 3)
        conv.weight = nn.Parameter(stacked)
        for p in conv.parameters():
            p.requires_grad = False
        return F.l1_loss(conv(a.mean(1, True)), conv(b.mean(1, True)))


@case(SEQUENCE, labels(4, 2))
class AlignmentFreeLoss(nn.Module):
    def forward(self, scores, target):
        frames = torch.IntTensor([scores.size(0)] * scores.size(1))
        lengths = torch.full(size=(scores.size(1),), fill_value=2, dtype=torch.long)
        return nn.CTCLoss(zero_infinity=True)(
            scores.log_softmax(2), target % 3 + 1, frames, lengths
        )
