"""One update: train the next stage on a batch, score the stored ones on it, and certify."""

import dataclasses
import hashlib
import warnings
from typing import Unpack

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import suspend_users_mesh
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
from rpb_jax.data.read_keywords import DataKeywords
from rpb_jax.engine import counting, inputs, regression, stages
from rpb_jax.engine.counting import CountRequest, Meter
from rpb_jax.engine.keywords import DataLike, RecipeKeywords
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import derive_private_key
from rpb_jax.streaming import repeats
from rpb_jax.streaming.admitting import Admitted, admit
from rpb_jax.streaming.state import Stream
from rpb_jax.training import StageTask
from rpb_jax.training.divergence import DivergedError

MAX_SCORED = 32
# A stage is trained as if it will be scored on this many batches like its own.
_BATCHES_TO_TRAIN_FOR = 8


class BatchKeywords(RecipeKeywords, DataKeywords, total=False):
    """The `**settings` of `update`."""


@suspend_users_mesh()
def update(
    key: jax.Array,
    state: Stream,
    batch: DataLike,
    *,
    score_only: bool = False,
    max_scored: int = MAX_SCORED,
    **settings: Unpack[BatchKeywords],
) -> tuple[Stream, StreamCertificate]:
    """Adds a batch to a stream, and returns the new stream and its certificate.

    It trains the next stage from the last posterior, scores the stored stages on the batch, and
    certifies again. All certificates of all dates hold together. The settings, the next batch's
    size and when to stop may depend on all earlier batches.

    Every example must enter exactly once, so always go on from the result: dropping it for its
    bound voids the stream. A batch is refused, before anything is learnt from it, if it would train
    a stage past the horizon or if it repeats earlier rows beyond chance. Once admitted it counts:
    if training diverges or runs out of memory, the new stage repeats the one before.

    Args:
      key: A JAX key. Updates derive independent keys from it, so the same one may be reused.
      state: From `start` or from the last update.
      batch: New examples, as for `train`. A file is read as the first one was. A test set that
        comes with them is only reported on. The preprocessing is fitted on a slice of the first
        batch; later ones may have any size, and may lack classes.
      score_only: Tightens the existing stages' bounds and trains no new stage. Decide this before
        looking at the batch. It is allowed past the horizon.
      max_scored: All but this many of the newest stages are retired, for good. They keep their
        bounds, but only the best keeps its weights.
      **settings: Fields of `Recipe`, for this update, and options for reading the file.
    """
    recipe = dict(settings)
    read_options = inputs.pop_given(recipe, inputs.READ_OPTIONS)
    # `admit` refuses a state that is no stream.
    encoder = getattr(state, "encoder", None)
    model = getattr(state, "model", None)
    dataset = inputs.as_dataset(batch, read_options, encoder, model=model)
    admitted = admit(key, state, dataset, score_only, max_scored, recipe)
    updated, _ = apply_batch(key, admitted)
    return updated, updated.certificate


def apply_batch(key: jax.Array, batch: Admitted) -> tuple[Stream, BatchEvidence]:
    """Trains any new stage on an admitted batch, scores the stages on it, and certifies.

    Returns the new stream, and the evidence from which its certificate can be computed again.
    """
    stream = batch.stream
    previous = stream.certificate
    batch_number = len(previous.history) + 1
    fingerprint = hashlib.sha256(batch.hashes.rows.astype("<u8").tobytes()).hexdigest()
    # Fed in pieces of one shape, so that no batch size needs a compilation of its own.
    examples = DeviceExamples(batch.examples, resident=False)
    draws_key = derive_batch_key(key, batch_number, fingerprint)
    scorer = Scorer(stream.network, examples.devices)
    meter = Meter(draws_key, scorer, examples, stream.loss, previous.budget.keeps_values)

    # The stream keeps the scored stages, their references, and the stage that was deployed so far.
    scored = _choose_scored_stages(batch)
    deployed = previous.best_stage
    t = len(previous.stages) + 1
    kept = {*scored, *(each - 1 for each in scored), deployed} - {t}
    posteriors = {each: stream.posteriors[each] for each in kept}
    held = stream.networks if previous.classifier == "single" else posteriors
    classifiers: dict[int, Classifier] = {each: held[each] for each in kept - {0}}

    kl = None
    log_ratio = None
    test_error = None
    if batch.learner is not None:
        prior = posteriors[t - 1]
        posteriors[t] = _train_stream_stage(
            derive_batch_key(key, batch_number), batch, prior, examples
        )
        classifiers[t], kl, log_ratio = stages.make_stage_classifier(
            draws_key, t, posteriors[t], prior, previous.classifier
        )
        test_error = _measure_test_error(meter, t, classifiers[t], batch.test)

    rows = range(batch.n_reserved, len(batch.examples))
    tallies = _tally_stages(meter, classifiers, scored, rows, previous)
    values = {each: tallies[each].values for each in scored}
    evidence = BatchEvidence(
        n=len(batch.examples),
        n_reserved=batch.n_reserved,
        kl=kl,
        log_ratio=log_ratio,
        test_error=test_error,
        counts={each: tallies[each].counts for each in scored},
        values={each: own for each, own in values.items() if own is not None},
        deployed_errors=tallies[deployed].counts.errors if deployed else None,
        class_counts=_count_batch_classes(stream, batch.examples),
        fingerprint=fingerprint,
        baseline=_measure_batch_baseline(stream, batch.examples),
        assumptions=batch.assumptions,
    )
    certificate = certify_update(previous, evidence)
    for alarm in certificate.alarms:
        warnings.warn(str(alarm), RpbWarning, stacklevel=3)
    networks = {each: own for each, own in classifiers.items() if isinstance(own, FixedNetwork)}
    updated = dataclasses.replace(
        stream,
        certificate=certificate,
        posteriors=posteriors,
        networks=networks,
        seen=repeats.remember(stream.seen, batch.hashes),
    )
    return updated, evidence


