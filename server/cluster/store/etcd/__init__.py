"""A KeyValueStore on etcd 3.4 or later, through its JSON gateway.

Importing this imports aiohttp, which is slow, so only a node with --etcd does.
"""

from bucketwheel.server.cluster.store.etcd.joining import connect

__all__ = ["connect"]
