from torch import nn

from fusezoo.layers._swap.fusion import Match


def match_products(module: nn.Module) -> Match | None:
    return None
