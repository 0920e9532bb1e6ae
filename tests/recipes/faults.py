"""A GPT recipe to which something happens in the middle of a chosen step."""

import contextlib
import os
import signal
from unittest import mock

import torch

from fusezoo.recipes.gpt.recipe import LanguageModel

FAULTY = "recipe=tests.recipes.faults.Faulty"
# In the environment, not the config, so that other processes see it and a resumed run does not.
_VARIABLE = "FUSEZOO_TEST_FAULT"


@contextlib.contextmanager
def fault(kind, step, rank=0):
    """`kind` is a signal's name, "nan_loss", "nan_gradient" or "abort" (a second Ctrl-C)."""
    with mock.patch.dict(os.environ, {_VARIABLE: f"{kind} {step} {rank}"}):
        yield


class Faulty(LanguageModel):
    def training_step(self, batch, batch_idx):
        kind, *where = os.environ.get(_VARIABLE, "none").split()
        if where != [str(self.global_step + 1), str(self.global_rank)]:
            return super().training_step(batch, batch_idx)
        if kind == "nan_loss":
            self.record(train_loss=torch.tensor(torch.nan))
        elif kind == "nan_gradient":
            return super().training_step(batch, batch_idx) * torch.nan
        elif kind == "abort":
            raise KeyboardInterrupt
        else:
            os.kill(os.getpid(), signal.Signals[kind])
        return super().training_step(batch, batch_idx)
