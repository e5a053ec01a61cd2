"""Capacity planning: the queueing models, and the `bucketwheel plan` command over them."""
