"""Runs a model forward and backward on the user's example inputs, leaving no trace."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusezoo.layers._swap.loss.logits import Deferred
from fusezoo.layers._swap.state import devices_of, preserved
from fusezoo.ops._core.private import accumulation_hooks


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested mappings, sequences, dataclasses and distributions."""
    if isinstance(value, Tensor):
        if value.is_nested:
            yield from named_tensors(value.unbind(), name)
        else:
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    elif isinstance(value, torch.distributions.Distribution):
        yield from named_tensors(vars(value), name)
    elif dataclasses.is_dataclass(value):
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from named_tensors(members, name)


class Example:
    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self.model = model
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        # Outputs that the swap defers, and the axis of their classes if no loss has used them.
        self.logits: dict[str, int | None] = {}
        if isinstance(inputs, Tensor):
            self.args = (inputs,)
        elif isinstance(inputs, tuple | list):
            self.args = tuple(inputs)
        elif isinstance(inputs, Mapping):
            self.kwargs = dict(inputs)
        else:
            raise TypeError(
                "swap: example_inputs must be a tensor, a tuple of arguments or a mapping of "
                f"keyword arguments, got {type(inputs).__name__}"
            )
        if any(device.type == "meta" for device in devices_of(model)):
            raise ValueError("swap: example_inputs needs real weights, but the model is on meta")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("swap: example_inputs needs real weights; run the lazy model first")

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Sets aside the gradients, and rewinds buffers and generators afterwards."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(preserved(self.model))
            for parameter in self.model.parameters():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                # Such hooks may step an optimizer.
                if hooks := accumulation_hooks(parameter):
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            yield

    def outputs(self) -> dict[str, Tensor]:
        args, kwargs, _ = self._fresh_inputs()
        return dict(named_tensors(self.model(*args, **kwargs), "output"))

    def find_deferred_logits(self) -> None:
        """In the swapped model. A failure shows again in the check, which reports it."""
        with self.isolated(), suppress(Exception):
            self.logits = {
                name: None if output.value.call.is_fused else output.form.axis
                for name, output in self.outputs().items()
                if isinstance(output, Deferred) and not output.value.call.is_computed()
            }

    def step(self, reads_logits: bool = False) -> dict[str, Tensor]:
        """The outputs and gradients, by name. Call it inside `isolated()`.

        As in training, logits that the swap defers get their gradient from a loss alone.
        """
        for parameter in self.model.parameters():
            parameter.grad = None
        args, kwargs, inputs = self._fresh_inputs()
        outputs = dict(named_tensors(self.model(*args, **kwargs), "output"))
        logits = {name: outputs.pop(name) for name in self.logits if name in outputs}
        for name, tensor in logits.items():
            if (axis := self.logits[name]) is not None:
                outputs[f"{name}'s cross-entropy"] = _some_loss(tensor, axis)
        roots = [output for output in outputs.values() if output.requires_grad]
        if roots:
            # Not `autograd.grad`, which reentrant checkpointing refuses.
            torch.autograd.backward(roots, [_upstream(root) for root in roots])
        outputs |= logits if reads_logits else {}
        leaves = {**inputs, **dict(self.model.named_parameters())}
        return {name: output.detach() for name, output in outputs.items()} | {
            f"gradient of {name}": leaf.grad
            for name, leaf in leaves.items()
            if leaf.grad is not None
        }

    def _fresh_inputs(self) -> tuple[Any, Any, dict[str, Tensor]]:
        """Copies, as a model may write into its inputs or extend a cache among them."""
        copies: dict[int, Any] = {}
        leaves = {}
        for name, tensor in named_tensors((self.args, self.kwargs), "input"):
            if id(tensor) not in copies:
                leaves[name] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
                copies[id(tensor)] = leaves[name].clone()
        args, kwargs = copy.deepcopy((self.args, self.kwargs), copies)
        return args, kwargs, leaves


def _some_loss(logits: Tensor, axis: int) -> Tensor:
    rows = logits.movedim(axis, -1).reshape(-1, logits.shape[axis])
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(rows.shape[1], rows.shape[:1], generator=generator, device="cpu")
    return functional.cross_entropy(rows, target.to(rows.device))


def _upstream(output: Tensor) -> Tensor:
    """Fixed and uneven, for a constant upstream gradient vanishes in a layer norm or a softmax."""
    period = torch.randn(1009, generator=torch.Generator().manual_seed(0), device="cpu")
    period = period.to(output) / output.numel() ** 0.5 if output.numel() else period.to(output)
    return period.repeat(output.numel() // 1009 + 1)[: output.numel()].view(output.shape)
