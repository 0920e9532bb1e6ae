"""The language-model task as `experiment=gpt` names it."""

from typing import Any

from fusezoo.recipes.gpt.model import GPT, Block, GPTSettings
from fusezoo.recipes.language import task
from fusezoo.recipes.settings import read_section


def build(vocabulary: int, context: int, fused: bool, **settings: Any) -> GPT:
    block = Block
    if fused:
        from fusezoo.recipes.gpt.fused import FusedBlock

        block = FusedBlock
    section = {"model": settings | {"context": context}}
    return GPT(read_section(GPTSettings, section, "model"), vocabulary, block)


class LanguageModel(task.LanguageModel):
    default_model = GPTSettings._target_
