"""Past one process: who is a member, who holds each device and lock, and calls between nodes."""
