"""Which thread runs a turn."""
