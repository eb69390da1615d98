"""The compiled modules of native/binding, with the built-in envs and the headers."""
