"""The commands that run a server or look into one. Nothing else in the server imports them."""
