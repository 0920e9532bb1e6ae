"""The files and commands under "Your own model" in docs/recipes.md."""

import re
import shlex
import sys
from pathlib import Path

from fusezoo.recipes.sample import main as sample
from tests.recipes.running import Run, command

MANUAL = Path(__file__).parents[2] / "docs/recipes.md"


def test_own_model_and_config_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    section = MANUAL.read_text().partition("\n## Your own model\n")[2].partition("\n## ")[0]
    for name, content in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", section, re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    (script,) = re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)
    for program, *arguments in map(shlex.split, script.splitlines()):
        capsys.readouterr()
        if program == "fusezoo-train":
            command(*arguments, "trainer.accelerator=cpu")
        else:
            assert sample(arguments) == 0
    assert capsys.readouterr().out.startswith("class ")
    run = Run("runs/mine")
    assert run.column("train_loss")[-1] < run.column("train_loss")[0]
    assert "norm_forward" in run.summary["kernel_calls"]
    assert any("cross_entropy" in kernel for kernel in run.summary["kernel_calls"])
