"""Every device that a server has seen, kept in devices.db, and the logins that it turned away."""
