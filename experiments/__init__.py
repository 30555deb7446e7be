"""Studies and benchmarks. Each is an absl program that uses the public API alone."""
