"""One update: train the next stage on a batch, and score the stored ones on it."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax import bounds
from rpb_jax import data as data_sets
from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.keys import Purpose, derive, threefry_key
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates.accounting import float64_on_host
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.stream import BatchEvidence, StreamCertificate, certify_update
from rpb_jax.data import Dataset, Examples, Sample
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian, kl_divergence
from rpb_jax.runs import inputs, presets, stored_model
from rpb_jax.runs.fitting import check_kl_is_sane
from rpb_jax.runs.measuring import model_assumption
from rpb_jax.runs.outcomes import coins, sampled_losses
from rpb_jax.streams import repeats
from rpb_jax.streams.state import BUDGET_FIELDS, Stream
from rpb_jax.training.loop import DivergedError, train_stage
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Goal, Trainer

MAX_SCORED = 32
# Stands for an optax optimizer among stored settings.
OWN_OPTIMIZER = "optax"
FALSE_ALARM_RATE = 0.001
# A stage is trained as if it will be scored on this many batches like its own.
_BATCHES_AHEAD = 8
_SHAPE_THE_FIRST_PRIOR = ("prior_std", "prior_scale")


class Admitted(NamedTuple):
    """A batch that has passed every check. From here on it counts, whatever it holds."""

    stream: Stream
    network: Network
    examples: Examples
    test: Examples | None
    n_reserved: int
    hashes: np.ndarray
    recipe: Recipe | None
    max_scored: int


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
      batch: New examples, as for `train`. A test set that comes with them is only reported on.
      score_only: Tightens the existing stages' bounds and trains no new stage.
      max_scored: All but this many of the newest stages are retired, for good.
      **settings: Fields of `Recipe`, for this update.
    """
    admitted = admit(key, state, batch, score_only, max_scored, settings)
    updated, _ = apply(key, admitted)
    return updated, updated.certificate


def admit(
    key: jax.Array,
    stream: Stream,
    batch: Any,
    score_only: bool,
    max_scored: int,
    settings: Mapping[str, Any],
) -> Admitted:
    """Raises all refusals, before anything is learnt from the batch."""
    certificate, dataset = stream.certificate, inputs.as_dataset(batch)
    if max_scored < 1:
        raise RpbError(f"max_scored must be at least 1, not {max_scored}")
    if score_only and not certificate.stages:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")
    if not score_only:
        certificate.budget.weight(len(certificate.stages) + 1)
    if stream.loss.name != certificate.loss:
        raise RpbError(f"the stream certifies the loss {certificate.loss!r}: pass it as `loss`")
    for name in _SHAPE_THE_FIRST_PRIOR if certificate.stages else ():
        if name in settings and settings[name] != stream.settings.get(name):
            raise RpbError(f"{name} is fixed when a stream starts")

    if stream.encoder is None:
        stream, sample = _begun(key, stream, dataset, settings)
        examples, test, n_reserved = sample.train, sample.test, sample.n_reserved
    else:
        examples, n_reserved = stream.encoder.examples(dataset.x, dataset.y), 0
        has_test = dataset.x_test is not None
        test = stream.encoder.examples(dataset.x_test, dataset.y_test) if has_test else None
    hashes = repeats.encoded_hashes(examples)
    repeats.check(stream.seen, hashes)
    assert stream.network is not None
    _, recipe = _defaults(stream, dataset, examples.input_shape, settings)
    Trainer(stream.network, recipe, stream.loss).check()
    return Admitted(
        stream,
        stream.network,
        examples,
        test,
        n_reserved,
        hashes,
        None if score_only else recipe,
        max_scored,
    )


def apply(key: jax.Array, batch: Admitted) -> tuple[Stream, BatchEvidence]:
    """Trains, scores and certifies."""
    stream, previous = batch.stream, batch.stream.certificate
    key = jax.random.fold_in(threefry_key(key), len(previous.history))
    # Fed in pieces of one shape, so that no batch size needs a compilation of its own.
    feed = Feed(batch.examples, Devices.all(), resident=False)
    scorer = Scorer(batch.network, feed.devices)

    newest = len(previous.stages) + (batch.recipe is not None)
    active = [t for t, stage in enumerate(previous.stages, 1) if not stage.retired]
    scored = [*active, *range(len(previous.stages) + 1, newest + 1)][-batch.max_scored :]
    needed = {*scored, *(t - 1 for t in scored), previous.best_stage}
    posteriors = {t: stream.posteriors[t] for t in needed if t <= len(previous.stages)}
    kl = test_error = None
    if batch.recipe is not None:
        trainer = Trainer(batch.network, batch.recipe, stream.loss)
        posteriors[newest] = _trained(key, newest, trainer, posteriors[newest - 1], feed, previous)
        kl = kl_divergence(posteriors[newest], posteriors[newest - 1])
        if batch.test is not None:
            test_error = _test_error(key, scorer, posteriors[newest], batch.test, stream.loss)

    rows = range(batch.n_reserved, len(batch.examples))
    counts, errors = dict.fromkeys(scored, Counts()), 0.0
    for draw in range(previous.budget.draws if rows else 0):
        by_stage = {0: np.zeros(len(rows))}  # Stage 1 has no reference.
        for t in needed - {0}:
            stage_key = derive(key, Purpose.MEASURE, t)
            by_stage[t] = sampled_losses(
                stage_key, scorer, posteriors[t], feed, rows, stream.loss, draw=draw
            )
        for t in scored:
            u = coins(derive(key, Purpose.COIN, t), rows, draw)
            counts[t] += Counts.of(u < by_stage[t], u < by_stage[t - 1])
        errors += float(by_stage[previous.best_stage].sum(dtype=np.float64))
    if previous.stages:
        _warn_of_drift(previous, errors / (len(rows) * previous.budget.draws), len(rows))

    evidence = BatchEvidence(
        n=len(batch.examples),
        n_reserved=batch.n_reserved,
        kl=kl,
        counts=counts,
        test_error=test_error,
    )
    certificate = certify_update(previous, evidence)
    retired = [t for t, stage in enumerate(certificate.stages, 1) if stage.retired]
    if retired:
        # A scored stage's bound can rise, and a retired one then become the best again.
        fallback = min(reversed(retired), key=lambda t: certificate.stages[t - 1].tightest)
        posteriors[fallback] = stream.posteriors[fallback]
    seen = repeats.remember(stream.seen, batch.hashes)
    return dataclasses.replace(
        stream, certificate=certificate, posteriors=posteriors, seen=seen
    ), evidence


