"""What `envserver check` does to a C env."""
