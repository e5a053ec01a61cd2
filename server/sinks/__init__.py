"""Where records go: sinks, the writer behind each, and the store of frames that failed."""
