"""Records a call on one set of values, replays it on another, and compares both with eager."""

import argparse
import collections
import copy
import warnings

import torch
from torch.utils import _pytree as pytree

import magneto
from support import assert_same

ONE_GRAPH, SPLIT, WRONG, UNUSABLE = "one graph", "split", "wrong", "unusable"


def sizes_in(result):
    """Read in Python, so that a size which was taken for a constant shows."""
    if isinstance(result, torch.Tensor):
        return None if result.is_nested else [result.ndim, *result.shape]
    if isinstance(result, (tuple, list)):
        return [sizes_in(item) for item in result]
    return None


def _is_size(value):
    return isinstance(value, torch.Size)


def with_other_tensors(first, second):
    """`first`, with each tensor replaced by a like one from `second` that has other values."""
    old, structure = pytree.tree_flatten(first, _is_size)
    new = pytree.tree_leaves(second, _is_size)

    def pick(mine, other):
        if not isinstance(mine, torch.Tensor) or mine.layout is not torch.strided:
            return mine
        alike = isinstance(other, torch.Tensor) and other.layout is torch.strided
        if alike and (mine.shape, mine.stride()) == (other.shape, other.stride()):
            return other
        return mine

    return (
        pytree.tree_unflatten(list(map(pick, old, new)), structure)
        if len(old) == len(new)
        else first
    )


def observe(call, args):
    args = copy.deepcopy(args)
    torch.manual_seed(1)
    seen = {"result": call(*args), "args": args, "generator": torch.get_rng_state()}
    return seen | {"gradients": gradients(seen["result"], args)}


def gradients(result, args):
    """For the weights and the arguments. A gradient that is missing counts as zeros."""
    given = pytree.tree_leaves(args)
    given += [p for each in given if isinstance(each, torch.nn.Module) for p in each.parameters()]
    ends, leaves = (
        [each for each in found if isinstance(each, torch.Tensor) and each.requires_grad]
        for found in (pytree.tree_leaves(result), given)
    )
    if not ends or not leaves:
        return None
    slopes = [torch.randn(end.shape, dtype=end.dtype) for end in ends]
    return torch.autograd.grad(ends, leaves, slopes, materialize_grads=True)


def judge(function, first, second, view=lambda seen: seen, backend="eager"):
    """Gives a verdict and its detail. `view` picks what of an observation can be compared."""
    magneto.reset()
    compiled = magneto.compile(function, backend=backend)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            wanted = [view(observe(function, args)) for args in (first, second)]
            assert_same(view(observe(function, first)), wanted[0])
        except Exception as error:
            return UNUSABLE, f"eager raises, or does not repeat itself: {error}"
        try:
            for args, want in zip((first, second), wanted):
                assert_same(view(observe(compiled, args)), want, loose=backend != "eager")
        except Exception as error:
            return WRONG, repr(error)
        stats = magneto.stats(compiled)
        if (stats.recordings, stats.graph_breaks) == (1, 0) and stats.replays == 1:
            return ONE_GRAPH, ""
        strict = magneto.compile(function, backend=backend, fullgraph=True)
        try:
            strict(*copy.deepcopy(first))
        except Exception as error:
            return SPLIT, " ".join(str(error).splitlines()[:3])
        return SPLIT, str(stats)


def report(verdicts):
    """Prints the (name, verdict, detail) rows that are split or wrong, then the counts."""
    counts, shown = collections.Counter(), set()
    for name, verdict, detail in verdicts:
        counts[verdict] += 1
        if verdict in (SPLIT, WRONG) and (name, verdict) not in shown:
            shown.add((name, verdict))
            print(f"{verdict}: {name}: {' '.join(detail.split())[:260]}", flush=True)
    print(dict(counts))
    return counts


def main(verdicts):
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="eager")
    args = parser.parse_args()
    magneto.config.strict = True  # or a backend that fails would count as right
    return report(verdicts(args.names, args.backend))[WRONG] > 0
