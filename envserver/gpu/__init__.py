"""A pool's results on a CUDA device: the calls to CuPy, staging, and the copier process."""
