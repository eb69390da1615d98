"""The process that serves one replay."""
