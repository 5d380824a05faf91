"""The ways in which published research code uses tensors. Each takes a (2, 4, 6) input."""

import copy
import math
from collections import OrderedDict

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize, prune, rnn

IDIOMS = {}


def idiom(**members):
    """Makes the function the `forward` of a module, with members from these makers."""

    def register(forward):
        def __init__(self):
            nn.Module.__init__(self)
            self.fc = nn.Linear(6, 6)
            for name, make in members.items():
                setattr(self, name, make())

        namespace = {"__init__": __init__, "forward": forward}
        IDIOMS[forward.__name__] = type(forward.__name__, (nn.Module,), namespace)

    return register


# Recurrent networks and attention


@idiom(lstm=lambda: nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True))
def lstm(self, x):
    self.lstm.flatten_parameters()
    out, (h, c) = self.lstm(x)
    return out[:, -1], torch.cat([h[-2], c[-1]], 1)


@idiom(gru=lambda: nn.GRU(6, 3), rnn=lambda: nn.RNN(3, 3, nonlinearity="relu"))
def gru_and_rnn(self, x):
    weight = next(self.parameters()).data
    hidden = Variable(weight.new(1, x.size(1), 3).zero_())
    return self.rnn(*self.gru(x, hidden))


@idiom(a=lambda: nn.LSTMCell(6, 3), b=lambda: nn.GRUCell(3, 3), c=lambda: nn.RNNCell(3, 3))
def cells(self, x):
    state, outputs = None, []
    for step in x:
        state = self.a(step, state)
        outputs += [self.c(self.b(state[0]))]
    return torch.stack(outputs, 1)


@idiom(gru=lambda: nn.GRU(6, 3, batch_first=True))
def packed_sequence(self, x):
    packed = rnn.pack_padded_sequence(x, [2, 3], batch_first=True, enforce_sorted=False)
    out, hidden = self.gru(packed)
    return rnn.pad_packed_sequence(out, batch_first=True), hidden


@idiom(lstm=lambda: nn.LSTM(6, 3, 2, bidirectional=True))
def packed_sequence_in_both_directions(self, x):
    lengths = torch.LongTensor([2, 2, 1, 1])
    out, hidden = self.lstm(rnn.pack_padded_sequence(self.fc(x), lengths))
    return rnn.pad_packed_sequence(out, padding_value=1.0, total_length=3), hidden


@idiom()
def padded_sequence(self, x):
    return rnn.pad_sequence([x[0], x[1, :2]], batch_first=True)


@idiom(attend=lambda: nn.MultiheadAttention(6, 2, batch_first=True))
def multihead_attention(self, x):
    padding = x[..., 0] > 10
    return self.attend(x, x, x, key_padding_mask=padding), self.attend(x, x * 2, x)[0]


@idiom(net=lambda: nn.Transformer(6, 2, 1, 1, 8, dropout=0.0, batch_first=True))
def transformer(self, x):
    return self.net(x, x, tgt_mask=self.net.generate_square_subsequent_mask(4))


@idiom(net=lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0.0), 1))
def encoder_with_masks(self, x):
    mask = torch.triu(torch.ones(2, 2) * float("-inf"), diagonal=1)
    return self.net(x, mask, torch.zeros(4, 2))


@idiom()
def chosen_attention_kernel(self, x):
    q = self.fc(x)[None]
    with sdpa_kernel(SDPBackend.MATH):
        inside = F.scaled_dot_product_attention(q, q, q), torch.backends.cuda.flash_sdp_enabled()
    with torch.backends.cuda.sdp_kernel(enable_mem_efficient=False):
        return inside, F.scaled_dot_product_attention(q, q, q, is_causal=True)


# Older ways to make tensors


@idiom()
def legacy_constructors(self, x):
    noise = Variable(torch.FloatTensor(x.size()).normal_(), requires_grad=False)
    index = torch.LongTensor([2, 0])
    filled = torch.Tensor(2, 4, 1).fill_(0.5) + torch.Tensor([1.5]) + torch.ByteTensor([1])
    return (self.fc(x) + noise + filled).index_select(1, index), torch.LongTensor(range(3))


@idiom()
def new(self, x):
    eps = x.data.new(x.size()).normal_() + x.new(*x.shape).fill_(1) + x.new([2.0])
    grown = x.new().resize_(2, 1, 1).zero_() + x.new_tensor([1.0]) + x.new_ones(6)
    return eps * x + grown + torch.FloatTensor().resize_as_(x).fill_(2)


