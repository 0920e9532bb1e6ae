"""Stands in for other processors, so that every x86 machine tests every matrix library."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from fusezoo.ops._matmul import choice, products

_AVX2 = {"architecture": "x86_64", "avx2": True}
_AVX512 = _AVX2 | {"avx512_bw": True}
FEATURES = {
    "haswell": _AVX2,
    "ice lake": _AVX512,
    "sapphire rapids": _AVX512 | {"avx512_bf16": True, "amx_bf16": True, "avx512_fp16": True},
    "zen 3": _AVX2 | {"sse4a": True},
    "zen 5": _AVX512 | {"sse4a": True, "avx512_bf16": True},
    "graviton 2": {"architecture": "arm64", "fp16_arith": True},
    "unknown": {},
}
# Takes every path of ours, whatever the size.
_EAGER = choice.Processor((), onednn_from=1, onednn_is_wider=True)
_LIMITS = ("MIN_WIDENED", "MIN_RESCUED", "MIN_ROWS", "MIN_FEATURES")


@contextmanager
def processor(name=None):
    """Acts as the named processor. Yields a count of the `onednn` and `widened` products."""
    calls = Counter()

    def counted(key, function):
        return lambda *args: calls.update([key]) or function(*args)

    with ExitStack() as stack:
        here = _EAGER if name is None else choice.processor(FEATURES[name])
        stack.enter_context(mock.patch.object(choice, "HERE", here))
        if name is None:
            stack.enter_context(mock.patch.multiple(choice, **dict.fromkeys(_LIMITS, 1)))
        stack.enter_context(
            mock.patch.multiple(
                products,
                _by_onednn=counted("onednn", products._by_onednn),
                _widened=counted("widened", products._widened),
            )
        )
        yield calls


def without_onednn():
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
