"""Variational Monte Carlo for fermions in a trap, which grades itself on the exact energy."""
