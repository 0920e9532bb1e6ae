"""Writes the findings: as text, JSON, a plot and a page."""
