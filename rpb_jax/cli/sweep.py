"""Train under many settings and seeds, and tabulate the bounds; the same command resumes."""

import csv
import sys
from collections.abc import Sequence
from typing import Any

import rpb_jax
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.cli.flags import JSON, REPEATED, RUN, RUNS, TEXT, Flag, Flags, defined, run_setting
from rpb_jax.cli.progress_bar import ProgressBar
from rpb_jax.cli.terminal import say, say_result, status_of

FLAGS: Flags = {
    **RUNS,
    "vary": Flag(
        REPEATED,
        "NAME=A,B,C: a flag and its values. Repeat it to run all combinations of several. Where "
        "the method is varied, a flag such as stages applies to the methods that take it.",
    ),
    "shard": Flag(TEXT, "I/N runs every Nth run, from the Ith on and counting from 0.", "0/1"),
    **JSON,
}


def run(dataset: str, json: bool, vary: Sequence[str] = (), **given: Any) -> int:
    varied: dict[str, list[Any]] = {}
    taken = {*given, *["dataset"] * (dataset != FLAGS["dataset"].default)}
    for name, choices in map(_varied, vary):
        if varied.setdefault(name, choices) is not choices or name in taken:
            raise RpbError(f"--{name} is varied, and given once more: leave one of them out")
    if "seed" in varied and "seeds" in given:
        raise RpbError("--seeds varies the seed already: leave one of them out")
    settings = {name: run_setting(name, value) for name, value in given.items()}
    with ProgressBar() as progress:
        found = rpb_jax.sweep(dataset, vary=varied, progress=progress, **settings)
    say(progress.summary(), f"The results are in {found.workdir}.", "", file=sys.stderr)
    rows = [vars(row) | {"folder": str(row.folder), "status": row.status} for row in found.rows]
    best = found.best and {**found.best._asdict(), "row": found.rows.index(found.best.row)}
    say_result(to_json({"rows": rows, "best": best}) if json else str(found), as_json=json)
    if all(row.reason for row in found.rows):
        raise RpbError("every run failed")
    return status_of(row.certificate for row in found.rows if row.certificate)


def _varied(text: str) -> tuple[str, list[Any]]:
    """The flag that one `--vary` names, and its values. A value with commas stands in quotes."""
    name, _, listed = text.partition("=")
    if (name := name.strip().removeprefix("--")) not in ("dataset", *RUN) or not listed:
        raise RpbError(f"--vary={text} must name a flag of a run and values, as in stages=2,4,6")
    parser = defined({name: FLAGS[name]})[name].parser
    try:
        texts = next(csv.reader([listed], skipinitialspace=True, strict=True))
        return name, [run_setting(name, parser.parse(each)) for each in texts]
    except (csv.Error, ValueError) as error:
        raise RpbError(f"--vary={text} has a value that --{name} does not take ({error})") from None
