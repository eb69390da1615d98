"""Envs that step many at once, in a worker: Gymnasium's vector envs, and EnvPool's."""
