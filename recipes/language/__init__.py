"""The language-model task, for any model that maps tokens to logits."""
