"""A reverse-mode engine on NumPy."""
