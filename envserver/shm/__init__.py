"""A pool's shared memory: the segment, and where each field lies in it."""
