"""Blocks from generative, detection, graph, audio and sequence models."""

import itertools
import math
from collections import namedtuple

import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WAVE = (4, 64)
Latent = namedtuple("Latent", "z mean log_var")

# Generative models


@case(MATRIX)
class VariationalEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 8)

    def forward(self, x):
        mean, log_var = torch.split(self.fc(x), 4, dim=1)
        std = log_var.mul(0.5).exp_()
        z = Variable(std.data.new(std.size()).normal_()).mul(std).add_(mean)
        self.kl = torch.sum(mean.pow(2).add_(log_var.exp()).mul_(-1).add_(1).add_(log_var)) * -0.5
        return Latent(z, mean, log_var), -0.5 * np.log(2 * np.pi) - z**2 / 2


@case(IMAGE, MATRIX)
class ModulatedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 4, 4, 3, 3))

    def forward(self, x, style, noise=None):
        b, c, h, w = x.shape
        weight = self.weight * style.view(b, 1, c, 1, 1)
        weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(b, 4, 1, 1, 1)
        y = F.conv2d(x.view(1, b * c, h, w), weight.view(-1, c, 3, 3), padding=1, groups=b)
        if noise is None:
            noise = x.new_empty(b, 1, h, w).normal_()
        return F.leaky_relu(y.view(b, -1, h, w) + noise, 0.2) * 2**0.5


@case()
class BatchDeviation(nn.Module):
    def forward(self, x):
        size = list(x.size())
        group = min(size[0], 4)
        y = x.view(group, -1, *size[1:]).float()
        y = torch.sqrt(y.var(0, unbiased=False) + 1e-8).mean([1, 2, 3], keepdims=True)
        return torch.cat([x, y.repeat(group, 1, size[2], size[3])], 1)


@case()
class InvertibleMixing(nn.Module):
    def __init__(self):
        super().__init__()
        start = np.linalg.qr(np.random.randn(4, 4))[0].astype(np.float32)
        self.weight = nn.Parameter(torch.Tensor(start))

    def forward(self, x, logdet=0.0):
        z = F.conv2d(x, self.weight.view(4, 4, 1, 1))
        if not hasattr(self, "inverse"):
            back = torch.inverse(self.weight.double()).float()
        logdet = logdet + torch.slogdet(self.weight)[1] * int(x.size(2) * x.size(3))
        return z, logdet, F.conv2d(z, back[..., None, None])


