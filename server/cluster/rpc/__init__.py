"""Signed calls between the nodes of a cluster. Start at peers.py."""
