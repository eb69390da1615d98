"""Hosting an env that was written for PufferLib."""