def _begun(
    key: jax.Array, stream: Stream, dataset: Dataset, settings: Mapping[str, Any]
) -> tuple[Stream, Sample]:
    """The stream with the preprocessing, the network and π_0 that its first batch gives it."""
    sample = data_sets.prepare(
        dataset,
        seed=int(jax.random.bits(derive(key, Purpose.SHUFFLE), dtype=np.uint32)),
        classes=stream.classes,
        scaling=stream.scaling or inputs.default_scaling(stream.model, dataset),
        regression=stream.loss.regression,
    )
    preset, recipe = _defaults(stream, dataset, sample.encoder.input_shape, settings)
    model = inputs.with_default(stream.model, preset)
    network = stored_model.network_for(key, model, sample.encoder)
    if network.brings_weights and stream.scaling is None:
        return _begun(key, dataclasses.replace(stream, scaling="none"), dataset, settings)
    assumptions = (*stream.certificate.assumptions, *sample.assumptions, model_assumption(network))
    stream = dataclasses.replace(
        stream,
        certificate=dataclasses.replace(stream.certificate, assumptions=assumptions),
        posteriors={0: recipe.first_prior(network)},
        network=network,
        encoder=sample.encoder,
        model=model,
    )
    return stream, sample


def _test_error(
    key: jax.Array, scorer: Scorer, posterior: Gaussian, test: Examples, loss: Loss
) -> float | None:
    feed, test_key = Feed(test, Devices.all(), resident=False), derive(key, Purpose.MEASURE_TEST)
    try:
        losses = sampled_losses(test_key, scorer, posterior, feed, range(len(test)), loss)
    except RpbError as error:
        # No bound uses the test set, so it must not hold up an update that has begun.
        warnings.warn(f"On the test set, {error}.", RpbWarning, stacklevel=4)
        return None
    return float(losses.mean(dtype=np.float64))


def _defaults(
    stream: Stream, dataset: Dataset, input_shape: tuple[int, ...], settings: Mapping[str, Any]
) -> tuple[presets.Preset, Recipe]:
    task = presets.Task(dataset.name, len(dataset.y), 0, input_shape)
    preset = presets.stream_preset_for(stream.preset, task)
    chosen = {**stream.settings, **settings}
    if chosen.get("optimizer") == OWN_OPTIMIZER:
        raise RpbError("the stream started with an optax optimizer: pass `optimizer` in every call")
    recipe, others = presets.recipe_with(preset, chosen)
    for name in others:
        reason = (
            "is fixed when a stream starts"
            if name in BUDGET_FIELDS
            else "is no setting of a stream"
        )
        raise RpbError(f"{name} {reason}")
    return preset, recipe


def _trained(
    key: jax.Array,
    t: int,
    trainer: Trainer,
    prior: Gaussian,
    feed: Feed,
    previous: StreamCertificate,
) -> Gaussian:
    n, recipe, budget = len(feed.source), trainer.recipe, previous.budget
    on_excess = budget.gamma > 0 and (
        recipe.excess == "always" or (recipe.excess == "later" and t > 1)
    )
    goal = Goal(
        n_eval=n * min(_BATCHES_AHEAD, (budget.horizon or math.inf) - t + 1),
        steps=recipe.steps(n),
        gamma=budget.gamma if on_excess else 0.0,
        kl_weight=recipe.kl_weight,
        delta=budget.delta,
    )
    stage_key, reference = derive(key, Purpose.TRAIN, t), prior if on_excess else None
    try:
        posterior, _ = train_stage(
            stage_key, trainer, prior, feed, range(n), goal, reference=reference
        )
        check_kl_is_sane(t, posterior, prior, goal)
    except (DivergedError, MemoryError, jax.errors.JaxRuntimeError) as error:
        # The update has begun and its settings are fixed, so the batch counts as it is.
        cause = str(error).partition("\n")[0]
        warnings.warn(f"{cause}. Stage {t} repeats stage {t - 1}.", RpbWarning, stacklevel=4)
        return prior
    return posterior


def _warn_of_drift(previous: StreamCertificate, error: float, n: int) -> None:
    with float64_on_host():
        at_least = float(bounds.kl_bound(min(error, 1), n=n, delta=FALSE_ALARM_RATE, side="lower"))
    if at_least > previous.tightest:
        warnings.warn(
            f"The data may have drifted: stage {previous.best_stage} was certified at "
            f"{previous.tightest:.4f}, but has an error of {error:.4f} on this batch. While the "
            f"certificate holds, at most {FALSE_ALARM_RATE:.1%} of batches raise this alarm. After "
            "a drift no certificate of this stream holds: start a new one.",
            RpbWarning,
            stacklevel=4,
        )
