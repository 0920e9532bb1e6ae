"""Reads logs into runs: one module for each format."""
