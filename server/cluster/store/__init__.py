"""The cluster's key-value store: its interface, in memory, over a Unix socket, and on etcd."""
