"""What every op stands on: the libraries, the op base, checks, layouts, private torch names."""
