"""What any process that serves needs: its app, its log, its exit, and systemd's sockets."""
