"""Train a classifier and certify it; the same command resumes a broken run."""

import sys
from typing import Any

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.cli.common_flags import LIST, NUMBER, SWITCH, TEXT, WHOLE
from rpb_jax.cli.progress import ProgressBar
from rpb_jax.cli.terminal import say, say_json
from rpb_jax.errors import RpbError

_OWN: common_flags.Definitions = {
    "metrics": (LIST, "Claims: error, recall, precision, false_positive_rate, balanced_error."),
    "class_weights": (TEXT, "How much each class's mistakes count: balanced, or as in Yes=3,No=1."),
    "target": (TEXT, "A claim to aim at, in quotes, such as 'recall:Yes>=0.8'."),
    "method": (TEXT, "recursive (the default), uninformed, informed, informed_excess or holdout."),
    "stages": (WHOLE, "The number of stages T."),
    "split": (TEXT, "geometric, uniform, or sizes or fractions with commas."),
    "gamma": (TEXT, "The weight of the previous stage, in [0, 1]; or one for each."),
    "shares": (TEXT, "Each stage's weight in delta and delta_mc, with commas."),
    "reference_share": (NUMBER, "The part of a stage's share for a test-set bound on the last."),
    "prior_grid": (SWITCH, "Choose the first prior's variance from a grid."),
    "cluster": (TEXT, "slurm, tpu or gke_tpu: asks it for the next three flags."),
    "coordinator": (TEXT, "HOST:PORT of process 0, to run on several hosts."),
    "num_processes": (WHOLE, "The number of processes."),
    "process_id": (WHOLE, "This process's number, from 0."),
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    sources = "mnist_sample, mnist, cifar10, another TFDS name, a file, or a folder of pictures."
    common_flags.define_data(values, "mnist_sample", sources)
    common_flags.define(values, {**common_flags.TRAINING, **_OWN})
    LIST("seeds", None, "Several seeds, in place of --seed: one run for each.", values)
    SWITCH("keep_best", False, "With --seeds, divide delta so that the best may be used.", values)
    SWITCH("side_by_side", None, "With --seeds, vmap the runs; a single accelerator does.", values)
    common_flags.define_json(values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.backend.processes import is_first_process
    from rpb_jax.cli.table import show

    if values.seeds is not None:
        _run_seeds(values)
        return
    if values.keep_best:
        raise RpbError("--keep_best chooses among the runs of --seeds: pass both")
    if values.side_by_side:
        raise RpbError("--side_by_side is for the runs of --seeds: pass both")
    with ProgressBar() as progress:
        run = rpb_jax.train(
            values.dataset, workdir=values.workdir, progress=progress, **_settings(values)
        )
    if not is_first_process():
        return
    finished_before = f"{values.workdir} holds this run already, and it checks out."
    say(progress.summary() if progress.seconds else finished_before, "", file=sys.stderr)
    show(run.certificate, as_json=values.json)


def _run_seeds(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.certificates.stated import to_json

    seeds = [int(seed) if seed.isdigit() else seed for seed in values.seeds]
    with ProgressBar() as progress:
        result = rpb_jax.train_seeds(
            values.dataset,
            seeds=seeds,
            keep_best=values.keep_best,
            side_by_side=values.side_by_side,
            workdir=values.workdir,
            progress=progress,
            **_settings(values),
        )
    certificates = {seed: run.certificate for seed, run in result.runs.items()}
    if values.json:
        say_json(to_json(certificates))
    else:
        say(*str(result).split("\n"))


def _settings(values: flags.FlagValues) -> dict[str, Any]:
    settings = common_flags.given(values, {**common_flags.TRAINING, **_OWN})
    for name in settings.keys() & {"split", "gamma", "shares"}:
        if not (name == "split" and settings[name].isalpha()):
            settings[name] = common_flags.numbers(name, settings[name])
    if len(settings.get("gamma", ())) == 1:
        (settings["gamma"],) = settings["gamma"]
    return settings | common_flags.read_options(values)
