"""llama and finetune, and sampling from the run of any language model."""

import shutil
import sys

import pytest
import torch
from lightning.pytorch import Callback

from fusezoo.compare.cli import main as compare
from fusezoo.recipes.language.next_token import generate, next_token_loss
from fusezoo.recipes.llama.recipe import build
from fusezoo.recipes.sample import main as sample
from fusezoo.recipes.train import compose
from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import SHORT, Run, assert_identical, command, failure, resume

LLAMA = ("experiment=llama", "model.depth=2", "model.width=16", "model.mlp_width=24")


@pytest.fixture(scope="module", params=["llama", "finetune"])
def experiment(request, text):
    if request.param == "llama":
        return (*LLAMA, text)
    return ("experiment=finetune", f"model.name={request.getfixturevalue('pretrained')}", text)


def train(run_dir, *settings):
    command(*SHORT, FAULTY, f"run_dir={run_dir}", *settings)
    return Run(run_dir)


@pytest.fixture(scope="module")
def fused(experiment, tmp_path_factory):
    return train(tmp_path_factory.mktemp("fused"), *experiment)


def agree(tmp_path, capsys, *runs):
    capsys.readouterr()
    status = compare([*(str(run.path) for run in runs), "--out", str(tmp_path / "report")])
    return status == 0 and "every gradient matches" in capsys.readouterr().out


def test_fused_runs_every_kernel_and_agrees_with_stock(experiment, fused, tmp_path, capsys):
    stock = train(tmp_path / "stock", *experiment, "layers=stock", "optim=adamw")
    assert agree(tmp_path, capsys, stock, fused)
    assert stock.summary["kernel_calls"] == {}
    calls, steps, blocks = fused.summary["kernel_calls"], 8, 2
    assert calls["attention_backward"] == calls["gate_backward"] == steps * blocks
    assert calls["cross_entropy_both"] == steps  # Only the loss that holds no logits has it.
    assert calls["rotary"] >= steps * blocks * 4  # Queries and keys, there and back.
    assert calls["residual_norm_backward"] >= steps * blocks
    assert calls["merged_adamw"] >= steps


def test_resumes_bit_for_bit(experiment, fused, tmp_path, capsys):
    with fault("SIGTERM", step=4):
        failure(capsys, train, tmp_path, *experiment, code=143)
    assert_identical(resume(tmp_path), fused)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_agree_with_one(experiment, fused, tmp_path, capsys, strategy):
    run = train(tmp_path / "run", *experiment, f"trainer={strategy}")
    assert run.summary["processes"] == 2
    assert agree(tmp_path, capsys, fused, run)
    assert run.losses == pytest.approx(fused.losses, abs=1e-5)
    assert run.summary["kernel_calls"].keys() == fused.summary["kernel_calls"].keys()
    if "experiment=finetune" in experiment:
        assert_exported(run)


def assert_exported(run):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    weights = {k.removeprefix("model."): v for k, v in run.checkpoint["state_dict"].items()}
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "pretrained")
    assert (tokenizer.eos_token, tokenizer.chat_template) == (
        "<|stop|>",
        "{{ messages[0].content }}",
    )
    return model, tokenizer


def test_a_finetuned_run_samples_as_transformers_does(pretrained, text, tmp_path, capsys):
    source = shutil.copytree(pretrained, tmp_path / "source")
    run = train(
        tmp_path / "run", "experiment=finetune", f"model.name={source}", text, "optim.lr=0.1"
    )
    shutil.rmtree(source)
    model, tokenizer = assert_exported(run)
    assert run.checkpoint["tokenizer"]["opening"] == "<|stop|>"
    prompt = tokenizer("Row 3 of", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=9, do_sample=False, eos_token_id=-1)
    capsys.readouterr()
    assert sample([str(run.path), "--prompt=Row 3 of", "--length=9", "--temperature=0"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"
    assert len(generate(model, prompt[0], 70, 1.0, seed=0, context=32)) == 70

    again = ("experiment=finetune", f"model.name={run.path / 'pretrained'}", text, "overwrite=true")
    assert "would replace its own model" in failure(capsys, train, run.path, *again)


class Frequencies(Callback):
    def on_train_start(self, trainer, module):
        assert module.model.lm_head.weight.dtype == torch.bfloat16
        exact = torch.tensor([1, 10_000**-0.5])
        torch.testing.assert_close(module.model.model.rotary_emb.inv_freq, exact)


def test_finetune_keeps_the_models_limit_and_its_angles_in_bfloat16(pretrained, text, tmp_path):
    settings = ("model.context=null", "trainer.precision=bf16-true", "trainer.max_steps=1")
    settings += (f"+callbacks.check._target_={__name__}.Frequencies", f"model.name={pretrained}")
    assert train(tmp_path, "experiment=finetune", text, *settings).checkpoint["context"] == 32
    assert sample([str(tmp_path), "--length=40"]) == 0


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.context=33", "model.context must be at most 32"),
        ("data.tokenizer=char", "needs its own tokenizer"),
        ("model.name=./no/such/folder", "cannot load model.name=./no/such/folder"),
        ("data.tokenizer=./no/such/folder", "cannot be loaded as a file, folder or hub name"),
    ],
)
def test_finetune_refuses_what_cannot_work(pretrained, text, tmp_path, capsys, setting, expected):
    settings = ("experiment=finetune", f"model.name={pretrained}", text, setting)
    assert expected in failure(capsys, train, tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


def test_finetune_without_transformers_names_the_cure(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "fusezoo.recipes.language.pretrained", raising=False)
    monkeypatch.delattr("fusezoo.recipes.language.pretrained", raising=False)
    assert "pip install transformers" in failure(capsys, train, tmp_path, "experiment=finetune")


@pytest.mark.parametrize("gate", ["swiglu", "geglu"])
def test_llama_has_the_gradients_of_transformers_in_float64(gate):
    transformers = pytest.importorskip("transformers")
    settings = compose(*LLAMA, f"model.gate={gate}")["model"]
    stock, fused = (build(11, fused=flag, **settings) for flag in (False, True))
    for parameter in stock.parameters():  # Norms start all alike, which would hide a mix-up.
        parameter.data += 0.2 * torch.randn_like(parameter)
    fused.load_state_dict(stock.state_dict())
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_act="silu" if gate == "swiglu" else "gelu",
        rms_norm_eps=1e-5,
    )
    theirs = transformers.LlamaForCausalLM(config).double()
    twins = [theirs.model.embed_tokens]
    for layer in theirs.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        twins += [layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj]
        twins += [attention.o_proj, layer.post_attention_layernorm]
        twins += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    weights = [module.weight for module in [*twins, theirs.model.norm, theirs.lm_head]]
    for weight, ours in zip(weights, stock.parameters(), strict=True):
        weight.data.copy_(ours)

    windows = torch.randint(11, (3, 8))
    exact = torch.autograd.grad(next_token_loss(theirs, windows), weights)
    for model in (stock, fused):
        found = torch.autograd.grad(next_token_loss(model, windows), list(model.parameters()))
        torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_sampling_follows_its_options(fused, capsys):
    def sampled(*options):
        capsys.readouterr()
        assert sample([str(fused.path), *options]) == 0
        return capsys.readouterr().out

    first = sampled("--prompt=a café", "--length=40", "--seed=1")
    assert first.startswith("a café")
    assert first == sampled("--prompt=a café", "--length=40", "--seed=1")
    assert first != sampled("--prompt=a café", "--length=40", "--seed=2")
    assert sampled("--temperature=0", "--seed=1") == sampled("--temperature=0", "--seed=2")
    assert sampled("--prompt=Row", "--length=0") == "Row\n"
