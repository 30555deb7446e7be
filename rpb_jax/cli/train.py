"""Train a classifier and certify it; the same command resumes a broken run."""

import sys
from typing import Any

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.cli.progress import ProgressLine
from rpb_jax.errors import RpbError


def define_flags(values: flags.FlagValues) -> None:
    string, integer = flags.DEFINE_string, flags.DEFINE_integer
    common_flags.define_workdir(values)
    sources = "mnist_sample, mnist, fashion_mnist, another TFDS name, or a file."
    common_flags.define_data(values, "mnist_sample", sources)
    string(
        "method",
        None,
        "recursive (the default), uninformed, informed, informed_excess or holdout.",
        values,
    )
    integer("stages", None, "The number of stages T.", flag_values=values)
    string("split", None, "geometric, uniform, or sizes or fractions with commas.", values)
    string("gamma", None, "The weight of the previous stage, in [0, 1]; or one for each.", values)
    string("shares", None, "Each stage's weight in delta and delta_mc, with commas.", values)
    paying = "The fraction of a stage's share that pays for a test-set bound on its reference."
    flags.DEFINE_float("reference_share", None, paying, flag_values=values)
    string("inequality", None, "What bounds the excess loss: split_kl or bernstein.", values)
    flags.DEFINE_bool("prior_grid", False, "Choose the first prior's variance from a grid.", values)
    common_flags.define_training(values)
    string("coordinator", None, "HOST:PORT of process 0, to run on several hosts.", values)
    integer("num_processes", None, "The number of processes.", flag_values=values)
    integer("process_id", None, "This process's number, from 0.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.cli.table import describe

    _join_processes(values)
    settings = _plan_settings(values) | common_flags.training_settings(values)
    model = common_flags.model_to_train(values)
    with ProgressLine() as progress:
        dataset = rpb_jax.data.load(values.dataset, **common_flags.read_options(values))
        run = rpb_jax.train(dataset, model, workdir=values.workdir, progress=progress, **settings)
    if values.process_id:
        return
    finished_before = f"{values.workdir} holds this run already, and it checks out."
    print(progress.summary() if progress.seconds else finished_before, file=sys.stderr)
    print(f"\n{describe(run.certificate)}")


def _plan_settings(values: flags.FlagValues) -> dict[str, Any]:
    from rpb_jax.certificates import PriorGrid

    names = ("method", "stages", "split", "gamma", "shares", "reference_share", "inequality")
    settings = common_flags.given(values, names)
    for name in ("split", "gamma", "shares"):
        if name in settings and not (name == "split" and settings[name].isalpha()):
            settings[name] = common_flags.numbers(name, settings[name])
    if len(settings.get("gamma", ())) == 1:
        (settings["gamma"],) = settings["gamma"]
    return settings | ({"prior_grid": PriorGrid()} if values.prior_grid else {})


def _join_processes(values: flags.FlagValues) -> None:
    settings = common_flags.given(values, ("coordinator", "num_processes", "process_id"))
    if not settings:
        return
    if len(settings) < 3 or not 0 <= values.process_id < values.num_processes:
        raise RpbError(
            "several processes need --coordinator, --num_processes and a --process_id below that"
        )
    import jax

    # Without the last two, JAX probes for a cluster and listens on every interface.
    jax.distributed.initialize(
        values.coordinator,
        values.num_processes,
        values.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=values.coordinator,
    )
