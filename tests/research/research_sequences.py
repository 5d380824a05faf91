"""Models of the kind that repositories on text, audio, graphs and control publish."""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import MATRIX, SEQUENCE, case, labels
from torch import nn
from torch.autograd import Variable
from torch.distributions import Categorical, Normal


@case(SEQUENCE)
class SentenceConvolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs, self.fc = (
            nn.ModuleList(nn.Conv2d(1, 3, (k, 4)) for k in (2, 3)),
            nn.Linear(6, 2),
        )

    def forward(self, x):
        x = [F.relu(conv(x.unsqueeze(1))).squeeze(3) for conv in self.convs]
        x = [F.max_pool1d(i, i.size(2)).squeeze(2) for i in x]
        return F.log_softmax(self.fc(F.dropout(torch.cat(x, 1), training=self.training)))


@case(SEQUENCE, labels(4, 4))
class SubsequentMaskAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears, self.attn = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), None

    def forward(self, x, tokens):
        n, size = x.size(0), x.size(1)
        future = np.triu(np.ones((1, size, size)), k=1).astype("uint8")
        mask = (tokens != 0).unsqueeze(-2)
        mask = mask & Variable((torch.from_numpy(future) == 0).type_as(mask.data))
        q, k, v = [f(x).view(n, -1, 2, 2).transpose(1, 2) for f in self.linears]
        scores = torch.matmul(q, k.transpose(-2, -1)) / np.power(q.size(-1), 0.5)
        self.attn = F.softmax(scores.masked_fill(mask.unsqueeze(1) == 0, -1e9), dim=-1)
        return torch.matmul(self.attn, v).transpose(1, 2).contiguous().view(n, -1, 4)


@case(MATRIX, SEQUENCE)
class AlignmentByLoops(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.Linear(4, 4)

    def forward(self, hidden, outputs):
        energies = Variable(torch.zeros(outputs.size(1), len(outputs)))
        for b in range(outputs.size(1)):
            for i in range(len(outputs)):
                energies[b, i] = hidden[b].dot(self.attn(outputs[i, b]))
        return F.softmax(energies).unsqueeze(1).bmm(outputs.transpose(0, 1))


@case(MATRIX, labels(3, 4), branches=True)
class TeacherForcing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(4, 4), nn.GRUCell(4, 4)

    def forward(self, hidden, trg):
        outputs, token = torch.zeros(3, 4, 4), trg[0, :]
        for t in range(1, trg.shape[0]):
            outputs[t] = hidden = self.cell(self.embed(token), hidden)
            token = trg[t] if random.random() < 0.5 else hidden.data.max(1)[1]
        return outputs


@case(SEQUENCE)
class LockedDropoutTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 2, 2, bidirectional=True, batch_first=True)

    def forward(self, x):
        if self.training:
            m = x.data.new(x.size(0), 1, x.size(2)).bernoulli_(0.7)
            x = (Variable(m, requires_grad=False) / 0.7).expand_as(x) * x
        weight = next(self.parameters()).data
        state = tuple(Variable(weight.new(4, x.size(0), 2).zero_()) for _ in "hc")
        self.lstm.flatten_parameters()
        out, (h, _) = self.lstm(x, state)
        return out, torch.cat([h[-2], h[-1]], 1)


@case(SEQUENCE, labels(4))
class PaddedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths + 1, True, enforce_sorted=False)
        out, (h, _) = self.lstm(packed)
        return nn.utils.rnn.pad_packed_sequence(out, batch_first=True)[0], h[-1]


@case(SEQUENCE, SEQUENCE)
class BiaffineScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 5, 4))

    def forward(self, x, y):
        ones = x.data.new(x.size(0), x.size(1), 1).zero_().fill_(1)
        s = torch.einsum("bxi,oij,byj->boxy", torch.cat((x, Variable(ones)), 2), self.weight, y)
        s = s.squeeze(1)
        s.diagonal(0, 1, 2).fill_(-1e4)
        return s