@idiom()
def type_conversions(self, x):
    kind = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor
    mask = (x > 0).type(kind) + x.type("torch.DoubleTensor").type_as(x) + x.type(x.type())
    named = isinstance(x, torch.FloatTensor), isinstance(x, Variable), torch.is_tensor(x)
    return mask.cpu().to(x.device), x.type(torch.long), named, x.get_device(), str(x.device)


@idiom()
def variable_that_requires_grad(self, x):
    start = Variable(torch.randn(2, 4, 6), requires_grad=True)
    given = Variable(x, requires_grad=True)
    return self.fc(x) * start + given, start


@idiom()
def factories_that_require_grad(self, x):
    total = torch.tensor(0.0, requires_grad=True) + torch.ones(6, requires_grad=True)
    other = (x * 2).requires_grad_()
    third = torch.rand(6)
    third.requires_grad = True
    return total + other * third, other


@idiom()
def parameter_in_forward(self, x):
    self.gain = nn.Parameter(torch.rand(6))
    return x * self.gain + nn.Parameter(torch.ones(1), requires_grad=False)


@idiom()
def stateless_modules_in_forward(self, x):
    y = nn.Sequential(nn.ReLU(), nn.Softmax(dim=-1), nn.AvgPool1d(2), nn.Dropout(0.0))(self.fc(x))
    return nn.MSELoss()(y, y * 2), nn.Upsample(scale_factor=2)(y), nn.ZeroPad2d(1)(y)


@idiom()
def layers_in_forward(self, x):
    y = nn.Conv1d(4, 4, 3, padding=1).to(x.device)(nn.Linear(6, 6)(x))
    return nn.LayerNorm(x.size()[1:])(nn.BatchNorm1d(4)(y))


@idiom()
def initialisers(self, x):
    w = torch.empty(6, 6)
    nn.init.xavier_uniform_(w, gain=nn.init.calculate_gain("relu"))
    b = nn.init.constant_(torch.empty(6), 0.1) + nn.init.normal_(torch.empty(6), std=0.02)
    nn.init.kaiming_normal_(self.fc.weight)
    return self.fc(F.linear(x, w, b))


@idiom()
def copies(self, x):
    return copy.deepcopy(x).add_(1), copy.deepcopy([x * 2, 1]), torch.tensor(x)


@idiom(generator=lambda: torch.Generator().manual_seed(3))
def generators(self, x):
    own = torch.Generator(device=x.device)
    own.manual_seed(5)
    noise = torch.randn(x.shape, generator=self.generator) + torch.rand(6, generator=own)
    more = torch.empty_like(x).uniform_(generator=self.generator)
    return x[:, torch.randperm(4, generator=own)] + noise + more


# State


@idiom(mask=lambda: nn.Buffer(torch.ones(6, 6).tril()))
def data_written_in_place(self, x):
    self.fc.weight.data *= self.mask
    self.fc.bias.data.clamp_(-0.1, 0.1)
    self.fc.bias.data[0] = 0
    return self.fc(x)


@idiom(u=lambda: nn.Parameter(torch.randn(6), requires_grad=False))
def data_replaced(self, x):
    self.u.data = F.normalize(torch.mv(self.fc.weight.data, self.u.data), dim=0)
    self.fc.weight.data = torch.renorm(self.fc.weight.data, 2, 0, 0.5)
    y = self.fc(x) * self.u
    y.data = y.data.sign()
    return y * 2


@idiom(mean=lambda: nn.Buffer(torch.zeros(6)), steps=lambda: nn.Buffer(torch.tensor(0)))
def buffers_on_the_fly(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean((0, 1)).detach()
    self.steps += 1
    self.register_buffer("last", x.detach())
    self.attention = self.fc(x).softmax(-1)
    return self.attention - self.mean


@idiom(table=lambda: None)
def table_built_once(self, x):
    if self.table is None or self.table.size(0) != x.size(1):
        self.table = torch.arange(0, x.size(1)).float().unsqueeze(1)
    return x + self.table


@idiom()
def attributes_on_tensors(self, x):
    if not hasattr(self.fc.weight, "original"):
        self.fc.weight.original = self.fc.weight.data.clone()
    y = F.linear(x, self.fc.weight.original)
    y.note = "kept"
    return y, y.note


@idiom()
def modes_and_flags(self, x):
    self.fc.eval().to(x.device).float()
    for parameter in self.fc.parameters():
        parameter.requires_grad = True
    return self.fc(x)


@idiom(norm=lambda: nn.BatchNorm1d(4), instance=lambda: nn.InstanceNorm1d(4, 1e-5, 0.1, True, True))
def running_statistics(self, x):
    return self.instance(self.norm(x))


@idiom(
    a=lambda: nn.utils.weight_norm(nn.Linear(6, 6)),
    b=lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
)
def norms_by_hook(self, x):
    return self.b(self.a(x))


@idiom(
    a=lambda: parametrizations.weight_norm(nn.Linear(6, 6)),
    b=lambda: parametrizations.spectral_norm(nn.Linear(6, 6)),
    c=lambda: parametrize.register_parametrization(nn.Linear(6, 6), "weight", nn.Tanh()),
    d=lambda: prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5),
)
def parametrized(self, x):
    return self.d(self.c(self.b(self.a(x))))