@case(MATRIX)
class CouplingFlow(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.masks = torch.from_numpy(np.array([[0, 1, 0, 1], [1, 0, 1, 0]]).astype(np.float32))
        self.prior = D.MultivariateNormal(torch.zeros(4), torch.eye(4))

    def forward(self, x):
        logdet, z = x.new_zeros(x.shape[0]), x
        for i in reversed(range(len(self.nets))):
            s = self.nets[i](self.masks[i] * z).tanh() * (1 - self.masks[i])
            z = z * torch.exp(-s)
            logdet -= s.sum(dim=1)
        return self.prior.log_prob(z) + logdet


@case(MATRIX, MATRIX)
class MixtureDensity(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 12)

    def forward(self, x, y):
        logits, mean, spread = self.fc(x).chunk(3, -1)
        mixture = D.MixtureSameFamily(D.Categorical(logits=logits), D.Normal(mean, spread.exp()))
        relaxed = D.RelaxedOneHotCategorical(torch.tensor(0.5), logits=logits).rsample()
        beta = D.Beta(mean.exp() + 1, spread.exp() + 1)
        return -mixture.log_prob(y[:, 0]).mean(), relaxed, beta.rsample(), beta.entropy()


@case()
class MovingCodebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("book", torch.randn(4, 6))
        self.register_buffer("usage", torch.zeros(6))

    def forward(self, x):
        flat = x.reshape(-1, 4)
        index = (2 * flat @ self.book - self.book.pow(2).sum(0, keepdim=True)).max(1)[1]
        hot = F.one_hot(index, 6).type(flat.dtype)
        codes = F.embedding(index.view(*x.shape[:-1]), self.book.transpose(0, 1))
        if self.training:
            self.usage.data.mul_(0.9).add_(1 - 0.9, hot.sum(0))
            self.book.data.copy_(flat.t() @ hot / (self.usage + 1).unsqueeze(0))
        return x + (codes - x).detach(), len(torch.unique(index))


@case(IMAGE, labels(4))
class NoiseSchedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = np.cumprod(1.0 - np.linspace(1e-4, 0.2, 4, dtype=np.float64), axis=0)

    def forward(self, x, t):
        scale = torch.from_numpy(np.sqrt(self.kept)).to(device=t.device)[t].float()
        while len(scale.shape) < len(x.shape):
            scale = scale[..., None]
        rates = torch.exp(torch.arange(2) * -(math.log(10000) / (2 - 1)))
        return scale * x + (1 - scale) * torch.randn_like(x), (t[:, None] * rates).sin()


@case(MATRIX, recordings=2)
class MemoryQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(4, 8))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))
        self.online, self.target = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for p, q in zip(self.online.parameters(), self.target.parameters()):
                q.data = q.data * 0.9 + p.data * 0.1
            keys = self.target(x)
        logits = torch.einsum("nc,ck->nk", [self.online(x), self.queue.clone().detach()])
        at = int(self.at)
        self.queue[:, at : at + len(x)] = keys.T
        self.at[0] = (at + len(x)) % 8
        return logits


# Detection and geometry


@case()
class PriorBoxes(nn.Module):
    def forward(self, x):
        boxes = []
        for i, j in itertools.product(range(x.size(2)), repeat=2):
            boxes += [(j + 0.5) / x.size(3), (i + 0.5) / x.size(2), math.sqrt(0.2), 0.3]
        return torch.Tensor(boxes).view(-1, 4).clamp_(max=1, min=0) + x.mean()


@case()
class AnchorGrid(nn.Module):
    def forward(self, image):
        shape = (np.array(image.shape[2:]) + 1) // 2
        xs, ys = np.meshgrid((np.arange(0, shape[1]) + 0.5) * 2, (np.arange(0, shape[0]) + 0.5) * 2)
        shifts = np.vstack((xs.ravel(), ys.ravel(), xs.ravel(), ys.ravel())).transpose()
        anchors = np.zeros((0, 4)).astype(np.float32)
        for size in (1, 2):
            anchors = np.append(anchors, shifts + np.tile([-size, size], 2), axis=0)
        return torch.from_numpy(np.expand_dims(anchors, axis=0).astype(np.float32)) * image.max()


@case(IMAGE, recordings=2)
class GridDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.anchors = 0, [(1.0, 2.0)]

    def forward(self, x):
        FloatTensor = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor
        guess = x.view(x.size(0), 1, 4, 4, 4).permute(0, 1, 3, 4, 2).contiguous()
        if x.size(2) != self.cells:
            self.cells = g = x.size(2)
            self.offsets = torch.arange(g).repeat(g, 1).view([1, 1, g, g]).type(FloatTensor)
            self.scaled = FloatTensor([(w / g, h / g) for w, h in self.anchors])
        boxes = FloatTensor(guess[..., :2].shape)
        boxes[..., 0] = torch.sigmoid(guess[..., 0]).data + self.offsets
        boxes[..., 1] = torch.exp(guess[..., 1].data) * self.scaled[:, 0:1].view((1, 1, 1, 1))
        return torch.cat((boxes, guess[..., 2:]), -1)


