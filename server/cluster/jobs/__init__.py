"""Jobs under --processes and --etcd. Start at scheduler_client.py."""
