"""What deferred logits need of a module's forward under torch.compile.

Inside a graph they wrap the true logits, which the compiler drops if nothing uses them. So they
are right even where Dynamo passes `__torch_function__` by.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from fusezoo.layers._swap.blocks.decorators import copy_of, layers_of, rewrap
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Method
from fusezoo.layers._swap.loss.logits import Deferred, without_logits
from fusezoo.layers._swap.retype import has_body


def compilable(stock: type[nn.Module], forward: Method) -> Method:
    method = stock.forward
    copy, live, copied = _with_visible_criterion(method)

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return forward(module, *args, **kwargs)
        is_faithful = (
            copy is not None
            and stock.forward is method
            and not has_body(module)
            and all(live.get(name) is value for name, value in copied)
        )
        return _unburdened((copy if is_faithful else forward)(module, *args, **kwargs))

    return run


def _criterion(
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Method:
    return partial(
        functional.cross_entropy,
        weight=weight,
        size_average=size_average,
        ignore_index=ignore_index,
        reduce=reduce,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def _with_visible_criterion(method: Method) -> tuple[Any, dict[str, Any], list[tuple[str, Any]]]:
    """Dynamo hides the call of a `CrossEntropyLoss` that was made in the same graph.

    Returns a copy of `method` that makes none, the globals of the original, and those it copied.
    """
    try:
        function = layers_of(method)[-1]
    except UnsuitableError:
        return None, {}, []
    live = function.__globals__
    copied = [(name, live[name]) for name in function.__code__.co_names if name in live]
    new = {name: _criterion for name, value in copied if value is nn.CrossEntropyLoss}
    if not new:
        return None, {}, []
    # Given a `__name__`, Dynamo would look each global up in the module of that name.
    names = {name: value for name, value in live.items() if name != "__name__"} | new
    return rewrap(method, copy_of(function, names=names)), live, copied


def _unburdened(output: Any) -> Any:
    """Logits that a fused loss has gone round leave the graph without their values."""
    if isinstance(output, Deferred):
        return without_logits(output)
    if type(output) in (tuple, list):
        return type(output)([_unburdened(part) for part in output])
    if isinstance(output, dict):
        for name, part in list(output.items()):
            if isinstance(part, Deferred):
                output[name] = without_logits(part)
    return output
