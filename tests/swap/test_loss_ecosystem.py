"""`swap(loss=True)` under the trainers, adapters, compilers and sharding that people use."""

import copy

import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fusezoo.layers import swap
from tests.optim.ranks import on_two_ranks
from tests.swap.losses import (
    COMPUTED,
    FUSED,
    TOKENS,
    Reversed,
    agree,
    both,
    fused,
    outcome,
    tiny_twins,
)
from tests.swap.models import assert_same_results, build, kernels_run


def twins(name, **overrides):
    stock, inputs = build(name, **overrides)
    swapped = copy.deepcopy(stock)
    swap(swapped, loss=True)
    return stock, swapped, inputs


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_accumulation_checkpointing_and_evaluation(tmp_path, bf16):
    stock, swapped, _ = twins("llama")
    tokens = torch.randint(50, (8, 7))
    # Micro-batches with unequal numbers of targets, where a mean of means would be wrong.
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < index % 6, -100)}
        for index, row in enumerate(tokens)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=0.1,
        optim="sgd",
        bf16=bf16,
        use_cpu=True,
        report_to=[],
    )
    start = copy.deepcopy(stock.state_dict())
    ours, theirs = (
        transformers.Trainer(m, arguments, train_dataset=rows) for m in (swapped, stock)
    )
    with fused(4):
        loss = ours.train().training_loss
    tolerance = 3e-2 if bf16 else 1e-3
    assert loss == pytest.approx(theirs.train().training_loss, 1e-3 if bf16 else 1e-6)
    moves = [{k: v - start[k] for k, v in m.state_dict().items()} for m in (swapped, stock)]
    for name in start:
        assert (moves[0][name] - moves[1][name]).norm() <= tolerance * moves[1][name].norm(), name
    found, expected = (trainer.predict(rows).predictions for trainer in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2 if bf16 else 1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_trainer_still_knows_the_model_by_name(tmp_path, name):
    """For its own label smoothing, it shifts the labels of the causal LMs that it lists."""
    stock, swapped, inputs = twins(name)
    arguments = transformers.TrainingArguments(
        tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[]
    )
    found, expected = (
        transformers.Trainer(model, arguments).compute_loss(model.eval(), dict(inputs))
        for model in (swapped, stock)
    )
    torch.testing.assert_close(found, expected)
    assert repr(swapped).startswith(f"Fused{type(stock).__name__}(")


@pytest.mark.parametrize("swaps_first", [False, True])
@pytest.mark.parametrize("head", ["frozen", "saved", "adapted"])
@pytest.mark.filterwarnings("ignore")
def test_lora(head, swaps_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["q_proj", "up_proj", *["lm_head"] * (head == "adapted")],
            modules_to_save=["lm_head"] if head == "saved" else None,
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    (stock, inputs), (swapped, _) = build("llama"), build("llama")
    if swaps_first:
        swap(swapped, loss=True)
    stock, swapped = adapted(stock).double(), adapted(swapped)
    if not swaps_first:
        assert "lm_head + cross-entropy" in str(swap(swapped, loss=True, example_inputs=inputs))
    with kernels_run() as kernels:
        agree(stock, swapped, lambda model: model(**inputs).loss, 1e-4)
    assert ("cross_entropy_both" in kernels) == (head != "adapted")


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
def test_generate_and_save_pretrained(name, tmp_path):
    stock, swapped, inputs = twins(name)
    found, expected = (m.generate(inputs["input_ids"], max_new_tokens=4) for m in (swapped, stock))
    assert torch.equal(found, expected)
    swapped.save_pretrained(tmp_path)
    assert type(stock).from_pretrained(tmp_path)(**inputs).loss == stock(**inputs).loss


@pytest.mark.parametrize(
    ("name", "compiler"), [("gpt2", "aot_eager"), ("bert", "aot_eager"), ("llama", "inductor")]
)
def test_one_compiled_graph_that_never_computes_the_logits(name, compiler):
    stock, swapped, inputs = twins(name, num_hidden_layers=1)
    swapped.loss_type = "ForCausalLM"  # without which stock GPT-2 logs, and so breaks the graph
    exact = stock.double()(**inputs)
    torch.compiler.reset()
    compiled = torch.compile(swapped, fullgraph=True, backend=compiler)
    compiled(**inputs).loss.backward()
    with kernels_run() as kernels, torch.profiler.profile(record_shapes=True) as profile:
        output = compiled(**inputs)
        found = outcome(swapped, output.loss)
    assert_same_results(found, outcome(stock, exact.loss))
    assert kernels["cross_entropy_both"] == 1
    products = [e for e in profile.events() if e.name in ("aten::mm", "aten::addmm")]
    shapes = [shape for event in products for shape in event.input_shapes]
    assert len([shape for shape in shapes if 50 in shape]) == 0 < len(shapes)
    with torch.compiler.set_stance("fail_on_recompile"):
        late, next_graphs = (compiled(**inputs).logits for _ in range(2))
    sines = torch.compile(lambda x: x.sin(), fullgraph=True, backend="aot_eager")(next_graphs)
    torch.testing.assert_close(sines, exact.logits.float().sin())
    torch.testing.assert_close(output.logits, exact.logits.float())
    swapped.get_output_embeddings().weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="weight has changed"):
        late.argmax()


# Dynamo does not show these to a tensor subclass, or not in every release.
HIDDEN_USES = ["written", "scaled in place", "clipped in place", "row by row", "our op by row"]


@pytest.mark.parametrize("name", ["transposed", "capped", *HIDDEN_USES])
@pytest.mark.parametrize("compiled", ["model", "loss", "step"])
def test_a_hand_written_loss_on_either_side_of_the_compiler(name, compiled):
    finish = (FUSED | COMPUTED)[name]
    stock, swapped = tiny_twins()

    def maybe(part, function):
        options = {"fullgraph": part != "loss", "backend": "aot_eager"}
        return torch.compile(function, **options) if part == compiled else function

    torch.compiler.reset()
    model, loss = maybe("model", swapped), maybe("loss", finish)
    step = maybe("step", lambda: loss(model(TOKENS), TOKENS))
    expected = outcome(stock, finish(stock(TOKENS), TOKENS))
    with kernels_run() as kernels:
        assert_same_results(outcome(swapped, step()), expected, 1e-11)
    # Dynamo hides a criterion that it has made, and a compiled model gives its logits in full.
    assert ("cross_entropy_both" in kernels) == (name == "capped" and compiled != "model") or (
        (name, compiled) == ("transposed", "loss")
    )


@pytest.mark.parametrize("name", HIDDEN_USES)
def test_adding_zero_takes_a_compiled_models_logits_into_another_graph(name):
    stock, swapped = tiny_twins()
    torch.compiler.reset()
    swapped.compile(backend="aot_eager")
    finish = torch.compile(lambda x: COMPUTED[name](x + 0, TOKENS), backend="aot_eager")
    expected = outcome(stock, COMPUTED[name](stock(TOKENS), TOKENS))
    assert_same_results(outcome(swapped, finish(swapped(TOKENS))), expected, 1e-11)


def test_a_graph_break_before_the_loss_computes_the_logits_once():
    def finish(logits, targets):
        torch._dynamo.graph_break()
        return FUSED["view"](logits, targets)

    stock, swapped = tiny_twins(finish)
    torch.compiler.reset()
    swapped.compile(backend="aot_eager")
    with kernels_run() as kernels:
        agree(stock, swapped, lambda model: model(TOKENS, TOKENS))
    assert kernels == {"cross_entropy": 1}


def test_a_custom_function_on_a_compiled_models_logits_is_refused():
    torch.compiler.reset()
    logits = torch.compile(tiny_twins(both)[1], backend="aot_eager")(TOKENS, TOKENS)[1]
    with pytest.raises(RuntimeError, match=r"Pass it `logits \+ 0`"):
        Reversed.apply(logits, torch.neg)


def test_a_compiled_layer_inside_is_compiled_once():
    stock, swapped = tiny_twins(both)
    torch.compiler.reset()
    swapped.mix = torch.compile(
        torch.nn.Sequential(swapped.mix), fullgraph=True, backend="aot_eager"
    )
    swapped(TOKENS, TOKENS)
    with torch.compiler.set_stance("fail_on_recompile"), fused():
        torch.testing.assert_close(swapped(TOKENS, TOKENS)[0], stock(TOKENS, TOKENS)[0])


def _wrapped(style, model):
    if style.startswith("ddp"):
        return DistributedDataParallel(model, find_unused_parameters=style == "ddp, unused")
    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, *[model.lm_head] * (style == "fsdp, head")):
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=style == "fsdp, freed")


def _on_each_rank():
    for style in ("ddp", "ddp, unused", "fsdp", "fsdp, freed", "fsdp, head"):
        stock, swapped, inputs = twins("llama")
        tokens = inputs["input_ids"][distributed.get_rank()][None]
        seen = []
        for model in (_wrapped(style, stock), _wrapped(style, swapped)):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            with kernels_run() as kernels:
                for step in range(3):
                    output = model(tokens, labels=tokens)
                    (output.loss + (output.logits.sin().mean() if step == 1 else 0)).backward()
                    logits = output.logits.detach() if step else None
                    optimizer.step()
                    optimizer.zero_grad()
            weights = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
            seen.append((output.loss, logits, weights))
        assert kernels.get("cross_entropy_both") == (None if style == "fsdp, head" else 3), style
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)
        if style != "fsdp, head":
            with fused():
                model(tokens, labels=tokens).loss.backward()


def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    on_two_ranks(_on_each_rank, tmp_path)
