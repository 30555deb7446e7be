"""`rpb train`, the whole job in one call: read, set up, fit, measure, certify, save."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from rpb_jax.backend import processes
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.arguments import convert_argument
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.plan import Plan
from rpb_jax.engine import compiling_ahead, inputs
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.fitting import fit
from rpb_jax.engine.keywords import DataLike, FeatureMapLike, LearnerLike, ModelLike, TrainSettings
from rpb_jax.engine.measuring import measure
from rpb_jax.engine.setup import Setup, set_up
from rpb_jax.engine.workspace import Progress
from rpb_jax.run import Run, assemble_run, open_run
from rpb_jax.store.directory import Directory
from rpb_jax.store.run_stores import RunDirectory, RunStore
from rpb_jax.store.runs import collect_result
from rpb_jax.training.losses import ZERO_ONE, Loss


@processes.suspend_users_mesh()
def train(
    data: DataLike = "mnist_sample",
    model: ModelLike | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    method: str | None = None,
    plan: Callable[..., Plan] | None = None,
    seed: int | None = None,
    loss: Loss | str = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    config: RunConfig | None = None,
    learner: LearnerLike | None = None,
    feature_map: FeatureMapLike | None = None,
    **settings: Unpack[TrainSettings],
) -> Run:
    """Trains a classifier and certifies it.

    Args:
      data: A data set's name, a file, a `Dataset`, `(x, y)` or `(x, y, x_test, y_test)`.
      model: A built-in model's name, a Flax module, a factory or a `Model`; or else the preset's.
      workdir: Stores the run here. An interrupted run resumes; a finished one is checked and
        returned; one with other settings or data is refused.
      preset: "fast" (the default), "tight", "paper" or "neurips": the defaults of all settings.
      method: "recursive" (the default), "uninformed", "informed", "informed_excess" or "holdout".
        A table gets "tight" with "holdout", unless a preset, method, classifier, config, plan or
        learner is named, or a setting that a hold-out refuses.
      plan: Your own method, called as `plan(n, n_reserved=...)`, in place of `method`. It also gets
        the settings of a plan, such as `stages`, and any keyword that `train` does not know.
      seed: Decides the shuffle and every draw, together with the data; 0 by default.
      loss: The loss to certify: a `Loss`, "absolute_error:SCALE" or "package.module:name". By
        default the error rate.
      classes: The possible labels; by default those that occur.
      scaling: "auto" or "none". By default inputs are scaled, unless they are integer indices or
        the model brings weights that expect their own scale.
      progress: Is called with a `Progress` every few seconds.
      config: A `RunConfig` in place of a preset. The other arguments change it.
      learner: Your own `Learner`, or a class or function that makes one of the `Network`. A
        run knows it by its class's name, its first prior and its fields. To resume, pass it as it
        was before training, or make it a dataclass whose changing fields have `compare=False`.
      feature_map: A `FeatureMap` or function in front of the model. Like `backbone`, the name of
        a pretrained one, it needs `never_saw_data=True`.
      **settings: Any flag of `rpb train`, such as `label_column`, `classifier`, `confidence` or
        `frozen`; any field of `RunConfig`, such as a whole `recipe`; any field of `Recipe`.

    Returns:
      The finished `Run`, which has the certificate and predicts.

    Raises:
      RpbError: If the data or a setting cannot give a valid certificate, or `workdir` holds
        something else. The message names the cause.
    """
    arguments: dict[str, Any] = {
        **settings,
        "preset": preset,
        "method": method,
        "plan": plan,
        "seed": seed,
        "loss": loss,
        "classes": classes,
        "scaling": scaling,
        "config": config,
        "learner": learner,
        "feature_map": feature_map,
    }
    processes.join_processes(**inputs.pop_given(arguments, inputs.PROCESS_OPTIONS))
    store = make_store(workdir, progress)
    given = inputs.read_train_arguments(data, model, arguments, store.read_encoder())
    setup = store.resume(given) or set_up(given)
    with store.open(setup):
        return complete_run(setup, store)


def complete_run(setup: Setup, store: RunStore, rows: DeviceExamples | None = None) -> Run:
    """Does what is left of a run: trains its missing stages, measures, certifies and saves.

    Args:
      setup: The run.
      store: Its store, which must be open. If that holds the finished run, it is only checked.
      rows: The sample's rows, if the caller has put them on the devices already.
    """
    manifest = setup.manifest
    network = setup.network
    sample = setup.sample
    loss = setup.loss
    finished_directory = store.find_finished()
    if finished_directory is not None:
        run = open_run(finished_directory, setup.model)
        certificate = run.certificate.with_doubts(sample.doubts)
        return dataclasses.replace(run, certificate=certificate, encoder=sample.encoder, loss=loss)

    key = setup.key
    rows = rows or DeviceExamples(sample.rows)
    shared: dict[str, Any] = {"loss": loss, "workspace": store, "rows": rows}
    with compiling_ahead.compile_during_training(manifest.plan, network, sample, loss):
        posteriors = fit(key, setup.training_plan, network, sample, setup.learner, **shared)
    evidence = measure(key, manifest.plan, network, sample, posteriors, **shared)
    certificate = certify(manifest.plan, evidence).with_doubts(sample.doubts)
    result = store.save(manifest, collect_result(manifest, posteriors, evidence, certificate))
    return assemble_run(manifest, network, sample.encoder, setup.model, loss, result)


def make_store(
    workdir: str | os.PathLike[str] | None, progress: Callable[[Progress], None] | None
) -> RunStore:
    """Makes the store for a run: on disk if there is a `workdir`, and otherwise in memory."""
    progress = convert_argument("progress", progress, Callable | None)
    if workdir is None:
        return RunStore(progress)
    return RunDirectory(Directory.at(workdir, is_shared=True), progress)
