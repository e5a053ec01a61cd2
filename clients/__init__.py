"""The device's end of a connection."""
