"""Models with a backward of their own: `torch.autograd.Function` and hooks on tensors."""

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, case
from torch import nn
from torch.autograd import Function, Variable
from torch.autograd.function import InplaceFunction, once_differentiable


class WithLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.strength, None


@case()
class DomainClassifier(WithLinear):
    def forward(self, x):
        return self.fc(Reverse.apply(self.fc(x), 0.3))


@case(IMAGE, recordings=3)
class WarmedReversal(WithLinear):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return Reverse.apply(self.fc(x), float(2.0 / (1.0 + np.exp(-self.steps / 10)) - 1))


class SwishFunction(Function):
    @staticmethod
    def forward(ctx, i):
        ctx.save_for_backward(i)
        return i * torch.sigmoid(i)

    @staticmethod
    def backward(ctx, grad):
        i = ctx.saved_variables[0]
        s = torch.sigmoid(i)
        return grad * (s * (1 + i * (1 - s)))


@case()
class LeanSwish(WithLinear):
    def forward(self, x):
        return SwishFunction.apply(self.fc(SwishFunction.apply(x)))


class Sign(Function):
    @staticmethod
    def forward(self, x):
        self.save_for_backward(x)
        out = x.new(x.size())
        out[x >= 0] = 1
        out[x < 0] = -1
        return out

    @staticmethod
    def backward(self, grad):
        (x,) = self.saved_tensors
        grad = grad.clone()
        grad[x.ge(0.4)] = 0
        grad[x.le(-0.4)] = 0
        return grad


@case()
class BinaryLinear(WithLinear):
    def forward(self, x):
        return F.linear(Sign().apply(x - 0.5), Sign.apply(self.fc.weight), self.fc.bias)


def quantiser(bits):
    class Round(Function):
        @staticmethod
        def forward(ctx, x):
            levels = float(2**bits - 1)
            return x if bits == 32 else torch.round(x * levels) / levels

        @staticmethod
        def backward(ctx, grad):
            return grad.clone()

    return Round.apply


@case()
class QuantisedActivations(WithLinear):
    def __init__(self):
        super().__init__()
        self.coarse, self.exact = quantiser(2), quantiser(32)

    def forward(self, x):
        return self.coarse(self.fc(x)) + self.exact(x)


@case(breaks="__build_class__")
class FunctionDefinedInForward(WithLinear):
    def forward(self, x):
        return quantiser(3)(self.fc(x))


class Affine(Function):
    @staticmethod
    def forward(x, weight, bias=None):
        out = x.mm(weight.t())
        if bias is not None:
            out += bias.unsqueeze(0).expand_as(out)
        return out

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        to_x = grad.mm(weight.sign()) if ctx.needs_input_grad[0] else None
        to_bias = grad.sum(0) if bias is not None and ctx.needs_input_grad[2] else None
        return to_x, grad.t().mm(x), to_bias


@case(MATRIX)
class FeedbackAlignment(WithLinear):
    def forward(self, x):
        return Affine.apply(Affine.apply(x, self.fc.weight), self.fc.weight, self.fc.bias)


class Nearest(Function):
    @staticmethod
    def forward(ctx, x, book):
        with torch.no_grad():
            index = torch.cdist(x, book).min(dim=1)[1]
        ctx.mark_non_differentiable(index)
        ctx.save_for_backward(index, book)
        return book.index_select(0, index), index

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, _):
        index, book = ctx.saved_tensors
        return grad.clone(), torch.zeros_like(book).index_add_(0, index, grad)


@case(MATRIX)
class Codebook(WithLinear):
    def forward(self, x):
        codes, index = Nearest.apply(x, self.fc.weight)
        return codes.view(index.size(0), -1), index


