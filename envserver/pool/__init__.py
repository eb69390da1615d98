"""Pool, its batches, and the interface to whatever carries its commands."""