def derive_batch_key(key: jax.Array, number: int, fingerprint: str = "") -> jax.Array:
    """Derives the key of the batch with this number, counted from 1.

    Without a fingerprint it is the key for training. With the batch's, it is that of the draws for
    measuring, which so depend on the rows too.
    """
    return jax.random.fold_in(derive_private_key(key, fingerprint), number - 1)


def _choose_scored_stages(batch: Admitted) -> list[int]:
    """Lists the stages to score on a batch: the newest that are not retired, with any new one."""
    existing = batch.stream.certificate.stages
    active = [t for t, stage in enumerate(existing, 1) if not stage.retired]
    if batch.learner is not None:
        active.append(len(existing) + 1)
    return active[-batch.max_scored :]


def _train_stream_stage(
    key: jax.Array, batch: Admitted, prior: Posterior, examples: DeviceExamples
) -> Posterior:
    """Trains the next posterior on the batch. If training fails, it warns and returns the prior."""
    assert batch.learner is not None
    previous = batch.stream.certificate
    budget = previous.budget
    t = len(previous.stages) + 1
    batches = _BATCHES_TO_TRAIN_FOR
    if budget.horizon is not None:
        batches = min(batches, budget.horizon - t + 1)
    task = StageTask(
        number=t,
        chunk=range(len(examples)),
        n_eval=len(examples) * batches,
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


def _tally_stages(
    meter: Meter,
    classifiers: dict[int, Classifier],
    scored: list[int],
    rows: range,
    previous: StreamCertificate,
) -> dict[int, Tally]:
    """Counts the outcomes of each scored stage on these rows, beside the stage before it.

    The stage that had the lowest bound until now, and so was in use, is counted even if it is no
    longer scored. The drift alarm needs its error.
    """
    comparisons = []
    for t in scored:
        reference = t - 1 if t > 1 else None
        comparisons.append(CountRequest(t, rows, reference, previous.budget.gamma))
    deployed = previous.best_stage
    if deployed and deployed not in scored:
        comparisons.append(CountRequest(deployed, rows))
    tallies = {comparison.stage: Tally() for comparison in comparisons}
    for draws in counting.group_draws(previous.budget.draws):
        scores = meter.score_classifiers(classifiers, comparisons, draws)
        for comparison in comparisons:
            tallies[comparison.stage] += meter.tally(scores, comparison, draws)
    return tallies


def _measure_test_error(
    meter: Meter, t: int, classifier: Classifier, test: Examples | None
) -> float | None:
    """Returns stage t's mean loss on the test set; None without one, or if it cannot be scored."""
    if test is None:
        return None
    try:
        return meter.switch_to_test_set(test).measure_mean_loss(t, classifier)
    except RpbError as error:
        # No bound uses the test set, so it must not hold up an update that has begun.
        warnings.warn(f"On the test set, {error}.", RpbWarning, stacklevel=4)
        return None


def _measure_batch_baseline(stream: Stream, examples: Examples) -> Baseline | None:
    """For a regression, measures the loss on this batch of always giving the same answer.

    A stream keeps no targets, so that answer is the best constant of its first batch.
    """
    so_far = stream.certificate.baseline
    is_first_batch = not stream.certificate.history
    if so_far is None and not is_first_batch:
        return None
    constant = None if so_far is None else so_far.label
    return regression.measure_baseline(stream.network, stream.loss, examples.labels, constant)


def _count_batch_classes(stream: Stream, examples: Examples) -> dict[str, int]:
    """Counts the examples of each declared class, by its name. A regression has none."""
    if stream.encoder.classes is None:
        return {}
    # Classes after the last one that occurs get no count.
    counts = np.bincount(examples.labels[examples.labels >= 0]).tolist()
    return {str(label): count for label, count in zip(stream.encoder.classes, counts, strict=False)}
