"""Listening sockets, TLS and the PROXY protocol."""
