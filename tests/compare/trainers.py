"""Tiny runs of the real transformers Trainer and of a plain loop, in one process or several."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

from fusezoo.compare import Recorder, TrainerRecorder
from fusezoo.layers import swap

STEPS, BATCH = 6, 4
TOKENS = torch.randint(32, (STEPS * BATCH, 8), generator=torch.Generator().manual_seed(0))
PARAMETER = "transformer.h.0.ln_2.weight"


def gpt2(dropout=0.0, doubled=False, seed=0):
    torch.manual_seed(seed)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    if doubled:
        model.get_parameter(PARAMETER).register_hook(lambda gradient: 2 * gradient)
    return model


def make_trainer(folder, model=None, record=False, callbacks=(), **options):
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(
        gpt2() if model is None else model,
        TrainingArguments(str(folder), **defaults | options),
        train_dataset=rows,
        eval_dataset=rows[:2],
        callbacks=[*callbacks, *[TrainerRecorder()] * record],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def fit(folder, model=None, resume=None, **options):
    make_trainer(folder, model, **options).train(resume)
    return folder


def fused_gpt2(**options):
    swap(model := gpt2(**options), loss=True)
    return model


def loop(folder, model=None, steps=range(STEPS), parts=1, scaler=None, autocast=None, **options):
    """SGD without momentum, so that the weights are all that a resumed run needs."""
    model = gpt2() if model is None else model
    is_split = isinstance(model, nn.parallel.DistributedDataParallel)
    recorder, optimizer = (
        Recorder(model, folder, **options),
        torch.optim.SGD(model.parameters(), 0.01),
    )
    for step in steps:
        batch = TOKENS[step * BATCH :][:BATCH]
        batch = batch.chunk(2)[torch.distributed.get_rank()] if is_split else batch
        micro_batches, total = [{"input_ids": x, "labels": x} for x in batch.chunk(parts)], 0
        for inputs in micro_batches:
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = model(**inputs).loss / parts
            (scaler.scale(loss) if scaler else loss).backward()
            total += loss.detach()
        scale = scaler and scaler.get_scale()
        recorder.step(total, micro_batches if parts > 1 else inputs, loss_scale=scale)
        if scaler:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        optimizer.zero_grad()
    recorder.log(val_loss=model(TOKENS, labels=TOKENS).loss)
    recorder.close()
    return folder


def on_one_of_two_ranks(folder):
    halves = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    for name, doubled in [("split", False), ("doubled", True)]:
        fit(
            folder / f"trainer-{name}",
            fused_gpt2(doubled=doubled),
            record=True,
            ddp_backend="gloo",
            **halves,
        )
        model = nn.parallel.DistributedDataParallel(fused_gpt2(doubled=doubled))
        for steps in (range(2), range(2, STEPS)):
            loop(folder / f"loop-{name}", model, steps, parts=2)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    on_one_of_two_ranks(Path(sys.argv[1]))
