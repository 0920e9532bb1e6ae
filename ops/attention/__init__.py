"""Scaled dot-product attention."""

from torch.nn.functional import scaled_dot_product_attention as attention

__all__ = ["attention"]