@case(SEQUENCE)
class HighwayStack(nn.Module):
    def __init__(self):
        super().__init__()
        for i in range(2):
            setattr(self, "layer{}".format(i), nn.Linear(4, 8))
        self.activation = "relu"

    def forward(self, x):
        for i in range(2):
            part, gate = getattr(self, "layer{}".format(i))(x).chunk(2, dim=-1)
            x = gate.sigmoid() * x + (1 - gate.sigmoid()) * getattr(F, self.activation)(part)
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@case(SEQUENCE, labels(4))
class LengthMaskedPooling(nn.Module):
    def forward(self, x, lengths):
        lengths = lengths + 1
        max_len = torch.max(lengths).item()
        mask = torch.arange(0, max_len).unsqueeze(0) < lengths.unsqueeze(1)
        scores = x[:, :max_len].sum(-1)
        scores.data.masked_fill_(~mask, -float("inf"))
        return F.softmax(scores, dim=1).unsqueeze(1).bmm(x[:, :max_len]).squeeze(1)


@case(SEQUENCE, recordings=2)
class SegmentMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mems = nn.TransformerEncoderLayer(4, 2, 8, 0.0), None

    def forward(self, x):
        cat = x if self.mems is None else torch.cat([self.mems, x], 0)
        mask = (torch.triu(torch.ones(len(cat), len(cat))) == 1).transpose(0, 1)
        mask = mask.float().masked_fill(mask == 0, float("-inf")).masked_fill(mask == 1, 0.0)
        with torch.no_grad():
            self.mems = cat[-2:].detach()
        return self.layer(cat, mask)[-x.size(0) :]


@case(SEQUENCE, labels(4, 4))
class CopyDistribution(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 1)

    def forward(self, states, source):
        p_gen = torch.sigmoid(self.gate(states[:, -1]))
        vocab = torch.cat([p_gen * F.softmax(states[:, 0], 1), torch.zeros((4, 2))], 1)
        final = vocab.scatter_add(1, source, (1 - p_gen) * F.softmax(states.sum(2), 1))
        return -torch.log(torch.gather(final, 1, source[:, :1]).squeeze() + 1e-12)


@case(MATRIX, MATRIX)
class HardestNegativeRanking(nn.Module):
    def forward(self, im, s):
        scores = im.mm(s.t())
        d1 = scores.diag().view(im.size(0), 1).expand_as(scores)
        mask = Variable(torch.eye(scores.size(0)) > 0.5)
        cost_s = (0.2 + scores - d1).clamp(min=0).masked_fill_(mask, 0)
        cost_im = (0.2 + scores - d1.t()).clamp(min=0).masked_fill_(mask, 0)
        return cost_s.max(1)[0].sum() + cost_im.max(0)[0].sum()


@case(MATRIX, labels(4))
class DistilledLabels(nn.Module):
    def forward(self, logits, target):
        soft = F.softmax(logits.detach().flip(0) / 4, dim=1)
        kd = F.kl_div(F.log_softmax(logits / 4, dim=1), soft, size_average=False) * 16 / len(target)
        hot = torch.zeros(logits.size()).scatter_(1, target.unsqueeze(1).data.cpu(), 1)
        correct = logits.data.max(1)[1].eq(target.data).cpu().sum().item()
        return kd + (-hot * logits.log_softmax(1)).mean(0).sum(), 100.0 * correct / len(target)


@case(MATRIX)
class DuelingHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.advantage = nn.Linear(4, 3), nn.Linear(4, 6)
        self.support = torch.linspace(-10, 10, 3)

    def forward(self, x, log=False):
        if not isinstance(x, torch.Tensor):
            x = torch.tensor(x, dtype=torch.float)
        v, a = self.value(x).view(-1, 1, 3), self.advantage(x).view(-1, 2, 3)
        q = (F.log_softmax if log else F.softmax)(v + a - a.mean(1, keepdim=True), dim=2)
        return q, (q * self.support).sum(2).argmax(1).data.cpu().numpy()


@case((4,))
class EpisodePolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.entropies = nn.Linear(4, 3), nn.Linear(4, 1), []

    def forward(self, state):
        m = Categorical(F.softmax(self.actor(state), dim=-1))
        action = m.sample()
        self.entropies.append(m.entropy().item())
        return action.item(), m.log_prob(action), self.critic(state)


