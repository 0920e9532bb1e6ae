"""`torch.optim.AdamW` on the merged AdamW kernels."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusezoo.ops._merged_adamw import ADAMW
from fusezoo.ops._multi_tensor.checks import finite
from fusezoo.optim._base import MergedOptimizer
from fusezoo.optim._groups import Group


class MergedAdamW(MergedOptimizer):
    """AdamW that updates all the tensors of a group in one kernel call.

    The arguments up to `maximize` are those of `torch.optim.AdamW`. Each can also be set for one
    group.

    Args:
        rescale_grad: Multiplies every gradient, before clipping.
        max_grad_norm: Clips by the global 2-norm inside the step, like
            `torch.nn.utils.clip_grad_norm_` but leaving `.grad` as it is.
        master_weights: Keeps a float32 copy of each 16-bit parameter, so small steps add up.
        stochastic_rounding: Keeps the moments of bfloat16 parameters in bfloat16, and rounds all
            three up or down at random, without bias. Needs `master_weights=False`.
        seed: Of that rounding, which never reads torch's generator. Give every rank the same.
        offload: Keeps moments and masters in host memory, and updates them on the CPU.
        foreach, fused, capturable: AdamW's choice of an implementation, taken and ignored.
        differentiable: Must be False.

    Attributes:
        grad_norm: The norm that the last step measured, before clipping, as a scalar tensor on the
            gradients' device. None when it measured none.
    """

    _rule = ADAMW
    _state_keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # AdamW's names
    _required_keys = _state_keys[:2]
    _stock_name = "AdamW"
    _stock_options = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        rescale_grad: float = 1.0,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        stochastic_rounding: bool = False,
        seed: int = 0,
        offload: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": _pair(betas),  # a config library's own list would not load with weights_only
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "rescale_grad": rescale_grad,
            "max_grad_norm": max_grad_norm,
            "master_weights": master_weights,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
            "offload": offload,
        }
        super().__init__(params, defaults, differentiable)

    def _settings(self, group: Group) -> tuple[float, float, float]:
        beta1, beta2 = (finite("betas", beta) for beta in _pair(group["betas"]))
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"betas must be at least 0 and below 1, got ({beta1}, {beta2})")
        if (eps := finite("eps", group["eps"])) < 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        return beta1, beta2, eps

    def _keys_in_use(self, group: Group) -> tuple[str, ...]:
        return self._state_keys if group["amsgrad"] else self._required_keys


def _pair(betas: object) -> tuple[object, ...]:
    if not isinstance(betas, Iterable) or len(pair := tuple(betas)) != 2:
        raise ValueError(f"betas must be two numbers, got {betas!r}")
    return pair
