"""A GPT, on stock or fused layers."""
