"""`rpb train`, the whole job in one call: read, set up, fit, measure, certify, save."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from rpb_jax.backend import processes
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.arguments import checked
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.plan import Plan
from rpb_jax.engine import compiling_ahead, inputs
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.fitting import fit
from rpb_jax.engine.measuring import measure
from rpb_jax.engine.setup import Setup, set_up
from rpb_jax.engine.workspace import Progress
from rpb_jax.run import Run, finished_run, open_run
from rpb_jax.store.directory import Directory
from rpb_jax.store.runs import Result, RunDirectory, RunStore
from rpb_jax.training.losses import ZERO_ONE, Loss


@processes.without_users_mesh()
def train(
    data: Any = "mnist_sample",
    model: Any = None,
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
    learner: Any = None,
    feature_map: Any = None,
    **settings: Any,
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
      plan: Your own method, called as `plan(n, n_reserved=...)`, in place of `method`.
      seed: Decides the shuffle and every draw, together with the data; 0 by default.
      loss: The loss to certify.
      classes: The possible labels; by default those that occur.
      scaling: "auto" or "none"; see `RunConfig`.
      progress: Is called with a `Progress` every few seconds.
      config: A `RunConfig` in place of a preset. The other arguments change it.
      learner: Your own `Learner`, or a class or function that makes one of the `Network`.
      feature_map: A `FeatureMap` or function in front of the model. Like `backbone`, the name of
        a pretrained one, it needs `never_saw_data=True`.
      **settings: Any flag of `rpb train`, such as `label_column`, `classifier`, `confidence` or
        `frozen`; any field of `RunConfig`, such as a whole `recipe`; any field of `Recipe`.
    """
    settings |= {"preset": preset, "method": method, "plan": plan, "seed": seed, "loss": loss}
    settings |= {"classes": classes, "scaling": scaling, "config": config}
    settings |= {"learner": learner, "feature_map": feature_map}
    processes.join(**inputs.pop_given(settings, inputs.PROCESS_OPTIONS))
    store = store_at(workdir, progress)
    given = inputs.read(data, model, settings, store.stored_encoder())
    setup = store.resumed(given) or set_up(given)
    with store.opened(setup):
        return complete(setup, store)


def complete(setup: Setup, store: RunStore, rows: DeviceExamples | None = None) -> Run:
    """Does what is left of a run whose store is open. `rows` are as for `fit`."""
    key, network, sample, loss = setup.key, setup.network, setup.sample, setup.loss
    if directory := store.finished():
        run = open_run(directory, setup.model)
        certificate = run.certificate.with_doubts(sample.doubts)
        return dataclasses.replace(run, certificate=certificate, encoder=sample.encoder, loss=loss)
    manifest, rows = setup.manifest, rows or DeviceExamples(sample.rows)
    shared: dict[str, Any] = {"loss": loss, "workspace": store, "rows": rows}
    with compiling_ahead.beside_training(manifest.plan, network, sample, loss):
        posteriors = fit(key, setup.training_plan, network, sample, setup.learner, **shared)
    evidence = measure(key, manifest.plan, network, sample, posteriors, **shared)
    certificate = certify(manifest.plan, evidence).with_doubts(sample.doubts)
    result = store.save(manifest, Result.of(manifest, posteriors, evidence, certificate))
    return finished_run(manifest, network, sample.encoder, setup.model, loss, result)


def store_at(workdir: Any, progress: Callable[[Progress], None] | None) -> RunStore:
    """The store for these arguments of `train`."""
    progress = checked("progress", progress, Callable | None)
    if workdir is None:
        return RunStore(progress)
    return RunDirectory(Directory.at(workdir, is_shared=True), progress)
