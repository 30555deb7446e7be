"""One update: train the next stage on a batch, score the stored ones on it, and certify."""

import dataclasses
import hashlib
import math
import warnings
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.backend.scoring import Scorer
from rpb_jax.base.errors import RpbError, RpbWarning
from rpb_jax.certificates import (
    BatchEvidence,
    StreamCertificate,
    certify_update,
)
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.evidence import Tally
from rpb_jax.data import Examples
from rpb_jax.engine import counting, inputs, regression, stages
from rpb_jax.engine.counting import Comparison, Meter
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import private_key
from rpb_jax.streaming import repeats
from rpb_jax.streaming.admitting import Admitted, admit
from rpb_jax.streaming.state import Stream
from rpb_jax.training import StageTask
from rpb_jax.training.loop import DivergedError

MAX_SCORED = 32
# A stage is trained as if it will be scored on this many batches like its own.
_BATCHES_AHEAD = 8


@without_users_mesh()
def update(
    key: jax.Array,
    state: Stream,
    batch: Any,
    *,
    score_only: bool = False,
    max_scored: int = MAX_SCORED,
    **settings: Any,
) -> tuple[Stream, StreamCertificate]:
    """Adds a batch. Always go on from the result: dropping it for its bound voids the stream.

    Args:
      key: A JAX key. Updates derive independent keys from it, so the same one may be reused.
      state: From `start` or from the last update.
      batch: New examples, as for `train`. A file is read as the first one was. A test set that
        comes with them is only reported on.
      score_only: Tightens the existing stages' bounds and trains no new stage. Decide this before
        looking at the batch.
      max_scored: All but this many of the newest stages are retired, for good.
      **settings: Fields of `Recipe`, for this update, and options for reading the file.
    """
    options = inputs.pop_given(settings, inputs.READ_OPTIONS)
    encoder, model = (getattr(state, name, None) for name in ("encoder", "model"))
    dataset = inputs.as_dataset(batch, options, encoder, model=model)
    updated, _ = apply(key, admit(key, state, dataset, score_only, max_scored, settings))
    return updated, updated.certificate


def apply(key: jax.Array, batch: Admitted) -> tuple[Stream, BatchEvidence]:
    """Trains, scores and certifies."""
    stream, previous = batch.stream, batch.stream.certificate
    number, n_stages = len(previous.history) + 1, len(previous.stages)
    fingerprint = hashlib.sha256(batch.hashes.rows.astype("<u8").tobytes()).hexdigest()
    # Fed in pieces of one shape, so that no batch size needs a compilation of its own.
    examples = DeviceExamples(batch.examples, resident=False)
    draws_key = batch_key(key, number, fingerprint)
    scorer = Scorer(stream.network, examples.devices)
    meter = Meter(draws_key, scorer, examples, stream.loss, previous.budget.keeps_values)

    new = [] if batch.learner is None else [n_stages + 1]
    active = [t for t, stage in enumerate(previous.stages, 1) if not stage.retired]
    scored = [*active, *new][-batch.max_scored :]
    needed = {*scored, *(t - 1 for t in scored), previous.best_stage} - {*new}
    posteriors = {t: stream.posteriors[t] for t in needed}
    is_single = previous.classifier == "single"
    classifiers: dict[int, Classifier] = {
        t: stream.networks[t] if is_single else posteriors[t] for t in needed - {0}
    }
    about_stage: dict[str, Any] = {"kl": None}
    if batch.learner is not None:
        t, training_key = n_stages + 1, batch_key(key, number)
        posteriors[t] = _trained(training_key, batch, posteriors[t - 1], examples)
        classifiers[t], kl, log_ratio = stages.classifier_of(
            draws_key, t, posteriors[t], posteriors[t - 1], previous.classifier
        )
        error = _test_error(meter, t, classifiers[t], batch.test)
        about_stage = {"kl": kl, "log_ratio": log_ratio, "test_error": error}

    rows = range(batch.n_reserved, len(batch.examples))
    tallies = _tallies(meter, classifiers, scored, rows, previous)
    evidence = BatchEvidence(
        n=len(batch.examples),
        n_reserved=batch.n_reserved,
        counts={t: tallies[t].counts for t in scored},
        deployed_errors=tallies[deployed].counts.errors
        if (deployed := previous.best_stage)
        else None,
        class_counts=_class_counts(stream, batch.examples),
        fingerprint=fingerprint,
        values={t: values for t in scored if (values := tallies[t].values) is not None},
        baseline=_baseline(stream, batch.examples),
        assumptions=batch.assumptions,
        **about_stage,
    )
    certificate = certify_update(previous, evidence)
    for alarm in certificate.alarms:
        warnings.warn(str(alarm), RpbWarning, stacklevel=3)
    return dataclasses.replace(
        stream,
        certificate=certificate,
        posteriors=posteriors,
        networks={t: c for t, c in classifiers.items() if isinstance(c, FixedNetwork)},
        seen=repeats.remember(stream.seen, batch.hashes),
    ), evidence