@case(MATRIX, MATRIX)
class ClippedSurrogate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.log_std = nn.Linear(4, 4), nn.Parameter(torch.zeros(1, 4))

    def forward(self, obs, act):
        mu = self.mu(obs)
        pi = Normal(mu, self.log_std.exp().expand_as(mu))
        ratio = torch.exp(pi.log_prob(act).sum(axis=-1) + 4)
        adv = (obs[:, 0] - obs[:, 0].mean()) / (obs[:, 0].std() + 1e-5)
        loss = -torch.min(ratio * adv, torch.clamp(ratio, 0.8, 1.2) * adv).mean()
        clipped = torch.as_tensor(ratio.gt(1.2) | ratio.lt(0.8), dtype=torch.float32)
        return loss, dict(ent=pi.entropy().mean().item(), cf=clipped.mean().item())


@case(MATRIX, MATRIX)
class DiscountedAdvantage(nn.Module):
    def forward(self, values, rewards):
        gae, returns = 0, []
        for step in reversed(range(len(rewards) - 1)):
            gae = rewards[step] + 0.99 * values[step + 1].data - values[step].data + 0.9 * gae
            returns.insert(0, gae + values[step].data)
        returns = torch.stack(returns)
        returns = (returns - returns.mean()) / (returns.std() + np.finfo(np.float32).eps.item())
        return F.smooth_l1_loss(values[:-1], returns)


@case(SEQUENCE, SEQUENCE)
class MonotonicMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.state_dim, self.w, self.b = int(np.prod((2, 2))), nn.Linear(4, 12), nn.Linear(4, 3)

    def forward(self, qs, states):
        states = states.reshape(-1, self.state_dim)
        w = torch.abs(self.w(states)).view(-1, 4, 3)
        hidden = F.elu(torch.bmm(qs.view(-1, 1, 4), w) + self.b(states).view(-1, 1, 3))
        return hidden.sum(2).view(qs.size(0), -1, 1)


@case(MATRIX)
class ImplicitQuantiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.phi = nn.Linear(5, 4)

    def forward(self, x, n=3):
        pis = torch.FloatTensor([np.pi * i for i in range(1, 6)]).view(1, 1, 5)
        taus = torch.FloatTensor(len(x), n, 1).uniform_(0, 1)
        return x.unsqueeze(1) * torch.relu(self.phi(torch.cos(taus * pis))), taus


@case(MATRIX, MATRIX)
class ChebyshevConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.randn(3, 4, 2))

    def forward(self, x, adj):
        d = torch.pow(adj.sum(1), -0.5)
        d[torch.isinf(d)] = 0.0
        laplacian = torch.eye(adj.size(0)) - torch.diag(d).mm(adj).mm(torch.diag(d))
        terms = [x, laplacian @ x]
        while len(terms) < self.theta.size(0):
            terms.append(2 * laplacian @ terms[-1] - terms[-2])
        return torch.matmul(torch.stack(terms), self.theta).sum(0)


@case(SEQUENCE, SEQUENCE)
class SoftClusterPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.assign, self.log = nn.Linear(4, 2), {}

    def forward(self, x, adj):
        s = torch.softmax(self.assign(adj @ x), dim=-1)
        link = torch.norm(adj - torch.matmul(s, s.transpose(1, 2)), p=2) / adj.numel()
        self.log["link"] = link.item()
        out = nn.BatchNorm1d(2)(s.transpose(1, 2) @ x)
        return out, s.transpose(1, 2) @ adj @ s, link


@case(MATRIX, labels(2, 6))
class NeighbourMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(8, 4)

    def forward(self, x, edge_index):
        row, col = edge_index
        total = x.new_zeros(x.size()).index_add_(0, row, x.index_select(0, col))
        degree = torch.zeros(x.size(0)).scatter_add_(0, row, torch.ones(row.size(0)))
        degree[degree == 0] = 1
        return F.normalize(self.lin(torch.cat([x, total / degree.view(-1, 1)], dim=1)))


@case(MATRIX, labels(4, 3))
class TranslationEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(4, 4)

    def forward(self, relations, triples):
        self.entities.weight.data = F.normalize(self.entities.weight.data, p=2, dim=1)
        h, r, t = (part.view(-1) for part in torch.chunk(triples, 3, dim=1))
        score = torch.norm(self.entities(h) + relations[r] - self.entities(t), 1, -1)
        y = Variable(torch.Tensor([-1]))
        return F.margin_ranking_loss(score[:2], score[2:], y, margin=1.0)


