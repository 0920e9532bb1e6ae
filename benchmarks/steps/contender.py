"""One way to train one model. Each lives in a process of its own, which calls `call`."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.steps import profile
from benchmarks.steps.models import MODELS
from fusezoo.layers import swap
from fusezoo.ops._core import native
from fusezoo.ops._matmul import choice
from fusezoo.optim import MergedAdamW

STOCK, COMPILED, OURS, OURS_ON_MKL = "stock", "compiled", "fusezoo", "fusezoo-mkl"


@dataclass(frozen=True)
class Setup:
    model: str
    contender: str
    width: int
    threads: int
    onednn: bool


class Contender:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        torch.backends.mkldnn.enabled = setup.onednn  # type: ignore[assignment]
        torch.manual_seed(0)
        if setup.contender == OURS_ON_MKL:
            choice.HERE = replace(choice.HERE, onednn_from=None)
        is_ours, build = setup.contender in (OURS, OURS_ON_MKL), MODELS[setup.model].build
        if build is None:
            from benchmarks.step import training_step  # which needs Hydra and Lightning

            names = ("fused", "momentum") if is_ours else ("stock", "sgd")
            self.step = training_step(*names, compile=setup.contender == COMPILED)
            self.answer = [self.step().item() for _ in range(3)]
        else:
            self.model, self.loss_of = build(setup.width)
            if is_ours:
                swap(self.model, loss=True)
                self.optimizer: torch.optim.Optimizer = MergedAdamW(self.model.parameters(), 1e-4)
            else:
                self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
            self.step = self._step
            if setup.contender == COMPILED:
                self.model.compile(dynamic=False)
                self.step()
                self.answer = []  # without dropout it would have to compile again
            else:
                self.answer = self._answer()
        if is_ours and not native.kernel_calls():
            raise AssertionError("no kernel ran: `fusezoo-doctor` says why")

    def _answer(self) -> list[float]:
        """The loss and the size of its gradient without dropout, whose masks differ."""
        loss = self.loss_of(self.model.eval())
        loss.backward()
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        size = torch.stack([grad.norm(dtype=torch.float64) for grad in grads]).norm()
        self.optimizer.step()  # which makes its state
        self.model.train().zero_grad()
        return [loss.item(), size.item()]

    def _step(self) -> Tensor:
        loss = self.loss_of(self.model)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def prepare(self) -> tuple[list[float], int]:
        return self.answer, profile.peak_bytes(self.step)

    def seconds(self) -> float:
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def time_shares(self) -> dict[str, float]:
        return profile.time_shares(self.step)


_contenders: dict[Setup, Contender] = {}


def call(setup: Setup, method: str) -> Any:
    if setup not in _contenders:
        _contenders[setup] = Contender(setup)
    return getattr(_contenders[setup], method)()
