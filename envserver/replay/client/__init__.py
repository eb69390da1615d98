"""A trainer's side of a replay."""
