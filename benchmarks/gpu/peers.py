"""Liger's and apex's norms as further contenders, where they are installed."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from benchmarks.case import OURS, Contest

_PACKAGES = {"liger": "liger_kernel", "apex": "apex"}
_Norms = dict[str, Callable[..., Tensor]]


def _liger() -> _Norms:
    from liger_kernel.transformers import functional

    return {
        "layer_norm": lambda x, w, b: functional.liger_layer_norm(x, w, b, 1e-5),
        # By default it overwrites the incoming gradient, which the contenders share.
        "rms_norm": lambda x, w: functional.liger_rms_norm(x, w, 1e-6, in_place=False),
    }


def _apex() -> _Norms:
    norms = importlib.import_module("apex.normalization.fused_layer_norm")
    return {
        "layer_norm": lambda x, w, b: norms.fused_layer_norm_affine(x, w, b, w.shape, 1e-5),
        "rms_norm": lambda x, w: norms.fused_rms_norm_affine(x, w, w.shape, 1e-6),
    }


def _is_installed(peer: str) -> bool:
    return importlib.util.find_spec(_PACKAGES[peer]) is not None


def with_peers(op: str, contest: Contest, notes: list[str]) -> Contest:
    """Adds the peers of `op`, on the same operands. One that cannot run is noted and left out."""
    ours, runs = contest.runs[OURS], dict(contest.runs)
    if op not in ("layer_norm", "rms_norm") or not isinstance(ours, partial):
        return contest
    for peer, norms in (("liger", _liger), ("apex", _apex)):
        if _is_installed(peer):
            try:
                run = partial(ours.func, norms()[op], *ours.args[1:])
                run()
                runs[peer] = run
            except Exception as error:  # such as a width past its ceiling, or a missing extension
                notes.append(f"{peer} did not run: {error!r}")
    return replace(contest, runs=runs)
