"""Whole runs: fitting, measuring, storing and checking. `rpb_jax` itself exports their names."""
