"""The coordinator's side of a pool."""
