"""A character-level GPT, on stock or fused layers."""
