"""Tells which swapped modules run a kernel."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fusezoo.layers._swap.blocks import Transparent
from fusezoo.layers._swap.check.example import Example
from fusezoo.layers._swap.fusion import Method
from fusezoo.layers._swap.retype import Change
from fusezoo.ops._core.native import kernel_calls


class _Witness(Transparent):
    """Counts the kernels that a forward runs itself. Hooks would switch off the joined kernels."""

    def __init__(self, module: nn.Module, callers: list["_Witness"]) -> None:
        self.forward = module.forward
        self.callers = callers
        self.called = False
        self.kernels = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch(self.forward, *args, **kwargs)

    def watch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        self.callers.append(self)
        start = kernel_calls().total()
        try:
            return method(*args, **kwargs)
        finally:
            count = kernel_calls().total() - start
            self.kernels += count
            self.callers.pop()
            if self.callers:
                self.callers[-1].kernels -= count


def watch_kernels(example: Example, changes: list[Change]) -> dict[str, bool]:
    callers: list[_Witness] = []
    witnesses = {change.module: _Witness(change.module, callers) for change in changes}
    with example.isolated(), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        for module, witness in witnesses.items():
            vars(module)["forward"] = witness
            stack.callback(vars(module).pop, "forward")
        example.step()
    ran = {module: witness.kernels > 0 for module, witness in witnesses.items()}
    for block in (change for change in changes if ran[change.module]):
        inside = dict(block.module.named_modules(remove_duplicate=False))
        for module in (inside[path] for path in block.match.absorbed if path in inside):
            if module in witnesses and not witnesses[module].called:
                ran[module] = True
    return {change.name: ran[change.module] for change in changes}
