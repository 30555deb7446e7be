"""Every refusal of a batch, raised before anything is learnt from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.base.arguments import check_instance, checked
from rpb_jax.base.errors import RpbError
from rpb_jax.data import Dataset, Examples, Reading, Sample, doubts, inspection
from rpb_jax.data.messages import warn
from rpb_jax.data.sample import shuffle, without_unlabelled_test
from rpb_jax.data.table import CellRules
from rpb_jax.engine import presets, stages
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.preparing import Preparer, as_begun, model_assumption
from rpb_jax.engine.presets import Problem
from rpb_jax.engine.provenance import OWN_LEARNER
from rpb_jax.networks.pinning import Pinned
from rpb_jax.randomness.keys import Purpose, derive, private_key
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream, recipe_settings
from rpb_jax.training import Learner, own_functions
from rpb_jax.training.losses import probes_of

_SHAPE_THE_FIRST_PRIOR = ("prior_std", "prior_scale", "posterior")


class Admitted(NamedTuple):
    """A batch that has passed every check. From here on it counts, whatever it holds.

    Attributes:
      stream: The stream before it, but with the encoder, network and π_0 of a first batch.
      examples: The batch.
      test: A test set that came with it.
      n_reserved: The first examples, which the preprocessing was fitted on.
      hashes: What later batches will know it by.
      learner: Trains the new stage; None if the batch is only scored.
      max_scored: How many of the newest stages are scored.
      reading: What was understood of its source.
      assumptions: What the user declared about it.
    """

    stream: Stream
    examples: Examples
    test: Examples | None
    n_reserved: int
    hashes: repeats.BatchHashes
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
        if settings[name] != stream.settings.get(name) != own_functions.kind_of(name):
            raise RpbError(f"{name} is fixed when a stream starts")

    if certificate.stages:
        reading, examples, test = _inspect_later_batch(dataset, stream)
        n_reserved = 0
    else:
        stream, sample = _with_first_batch(key, stream, dataset, settings)
        examples, test, n_reserved = sample.train, sample.test, sample.n_reserved
        assert sample.reading is not None
        reading = sample.reading
    inspection.announced(reading)
    stream = _with_same_functions(stream)

    hashes = repeats.hashes_of(stream.encoder, dataset, examples)
    is_own = not stream.network.is_built_in or stream.network.brings_weights
    problem = Problem.of(stream.encoder, len(examples), dataset.name, own_model=is_own)
    recipe = _config(stream, problem, settings).recipe
    learner = stages.learner_for(stream.learner, stream.network, recipe, stream.loss)
    if not stream.posteriors:
        stream = dataclasses.replace(stream, posteriors={0: stages.first_prior(key, learner)})
    trains = None if score_only else learner
    declared = (*reading.assumptions, *doubts.assumptions(dataset.read_options))
    return Admitted(
        stream, examples, test, n_reserved, hashes, trains, max_scored, reading, declared
    )


def _inspect_later_batch(
    dataset: Dataset, stream: Stream
) -> tuple[Reading, Examples, Examples | None]:
    """Its account, examples and test set. It is inspected, and compared with earlier ones."""
    encoder = stream.encoder
    dataset, remarks = without_unlabelled_test(dataset, encoder)
    examples = encoder.examples(dataset.x, dataset.y)
    test = None if dataset.x_test is None else encoder.examples(dataset.x_test, dataset.y_test)
    as_used = dataclasses.replace(dataset, x=encoder.read(dataset.x))
    found = inspection.inspect(as_used)
    hashes = repeats.hashes_of(encoder, dataset, examples.at(found.rows))
    raised = (*found.doubts, *repeats.came_before(stream.seen, hashes))
    doubts.refuse(raised, dataset.read_options, has_classes=True, unusable=doubts.FIXED_BY_TRAINING)
    for message in remarks:
        warn(message)
    rows = repeats.drop_earlier_copies(stream.seen, encoder, as_used, found.rows)
    found = found._replace(copies=found.copies._replace(rows=rows))
    reading = inspection.of_examples(as_used, encoder, found)
    reading = dataclasses.replace(reading, warnings=(*reading.warnings, *remarks))
    return reading, examples.at(rows), None if test is None else test.at(found.copies.test_rows)


def _with_first_batch(
    key: jax.Array, stream: Stream, dataset: Dataset, settings: Mapping[str, Any]
) -> tuple[Stream, Sample]:
    """The stream with the preprocessing and the network that its first batch gives it."""
    loss, encoder = stream.loss.for_labels(dataset.y.shape[1:]), stream.encoder
    shuffle_key = derive(key if stream.by_seed_alone else private_key(key), Purpose.SHUFFLE)
    shuffled = shuffle(
        dataset,
        seed=int(jax.random.bits(shuffle_key, dtype=np.uint32)),
        classes=stream.classes,
        regression=loss.regression,
        feature_map=stream.feature_map,
        rules=CellRules.CURRENT if encoder is None else encoder.cell_rules,
        by_seed_alone=stream.by_seed_alone,
        copy_rule=stream.copy_rule,
        unusable=("group_column",),
    )
    if encoder is not None:  # The update was interrupted, and has stored its start.
        encoder.check_options(dataset.read_options)
        sample = shuffled.encoded_by(encoder, None)
        network, sample = as_begun(stream.network, sample, loss, stream.scaling, None)
        return dataclasses.replace(stream, network=network, reading=sample.reading), sample

    preparer = Preparer(key, shuffled, stream.model, loss, stream.scaling)
    config = _config(stream, preparer.problem(), settings)
    if isinstance(name := stream.model.definition, str):
        config = dataclasses.replace(config, model=name)
    network, sample = preparer.prepare(config)
    certificate, budget = stream.certificate, stream.certificate.budget
    assumptions = (*certificate.assumptions, *sample.assumptions, model_assumption(network))
    assumptions += () if stream.learner is None else (OWN_LEARNER,)
    if budget.inequality == "betting":
        is_real_valued = loss.pinned(network).is_real_valued(network)
        budget = dataclasses.replace(budget, keeps_values=is_real_valued)
    definition = preparer.built_in_model(config) or stream.model.definition
    return dataclasses.replace(
        stream,
        certificate=dataclasses.replace(certificate, assumptions=assumptions, budget=budget),
        network=network,
        encoder=sample.encoder,
        model=dataclasses.replace(stream.model, definition=definition),
        loss_probes=probes_of(loss, network),
        reading=sample.reading,
        copy_rule=sample.copy_rule,
        scaling=stream.scaling or ("none" if network.brings_weights else None),
    ), sample


def _with_same_functions(stream: Stream) -> Stream:
    """The stream with its loss pinned. All batches must be scored by one model and one loss."""
    stream.network.check_unchanged()
    loss = stream.loss.for_labels(stream.encoder.label_shape).pinned(stream.network)
    if isinstance(stream.loss.function, Pinned) and loss.function != stream.loss.function:
        raise RpbError(f"the loss {loss.name!r} computes something else than in earlier batches")
    return dataclasses.replace(stream, loss=loss)


def _config(stream: Stream, problem: Problem, settings: Mapping[str, Any]) -> RunConfig:
    chosen = {**stream.settings, **settings}
    for name, value in chosen.items():
        if own_functions.is_description(value) and name != "posterior":
            raise RpbError(f"the stream started with its own {name}: pass `{name}` in every call")
    return presets.stream_preset_for(stream.preset, problem).with_settings(**chosen)
