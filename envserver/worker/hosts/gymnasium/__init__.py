"""Gymnasium envs in a worker. A worker for a C env imports none of this."""
