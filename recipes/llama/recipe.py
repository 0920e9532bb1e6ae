"""What `model=llama` builds."""

from typing import Any

from fusezoo.recipes.llama.fused import FusedBlock
from fusezoo.recipes.llama.model import Block, Llama, LlamaSettings
from fusezoo.recipes.settings import read_section


def build(vocabulary: int, context: int, fused: bool, **settings: Any) -> Llama:
    section = read_section(LlamaSettings, {"model": settings | {"context": context}}, "model")
    return Llama(section, vocabulary, FusedBlock if fused else Block)