def _hooked():
    layer = nn.Linear(6, 6)
    layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
    layer.register_forward_hook(lambda module, args, out: setattr(module, "seen", out))
    return layer


@idiom(layer=_hooked)
def hooks(self, x):
    return self.layer(x) + self.layer.seen


@idiom(
    stages=lambda: nn.Sequential(OrderedDict(a=nn.Linear(6, 6), b=nn.PReLU(), c=nn.Tanh())),
    heads=lambda: nn.ModuleDict({"a": nn.GELU()}),
    gains=lambda: nn.ParameterList([torch.ones(6)]),
)
def containers(self, x):
    for name, layer in self.stages.named_children():
        x = layer(x) if name != "c" else self.heads["a"](x)
    return self.stages[:2](x) * self.gains[0] + sum(p.norm() for p in self.parameters())


@idiom(table=lambda: nn.Embedding(5, 6, max_norm=1.0), bag=lambda: nn.EmbeddingBag(5, 6))
def embeddings(self, x):
    index = x.argmax(-1) % 5
    return self.table(index), self.bag(index), F.one_hot(index, 5)


# Functions


@idiom()
def deprecated_functions(self, x):
    image = self.fc(x).unsqueeze(1)
    large = F.upsample(image, scale_factor=2, mode="bilinear") + F.upsample_nearest(image, (8, 12))
    grid = F.affine_grid(x[:, :2, :3], image.size())
    sampled = F.grid_sample(image, grid)
    return F.sigmoid(large), F.tanh(x), F.softmax(x), F.log_softmax(x), sampled


@idiom()
def legacy_losses(self, x):
    y, target = self.fc(x), x.argmax(1)
    summed = F.mse_loss(y, x, size_average=False) + F.l1_loss(y, x, reduce=False).sum()
    divergence = F.kl_div(y.log_softmax(1), x.softmax(1))
    return summed, divergence, nn.CrossEntropyLoss(size_average=True)(y, target)


@idiom()
def legacy_signatures(self, x):
    y = torch.add(x, 2, x).addcmul(0.5, x, x)
    return y.sum(axis=1, keepdims=True), torch.range(0, 3), torch.meshgrid(x[0, 0], x[1, 1])


@idiom()
def sizes_in_python(self, x):
    assert x.dim() == 3 and x.size()[1:] == (4, 6), f"bad shape {x.shape}"
    torch._assert(x.shape[0] == len(x), "batch")
    half, side = int(x.size(1) * 0.5), int(math.sqrt(x.shape[1]))
    y = x[:, :half].contiguous().view(x.size()[:1] + (-1,)) / x.size(-1) ** 0.5
    return y, x.view(-1, side, *list(x.shape)[2:]), x.shape.numel(), torch.Size([half, 2])


@idiom()
def constant_tensors_as_numbers(self, x):
    count = torch.prod(torch.tensor(x.shape[1:]))
    scale = torch.sqrt(torch.FloatTensor([x.size(-1)]))
    parts = [x[:, i] for i in torch.arange(2)]
    y = x.view(-1, count) / scale if count > 3 else x
    return y, parts, [x * i for i in range(torch.tensor(2))], x[:, : torch.tensor(2)], int(scale)


@idiom()
def computed_tensors_as_numbers(self, x):
    y = self.fc(x)
    top = y.max()
    bounded = torch.clamp(y, max=top / 2) + torch.full((6,), 2.0) ** top
    return bounded, torch.tensor([top, y.min()]), top.item(), float(top), y[x.argmax() % 2]


@idiom()
def computed_indices(self, x):
    y, index = self.fc(x) * 1, x.argmax() % 4 - 2
    return y[index, index + 1], y[None, ..., index, 1:] * 2, y[..., index].size()


@idiom()
def item_in_arithmetic(self, x):
    return self.fc(x) / x.abs().max().item()


