"""A pretrained causal LM, stock and swapped: what backward keeps, a step, and greedy decoding."""

import argparse
import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.steps.profile import kept_for_backward
from benchmarks.timing import interleaved
from fusezoo.layers import swap

PROMPT = "The river froze early that year, and the mill"


def _step(model: Any, tokens: Tensor) -> None:
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def _compare(what: str, runs: dict[str, Any], seconds: float) -> None:
    stock, swapped = (t.median for t in interleaved(runs, seconds, torch.device("cpu")).values())
    print(f"{what}: stock {stock:.3f} s, swapped {swapped:.3f} s, {stock / swapped:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="of the training step")
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=10, help="least timing of each")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-step", action="store_true", help="do not time the training step")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    stock: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    # The two share their weights, so that where those lie in memory favours neither.
    swapped = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    swap(swapped, loss=True)
    models = {"stock": stock, "swapped": swapped}

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    length = {"min_new_tokens": options.new_tokens, "max_new_tokens": options.new_tokens}
    settings = {**tokenizer(PROMPT, return_tensors="pt"), **length, "do_sample": False}
    decode = {name: partial(model.generate, **settings) for name, model in models.items()}
    if not torch.equal(decode["stock"](), decode["swapped"]()):
        raise SystemExit("the swapped model generates other tokens")
    _compare(f"{options.new_tokens} greedy tokens, the same from both", decode, options.seconds)

    tokens = torch.randint(stock.config.vocab_size, (1, options.tokens))
    before, after = (
        kept_for_backward(model, partial(model.train(), tokens, labels=tokens, use_cache=False))
        / 2**20
        for model in models.values()
    )
    print(
        f"Kept for backward: stock {before:.0f} MiB, swapped {after:.0f} MiB, {after / before:.0%}"
    )
    if not options.no_step:
        steps = {name: partial(_step, model, tokens) for name, model in models.items()}
        _compare(f"Forward and backward of {options.tokens} tokens", steps, options.seconds)


if __name__ == "__main__":
    main()
