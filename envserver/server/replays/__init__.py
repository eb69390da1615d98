"""The coordinator's side of the replays."""
