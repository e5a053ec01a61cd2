"""The admin API of a node, which answers for the other nodes too."""
