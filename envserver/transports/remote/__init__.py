"""A server over TCP."""
