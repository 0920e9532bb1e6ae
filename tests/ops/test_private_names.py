"""A torch that lacks the private names costs speed, and nothing else."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import torch

import fusezoo
from fusezoo.ops._core import private
from tests.test_backends import python

# torch itself needs these names, so only fusezoo's one file is shown a torch without them.
WITHOUT_PRIVATE_NAMES = """
import builtins, types, torch
class Public:
    def __init__(self, owner): self.owner = owner
    def __getattr__(self, name):
        if name.startswith("_") and not name.endswith("__"): raise AttributeError(name)
        found = getattr(self.owner, name)
        return Public(found) if isinstance(found, types.ModuleType) or name == "Tensor" else found
real_import = builtins.__import__
def hiding(name, scope=None, *rest, **options):
    module = real_import(name, scope, *rest, **options)
    hides = name.startswith("torch") and (scope or {}).get("__name__", "").endswith("_core.private")
    return Public(module) if hides else module
builtins.__import__ = hiding
"""

STEP = """
from fusezoo import layers, ops, optim
from fusezoo.ops._core import native, private
torch.manual_seed(0)
model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu").double()
layers.swap(model)
optimizer = optim.MergedMomentum(model.parameters(), lr=0.1)
x = torch.randn(3, 2, 8, dtype=torch.float64)
for _ in range(2):
    loss = model(x).sin().sum() + ops.slogdet(model.linear1.weight[:8]).logabsdet
    loss.backward()
    optimizer.step()
curvature = torch.func.jacfwd(torch.func.jacfwd(ops.det))(x[:2, 0, :2]).abs().sum()
narrow = ops.layer_norm(x.bfloat16(), 8).dtype is torch.bfloat16
print(native.kernel_calls().total() > 0, private.onednn_linear is None, narrow)
print(f"{loss.item():.9f}", curvature.item())
"""


def test_training_gives_the_same_numbers_without_any_private_name():
    whole, bare = (
        python(["-c", start + STEP]) for start in ("import torch", WITHOUT_PRIVATE_NAMES)
    )
    assert bare.returncode == 0, bare.stderr
    assert whole.stdout.splitlines()[0] == "True False True"
    assert bare.stdout.splitlines() == ["False True True", whole.stdout.splitlines()[1]]
    assert bare.stdout.split()[-1] == "4.0"


def test_an_object_without_its_private_attributes_gets_the_safe_answer():
    assert private.has_hooks(SimpleNamespace())
    assert private.optimizer_is_observed(SimpleNamespace())
    assert private.version(SimpleNamespace()) is None
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert private.ragged_dim(SimpleNamespace(shape=jagged.transpose(1, 2).shape)) == 2


def test_the_softmax_of_a_masked_row_is_zero_either_way(monkeypatch):
    spec = importlib.util.find_spec(private.__name__)
    bare = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "ops", None)
        spec.loader.exec_module(bare)
    x = torch.tensor([[0, -torch.inf, 0], [-torch.inf] * 3], requires_grad=True)
    for softmax in (private.safe_softmax, bare.safe_softmax):
        weights = softmax(x, -1)
        assert weights.tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
        assert torch.autograd.grad(weights[:, 0].sum(), x)[0].tolist() == [
            [0.25, 0, -0.25],
            [0] * 3,
        ]


def test_no_other_file_reaches_into_torch():
    reach = re.compile(r"""(?<!["'])\b(torch|forward_ad)(\.\w+)*( import |\.)_[A-Za-z]""")
    root = Path(fusezoo.__file__).parent
    # rglob does not follow the symlinks of a checkout.
    sources = [
        *root.glob("*.py"),
        *(path for part in root.iterdir() for path in part.rglob("*.py")),
    ]
    found = {path.name for path in sources if reach.search(path.read_text())}
    assert found == {"private.py"}
