"""Write one HTML page about a certificate, or compare several."""

import os

from absl import flags

from rpb_jax.cli.terminal import say


def define_flags(values: flags.FlagValues) -> None:
    text = "A certificate's directory. Repeat the flag, or use commas, to compare several."
    flags.DEFINE_multi_string("workdir", None, text, values, required=True)
    flags.DEFINE_string("output", None, "The HTML file (default: in the first directory).", values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax

    lists = ([value] if os.path.exists(value) else value.split(",") for value in values.workdir)
    say(f"Wrote {rpb_jax.report([path for paths in lists for path in paths], values.output)}.")
