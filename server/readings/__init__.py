"""Readings: the built-in sink's record, the stores behind it, and forwarding."""
