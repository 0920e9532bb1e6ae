"""Each op in ordinary torch ops: right at any order of derivative, on any device."""