class Spike(Function):
    sharpness = 10.0

    @staticmethod
    def forward(ctx, potential):
        if potential.requires_grad:
            ctx.potential = potential
        return potential.gt(0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (Spike.sharpness * ctx.potential.abs() + 1.0) ** 2


@case()
class SpikingNeurons(WithLinear):
    fire = Spike.apply

    def forward(self, x):
        potential = spikes = torch.zeros(x.shape[1:])
        for step in range(x.size(0)):
            potential = potential * 0.5 * (1 - spikes) + self.fc(x[step])
            spikes = self.fire(potential - 0.1)
        return spikes


class Shake(Function):
    @staticmethod
    def forward(ctx, a, b, training=True):
        share = torch.FloatTensor(a.size(0)).uniform_().view(-1, 1, 1, 1) if training else 0.5
        return share * a + (1 - share) * b

    @staticmethod
    def backward(ctx, grad):
        share = Variable(torch.FloatTensor(grad.size(0)).uniform_().view(-1, 1, 1, 1))
        return share * grad, (1 - share) * grad, None


@case()
class ShakenBranches(WithLinear):
    def forward(self, x):
        return Shake.apply(self.fc(x), x.tanh(), self.training)


class ClampInPlace(InplaceFunction):
    @staticmethod
    def forward(ctx, x, top):
        ctx.mark_dirty(x)
        return x.clamp_(0, top)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@case()
class InPlaceQuantiser(WithLinear):
    def forward(self, x):
        y = self.fc(x) * 2
        ClampInPlace.apply(y, 0.5)
        return y + 1


class ChannelNorm(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, weight, eps):
        ctx.eps, ctx.shape = eps, x.size()
        var = x.var(1, keepdim=True)
        y = (x - x.mean(1, keepdim=True)) / (var + eps).sqrt()
        ctx.save_for_backward(y, var, weight)
        return weight.view(1, -1, 1, 1) * y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        y, var, weight = ctx.saved_tensors
        g = grad * weight.view(1, ctx.shape[1], 1, 1)
        return (g - g.mean(1, True)) / torch.sqrt(var + ctx.eps), (grad * y).sum((0, 2, 3)), None


@case()
class MixedPrecisionNorm(WithLinear):
    def forward(self, x):
        return ChannelNorm.apply(x, self.fc.bias, 1e-3)


class LowerBound(Function):
    @classmethod
    def forward(cls, ctx, x, bound):
        floor = torch.ones(x.size()) * bound
        ctx.save_for_backward(x, floor)
        return torch.max(x, floor)

    @classmethod
    def backward(cls, ctx, grad):
        x, floor = ctx.saved_tensors
        return ((x >= floor) | (grad < 0)).type(grad.dtype) * grad, None


@case()
class DivisiveNorm(WithLinear):
    def forward(self, x):
        gamma = LowerBound.apply(self.fc.weight, np.sqrt(1e-3)) ** 2
        return x / torch.sqrt(F.conv2d(x**2, gamma.view(4, 4, 1, 1), torch.ones(4)))


class HostLogarithm(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.new(np.log1p(x.detach().numpy() ** 2))

    @staticmethod
    def backward(ctx, grad):
        values = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(grad.numpy() * 2 * values / (1 + values**2))


@case()
class NumpyActivation(WithLinear):
    def forward(self, x):
        return HostLogarithm.apply(self.fc(x))


class OldStyleScale(Function):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, x):
        return x * self.factor

    def backward(self, grad):
        return grad


@case()
class OldStyleFunction(WithLinear):
    def forward(self, x):
        return OldStyleScale(0.5).forward(self.fc(x))


@case()
class DetachedEstimator(WithLinear):
    def forward(self, x):
        y = self.fc(x)
        hard = torch.zeros_like(y).view(-1, 4).scatter_(1, y.max(dim=-1)[1].view(-1, 1), 1)
        return (hard.view(*y.size()) - y).detach() + y


@case()
class ReversalByHook(WithLinear):
    def forward(self, x):
        y = self.fc(x) * 1.0
        if y.requires_grad:
            y.register_hook(lambda grad: -0.5 * grad.clone())
        return self.fc(y)
