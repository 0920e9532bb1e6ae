"""Native sources, and the code that builds them. Not installed."""
