"""What XLA makes of the package's programs for an H100. They are compiled, and never run."""
