"""Devices and their connections: who is who, and when the hooks of an app run."""
