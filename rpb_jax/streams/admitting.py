"""Every refusal of a batch, raised before anything is learnt from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.arguments import check_instance, checked
from rpb_jax.data import Dataset, Encoder, Examples, Reading, Sample, doubts, inspection
from rpb_jax.data.messages import warn
from rpb_jax.data.sample import without_unlabelled_test
from rpb_jax.engine import presets, stages
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.preparing import Preparer, model_assumption
from rpb_jax.engine.presets import Problem
from rpb_jax.engine.provenance import OWN_LEARNER
from rpb_jax.engine.spec import own_learner
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive, private_key
from rpb_jax.networks import Network
from rpb_jax.streams import repeats
from rpb_jax.streams.state import Stream, recipe_settings
from rpb_jax.training import GradientLearner, Learner

# Stand for an optimizer and for any other function of the user's own among stored settings.
OWN_OPTIMIZER, OWN_FUNCTION = "optax", "function"
_SHAPE_THE_FIRST_PRIOR = ("prior_std", "prior_scale", "posterior")


class Admitted(NamedTuple):
    """A batch that has passed every check. From here on it counts, whatever it holds.

    Attributes:
      stream: The stream before it, but with the encoder, network and π_0 of a first batch.
      examples: The batch.
      test: A test set that came with it.
      n_reserved: The first examples, which the preprocessing was fitted on.
      hashes: A hash of each example.
      learner: Trains the new stage; None if the batch is only scored.
      max_scored: How many of the newest stages are scored.
      reading: What was understood of its source.
      assumptions: What the user declared about it.
    """

    stream: Stream
    examples: Examples
    test: Examples | None
    n_reserved: int
    hashes: np.ndarray
    learner: Learner | None
    max_scored: int
    reading: Reading
    assumptions: tuple[str, ...]


def admit(
    key: jax.Array,
    stream: Stream,
    dataset: Dataset,
    score_only: bool,
    max_scored: int,
    settings: Mapping[str, Any],
) -> Admitted:
    """Checks a batch and its settings against the stream, and encodes it."""
    check_instance("state", stream, Stream)
    certificate, settings = stream.certificate, recipe_settings(settings)
    if checked("max_scored", max_scored, int) < 1:
        raise RpbError(f"max_scored must be at least 1, not {max_scored}")
    if checked("score_only", score_only, bool) and not certificate.stages:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")
    if not score_only:
        certificate.budget.weight(len(certificate.stages) + 1)
    if stream.loss.name != certificate.loss:
        raise RpbError(f"the stream certifies the loss {certificate.loss!r}: pass it as `loss`")
    if dataset.groups is not None or dataset.subgroups:
        raise RpbError("a stream has no groups or subgroups: use `rpb train` for those")
    for name in settings.keys() & _SHAPE_THE_FIRST_PRIOR if certificate.stages else ():
        if settings[name] != stream.settings.get(name) != OWN_FUNCTION:
            raise RpbError(f"{name} is fixed when a stream starts")

    if stream.encoder is None or stream.network is None:
        stream, sample = _started(key, stream, dataset, settings)
        examples, test, n_reserved = sample.train, sample.test, sample.n_reserved
        reading = sample.reading
    else:
        (reading, examples, test), n_reserved = _inspected(dataset, stream.encoder), 0
    assert reading is not None
    inspection.announced(reading)
    assert stream.network is not None
    stream = _with_same_functions(stream, stream.network)
    assert stream.network is not None and stream.encoder is not None
    hashes = repeats.hashes_of(stream.encoder, dataset, examples)
    doubts.refuse(repeats.came_before(stream.seen, hashes), dataset.read_options)

    is_own = not stream.network.is_stock or stream.network.brings_weights
    problem = Problem.of(stream.encoder, len(examples), dataset.name, own_model=is_own)
    learner = _learner(stream, _config(stream, problem, settings))
    if not stream.posteriors:
        first = stages.first_prior(private_key(key, stream._format), learner)
        stream = dataclasses.replace(stream, posteriors={0: first})
    trains = None if score_only else learner
    declared = doubts.assumptions(dataset.read_options)
    return Admitted(
        stream, examples, test, n_reserved, hashes, trains, max_scored, reading, declared
    )


def _inspected(dataset: Dataset, encoder: Encoder) -> tuple[Reading, Examples, Examples | None]:
    """A later batch's account, examples and test set. It is inspected as a first batch would be."""
    dataset, remarks = without_unlabelled_test(dataset, encoder)
    examples = encoder.examples(dataset.x, dataset.y)
    test = None if dataset.x_test is None else encoder.examples(dataset.x_test, dataset.y_test)
    as_used = dataclasses.replace(dataset, x=encoder._used(dataset.x))
    found = inspection.inspect(as_used)
    doubts.refuse(found.doubts, dataset.read_options, has_classes=True)
    for message in remarks:
        warn(message)
    reading = inspection.of_examples(as_used, encoder, found)
    reading = dataclasses.replace(reading, warnings=(*reading.warnings, *remarks))
    return reading, examples.at(found.rows), test


