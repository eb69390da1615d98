"""The command line. Each command imports what is slow to load, such as NumPy, only as it runs."""
