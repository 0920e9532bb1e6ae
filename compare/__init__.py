"""`fusezoo-compare`: says whether training runs agree."""
