"""The built-in app, which stores each line that a device sends."""

from bucketwheel.server.collector.app import collector
from bucketwheel.server.collector.database import DATABASE_FILE

__all__ = ["DATABASE_FILE", "collector"]
