"""Cross-entropy losses on the fused kernels."""

import torch
from torch import Tensor, nn

from fusezoo.layers._stock import refuse_script
from fusezoo.ops import cross_entropy, linear_cross_entropy
from fusezoo.ops._core.checks import check_size
from fusezoo.ops.cross_entropy.targets import check_options


class FusedCrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss`, with an optional soft cap. The loss of 16-bit logits is float32."""

    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        check_options(type(self).__name__, ignore_index, self.reduction, label_smoothing, softcap)
        self.softcap = softcap

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
        )


class FusedLinearCrossEntropyLoss(nn.Module):
    """An output layer and its loss, with the state dict of `nn.LinearCrossEntropyLoss`.

    `linear` is an `nn.Linear`: call it for the logits, or tie its weight to an embedding's.
    """

    weight: Tensor | None
    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_size(name, "in_features", in_features)
        check_size(name, "num_classes", num_classes)
        self.ignore_index = -100 if ignore_index is None else ignore_index
        check_options(name, self.ignore_index, reduction, label_smoothing, softcap)
        if weight is not None and weight.shape != (num_classes,):
            raise ValueError(
                f"{name}: weight must have shape {(num_classes,)}, got {tuple(weight.shape)}"
            )
        self.num_classes, self.reduction = num_classes, reduction
        self.label_smoothing, self.softcap = label_smoothing, softcap
        self.register_buffer("weight", weight)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
        )

    def extra_repr(self) -> str:
        return (
            f"reduction={self.reduction!r}, ignore_index={self.ignore_index}, "
            f"label_smoothing={self.label_smoothing}, softcap={self.softcap}"
        )
