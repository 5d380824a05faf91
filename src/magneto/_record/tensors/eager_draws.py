"""Random operations for which a compiler would not draw what eager does."""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import pure
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.tensors import inputs
from magneto._record.tensors.operations import SPECIAL_OPERATORS, special
from magneto._record.values import Arguments, Constant, Keywords, Result

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_OPERANDS = ("input", "hx", "params")
_SETTINGS = ("has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")


def drop_between_layers(
    r: Recorder, function: Any, args: Arguments, kwargs: Keywords
) -> Result | None:
    """Torch leaves the dropout out when it decomposes an RNN, so the graph gets each layer."""
    names = _OPERANDS + _SETTINGS
    given = dict(zip(names, args, strict=False), **kwargs)
    if not len(args) + len(kwargs) == len(given) == len(names) or given.keys() - names:
        return None
    if r.type_of(given["has_biases"]) is not bool:  # it is the form for packed sequences
        return None
    layers, train, dropout = (given[name] for name in ("num_layers", "train", "dropout"))
    if not (pure.literal(r, layers) > 1 and pure.literal(r, train) and pure.literal(r, dropout)):
        return None
    if not inputs.inspect(r, given["input"]).real.is_cpu:  # only cuDNN can draw cuDNN's masks
        r.graph.keeps_history = True
        return None
    return r.run(polyfills.recur_by_layers, Constant(function), *(given[name] for name in names))


SPECIAL_OPERATORS.update(dict.fromkeys(RECURRENT, drop_between_layers))


@special("normal_")
def _fill_normally(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> None:
    """A compiler fills a copy with no gaps, for which the CPU has another algorithm."""
    if type(args[0].real) in (torch.Tensor, torch.nn.Parameter) and args[0].real.is_cpu:
        real = inputs.inspect(r, args[0]).real
        r.graph.keeps_history |= not real.permute(real.dim_order()).is_contiguous()