@idiom()
def masked_writes(self, x):
    y = self.fc(x).clone()
    y[y < 0] = 0
    y[:, 0] += 1
    y[..., [1, 2]] = y[..., [2, 1]] * 2
    y.masked_fill_(x.gt(1), -float("inf"))
    return y.exp(), torch.zeros(2, 4, 6).scatter_(2, x.argmax(2, True), 1)


@idiom()
def masked_reads(self, x):
    y = self.fc(x)
    return y[x > 0].mean(), y.masked_select(x < 0).sum() / (x < 0).nonzero().size(0)


@idiom()
def results_with_names(self, x):
    values, indices = self.fc(x).topk(2)
    a, b = x.chunk(2, dim=-1)
    return values, indices, x.max(1).values, x.sort()[1], a @ b.mT, x.split([1, 3], 1), 1 - x


@idiom()
def assorted_functions(self, x):
    y = torch.einsum("bij,bkj->bik", [x, self.fc(x)])
    spectrum = torch.fft.rfft(x).abs()
    patches = F.unfold(F.pad(x[None], [1] * 4, "reflect"), 3)
    return y.norm(p=2, dim=1), torch.cdist(x, x + 1), spectrum, patches, torch.finfo(x.dtype).eps


@idiom()
def assertions_on_values(self, x):
    y = self.fc(x)
    assert not torch.isnan(y).any(), "diverged"
    assert (y.abs() < 1e6).all()
    return y


@idiom()
def random_functions(self, x):
    keep = torch.bernoulli(torch.full_like(x, 0.5))
    y = F.dropout(self.fc(x), 0.3, self.training) * keep + torch.randn_like(x)
    return F.gumbel_softmax(y, hard=True), torch.multinomial(x[0].softmax(-1), 1)


@idiom()
def normal_distribution(self, x):
    posterior = D.Normal(self.fc(x), F.softplus(x) + 0.1)
    z = posterior.rsample()
    divergence = D.kl_divergence(posterior, D.Normal(0, 1))
    return D.Independent(posterior, 1).log_prob(z), divergence, posterior.entropy()


@idiom()
def discrete_distributions(self, x):
    policy = D.Categorical(logits=self.fc(x))
    action = policy.sample()
    return policy.log_prob(action), policy.entropy(), D.Bernoulli(x.sigmoid()).sample()


@idiom()
def other_distributions(self, x):
    joint = D.MultivariateNormal(self.fc(x), torch.eye(6))
    squashed = D.TransformedDistribution(D.Normal(x, 1.0), [D.TanhTransform(cache_size=1)])
    return joint.log_prob(x), squashed.rsample(), D.Uniform(0, 1).sample((2,))


@idiom()
def assertions_on_numbers(self, x):
    assert x.abs().max().item() < 100 and x.min() >= -100
    if x.sum().isnan().item() or torch.equal(x, x + 1):
        raise ValueError("diverged")
    return self.fc(x)


@idiom()
def reshaping_in_place(self, x):
    y = self.fc(x).sum(1)
    y.unsqueeze_(1).transpose_(0, 2)
    grid = torch.arange(4.0).unsqueeze_(0).expand(2, -1).t().contiguous().t_()
    return y.squeeze_(), grid, x.data.clone().resize_(8, 6)


@idiom()
def output_arguments(self, x):
    total, positions = x.new(), torch.LongTensor()
    torch.sum(x, 1, out=total)
    torch.arange(0, 4, out=positions)
    return total, positions, torch.zeros(3, out=x.new())


@idiom()
def iteration(self, x):
    y = self.fc(x)
    rows = [a * b for a, b in zip(y, reversed(x))]
    first, second = y
    return sum(rows), list(map(torch.relu, rows)), first - second, abs(-y) % 2, 2**x // 1


@idiom()
def seeded(self, x):
    torch.manual_seed(1)
    return self.fc(x) + torch.randn(6)


@idiom()
def devices(self, x):
    device = torch.device("cuda" if torch.cuda.is_available() and x.is_cuda else "cpu")
    self.to(device)
    ones = torch.ones(6, device=next(self.parameters()).device, dtype=self.fc.weight.dtype)
    torch.cuda.empty_cache()
    return self.fc(x.to(device, non_blocking=True)) + ones.to(x), x.device.type == "cpu"


@idiom()
def settings_and_types(self, x):
    kinds = torch.promote_types(x.dtype, torch.half), torch.can_cast(x.dtype, torch.int)
    recent = torch.__version__ >= "1.7", torch.__version__ < (9, 0)
    flags = x.dtype.is_floating_point, torch.backends.cudnn.enabled, x.data_ptr is None
    return self.fc(x).to(getattr(torch, "float64")), kinds, recent, flags, torch.pi, x.nbytes


