"""The ways in which a pool's commands reach its envs."""
