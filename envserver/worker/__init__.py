"""The worker process, which steps one share of one pool."""
