"""The whole job in one call: resolve, fit, measure, certify, save."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from rpb_jax.arguments import checked
from rpb_jax.backend import processes
from rpb_jax.backend.feed import Feed
from rpb_jax.certificates import Plan, certify
from rpb_jax.data import inspection
from rpb_jax.engine import compiling_ahead, inputs
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.fitting import Fitting
from rpb_jax.engine.journal import Progress
from rpb_jax.engine.measuring import drawn_networks, measure_on
from rpb_jax.engine.preparing import Preparer
from rpb_jax.engine.spec import resolve
from rpb_jax.formats import PRESENT
from rpb_jax.keys import seed_key
from rpb_jax.run import Run, RunRecord, load_run
from rpb_jax.store import checks, layout, records, run_directory
from rpb_jax.store.run_manifest import RunManifest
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
      model: A stock model's name, a Flax module, a factory or a `Model`; by default the preset's.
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
    settings |= {"classes": classes, "scaling": scaling, "progress": progress, "config": config}
    settings |= {"learner": learner, "feature_map": feature_map}
    with started(data, model, workdir, settings, holds_out_tables=True) as run:
        return run.finish()


class Started(NamedTuple):
    """A run whose settings are all decided, and whose directory, if it has one, is locked.

    Attributes:
      fitting: Its training, or None if the directory holds a finished run.
      finish: Trains what is left, measures, certifies and saves.
    """

    fitting: Fitting | None
    finish: Callable[[], Run]


@contextlib.contextmanager
def started(
    data: Any,
    model: Any,
    workdir: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    memory_part: float = 1,
    **deciding: Any,
) -> Iterator[Started]:
    """The first half of `train`, whose other arguments are in `settings`.

    `memory_part` is for `Fitting`, and `deciding` for `resolve`.
    """
    settings = dict(settings)
    plan = checked("plan", settings.pop("plan", None), Callable | None)
    progress = checked("progress", settings.pop("progress", None), Callable | None)
    config, learner = settings.pop("config", None), settings.pop("learner", None)
    processes.join(**inputs.taken(settings, inputs.PROCESS_OPTIONS))
    path = None if workdir is None else records.as_directory(workdir)
    if (begun := run_directory.begun(path)) is None:
        preparer = Preparer.taken_from(settings, data, model, PRESENT)
    else:
        origin, encoder = begun.origin, begun.encoder
        preparer = Preparer.taken_from(
            settings, data, model, origin.format, encoder=encoder, is_stored=True
        )
        if path is not None and preparer.fingerprint() != origin.fingerprint:
            raise layout.holding_another(path, "a run with other data")
    spec = resolve(preparer, config, settings, plan=plan, learner=learner, begun=begun, **deciding)
    manifest = RunManifest.of(spec)
    if manifest.reading is not None and processes.is_first_process():
        inspection.announced(manifest.reading)

    model, feature_map, doubts = preparer.model, preparer.feature_map, spec.prepared.sample.doubts
    del preparer  # And with it the samples that only the preset and the pilot needed.

    def stored() -> Run:
        assert path is not None
        run = load_run(path, model, feature_map=feature_map)
        return dataclasses.replace(run, certificate=run.certificate._doubted(doubts))

    with run_directory.opened(path, spec, manifest, progress) as (spec, journal):
        is_finished = path is not None and (path / layout.CERTIFICATE).exists()
        if is_finished and jax.process_count() == 1:
            yield Started(None, stored)
            return
        key, plan, loss = seed_key(manifest.seed), spec.plan, spec.loss
        sample, network = spec.prepared.sample, spec.prepared.network
        # A sweep's run trains as it would alone.
        alone = spec.plan_alone or plan
        fitting = Fitting(key, alone, network, sample, spec.learner, loss, journal, memory_part)

        def finish() -> Run:
            with compiling_ahead.beside_training(spec):
                posteriors, feed = fitting.finish(), fitting.feed
            if sample.train is not sample.rows:  # Measuring sees what a prediction would.
                feed = Feed(sample.train, feed.devices, part=memory_part)
            evidence = measure_on(feed, key, plan, network, sample, posteriors, loss, journal)
            certificate = certify(plan, evidence)._doubted(doubts)
            certificate = dataclasses.replace(certificate, versions=checks.versions())
            networks = drawn_networks(key, plan, posteriors.stages, manifest.origin)
            if path is not None and processes.is_first_process():
                if is_finished:  # The other processes needed this one to go through it all again.
                    return stored()
                certificate = run_directory.write_result(
                    path, manifest, posteriors, networks, evidence, certificate
                )
            record = RunRecord(manifest, networks, model, loss)
            return Run(certificate, plan, network, posteriors, sample.encoder, evidence, record)

        yield Started(fitting, finish)
