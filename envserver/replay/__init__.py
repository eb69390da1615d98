"""Replays: their rows, their files, and the process that serves each."""
