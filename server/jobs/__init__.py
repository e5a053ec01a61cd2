"""Jobs: one request, split into partitions, each tracked to its end. Start at service.py."""
