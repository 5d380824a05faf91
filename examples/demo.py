"""Compiles a small transformer with Inductor, checks it against eager PyTorch, and times both."""

import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import magneto


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(128, width)
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def seconds(model: nn.Module, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    model(ids)
    return time.perf_counter() - start


def milliseconds_per_call(model: nn.Module, ids: torch.Tensor) -> float:
    return 1e3 * statistics.median(seconds(model, ids) for _ in range(200))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Transformer().eval()
    ids, other_ids = torch.randint(256, (2, 1, 32))

    compiled = magneto.compile(model)
    print(f"first call           {seconds(compiled, ids):8.2f} s")
    start = time.perf_counter()
    magneto.wait()
    print(f"waiting for kernels  {time.perf_counter() - start:8.2f} s")

    got, want = compiled(other_ids), model(other_ids)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    print(f"largest difference   {(got - want).abs().max():8.1e} from eager, on new input")
    print(f"per call, eager      {milliseconds_per_call(model, ids):8.3f} ms")
    print(f"per call, Magneto    {milliseconds_per_call(compiled, ids):8.3f} ms")

    stats = magneto.stats(compiled)
    print(f"recordings: {stats.recordings}, graphs: {stats.graphs}, replays: {stats.replays}")
    if not stats.graph_runs:
        raise SystemExit("No compiled graph ran: see the warning above.")


if __name__ == "__main__":
    main()
