"""`fusezoo-train`, its experiments, and callbacks for Lightning."""
