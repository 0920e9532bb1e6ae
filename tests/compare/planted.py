"""GPT recipes in which one LayerNorm's weight gets a wrong gradient."""

from fusezoo.recipes.gpt.recipe import LanguageModel

PARAMETER = "model.blocks.1.mlp_norm.weight"


class Doubled(LanguageModel):
    factor = 2

    def __init__(self, config):
        super().__init__(config)
        self.get_parameter(PARAMETER).register_hook(lambda gradient: gradient * self.factor)


class Zeroed(Doubled):
    factor = 0
