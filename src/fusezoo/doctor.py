"""fusezoo-doctor: which libraries loaded, which path each op takes, and whether it is right."""

import argparse
import platform
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import fusezoo

if TYPE_CHECKING:
    from torch import Tensor


def _self_tests(drops: bool) -> dict[str, Callable[["Tensor", "Tensor"], "Tensor"]]:
    """Each op as a function of a batch of matrices and a vector.

    torch's own dropout draws other masks than the reference, so it is tried without `drops`.
    """
    from fusezoo import ops, optim

    def momentum(x: "Tensor", v: "Tensor") -> "Tensor":
        param, velocity = x.detach().clone(), x.detach().cos()
        ops.merged_momentum_([param], [x.detach().sin()], [velocity], 0.1, nesterov=True)
        return (param + velocity) * x * v

    def adamw(x: "Tensor", v: "Tensor") -> "Tensor":
        param = x.detach().clone()
        optimizer = optim.MergedAdamW([param], lr=1, eps=0.01, amsgrad=True, max_grad_norm=20)
        for grad in (x.detach().sin(), x.detach().cos()):
            param.grad = grad
            optimizer.step()
        return param * x * v

    return {
        "layer_norm": lambda x, v: ops.layer_norm(x, v.shape, v, v),
        "rms_norm": lambda x, v: ops.rms_norm(x, v.shape, v, 1e-5),
        "residual_bias": lambda x, v: ops.residual_bias(x, x.sin(), v, alpha=0.5),
        "residual_norm": lambda x, v: ops.residual_norm(x, x.sin(), v, v, v, p=0.1 * drops)[0],
        "bias_gelu": ops.bias_gelu,
        "dropout": lambda x, v: ops.dropout(x * v, 0.5 * drops),
        "det": lambda x, v: ops.det(x + v.diag()),
        "slogdet": lambda x, v: ops.slogdet(x + v.diag())[1],
        "swiglu": lambda x, v: ops.swiglu(x, x.sin() * v),
        "geglu": lambda x, v: ops.geglu(x, x.sin() * v),
        "rotary": lambda x, v: ops.rotary(x * v, v.detach()[:4].cos(), v.detach()[:4].sin()),
        "attention": lambda x, v: ops.attention(x, x.sin(), x * v, is_causal=True),
        "cross_entropy": lambda x, v: ops.cross_entropy(x * v, x.argmin(1), reduction="none"),
        "linear_cross_entropy": lambda x, v: ops.linear_cross_entropy(
            x, x[0], x.argmin(2), linear_bias=v, reduction="none"
        ),
        "merged_momentum_": momentum,
        "MergedAdamW": adamw,
    }


def _plain_path() -> str:
    from fusezoo.ops._core import native

    return "reference" if native.forced_reference else "torch"


def _examine(function: Callable[["Tensor", "Tensor"], "Tensor"], device: str) -> tuple[str, float]:
    """The path that ran, and the relative error of values and gradients against float64."""
    import torch

    from fusezoo.ops._core import native

    def run(where: str, dtype: torch.dtype) -> list[torch.Tensor]:
        torch.manual_seed(0)
        x, v, weights = torch.randn(40, 9, 9), torch.rand(9) + 9, torch.rand(40 * 9 * 9)
        inputs = [tensor.to(where, dtype).requires_grad_() for tensor in (x, v)]
        output = function(*inputs)
        grad = weights[: output.numel()].view(output.shape).to(output)
        return [tensor.cpu() for tensor in (output, *torch.autograd.grad(output, inputs, grad))]

    before = native.kernel_calls()
    found = run(device, torch.float32)
    path = "+".join(sorted({ran for _, ran in native.kernel_calls() - before})) or _plain_path()
    with native.forced_backend("reference"):
        expected = run("cpu" if device == "mps" else device, torch.float64)  # MPS has no float64
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)]
    return path, torch.stack(errors).max().item()


def _report() -> bool:
    import torch

    from fusezoo.ops import _matmul
    from fusezoo.ops._core import native

    print(f"fusezoo {fusezoo.__version__}, torch {torch.__version__}, ", end="")
    print(f"Python {platform.python_version()}, {platform.machine()}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = ["cpu", accelerator.type] if accelerator else ["cpu"]
    if "cuda" in devices:
        torch.cuda.init()  # which finds out whether the library can launch
    for name in ("cpu", "cuda"):
        if name in native.failures:
            state = "unusable" if name in native.libraries else "not loaded"
            state += f": {native.failures[name]}. {native.CURES[name]}"
        elif name in native.libraries:
            state = f"loaded from {native.libraries[name]._name}"
        else:
            state = "not needed, as this torch has no CUDA"
        print(f"{name.upper()} library: {state}")
    print(f"CPU paths here: {', '.join(native.cpu_backends())}")
    for name in ("float32", "bfloat16", "float16") if "cpu" in native.active else ():
        print(f"Large {name} matrix products on the CPU: {_matmul.describe(getattr(torch, name))}")
    print(f"GPU: {torch.cuda.get_device_name() if 'cuda' in devices else 'none'}")
    for device in devices:
        if device not in native.active and not native.forced_reference:
            print(f"No kernels on {device}: swapped modules run their own code, and ops torch's")
    print()

    healthy = not any(device in native.failures for device in devices)
    print(f"{'op':<22}{'device':<8}{'path':<11}self-test (float32 against float64)")
    for device in devices:
        for name, function in _self_tests(
            device in native.active or native.forced_reference
        ).items():
            try:
                path, error = _examine(function, device)
                expected = native.active.get(device, _plain_path())
                if name == "attention" and device != "cpu":  # a GPU has torch's fused kernels
                    expected = _plain_path()
                passed = error < 1e-5 and path == expected
                verdict = f"{'ok' if passed else 'FAILED'}, error {error:.0e}"
            except Exception as failure:  # of any kind, under a torch that we have not met
                path, passed, verdict = "?", False, f"FAILED: {type(failure).__name__}: {failure}"
            print(f"{name:<22}{device:<8}{path:<11}{verdict}")
            healthy &= passed
    return healthy


def main() -> None:
    argparse.ArgumentParser(
        prog="fusezoo-doctor",
        description=__doc__,
        epilog="Exits 1 if a self-test fails, or a device here has no compiled kernels.",
    ).parse_args()
    # The report says the same, in its place.
    warnings.filterwarnings("ignore", "fusezoo has no")
    try:
        healthy = _report()
    except (RuntimeError, ValueError) as failure:
        sys.exit(f"fusezoo-doctor: {failure}")
    sys.exit(0 if healthy else 1)


if __name__ == "__main__":
    main()