def _started(
    key: jax.Array, stream: Stream, dataset: Dataset, settings: Mapping[str, Any]
) -> tuple[Stream, Sample]:
    """The stream with the preprocessing and the network that its first batch gives it."""
    arguments = dataset, stream.model, stream.loss, stream._format, stream.feature_map
    preparer = Preparer(*arguments, encoder=stream.encoder)  # An interrupted update has stored one.
    shuffle_key = derive(private_key(key, stream._format), Purpose.SHUFFLE)
    seed = int(jax.random.bits(shuffle_key, dtype=np.uint32))
    early = {"seed": seed, "classes": stream.classes, "scaling": stream.scaling}
    problem = preparer.problem(RunConfig(**early))  # type: ignore[arg-type]
    config = _config(stream, problem, settings).with_settings(**early)
    sample, network, model, _ = preparer.prepare(key, config)
    assumptions = (*stream.certificate.assumptions, *sample.assumptions, model_assumption(network))
    assumptions += () if stream.learner is None else (OWN_LEARNER,)
    budget = stream.certificate.budget
    if stream._format.keeps_loss_values and budget.inequality == "betting":
        is_real = preparer.loss.pinned(network).is_real_valued(network)
        budget = dataclasses.replace(budget, keeps_values=is_real)
    return dataclasses.replace(
        stream,
        certificate=dataclasses.replace(stream.certificate, assumptions=assumptions, budget=budget),
        network=network,
        encoder=sample.encoder,
        model=model,
        scaling=stream.scaling or ("none" if network.brings_weights else None),
    ), sample


def _with_same_functions(stream: Stream, network: Network) -> Stream:
    """The stream with its loss pinned. All batches must be scored by one model and one loss."""
    network.check_unchanged()
    assert stream.encoder is not None
    loss = stream.loss.for_labels(stream.encoder.label_shape).pinned(network)
    if (
        isinstance(stream.loss.function, type(loss.function))
        and loss.function != stream.loss.function
    ):
        raise RpbError(f"the loss {loss.name!r} computes something else than in earlier batches")
    return dataclasses.replace(stream, loss=loss)


def _config(stream: Stream, problem: Problem, settings: Mapping[str, Any]) -> RunConfig:
    chosen = {**stream.settings, **settings}
    for name, value in chosen.items():
        if (
            isinstance(value, str)
            and value in (OWN_OPTIMIZER, OWN_FUNCTION)
            and name != "posterior"
        ):
            raise RpbError(f"the stream started with its own {name}: pass `{name}` in every call")
    preset = presets.stream_preset_for(stream.preset, problem, stream._format)
    return preset.with_settings(**chosen)


def _learner(stream: Stream, config: RunConfig) -> Learner:
    assert stream.network is not None
    stock = GradientLearner(stream.network, config.recipe, stream.loss)
    stock.check()
    return stock if stream.learner is None else own_learner(stream.learner, stream.network)
