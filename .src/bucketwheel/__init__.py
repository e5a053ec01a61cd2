"""Bucketwheel: a TCP server for fleets of devices."""
