from torch import nn


class FusedCrossEntropyLoss(nn.Module):
    pass


class FusedLinearCrossEntropyLoss(nn.Module):
    pass
