"""Benchmarks, each run with `python -m`. Their traffic goes only to loopback."""
