"""One node at a time handles a device. Read ../records.py, then gates, holding and keeper."""
