from torch import nn


class RotaryEmbedding(nn.Module):
    pass
