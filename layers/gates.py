from torch import nn


class GeGLU(nn.Module):
    pass


class SwiGLU(nn.Module):
    pass
