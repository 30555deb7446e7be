"""Train a classifier and certify it; the same command resumes a broken run."""

import sys
from typing import Any

import rpb_jax
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.cli.exit_status import choose_alarm_status
from rpb_jax.cli.flags import (
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.progress_bar import ProgressBar
from rpb_jax.cli.shared_flags import (
    JSON,
    RUNS,
    parse_run_setting,
)
from rpb_jax.cli.terminal import print_certificate, print_json, print_lines, print_text

FLAGS: Flags = {
    **RUNS,
    # A table has other defaults here than in a sweep or a stream.
    "preset": Flag(
        TEXT,
        FlagGroup.METHOD,
        "Chooses the defaults of the other flags: tight gives the lowest bound, fast trains "
        "briefly, and paper and neurips follow the paper's two versions. The default is fast, but "
        "see --method for a table.",
    ),
    "method": Flag(
        TEXT,
        FlagGroup.METHOD,
        "Chooses recursive (the default), holdout, uninformed, informed or informed_excess. A "
        "table gets holdout with the preset tight, unless you give a preset, a method, a "
        "classifier or a flag that a hold-out refuses, such as --stages.",
    ),
    "cluster": Flag(
        TEXT,
        FlagGroup.HOSTS,
        "Takes --coordinator, --num_processes and --process_id from the cluster: slurm, tpu or "
        "gke_tpu.",
    ),
    "coordinator": Flag(
        TEXT,
        FlagGroup.HOSTS,
        "Gives the address of process 0 as HOST:PORT, to train on several hosts.",
    ),
    "num_processes": Flag(
        WHOLE, FlagGroup.HOSTS, "Sets the number of processes on all hosts together."
    ),
    "process_id": Flag(WHOLE, FlagGroup.HOSTS, "Gives this process's number, counted from 0."),
    "keep_best": Flag(
        SWITCH,
        FlagGroup.SEEDS,
        "Divides the probability of failure among the runs of --seeds, so that the best of them "
        "may be used.",
        default=False,
    ),
    "side_by_side": Flag(
        SWITCH,
        FlagGroup.SEEDS,
        "Trains the runs of --seeds together, as one vmapped program. That is the default on a "
        "single accelerator.",
    ),
    **JSON,
}
MAIN_FLAGS = (
    "workdir",
    "dataset",
    "label_column",
    "ignore_columns",
    "group_column",
    "text_columns",
    "metrics",
    "target",
    "confidence",
    "preset",
    "method",
    "model",
)


def run(dataset: str, json: bool, **given: Any) -> int:
    """Trains one run, or one for each of `--seeds`, and prints what is certified."""
    from rpb_jax.backend.processes import is_first_process
    from rpb_jax.store.targets import find_run_target

    settings = {name: parse_run_setting(name, value) for name, value in given.items()}
    if "seeds" in settings:
        return _train_each_seed(dataset, settings, as_json=json)
    for name in ("keep_best", "side_by_side"):
        if settings.pop(name, False):
            raise RpbError(f"--{name} is for the runs of --seeds: pass both")
    with ProgressBar() as progress:
        trained = rpb_jax.train(dataset, progress=progress, **settings)
    certificate = trained.certificate
    if is_first_process():
        if progress.seconds:
            outcome = progress.summarize_time()
        else:
            outcome = f"{given['workdir']} holds this run already, and it checks out."
        print_lines(outcome, "", file=sys.stderr)
        target = find_run_target(trained.manifest, certificate.classes)
        print_certificate(certificate, target, as_json=json)
    return choose_alarm_status([certificate])


def _train_each_seed(dataset: str, settings: dict[str, Any], *, as_json: bool) -> int:
    """Trains a run for each seed, prints all their bounds, and returns the exit status."""
    with ProgressBar() as progress:
        result = rpb_jax.train_seeds(dataset, progress=progress, **settings)
    certificates = {seed: run.certificate for seed, run in result.runs.items()}
    if as_json:
        print_json(to_json(certificates))
    else:
        print_text(str(result))
    return choose_alarm_status(certificates.values())