@idiom(inner=lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(4)))
def freezing_in_forward(self, x):
    self.inner.apply(lambda m: m.eval() if isinstance(m, nn.BatchNorm1d) else None)
    weights = {name: p for name, p in self.inner.named_parameters()}
    return self.inner(x) + weights["0.bias"] + self.inner.state_dict()["0.bias"]


@idiom()
def weights_swapped_in_forward(self, x):
    self.fc.weight = nn.Parameter(self.fc.weight.detach() * 0.5)
    return self.fc(x)


@idiom()
def recurrent_layer_in_forward(self, x):
    return nn.GRUCell(6, 2)(x[0]), nn.Embedding(4, 2)(torch.arange(4))


@idiom(inner=lambda: nn.DataParallel(nn.Linear(6, 6)))
def data_parallel(self, x):
    return self.inner(x)


@idiom()
def sparse_free_graph_convolution(self, x):
    adjacency = torch.eye(4) + torch.diag(torch.ones(3), 1)
    degree = adjacency.sum(1).pow(-0.5)
    degree[torch.isinf(degree)] = 0.0
    rows, columns = torch.triu_indices(4, 4, 1)
    edges = adjacency.nonzero().t()
    picked = x[:, edges[0]] - x[:, edges[1]], x[:, adjacency[0] > 0], x[:, rows, columns]
    return degree.diag() @ self.fc(x), picked, edges.size(1)


@idiom()
def loop_to_a_computed_length(self, x):
    lengths = torch.full((x.size(0),), x.size(1), dtype=torch.long)
    mask = x.new_zeros(2, 4)
    for row, length in enumerate(lengths.tolist()):
        mask[row, :length] = 1
    steps = x.new_tensor([2]).long()
    return [self.fc(x[:, i]) * mask[:, i : i + 1] for i in range(int(lengths.max()))], steps


@idiom()
def constants_made_like_an_input(self, x):
    count = x.new_ones(3).sum() + torch.ones_like(x).sum() + x.new(2).fill_(1).sum()
    return self.fc(x) / count if count > 0 else x


@idiom()
def repeats_and_unique(self, x):
    y = self.fc(x)
    return y.repeat_interleave(2, 1), y.repeat_interleave(torch.tensor([1, 2]), 0), y.roll(1, 1)


# Blocks


@idiom()
def grad_and_autocast_blocks(self, x):
    with torch.no_grad():
        frozen = self.fc(x)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = frozen @ frozen.mT
        with torch.cuda.amp.autocast(enabled=False), torch.set_grad_enabled(True):
            high = self.fc(x)
    return low.dtype, high + frozen


@idiom()
def inference_block(self, x):
    with torch.inference_mode():
        y = self.fc(x)
    return y.clone() + self.fc(x)


@idiom()
def device_block(self, x):
    with torch.device("cpu"):
        return self.fc(x) + torch.ones(6)


@idiom()
def profiler_labels(self, x):
    with torch.profiler.record_function("block"):
        return self.fc(x)


@torch.jit._script.script
def _scripted(x: torch.Tensor, power: float = 2.0):
    return x * torch.tanh(F.softplus(x)) ** power


@idiom()
def scripted_helper(self, x):
    return _scripted(self.fc(x)) + _scripted(x, 3.0)


# Extensions of torch


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.sin else result


class Marked(torch.Tensor):
    pass


@idiom(marked=lambda: torch.ones(6).as_subclass(Marked))
def subclasses(self, x):
    y = torch.sin(self.fc(x).as_subclass(Doubling)) + 1
    return y, y.shape, F.relu(self.marked * x).max(0), self.marked.T


class SwappingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


@idiom()
def function_mode(self, x):
    with SwappingMode():
        y = torch.sin(F.relu(self.fc(x))) + x.shape[0]
        y[0] = 1 - y[1]
    return torch.sin(y)


@torch.library.custom_op("idioms::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))
scaled.register_autograd(lambda ctx, grad: (grad * 3, None))


@torch.library.custom_op("idioms::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@idiom(count=lambda: nn.Buffer(torch.zeros(6)))
def custom_operators(self, x):
    bump(self.count)
    y = scaled(self.fc(x), 3.0) + torch.ops.idioms.scaled(x, 3.0)
    return y.view(y.size(0), -1), torch.ops.aten.add.Tensor(x, self.count)
