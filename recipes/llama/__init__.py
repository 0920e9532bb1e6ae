"""A Llama-style model, on stock or fused layers."""
