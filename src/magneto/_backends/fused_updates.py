"""torch's fused optimizers and `GradScaler`'s operators, restated for one tensor at a time.

A compiler can only call the originals whole, on copies, and with the learning rate compiled in.
Here any float may be a 0-d tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


class _Update:
    """Of one parameter. Narrow floats are widened, and nothing is stored after an overflow."""

    def __init__(self, param: Tensor, found_inf: Tensor | None) -> None:
        self._dtype = torch.promote_types(param.dtype, torch.float32)
        self._device = param.device
        self._skips = None if found_inf is None else found_inf.reshape(()) == 1

    def load(self, value: Any) -> Any:
        return value.to(self._device, self._dtype) if isinstance(value, Tensor) else value

    def store(self, target: Tensor, value: Tensor) -> None:
        target.copy_(value if self._skips is None else torch.where(self._skips, target, value))

    def gradient(self, grad: Tensor, scale: Tensor | None, maximize: bool) -> Any:
        value = self.load(grad)
        if scale is not None:
            self.store(grad, value := value / scale.reshape(()))
        return -value if maximize else value


def _wide(number: Any) -> Any:
    return number.double().reshape(()) if isinstance(number, Tensor) else number


def _is_zero(number: Any) -> bool:
    return not isinstance(number, Tensor) and number == 0


def adam(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    decoupled: bool = False,
) -> None:
    lr, beta1, beta2 = _wide(lr), _wide(beta1), _wide(beta2)
    for index, param in enumerate(params):
        update, step = _Update(param, found_inf), _wide(steps[index])
        load = update.load
        value, grad = load(param), update.gradient(grads[index], grad_scale, maximize)
        if decoupled and not _is_zero(weight_decay):
            value = value * load(1 - lr * weight_decay)
        elif not _is_zero(weight_decay):
            grad = grad + value * load(weight_decay)
        mean = load(means[index]) * load(beta1) + grad * load(1 - beta1)
        square = load(squares[index]) * load(beta2) + grad * grad * load(1 - beta2)
        update.store(means[index], mean)
        update.store(squares[index], square)
        if amsgrad:
            update.store(peaks[index], square := torch.maximum(load(peaks[index]), square))
        spread = square.sqrt() / load((1 - beta2**step).sqrt()) + load(eps)
        update.store(param, value - load(lr / (1 - beta1**step)) * mean / spread)


def sgd(
    params: Tensors,
    grads: Tensors,
    buffers: Tensors,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for index, param in enumerate(params):
        update = _Update(param, found_inf)
        load = update.load
        value, grad = load(param), update.gradient(grads[index], grad_scale, maximize)
        if not _is_zero(weight_decay):
            grad = grad + value * load(weight_decay)
        if buffers:
            velocity = grad
            if not is_first_step:
                velocity = load(buffers[index]) * load(momentum) + grad * load(1 - dampening)
            update.store(buffers[index], velocity)
            grad = grad + velocity * load(momentum) if nesterov else velocity
        update.store(param, value - load(_wide(lr)) * grad)


def adagrad(
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for param, given, total, step in zip(params, grads, sums, steps, strict=True):
        update = _Update(param, found_inf)
        load = update.load
        value, grad = load(param), update.gradient(given, grad_scale, maximize)
        if not _is_zero(weight_decay):
            grad = grad + value * load(weight_decay)
        update.store(total, square := load(total) + grad * grad)
        rate = load(_wide(lr) / (1 + (_wide(step) - 1) * lr_decay))
        update.store(param, value - rate * grad / (square.sqrt() + load(eps)))


def unscale(grads: Tensors, found_inf: Tensor, inverse: Tensor) -> None:
    if grads:
        is_finite = torch.stack([grad.isfinite().all() for grad in grads]).all()
        found_inf.copy_(torch.where(is_finite, found_inf, 1.0))
    for grad in grads:
        grad.copy_(_Update(grad, None).load(grad) * inverse.reshape(()))


def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, is_due = found_inf.reshape(()) != 0, streak + 1 == interval
    grown = (scale.double() * growth).float()
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(overflowed, (scale.double() * backoff).float(), kept))
