"""A host for each kind of env."""
