"""Write the certified classifier, its encoder and its certificate as one ONNX file."""

from typing import Any

import rpb_jax
from rpb_jax.cli.flags import OVERWRITE, OWN_MODEL, READING, TEXT, WORKDIR, Flag, Flags
from rpb_jax.cli.terminal import say
from rpb_jax.data.messages import listing

FLAGS: Flags = {
    **WORKDIR,
    "output": Flag(TEXT, "The .onnx file to write.", is_required=True),
    **OVERWRITE,
    "dataset": Flag(TEXT, "Rows to try the file on, beside made-up ones."),
    **READING,
    "model": OWN_MODEL["model"],
}


def run(workdir: str, output: str, dataset: str | None = None, **given: Any) -> int:
    done = rpb_jax.export(workdir, output, dataset, **given)
    rows = f"{done.rows:,} of your rows and " * bool(done.rows) + f"{done.made_up_rows:,} made-up"
    ties = f", but for {done.near_ties:,} near ties that rounding decides" * bool(done.near_ties)
    say(
        f"Wrote {done.path}. It answers as `rpb predict` does on {rows} rows{ties}.",
        f"Inputs: {listing(done.inputs, 12)}. Outputs: {listing(done.outputs)}.",
        "Its metadata describe the inputs, and hold the certificate.",
        *done.missed_aims,
    )
    if done.public_columns:
        say(f"It may hold rare values of the public columns {listing(done.public_columns, 12)}.")
    return 0
