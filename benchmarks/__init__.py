"""Timed measurements. Run each from the project root, as `python -m benchmarks.NAME`."""
