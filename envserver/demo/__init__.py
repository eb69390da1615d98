"""A small trainer that learns CartPole with NumPy alone; run it with `python -m envserver.demo`."""
