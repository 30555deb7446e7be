"""One self-contained HTML page about certificates. `rpb_jax.report` writes it."""
