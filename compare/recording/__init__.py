"""Writes what `fusezoo-compare` reads. This is the one part of `compare` that imports torch."""
