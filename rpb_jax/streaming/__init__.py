"""A stream in memory: its state, the checks of a batch, and one update. `streams` is its API."""