@case(SEQUENCE)
class ChompedTemporalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.weight_norm(nn.Conv1d(4, 8, 2, padding=2, dilation=2))

    def forward(self, x):
        n_channels = torch.IntTensor([4])[0]
        out = self.conv(x)[:, :, :-2].contiguous()
        return torch.tanh(out[:, :n_channels, :]) * torch.sigmoid(out[:, n_channels:, :]) + x


@case((4, 1, 11))
class PeriodCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.period, self.convs = 3, nn.ModuleList([nn.Conv2d(1, 2, (3, 1)), nn.Conv2d(2, 1, 1)])

    def forward(self, x):
        fmap, (b, c, t) = [], x.shape
        if t % self.period != 0:
            n_pad = self.period - (t % self.period)
            x, t = F.pad(x, (0, n_pad), "reflect"), t + n_pad
        x = x.view(b, c, t // self.period, self.period)
        for layer in self.convs:
            x = F.leaky_relu(layer(x), 0.1)
            fmap.append(x)
        return torch.flatten(x, 1, -1), fmap


@case((4, 32))
class FourierBasisSpectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        basis = np.fft.fft(np.eye(8))[:5]
        self.register_buffer(
            "basis", torch.FloatTensor(np.vstack([basis.real, basis.imag])[:, None])
        )

    def forward(self, y):
        assert torch.min(y.data) >= -1 and torch.max(y.data) <= 1
        self.num_samples = y.size(1)
        y = F.pad(y.view(len(y), 1, 1, -1), (int(8 / 2), int(8 / 2), 0, 0), mode="reflect")
        out = F.conv1d(y.squeeze(1), Variable(self.basis, requires_grad=False), stride=4)
        real, imag = out[:, :5, :], out[:, 5:, :]
        magnitude = torch.log(torch.clamp(torch.sqrt(real**2 + imag**2 + 1e-9), min=1e-5))
        return magnitude, Variable(torch.atan2(imag.data, real.data))


@case((4, 8, 4))
class StripeMasking(nn.Module):
    def forward(self, x):
        x = x.clone()
        if self.training is False:
            return x
        for n in range(x.shape[0]):
            distance = torch.randint(low=0, high=3, size=(1,))[0]
            bgn = torch.randint(low=0, high=x.shape[1] - distance, size=(1,))[0]
            x[n, bgn : bgn + distance, :] = 0
        return x


@case((4, 8, 4))
class TrendAndSeason(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(8, 3) for _ in range(4))

    def forward(self, x):
        padded = torch.cat([x[:, 0:1, :].repeat(1, 1, 1), x, x[:, -1:, :].repeat(1, 1, 1)], dim=1)
        trend = F.avg_pool1d(padded.permute(0, 2, 1), 3, 1)
        out = torch.zeros([trend.size(0), trend.size(1), 3], dtype=trend.dtype).to(trend.device)
        for i, linear in enumerate(self.linears):
            out[:, i, :] = linear(x[:, :, i] - trend[:, i, :])
        return out.permute(0, 2, 1)


@case(SEQUENCE, labels(4, 3))
class FieldAwareFactors(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.offsets = nn.Embedding(12, 1), np.array((0, *np.cumsum([4, 4, 4])[:-1]))

    def forward(self, dense, x):
        x = x + x.new_tensor(self.offsets).unsqueeze(0)
        row, col = list(), list()
        for i in range(3):
            for j in range(i + 1, 4):
                row.append(i), col.append(j)
        return self.fc(x).sum(1) + torch.sum(dense[:, row] * dense[:, col], dim=(1, 2))[:, None]


@case(MATRIX)
class RelaxedCategories(nn.Module):
    def forward(self, logits, temperature=0.7):
        noise = -Variable(torch.log(-torch.log(torch.rand(logits.size()) + 1e-20) + 1e-20))
        y = F.softmax((logits + noise) / temperature, dim=-1)
        hard = torch.zeros_like(y).view(-1, y.size(-1))
        hard.scatter_(1, y.max(dim=-1)[1].view(-1, 1), 1)
        kld = torch.sum(y * (torch.log(y + 1e-20) - np.log(1.0 / 4)), dim=-1).mean()
        return (hard.view(*y.size()) - y).detach() + y, kld
