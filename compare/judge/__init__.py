"""Decides whether runs agree."""
