"""The built-in framers. They turn a stream of bytes into frames, and do no I/O."""