def batch_key(key: jax.Array, number: int, fingerprint: str = "") -> jax.Array:
    """The key of one batch, counted from 1. With its fingerprint, that of its draws."""
    return jax.random.fold_in(private_key(key, fingerprint), number - 1)


def _trained(
    key: jax.Array, batch: Admitted, prior: Posterior, examples: DeviceExamples
) -> Posterior:
    previous = batch.stream.certificate
    assert batch.learner is not None
    t, budget = len(previous.stages) + 1, previous.budget
    task = StageTask(
        number=t,
        chunk=range(len(examples)),
        n_eval=len(examples) * int(min(_BATCHES_AHEAD, (budget.horizon or math.inf) - t + 1)),
        gamma=budget.gamma,
        reference=prior if t > 1 else None,
        delta=budget.delta,
    )
    try:
        return stages.learn(batch.learner, key, prior, examples, task)
    except (DivergedError, MemoryError, jax.errors.JaxRuntimeError) as error:
        # The update has begun and its settings are fixed, so the batch counts as it is.
        cause = str(error).partition("\n")[0].rstrip(".")
        warnings.warn(f"{cause}. Stage {t} repeats stage {t - 1}.", RpbWarning, stacklevel=4)
        return prior


def _tallies(
    meter: Meter,
    classifiers: dict[int, Classifier],
    scored: list[int],
    rows: range,
    previous: StreamCertificate,
) -> dict[int, Tally]:
    """Those of the scored stages, and of the stage that was deployed until now."""
    comparisons = [Comparison(t, rows, t - 1 or None, previous.budget.gamma) for t in scored]
    if previous.best_stage not in (0, *scored):
        comparisons.append(Comparison(previous.best_stage, rows))
    tallies = {each.stage: Tally() for each in comparisons}
    for draws in counting.in_groups(previous.budget.draws):
        scores = meter.scores(classifiers, comparisons, draws)
        for each in comparisons:
            tallies[each.stage] += meter.tally(scores, each, draws)
    return tallies


def _test_error(
    meter: Meter, t: int, classifier: Classifier, test: Examples | None
) -> float | None:
    try:
        return None if test is None else meter.on_test_set(test).mean_loss(t, classifier)
    except RpbError as error:
        # No bound uses the test set, so it must not hold up an update that has begun.
        warnings.warn(f"On the test set, {error}.", RpbWarning, stacklevel=4)
        return None


def _baseline(stream: Stream, examples: Examples) -> Baseline | None:
    """A stream keeps no target, so its constant answer is the best one of its first batch."""
    known, is_first = stream.certificate.baseline, not stream.certificate.history
    if not (known or is_first):
        return None
    label = None if known is None else known.label
    return regression.baseline(stream.network, stream.loss, examples.labels, label)


def _class_counts(stream: Stream, examples: Examples) -> dict[str, int]:
    if stream.encoder.classes is None:
        return {}
    counts = np.bincount(examples.labels[examples.labels >= 0]).tolist()
    return {str(label): count for label, count in zip(stream.encoder.classes, counts, strict=False)}
