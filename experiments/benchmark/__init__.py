"""Speed beside PyTorch and SciPy, and how cost grows: `python -m experiments.benchmark`."""
