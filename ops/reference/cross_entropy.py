"""Cross-entropy in plain torch ops. Logits are `(rows, classes)`."""

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import under_autocast, widened


def _log_softmax(logits: Tensor, cap: float) -> Tensor:
    x = widened(logits)
    if cap:
        x = cap * torch.tanh(x / cap)
    if x.shape[1] == 0:
        return x
    # The largest logit stays out of the sum, so nothing cancels in a confident row.
    place = x.argmax(1, keepdim=True)
    top, is_top = x.gather(1, place), place == torch.arange(x.shape[1], device=x.device)
    gaps = torch.where(is_top, top.detach() * 0, x - top)
    return gaps - gaps.exp().masked_fill(is_top, 0).sum(1, keepdim=True).log1p()


def row_losses(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    cap: float,
) -> Tensor:
    ignored = target == ignore_index
    surprises = -_log_softmax(logits.masked_fill(ignored[:, None], 0), cap)
    if logits.shape[1] == 0:
        return surprises.sum(1)
    target = target.masked_fill(ignored, 0)
    losses = surprises.gather(1, target[:, None])[:, 0]
    if weight is not None:
        losses = losses * weight[target]
    if smoothing:
        shares = (1.0 if weight is None else weight) / logits.shape[1]
        losses = (1 - smoothing) * losses + smoothing * (surprises * shares).sum(1)
    return losses.masked_fill(ignored, 0)


def soft_row_losses(
    logits: Tensor, probabilities: Tensor, weight: Tensor | None, smoothing: float, cap: float
) -> Tensor:
    surprises = -_log_softmax(logits, cap)
    shares = probabilities.to(surprises.dtype)
    if smoothing:
        shares = (1 - smoothing) * shares + smoothing / logits.shape[1]
    if weight is not None:
        shares = shares * weight
    # A class that is masked with -inf, and has no probability, adds nothing.
    return (shares * surprises.masked_fill((shares == 0) & surprises.isinf(), 0)).sum(1)


def logits_of(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 or wider, under autocast too."""
    input = widened(input)
    if under_autocast(input):
        with torch.autocast(input.device.type, enabled=False):
            return logits_of(input, linear_weight, bias)
    logits = input @ linear_weight.to(input.dtype).T
    return logits if bias is None else logits + bias.to(input.dtype)
