"""One node at a time handles a device. Read ../records.py, then gate, claims and manager."""
