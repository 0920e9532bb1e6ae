import pytest
import torch

from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import Run, failure, resume, train


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("trainer.max_step=3", "did you mean trainer.max_steps?"),
        ("lr=0.1", "did you mean optim.lr?"),
        ("optim=adamw optim.beta=0.9", "did you mean optim.betas?"),
        ("optimizer=sgd", "no setting optimizer"),
        ("+sed=1", "did you mean seed?"),
        ("+model.widht=8", "did you mean model.width?"),
        ("+optim.nestrov=true", "did you mean optim.nesterov?"),
        ("~data.val_tokens", "data.val_tokens needs a value"),
        ("optim=adam", "optim must be one of adamw, merged_adamw, momentum, sgd, got 'adam'"),
        ("layers=fast", "layers must be one of fused, stock"),
        ("book.txt", "expected key=value"),
        ("seed=0,1", "--multirun"),
        ("seed=-1", "seed must be"),
        ("seed=${nowhere}", "nowhere"),
        ("model=3", "model"),
        ("recipe=no.such.Thing", "cannot load no.such.Thing"),
        ("recipe=torch.nn.Linear", "a subclass of Recipe"),
        ("compile=maybe", "compile:"),
        ("resume=true overwrite=true", "exclude each other"),
        ("resume=true", "holds no run"),
        ("trainer.max_steps=0", "trainer.max_steps must be at least 1"),
        ("trainer.max_steps=2.5", "trainer.max_steps:"),
        ("trainer.precision=fp8", "trainer.precision must be one of"),
        ("trainer.precision=16-mixed", "needs a GPU"),
        ("trainer.devices=2", "needs trainer=ddp"),
        ("trainer=ddp trainer.num_nodes=2", "torchrun"),
        ("trainer=ddp trainer.devices=3", "must be a multiple of 3"),
        ("trainer.accumulate_grad_batches=3", "must be a multiple of 3"),
        ("model.heads=3", "model.width must be a multiple of 6"),
        ("model.dropout=1", "model.dropout must be"),
        ("model.context=100000", "too short"),
        ("model.positions=learned model.width=1000000000000000", "out of memory"),
        ("optim=sgd optim.lr=nan", "optim.lr must be a finite number"),
        ("optim.lr=fast", "optim.lr must be a finite number"),
        ("optim.max_grad_norm=0", "optim.max_grad_norm must be positive"),
        ("optim.nesterov=no", "true or false"),
        ("optim.momentum=0", "nesterov"),
        ("optim=adamw optim.betas=[0.9,2]", "beta"),
        ("trainer.limit_val_batches=2", "write +trainer.limit_val_batches="),
        ("+trainer.limit_val_batch=2", "did you mean trainer.limit_val_batches?"),
        ("+trainer.limit_val_batches=1.5", "invalid value 1.5 for limit_val_batches"),
        ("+trainer.max_epochs=2", "no epochs, so that it can resume at any step; use trainer.max"),
        ("+trainer.gradient_clip_val=1", "use optim.max_grad_norm"),
        ("+trainer.val_check_interval=0.5", "the same whole steps"),
        ("+callbacks.stop.monitor=val_loss", "callbacks.stop._target_ must name the class"),
        ("+callbacks.stop._target_=lightning.Nope", "callbacks.stop: cannot load lightning.Nope"),
        ("callbacks=early_stopping +callbacks.early_stopping.mode=up", "callbacks.early_stopping"),
        ("callbacks=best_checkpoint +callbacks.best_checkpoint.save_last=true", "last.ckpt itself"),
        ("+loggers.log._target_=torch.nn.ReLU", "something that builds a Logger"),
        ("data.tokenizer=bpe data.vocab_size=100", "data.vocab_size must be from 257"),
        ("data.path=missing.txt", "cannot read missing.txt"),
    ],
)
def test_bad_setting_gives_one_line_and_no_folder(tmp_path, capsys, overrides, expected):
    assert expected in failure(capsys, train, tmp_path / "run", *overrides.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu(tmp_path, capsys):
    assert "no such GPU" in failure(capsys, train, tmp_path, "trainer.accelerator=cuda")


def test_nan_loss_names_its_step(tmp_path, capsys):
    with fault("nan_loss", step=5):
        assert "train_loss is nan at step 5" in failure(capsys, train, tmp_path, FAULTY, code=1)
    run = Run(tmp_path)
    assert (run.summary["status"], run.summary["train_loss"]) == ("diverged", None)
    assert run.column("step") == [1, 2, 3, 4, 5]


def test_nan_weights_never_replace_a_good_checkpoint(tmp_path, capsys):
    with fault("nan_gradient", step=6):
        assert "at step 6" in failure(capsys, train, tmp_path, FAULTY, code=1)
    assert Run(tmp_path).checkpoint["global_step"] == 3
    summary = resume(tmp_path, "optim.lr=0.1").summary
    assert summary["status"] == "completed"
    assert "reason" not in summary
