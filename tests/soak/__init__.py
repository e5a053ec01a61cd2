"""The soak test, which `make soak` runs. It is too long and too large for `make test`."""
