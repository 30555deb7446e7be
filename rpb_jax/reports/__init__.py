"""One self-contained HTML page about runs and streams. `rpb_jax.report` writes it."""
