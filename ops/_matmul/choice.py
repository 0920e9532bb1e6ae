"""Which library multiplies, from the processor's features and the shape of a product.

torch sends float32 products to MKL, which on AMD processors leaves AVX-512 unused, and is slow at
packing a large weight for a few rows. There the oneDNN that torch also carries is faster. Without
instructions for them, torch's 16-bit products are 3 to 30 times slower than float32 ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusezoo.ops._core import private

# The features with which torch multiplies each dtype at least as fast as float32, on x86 and Arm.
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "avx_ne_convert", "fp16_arith"),
}
NARROW = tuple(_INSTRUCTIONS)

# Sizes of products are in multiply-adds.
MIN_WIDENED = 2**22  # below this, the calls that widen cost more than they save
MIN_RESCUED = 2**18  # the same, in the layouts where torch's own loops are slowest
MIN_ROWS = 32  # with fewer, reading the weight is the work, and to convert or pack it only adds
MIN_FEATURES = 64
FEW_ROWS = 128
# The most terms that oneDNN is given to sum. Up to torch 2.15 it sums in blocks of its own; since
# then in one chain, whose error grows with the depth.
ONEDNN_DEPTH = 2048 if torch.__version__ >= "2.16" else None


@dataclass(frozen=True)
class Processor:
    narrow: tuple[torch.dtype, ...]  # the 16-bit dtypes that it has instructions for
    # The size from which oneDNN wins in float32, even in the first call, which generates code.
    onednn_from: int | None = None
    # Whether it has wider vectors than MKL. If not, it wins only with few rows, which lie in rows.
    onednn_is_wider: bool = False
    # Whether torch reaches the 16-bit instructions only through oneDNN.
    needs_onednn: bool = True
    # Whether oneDNN makes up for missing bfloat16 instructions, at a third of float32's speed.
    emulates_bfloat16: bool = False


def processor(features: Mapping[str, Any]) -> Processor:
    """Takes `torch.cpu.get_capabilities()`. An unknown processor keeps torch's own choices."""
    if features.get("architecture") not in ("x86_64", "arm64"):
        return Processor(NARROW, needs_onednn=False)
    narrow = tuple(dtype for dtype in NARROW if any(map(features.get, _INSTRUCTIONS[dtype])))
    if features["architecture"] == "arm64":
        return Processor(narrow, needs_onednn=False)
    if not torch.backends.mkldnn.is_available():
        return Processor(())
    is_wide = bool(features.get("avx512_bw"))
    is_amd = features.get("sse4a")  # which Intel has never had
    if (
        is_amd
        and features.get("avx2")
        and torch.backends.mkl.is_available()
        and private.onednn_linear
    ):
        return Processor(narrow, 2**25 if is_wide else 2**27, is_wide, emulates_bfloat16=is_wide)
    return Processor(narrow, emulates_bfloat16=is_wide)


HERE = processor(getattr(torch.cpu, "get_capabilities", dict)())


def widens(dtype: torch.dtype) -> bool:
    """Whether this CPU's large products of `dtype` are computed in float32."""
    return dtype in NARROW and (
        dtype not in HERE.narrow or (HERE.needs_onednn and not torch.backends.mkldnn.enabled)
    )


def should_widen(
    dtype: torch.dtype, rows: int, depth: int, columns: int, takes_dots: bool = True
) -> bool:
    """For `(rows, depth) @ (depth, columns)`. `takes_dots`: both operands are dense in depth.

    That layout, which decoding has, is the only one that torch's own 16-bit loops are good at.
    """
    if not widens(dtype):
        return False
    if takes_dots or _is_emulated(dtype):
        thinnest = min(rows, columns) if takes_dots else min(rows, depth, columns)
        return thinnest >= MIN_ROWS and rows * depth * columns >= MIN_WIDENED
    return rows * depth * columns >= MIN_RESCUED


def _is_emulated(dtype: torch.dtype) -> bool:
    return (
        dtype == torch.bfloat16 and HERE.emulates_bfloat16 and bool(torch.backends.mkldnn.enabled)
    )


def should_use_onednn(rows: int, depth: int, columns: int, is_transposed: bool = False) -> bool:
    """For `(rows, depth) @ (depth, columns)` in float32. `is_transposed`: the left operand is."""
    return (
        _onednn_pays(rows, depth * columns)
        and min(depth, columns) >= MIN_FEATURES
        and (HERE.onednn_is_wider or not is_transposed)
    )


def _onednn_pays(rows: int, weights: int) -> bool:
    return (
        HERE.onednn_from is not None
        and rows >= MIN_ROWS
        and rows * weights >= HERE.onednn_from
        and (HERE.onednn_is_wider or rows < FEW_ROWS)
        and bool(torch.backends.mkldnn.enabled)
    )


def may_pay(dtype: torch.dtype, rows: int, weights: int, is_transposed: bool) -> bool:
    """Whether a layer of at most so many weights, perhaps `(in, out)`, might beat torch's."""
    if rows < MIN_ROWS and not (is_transposed or torch.is_grad_enabled()):
        return False  # decoding, which is asked first as it has the least time to spare
    if dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    if dtype == torch.float32:
        return _onednn_pays(rows, weights)
    if rows >= MIN_ROWS and rows * weights >= MIN_WIDENED:
        return widens(dtype)
    return (
        (is_transposed or torch.is_grad_enabled())
        and rows * weights >= MIN_RESCUED
        and widens(dtype)
        and not _is_emulated(dtype)
    )


def operand_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `multiply_into` multiplies `dtype`: hold reused tiles in it."""
    if dtype not in NARROW:
        return dtype
    if device.type == "cpu":
        # The result is rounded to the operands' dtype, and float16 has too little range for that.
        stays = dtype == torch.bfloat16 and not widens(dtype)
    else:
        stays = (
            device.type == "cuda"
            and torch.version.hip is None
            and (dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8)
        )
    return dtype if stays else torch.float32


def describe(dtype: torch.dtype) -> str:
    """What computes this CPU's large products of `dtype`."""
    if widens(dtype):
        return f"{_library(torch.float32)}, widened to float32"
    library = _library(dtype)
    if dtype == torch.float32 and library != "oneDNN" and _onednn_pays(MIN_ROWS, 2**24):
        return f"{library} (oneDNN below {FEW_ROWS} rows)"
    return library


def _library(dtype: torch.dtype) -> str:
    if HERE.needs_onednn if dtype in NARROW else dtype == torch.float32 and prefers_onednn():
        return "oneDNN"
    return "MKL" if torch.backends.mkl.is_available() else "torch's own library"


def prefers_onednn() -> bool:
    """For the large float32 products of a training step."""
    return should_use_onednn(2**12, 2**12, 2**12)
