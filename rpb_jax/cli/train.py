"""Train a classifier and certify it; the same command resumes a broken run."""

import sys
from typing import Any

import rpb_jax
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.cli.flags import JSON, RUNS, SWITCH, TEXT, WHOLE, Flag, Flags, run_setting
from rpb_jax.cli.progress_bar import ProgressBar
from rpb_jax.cli.terminal import say, say_result, show, status_of

FLAGS: Flags = {
    **RUNS,
    "cluster": Flag(TEXT, "slurm, tpu or gke_tpu: asks it for the next three flags."),
    "coordinator": Flag(TEXT, "HOST:PORT of process 0, to run on several hosts."),
    "num_processes": Flag(WHOLE, "The number of processes."),
    "process_id": Flag(WHOLE, "This process's number, from 0."),
    "keep_best": Flag(SWITCH, "With --seeds, divide delta so that the best may be used.", False),
    "side_by_side": Flag(SWITCH, "With --seeds, vmap the runs; a single accelerator does."),
    **JSON,
}


def run(dataset: str, json: bool, **given: Any) -> int:
    from rpb_jax.backend.processes import is_first_process

    settings = {name: run_setting(name, value) for name, value in given.items()}
    if "seeds" in settings:
        return _several_seeds(dataset, json, settings)
    for name in ("keep_best", "side_by_side"):
        if settings.pop(name, False):
            raise RpbError(f"--{name} is for the runs of --seeds: pass both")
    with ProgressBar() as progress:
        certificate = rpb_jax.train(dataset, progress=progress, **settings).certificate
    if is_first_process():
        finished_before = f"{given['workdir']} holds this run already, and it checks out."
        say(progress.summary() if progress.seconds else finished_before, "", file=sys.stderr)
        show(certificate, as_json=json)
    return status_of([certificate])


def _several_seeds(dataset: str, as_json: bool, settings: dict[str, Any]) -> int:
    with ProgressBar() as progress:
        result = rpb_jax.train_seeds(dataset, progress=progress, **settings)
    certificates = {seed: run.certificate for seed, run in result.runs.items()}
    say_result(to_json(certificates) if as_json else str(result), as_json=as_json)
    return status_of(certificates.values())
