"""Where the coordination interface keeps its keys: in memory, or in etcd."""
