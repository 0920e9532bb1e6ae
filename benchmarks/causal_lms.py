"""Runs `swap(loss=True)` and its check on every causal LM of transformers, at a tiny size.

A model is fused in full if its loss is fused and the report lists nothing as skipped, and in part
if any kernel ran. It is wrong if the check fails, or if decoding gives other logits than stock.
"""

import argparse
import json
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_configs import VOCABULARY, tiny_configs
from fusezoo.layers import swap
from fusezoo.ops._core.native import kernel_calls

_MOST_PARAMETERS = 20_000_000


def _build(cls: Any, inputs: dict[str, Tensor]) -> Any:
    """A model that trains on `inputs` as it is."""
    failure: Exception = ValueError("its config refuses the small sizes")
    for config in tiny_configs(cls.config_class):
        try:
            with torch.device("meta"):
                if (count := cls(config).num_parameters()) > _MOST_PARAMETERS:
                    raise ValueError(f"it still has {count:,} parameters")
            model = cls(config).float().eval()
            for parameter in model.parameters():
                if parameter.dim() == 1:  # biases of 0 and gains of 1 would hide a missing term
                    size = parameter.detach().abs().mean() or 1
                    parameter.detach().add_(0.1 * size * torch.randn_like(parameter))
            loss = model(**inputs).loss
            loss.backward()
            if not loss.isfinite():
                raise ValueError("its loss is not finite")
            return model
        except Exception as error:
            failure = error
    raise failure


def _decoded(model: Any, tokens: Tensor) -> Tensor:
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    return torch.stack(model.generate(tokens, do_sample=False, **options).logits)


def examine(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (2, 8))
    inputs = {"input_ids": tokens, "labels": tokens}
    try:
        model = _build(getattr(transformers, name), inputs)
    except Exception as error:
        return {"outcome": "does not build", "why": _brief(error)}
    try:
        expected = _decoded(model, tokens)
    except Exception:
        expected = None
    try:
        report = swap(model, example_inputs=inputs, loss=True)
        if expected is not None:
            found = _decoded(model, tokens)
            limit = 1e-4 * expected.abs().max().item()
            torch.testing.assert_close(found, expected, rtol=0, atol=limit)
        before = kernel_calls()
        model(**inputs).loss.backward()
    except Exception as error:
        return {"outcome": "wrong", "why": _brief(error)}
    kernels = {kernel for kernel, _ in kernel_calls() - before}
    # On logits that were computed, the loss has a backward kernel of its own.
    has_loss = any(k.startswith("cross_entropy") for k in kernels)
    has_loss = has_loss and "cross_entropy_backward" not in kernels
    is_full = has_loss and not report.skipped
    left = {f"{type(model.get_submodule(n)).__name__}: {why}" for n, why in report.skipped.items()}
    return {
        "outcome": "in full" if is_full else "in part" if kernels else "not at all",
        "loss": has_loss,
        "decoded": expected is not None,
        "kernels": sorted(kernels),
        "skipped": sorted(left),
    }


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causal_lms", description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a pattern for the classes' names")
    parser.add_argument("--out", type=Path, default=Path("reports/causal_lms.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for name in sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())):
        if re.search(options.names, name):
            result = results[name] = examine(name)
            print(f"{name:45} {result['outcome']:15} {result.get('why', '')}".rstrip(), flush=True)
    counts = Counter(result["outcome"] for result in results.values())
    print(f"\ntransformers {transformers.__version__}:", dict(counts))
    print(f"The loss is fused in {sum(r.get('loss', False) for r in results.values())}.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=1))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
