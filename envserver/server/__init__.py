"""The coordinator, and the services that run beside it."""
