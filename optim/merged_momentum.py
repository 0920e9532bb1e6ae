"""`torch.optim.SGD` on the merged momentum kernels."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusezoo.ops._multi_tensor.checks import finite
from fusezoo.ops.merged_momentum import MOMENTUM
from fusezoo.optim._base import MergedOptimizer
from fusezoo.optim._groups import Group, rate

_Settings = tuple[float, float, bool]


class MergedMomentum(MergedOptimizer):
    """SGD with momentum that updates all the tensors of a group in one kernel call.

    The arguments up to `maximize` are those of `torch.optim.SGD`, but for momentum's default.
    Each can also be set for one group.

    Args:
        rescale_grad: Multiplies every gradient, before clipping and weight decay.
        max_grad_norm: Clips by the global 2-norm inside the step, like
            `torch.nn.utils.clip_grad_norm_` but leaving `.grad` as it is.
        master_weights: Keeps a float32 copy of each 16-bit parameter, so small steps add up.
        offload: Keeps velocities and masters in host memory, and updates them on the CPU.
        foreach, fused: SGD's choice of an implementation, taken and ignored.
        differentiable: Must be False.

    Attributes:
        grad_norm: The norm that the last step measured, before clipping, as a scalar tensor on the
            gradients' device. None when it measured none.
    """

    _rule = MOMENTUM
    _state_keys = ("momentum_buffer",)  # SGD's name, so that state dicts move both ways
    _stock_name = "SGD"
    _stock_options = ("lr", "momentum", "dampening", "weight_decay", "nesterov")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        rescale_grad: float = 1.0,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        offload: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "rescale_grad": rescale_grad,
            "max_grad_norm": max_grad_norm,
            "master_weights": master_weights,
            "offload": offload,
        }
        super().__init__(params, defaults, differentiable)

    def _settings(self, group: Group) -> _Settings:
        dampening = finite("dampening", group["dampening"])
        return rate(group, "momentum"), dampening, bool(group["nesterov"])

    def _check_settings(self, settings: _Settings) -> None:
        momentum, dampening, nesterov = settings
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "nesterov needs a positive momentum and no dampening, "
                f"got momentum={momentum} and dampening={dampening}"
            )

    def _keys_in_use(self, group: Group) -> tuple[str, ...]:
        return self._state_keys if group["momentum"] != 0 else ()

    def _first_settings(self, settings: _Settings) -> _Settings:
        momentum, _, nesterov = settings
        return momentum, 0.0, nesterov  # SGD does not dampen a parameter's first gradient
