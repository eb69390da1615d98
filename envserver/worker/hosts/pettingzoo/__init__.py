"""PettingZoo envs in a worker. None of this imports PettingZoo."""
