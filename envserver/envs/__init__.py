"""The built-in envs, by family. No env code is loaded here."""
