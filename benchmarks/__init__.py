"""Benchmarks of the engine beside stock PyTorch. Run `python -m benchmarks`."""
