"""Train under many settings and seeds, and tabulate the bounds; the same command resumes."""

import csv
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import rpb_jax
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.cli.exit_status import choose_alarm_status
from rpb_jax.cli.flags import (
    REPEATED,
    TEXT,
    Flag,
    FlagGroup,
    Flags,
    define_flags,
)
from rpb_jax.cli.progress_bar import ProgressBar
from rpb_jax.cli.shared_flags import (
    JSON,
    RUN,
    RUNS,
    parse_run_setting,
)
from rpb_jax.cli.terminal import print_json, print_lines, print_text

if TYPE_CHECKING:
    from rpb_jax.reports.sweep import Sweep

FLAGS: Flags = {
    **RUNS,
    "vary": Flag(
        REPEATED,
        FlagGroup.SEEDS,
        "Names a flag and the values to run, as in stages=2,4,6; a value with commas stands in "
        "quotes. Repeat it to run all combinations. Where the method is varied, a flag such as "
        "--stages applies to the methods that take it.",
    ),
    "shard": Flag(
        TEXT,
        FlagGroup.SEEDS,
        "Runs only a part of the sweep: I/N is every Nth run, from the Ith on and counting from "
        "0. Shards may share one directory.",
        default="0/1",
    ),
    **JSON,
}
MAIN_FLAGS = (
    "workdir",
    "dataset",
    "vary",
    "seeds",
    "label_column",
    "preset",
    "method",
    "model",
    "stages",
    "confidence",
)


def run(dataset: str, json: bool, vary: Sequence[str] = (), **given: Any) -> int:
    """Runs the sweep, and prints its table and its best run."""
    fixed = set(given)
    if dataset != FLAGS["dataset"].default:
        fixed.add("dataset")
    varied: dict[str, list[Any]] = {}
    for text in vary:
        name, values = _parse_vary_flag(text)
        if name in varied or name in fixed:
            raise RpbError(f"--{name} is varied, and given once more: leave one of them out")
        varied[name] = values
    if "seed" in varied and "seeds" in given:
        raise RpbError("--seeds varies the seed already: leave one of them out")
    settings = {name: parse_run_setting(name, value) for name, value in given.items()}

    with ProgressBar() as progress:
        sweep = rpb_jax.sweep(dataset, vary=varied, progress=progress, **settings)
    where = f"The results are in {sweep.workdir}."
    print_lines(progress.summarize_time(), where, "", file=sys.stderr)
    if json:
        print_json(_format_sweep_json(sweep))
    else:
        print_text(str(sweep))
    if all(row.reason for row in sweep.rows):
        raise RpbError("every run failed")
    return choose_alarm_status(row.certificate for row in sweep.rows if row.certificate)


def _parse_vary_flag(text: str) -> tuple[str, list[Any]]:
    """The flag that one `--vary` names, and its values. A value with commas stands in quotes."""
    name, _, listed = text.partition("=")
    name = name.strip().removeprefix("--")
    if name not in ("dataset", *RUN) or not listed:
        raise RpbError(f"--vary={text} must name a flag of a run and values, as in stages=2,4,6")
    parser = define_flags({name: FLAGS[name]})[name].parser
    try:
        values = next(csv.reader([listed], skipinitialspace=True, strict=True))
        return name, [parse_run_setting(name, parser.parse(value)) for value in values]
    except (csv.Error, ValueError) as error:
        raise RpbError(f"--vary={text} has a value that --{name} does not take ({error})") from None


def _format_sweep_json(sweep: "Sweep") -> str:
    """Every run under "rows"; and under "best" the index of the best, with its certificate."""
    rows = [vars(row) | {"folder": str(row.folder), "status": row.status} for row in sweep.rows]
    best = None
    if sweep.best is not None:
        best = {"row": sweep.rows.index(sweep.best.row), "certificate": sweep.best.certificate}
    return to_json({"rows": rows, "best": best})
