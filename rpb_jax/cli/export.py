"""Write the certified classifier, its encoder and its certificate as one ONNX file."""

from typing import Any

import rpb_jax
from rpb_jax.cli.flags import (
    TEXT,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    OVERWRITE,
    OWN_MODEL,
    READING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_lines
from rpb_jax.data.messages import itemize

FLAGS: Flags = {
    **WORKDIR,
    "output": Flag(TEXT, FlagGroup.FILES, "Names the .onnx file to write.", is_required=True),
    **OVERWRITE,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names a file of rows to try the export on, beside made-up ones. The export keeps none of "
        "them.",
    ),
    **READING,
    "model": OWN_MODEL["model"],
}
MAIN_FLAGS = ("workdir", "output", "overwrite", "dataset", "model")
_NAMES_SHOWN = 12


def run(workdir: str, output: str, dataset: str | None = None, **given: Any) -> int:
    """Exports the classifier, and prints how the file was tried and how to call it."""
    exported = rpb_jax.export(workdir, output, dataset, **given)
    rows = f"{exported.made_up_rows:,} made-up rows"
    if exported.rows:
        rows = f"{exported.rows:,} of your rows and {rows}"
    if exported.near_ties:
        rows += f", but for {exported.near_ties:,} near ties that rounding decides"
    if exported.met_target is not None:
        print_lines(exported.met_target)
    print_lines(
        f"Wrote {exported.path}. It answers as `rpb predict` does on {rows}.",
        f"Inputs: {itemize(exported.inputs, _NAMES_SHOWN)}. Outputs: {itemize(exported.outputs)}.",
        "Its metadata describe the inputs, and hold the certificate.",
        *exported.missed_aims,
    )
    if exported.public_columns:
        columns = itemize(exported.public_columns, _NAMES_SHOWN)
        print_lines(f"It may hold rare values of the public columns {columns}.")
    return 0
