"""Jobs under --processes and --etcd. Start at service.py."""