@case(MATRIX, MATRIX)
class BoxMatching(nn.Module):
    def forward(self, a, b):
        corner = torch.max(a[:, None, :2], b[:, :2])
        overlap = (torch.min(a[:, None, 2:], b[:, 2:]) + 1 - corner).clamp(min=0).prod(2)
        best, which = overlap.max(0)
        favourite = overlap.argmax(1)
        best = best.clone().index_fill_(0, favourite, 2)
        which = which.clone()
        for j in range(favourite.size(0)):
            which[favourite[j]] = j
        a = a.clone()
        a[:, 0] = torch.clamp(a[:, 0].clone(), min=0.2)
        return a[which], best, (4 / math.pi**2) * torch.atan(a[:, 2] / a[:, 3]).pow(2)


@case(IMAGE, (4, 2, 4, 4))
class FlowWarp(nn.Module):
    def forward(self, x, flow):
        b, _, h, w = x.size()
        xx = torch.arange(0, w).view(1, -1).repeat(h, 1).view(1, 1, h, w).repeat(b, 1, 1, 1)
        grid = Variable(torch.cat((xx, xx.transpose(2, 3)), 1).float()) + flow
        grid[:, 0, :, :] = 2.0 * grid[:, 0, :, :].clone() / max(w - 1, 1) - 1.0
        grid = grid.permute(0, 2, 3, 1)
        mask = nn.functional.grid_sample(Variable(torch.ones(x.size())), grid)
        mask[mask < 0.999] = 0
        mask[mask > 0] = 1
        return nn.functional.grid_sample(x, grid) * mask


@case(IMAGE, (4, 4, 5, 7))
class SkipConnection(nn.Module):
    def forward(self, low, high):
        gap = torch.tensor([high.size()[2] - low.size()[2]]), high.size()[3] - low.size()[3]
        padded = F.pad(low, [gap[1] // 2, gap[1] - gap[1] // 2, gap[0] // 2, gap[0] - gap[0] // 2])
        return padded + F.upsample_bilinear(low, size=high.size()[2:]) + high


@case((4, 6, 3))
class FarthestPoints(nn.Module):
    def forward(self, points):
        b, n, _ = points.shape
        chosen, distance = torch.zeros(b, 3, dtype=torch.long), torch.ones(b, n) * 1e10
        farthest, rows = torch.randint(0, n, (b,), dtype=torch.long), torch.arange(b)
        for i in range(3):
            chosen[:, i] = farthest
            away = torch.sum((points.data - points.data[rows, farthest, :].view(b, 1, 3)) ** 2, -1)
            closer = away < distance
            distance[closer] = away[closer]
            farthest = torch.max(distance, -1)[1]
        identity = Variable(torch.from_numpy(np.eye(3).flatten().astype(np.float32))).view(1, 3, 3)
        return points[rows.view(b, 1).repeat([1, 3]), chosen, :] + identity


@case((4, 3))
class RotationFromAngles(nn.Module):
    def forward(self, angles):
        out = []
        for a in angles:
            c, s = torch.cos(a[0]), torch.sin(a[0])
            out.append(torch.tensor([[c, -s, 0], [s, c, 0], [0, 0, 1]]) @ a)
        turned = torch.stack(out)
        return torch.cross(turned, angles), torch.svd(angles)[1], torch.det(angles[:3])


@case()
class HeatmapPeaks(nn.Module):
    def forward(self, heat):
        peaks = heat * (F.max_pool2d(heat, (3, 3), stride=1, padding=1) == heat).float()
        scores, at = torch.topk(peaks.view(4, -1), 3)
        ys, xs = (at / heat.size(3)).int().float(), (at % heat.size(3)).int().float()
        strong = torch.where(scores > 0.9)
        return {"xy": torch.stack([xs, ys], dim=-1)[strong], "scores": scores[strong]}


# Graphs


@case(MATRIX, MATRIX, breaks="sparse")
class SparseGraphConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, adjacency):
        support = torch.mm(x, self.weight)
        ring = torch.sparse.FloatTensor(
            torch.LongTensor([[0, 1, 2], [1, 2, 3]]), torch.ones(3), torch.Size([4, 4])
        )
        return torch.spmm(adjacency, support) + torch.sparse.mm(ring, support)


@case(MATRIX, MATRIX)
class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.randn(8, 1))

    def forward(self, h, adjacency):
        n = h.size()[0]
        pairs = torch.cat([h.repeat(1, n).view(n * n, -1), h.repeat(n, 1)], dim=1).view(n, -1, 8)
        e = F.leaky_relu(torch.matmul(pairs, self.a).squeeze(2))
        weights = F.softmax(torch.where(adjacency > 0.5, e, -9e15 * torch.ones_like(e)), dim=1)
        return F.elu(F.dropout(weights, 0.2, training=self.training) @ h)


