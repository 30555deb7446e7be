"""`python -m rpb_jax` is the `rpb` command."""

from rpb_jax.cli.main import run

run()
