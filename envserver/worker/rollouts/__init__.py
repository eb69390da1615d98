"""Rollouts in a worker. Nothing here needs NumPy or ONNX Runtime until a policy arrives."""
