"""Each suite picks its cases and engines, and returns its tables."""
