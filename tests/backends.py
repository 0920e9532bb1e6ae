"""The backends of this machine, and the proof of which one ran."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fusezoo.ops._core import native

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def backend_names(emulated):
    if emulated:
        return ["reference", "emulator"]
    return [*native.cpu_backends(), *(["cuda"] if torch.cuda.is_available() else [])]


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    def in_force(self):
        on_cpu = self.name in native.cpu_backends()
        return native.forced_backend(self.name) if on_cpu else nullcontext()

    @contextmanager
    def runs(self, *kernels):
        """Asserts that exactly these kernels run inside, on this backend; none on the reference."""
        before = native.kernel_calls()
        yield
        expected = set() if self.name == "reference" else {(name, self.name) for name in kernels}
        ran = set(native.kernel_calls() - before)
        assert ran == expected, f"expected {sorted(expected)}, but {sorted(ran)} ran"
