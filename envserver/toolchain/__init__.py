"""Compiling a user's C env."""
