"""Write one HTML page about a certificate or a sweep, or compare several."""

import os

from rpb_jax.base.files import resolve_path
from rpb_jax.cli.flags import REPEATED, TEXT, Flag, Flags
from rpb_jax.cli.terminal import say, status_of

FLAGS: Flags = {
    "workdir": Flag(
        REPEATED,
        "The directory of a certificate, of seeds or of a sweep. Repeat it to compare several.",
        is_required=True,
    ),
    "output": Flag(TEXT, "The HTML file (default: in the first directory)."),
}


def run(workdir: list[str], output: str | None = None) -> int:
    from rpb_jax.commands.report import written

    lists = (
        [value] if os.path.exists(resolve_path(value)) else value.split(",") for value in workdir
    )
    page, certificates = written([path for paths in lists for path in paths], output)
    say(f"Wrote {page}.", *dict.fromkeys(alarm for each in certificates for alarm in each.alarms))
    return status_of(certificates)
