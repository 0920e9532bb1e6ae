"""Every private name of torch that fusezoo uses, each with what to do in a torch that lacks it.

A missing name costs speed and nothing else: where it answered a question, the answer is the one
that takes the general path.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, reduce
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, compiler, nn
from torch.autograd import forward_ad, profiler

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any = None) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, otherwise), path.split("."), torch)


_transforms_active = _find("_C._are_functorch_transforms_active", lambda: True)
_tracing_state = _find("_C._get_tracing_state", _find("jit.is_tracing"))
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_set_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled")
_forward_mode_is_on = _find("_C._is_fwd_grad_enabled", lambda: True)
_HAS_DUAL_LEVEL = hasattr(forward_ad, "_current_level")
_modules = nn.modules.module
_optimizers = sys.modules["torch.optim.optimizer"]  # torch.optim deletes the attribute
# Old releases answer is_exporting() with True under torch.compile too. New ones have no such flag.
_READS_EXPORT_FLAG = torch.__version__ < "2.14" and hasattr(compiler, "_is_exporting_flag")

dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
is_view: Callable[[Tensor], bool] = _find("Tensor._is_view", lambda _: False)
# As `is_grads_batched=True` and vectorised Jacobians make their gradients.
is_batched: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_legacy_batchedtensor", lambda _: False
)
view_base_getter: Any = getattr(_find("Tensor._base"), "__get__", None)
onednn_linear: Callable[..., Tensor] | None = _find("ops.mkldnn._linear_pointwise")
safe_softmax: Callable[[Tensor, int], Tensor] = _find("ops.aten._safe_softmax") or (
    lambda x, dim: x.masked_fill(idle := x.isneginf().all(dim, True), 0).softmax(dim) * ~idle
)
past_function_modes: Callable[[], Any] = _find("_C.DisableTorchFunction", nullcontext)
when_cuda_starts: Callable[[Any], Any] = _find("cuda._lazy_call", lambda call: call())


def is_exporting() -> bool:
    """Whether a graph is being recorded that has to run without fusezoo."""
    exporting = compiler._is_exporting_flag if _READS_EXPORT_FLAG else compiler.is_exporting()
    return exporting or bool(_tracing_state())


def is_intercepted() -> Any:
    """Whether forward AD, a torch.func transform or an exporter may be at work."""
    return (
        _transforms_active()
        or not _HAS_DUAL_LEVEL
        or forward_ad._current_level >= 0
        or (compiler._is_exporting_flag if _READS_EXPORT_FLAG else compiler.is_exporting())
        or _tracing_state()
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its checks for torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def bare_call(op: Callable[..., Any]) -> Callable[..., Any]:
    """A torch.ops overload, less its Python wrapper."""
    return getattr(op, "_op", op)


def forward_mode_on() -> AbstractContextManager[Any]:
    if _set_forward_mode:
        return _set_forward_mode(True)  # type: ignore[no-any-return]
    # Leaving inference mode turns both modes of autograd on.
    stack, grad_enabled = ExitStack(), torch.is_grad_enabled()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.set_grad_enabled(grad_enabled))
    return stack


def disable_dynamo(function: _Function) -> _Function:
    """torch.compiler.disable, without importing the compiler until the function is called."""
    return cast(_Function, _find("_disable_dynamo", compiler.disable)(function))


def opaque_to_dynamo(function: Callable[..., Any]) -> Any:
    """While compiling: `function` as a node that Dynamo does not look into, or as a graph break."""
    return getattr(torch._dynamo, "nonstrict_trace", compiler.disable)(function)


def is_compiler_at_work() -> bool:
    """Outside traced code, torch 2.11's `is_compiling` is false while Dynamo makes its guards."""
    return compiler.is_compiling() or bool(_find("_guards.CompileContext.try_get", bool)())


def _traced_nodes() -> Any:
    try:
        return _find("_dynamo.symbolic_convert.tls").current_tx.output.graph.nodes
    except AttributeError:
        return None


def graph_length() -> int:
    """While Dynamo traces: how many nodes it has made so far."""
    return len(_traced_nodes() or ())


def graph_in_progress(length: int) -> str:
    """While Dynamo traces: a constant that tells this graph from others, or "" if unknown.

    It changes at a write to a floating tensor among the first `length` nodes, because Dynamo
    hides some writes from a tensor subclass, as `torch.relu_(x)` and `x[i] = 0`.
    """
    if (nodes := _traced_nodes()) is None:
        return ""
    writes = sum(
        version(tensor) or 0
        for node in islice(nodes, length)
        if isinstance(tensor := node.meta.get("example_value"), Tensor)
        and tensor.is_floating_point()
        and tensor.dim() > 0
    )
    return f"{_find('_guards.CompileContext.current_compile_id', str)()}, {writes}"


graph_length._dynamo_marked_constant = True  # type: ignore[attr-defined]
graph_in_progress._dynamo_marked_constant = True  # type: ignore[attr-defined]


def autocast_devices(op: str) -> dict[str, bool]:
    """For the device types that torch can be asked about, whether autocast has a rule for `op`."""
    devices = ("cpu", "cuda", "mps", "xpu") if _has_kernel else ()
    return {name: _has_kernel(f"aten::{op}", f"Autocast{name.upper()}") for name in devices}


def ragged_dim(jagged: Tensor) -> int:
    dim = getattr(jagged, "_ragged_idx", None)
    return dim or [isinstance(size, int) for size in jagged.shape].index(False)


def version(tensor: Tensor) -> int | None:
    """A count of the tensor's changes in place."""
    return getattr(tensor, "_version", None)


def accumulation_hooks(parameter: Tensor) -> dict[int, Any] | None:
    return getattr(parameter, "_post_accumulate_grad_hooks", None)


def after_backward(call: Callable[[], None]) -> None:
    """From a hook: runs `call` when this backward pass ends, or in a torch that cannot, never."""
    queue = _find("autograd.Variable._execution_engine.queue_callback", lambda _: None)
    queue(lambda: queue(call))  # Behind DDP's own callback, which waits for the other ranks.


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_inside_custom_function() -> bool:
    """In the forward of an `autograd.Function`, which switches forward AD off too."""
    return not (_forward_mode_is_on() or torch.is_inference_mode_enabled())


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` may run a hook: its own or a global one, forward or backward."""
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _modules._global_forward_hooks
            or _modules._global_forward_pre_hooks
            or _modules._global_backward_hooks
            or _modules._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def optimizer_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook or the profiler may be listening."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _optimizers._global_optimizer_pre_hooks
            or _optimizers._global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


_saved_tensors_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)


def checkpoint_frame() -> tuple[Any, bool]:
    """The non-reentrant checkpoint at work, or None, and whether this is its recomputation."""
    hooks = _saved_tensors_hooks(True)
    pack = hooks and getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or not pack.__closure__:
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def wrap_recomputation(frame: Any, wrapper: Callable[..., Any]) -> None:
    """Has a frame of `checkpoint_frame` call `wrapper(recompute, *args)` in the backward pass."""
    frame.recompute_fn = partial(wrapper, frame.recompute_fn)


def side_effects_allowed() -> Any:
    """While compiling: what calls a function without Dynamo's check for side effects, or None."""
    utils = torch._dynamo.utils
    return getattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
