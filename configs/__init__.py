"""Hydra configs: a package, so that Hydra finds them inside a wheel."""
