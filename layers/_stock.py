"""When a fused subclass of a torch layer has to act as the torch layer does."""

import sys
from typing import Any, NoReturn, cast

from torch import Tensor, nn
from torch.fx import Proxy

from fusezoo.ops._core import native
from fusezoo.ops._core.paths import device_type, use_kernel
from fusezoo.ops._core.private import has_hooks, is_intercepted


def original(cls: type, method: str = "forward") -> Any:
    """The method, if it is the one that the library wrote. `wraps` hides a patch's name."""
    function = getattr(cls, method)
    is_original = getattr(function, "__globals__", None) is vars(sys.modules[cls.__module__])
    return function if is_original else None


def lacks_kernels(input: Any) -> bool:
    """Whether torch's own code is the one for `input`: on a device without kernels, or a proxy."""
    if not isinstance(input, Tensor):
        return True
    if device_type(input) in native.active:
        return False
    # The reference is slower than torch's op, but has the right derivatives under torch.func.
    # For a quantized input, the op's error is the one that says what to do.
    wants_op = native.forced_reference or is_intercepted() or input.is_quantized
    return not (use_kernel(input) or wants_op)


def run_as(base: type[nn.Module], layer: nn.Module, input: Any) -> Tensor:
    """`base.forward(layer, input)`.

    torch.fx keeps torch's layers whole, so that the graph follows `eval()`. It has already stepped
    into this one, which is not torch's, and has traced its hooks.
    """
    tracer: Any = input.tracer if isinstance(input, Proxy) else None
    if base in type(layer).__bases__ and getattr(tracer, "root", layer) is not layer:
        path = tracer.path_of_module(layer)
        twin = object.__new__(base)
        vars(twin).update(vars(layer))
        if tracer.is_leaf_module(twin, path):
            node: tuple[Any, ...] = ("call_module", path, (input,))
            node = ("call_method", "forward", (layer, input)) if has_hooks(layer) else node
            return cast(Tensor, tracer.create_proxy(*node, {}))
    return cast(Tensor, base.forward(layer, input))


def refuse_script(module: nn.Module) -> NoReturn:
    """As `__prepare_scriptable__`, which `torch.jit.script` calls on every module first."""
    raise TypeError(
        f"torch.jit.script cannot compile {module._get_name()}: call undo() on the swap's report "
        "first, or use torch.export"
    )
