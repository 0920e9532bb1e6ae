"""Cross-entropy, of logits or of the linear layer that would give them."""

from torch.nn.functional import cross_entropy, linear_cross_entropy

__all__ = ["cross_entropy", "linear_cross_entropy"]
