"""The built-in app, which stores each line that a device sends."""

from bucketwheel.server.collector.app import collector

__all__ = ["collector"]
