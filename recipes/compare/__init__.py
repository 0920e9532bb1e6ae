"""`fusezoo-compare`: says whether training runs agree. Imports neither torch nor Lightning."""