@case(MATRIX, labels(2, 6))
class MessagePassing(nn.Module):
    def forward(self, x, edges):
        source, target = edges
        nodes = int(target.max()) + 1
        total = x.new_zeros((nodes, x.size(1))).index_add_(0, target, x[source])
        return total / torch.bincount(target).clamp(min=1).unsqueeze(-1)


@case(SEQUENCE)
class FieldInteractions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 2)
        self.offsets = np.array((0, *np.cumsum([4, 4, 4, 4])[:-1]), dtype=np.int64)

    def forward(self, x):
        rows, columns = list(), list()
        for i in range(x.shape[1] - 1):
            for j in range(i + 1, x.shape[1]):
                rows.append(i), columns.append(j)
        ids = x.argmax(2)
        return (x[:, rows] * x[:, columns]).sum(2), self.table(ids + ids.new_tensor(self.offsets))


# Audio


@case(WAVE, WAVE)
class SpectralLoss(nn.Module):
    def magnitude(self, x, size):
        window = getattr(torch, "hann_window")(size)
        spectrum = torch.stft(x, size, size // 4, size, window, return_complex=False)
        return torch.sqrt(torch.clamp(spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2, min=1e-7))

    def forward(self, x, y):
        loss = 0.0
        for size in (8, 16):
            a, b = self.magnitude(x, size), self.magnitude(y, size)
            loss += torch.norm(b - a, p="fro") / torch.norm(b, p="fro")
        loss /= 2
        return loss


@torch.jit._script.script
def gated_sum(a, b, channels):
    n = channels[0]
    both = a + b
    return torch.tanh(both[:, :n, :]) * torch.sigmoid(both[:, n:, :])


@case(SEQUENCE)
class GatedDilation(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.weight_norm(nn.Conv1d(4, 4, 2, dilation=2, padding=2), name="weight")

    def forward(self, x):
        return gated_sum(self.conv(x)[:, :, : -self.conv.padding[0]], x, torch.IntTensor([2]))


@case(WAVE)
class BandPassFilters(nn.Module):
    def __init__(self):
        super().__init__()
        self.low = nn.Parameter(torch.rand(3, 1))
        self.times = 2 * math.pi * torch.arange(-2, 0).view(1, -1) / 16
        self.filters = None

    def forward(self, wave):
        self.times = self.times.to(wave.device)
        left = torch.sin(self.low.abs() @ self.times) / self.times * torch.tensor(np.hamming(2))
        self.filters = torch.cat([left, self.low, torch.flip(left, dims=[1])], 1).float()
        mu = torch.FloatTensor([255.0])
        squashed = torch.sign(wave) * torch.log1p(mu * wave.abs()) / np.log1p(255)
        return F.conv1d(squashed.unsqueeze(1), self.filters.view(3, 1, 5))


@case(SEQUENCE, SEQUENCE)
class PermutationInvariant(nn.Module):
    def forward(self, guess, truth):
        c = 3
        errors = (guess[:, :c, None] - truth[:, None, :c]).pow(2).mean(-1)
        orders = truth.new_tensor(list(itertools.permutations(range(c))), dtype=torch.long)
        hot = truth.new_zeros((*orders.size(), c)).scatter_(2, orders.unsqueeze(2), 1)
        frames = torch.arange(0, 8).unfold(0, 4, 2)
        return torch.einsum("bij,pij->bp", [errors, hot]).min(1)[0], frames


@case(MATRIX, labels(4))
class DurationExpander(nn.Module):
    def forward(self, phones, durations):
        pieces = []
        for i, vector in enumerate(phones):
            pieces.append(vector.expand(max(int(durations[i].item()), 1), -1))
        out = torch.cat(pieces, 0)
        return F.pad(out, (0, 0, 0, 12 - out.size(0))), out.shape[0]


# Sequences


@case(SEQUENCE, labels(4))
class SortedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=True)

    def forward(self, x, lengths):
        lengths, order = (lengths + 1).sort(0, descending=True)
        packed = pack_padded_sequence(x[order], lengths.cpu().numpy(), batch_first=True)
        out, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return out[order.sort(0)[1]]


@case(SEQUENCE, recordings=2)
class StatefulRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.LSTM(4, 3), None

    def repackage(self, h):
        return Variable(h.data) if type(h) == torch.Tensor else tuple(self.repackage(v) for v in h)

    def forward(self, x):
        out, hidden = self.rnn(x, self.hidden)
        self.hidden = self.repackage(hidden)
        return out


@case(MATRIX)
class GreedyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(4, 4), nn.GRUCell(4, 4)

    def forward(self, hidden):
        token = Variable(torch.LongTensor([0] * hidden.size(0)))
        outputs, words = Variable(torch.zeros(3, 4, 4)), []
        for t in range(3):
            outputs[t] = hidden = self.cell(self.embed(token), hidden)
            token = hidden.data.topk(1)[1].squeeze()
            words.append(token.tolist())
        return outputs, words


@case(SEQUENCE, labels(4, 4))
class ChainScore(nn.Module):
    def __init__(self):
        super().__init__()
        self.moves = nn.Parameter(torch.randn(4, 4))

    def forward(self, emissions, tags):
        score = torch.zeros(1)
        for i, step in enumerate(emissions[0][:-1]):
            score = score + self.moves[tags[0, i + 1], tags[0, i]] + step[tags[0][i]]
        top = emissions[0, 0, torch.max(emissions[0, :1], 1)[1].item()]
        return top + torch.log(torch.sum(torch.exp(emissions[0, 0] - top))) - score


@case(SEQUENCE, labels(4))
class MeanOverLengths(nn.Module):
    def forward(self, x, lengths):
        mask = torch.zeros(x.shape[:2])
        for i, length in enumerate(lengths):
            mask[i, : length + 1] = 1
        return torch.stack([x[i, : n + 1].mean(0) for i, n in enumerate(lengths)]), mask


@case(SEQUENCE, SEQUENCE)
class QueryDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(4, 2, 8, activation="gelu")
        self.attend = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True)

    def forward(self, query, memory):
        mask = (torch.triu(torch.ones(len(query), len(query))) == 1).transpose(0, 1)
        mask = mask.float().masked_fill(mask == 0, float("-inf")).masked_fill(mask == 1, 0.0)
        return self.attend(self.layer(query, memory, tgt_mask=mask), memory, value=memory)


@case(MATRIX)
class SquashedPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.log_std = nn.Linear(4, 2), nn.Parameter(torch.zeros(2))

    def forward(self, state):
        if isinstance(state, np.ndarray):
            state = torch.from_numpy(state)
        normal = D.Normal(self.fc(torch.as_tensor(state, dtype=torch.float32)), self.log_std.exp())
        action = normal.rsample()
        log_prob = normal.log_prob(action).sum(axis=-1)
        log_prob -= (2 * (np.log(2) - action - F.softplus(-2 * action))).sum(axis=1)
        return action.tanh().detach().cpu().numpy()[0], log_prob
