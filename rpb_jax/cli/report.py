"""Write one HTML page about a certificate or a sweep, or compare several."""

import os

from rpb_jax.base.files import resolve_path
from rpb_jax.cli.exit_status import choose_alarm_status
from rpb_jax.cli.flags import (
    REPEATED,
    TEXT,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.terminal import print_lines

FLAGS: Flags = {
    "workdir": Flag(
        REPEATED,
        FlagGroup.FILES,
        "Names the directory of a certificate, of several seeds or of a sweep. Repeat it, or use "
        "commas, to compare several.",
        is_required=True,
    ),
    "output": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the HTML file to write. The default is report.html in the directory, or "
        "comparison.html in the first of several.",
    ),
}
MAIN_FLAGS = ("workdir", "output")


def run(workdir: list[str], output: str | None = None) -> int:
    """Writes the report, and prints where it is and any alarm."""
    from rpb_jax.commands.report import write_report

    paths = []
    for value in workdir:
        # A comma separates directories, unless it is part of the name of one that exists.
        paths += [value] if os.path.exists(resolve_path(value)) else value.split(",")
    written = write_report(paths, output)
    alarms = [alarm for certificate in written.certificates for alarm in certificate.alarms]
    print_lines(f"Wrote {written.path}.", *dict.fromkeys(alarms))
    return choose_alarm_status(written.certificates)
