"""`serve --processes N`: one supervisor, and the workers that it starts, watches and replaces."""
