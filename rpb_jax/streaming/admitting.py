"""Every refusal of a batch, raised before anything is learnt from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.base.arguments import check_instance, convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.data import Dataset, Examples, Reading, Sample, doubts, inspection, readings
from rpb_jax.data.held_out import drop_unlabelled_test_set
from rpb_jax.data.messages import warn
from rpb_jax.data.sample import shuffle_dataset
from rpb_jax.data.table import CellRules
from rpb_jax.engine import presets, stages
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.preparing import Preparer, restore_units_and_reserved, state_model_assumption
from rpb_jax.engine.presets import Problem
from rpb_jax.engine.provenance import OWN_LEARNER_ASSUMPTION
from rpb_jax.networks.pinning import Pinned
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream, read_update_settings
from rpb_jax.training import Learner, own_functions
from rpb_jax.training.losses import compute_loss_probes

_SETTINGS_OF_FIRST_PRIOR = ("prior_std", "prior_scale", "posterior")


class Admitted(NamedTuple):
    """A batch that has passed every check. From here on it counts, whatever it holds.

    Attributes:
      stream: The stream before it, but with the encoder, network and π_0 of a first batch.
      examples: The batch.
      test: A test set that came with it.
      n_reserved: The first examples, which the preprocessing was fitted on.
      hashes: Those by which a repeat of it will be recognised.
      learner: Trains the new stage; None if the batch is only scored.
      max_scored: How many of the newest stages are scored.
      reading: The record of how its source was read, with any warnings and assumptions.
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


class _EncodedBatch(NamedTuple):
    """A batch as the model takes it. The fields are those of `Admitted`."""

    examples: Examples
    test: Examples | None
    n_reserved: int
    reading: Reading


def admit(
    key: jax.Array,
    stream: Stream,
    dataset: Dataset,
    score_only: bool,
    max_scored: int,
    settings: Mapping[str, Any],
) -> Admitted:
    """Checks a batch and its settings against the stream, and encodes it.

    A first batch also gives the stream its preprocessing, its network and π_0. The arguments are
    those of `update`.
    """
    check_instance("state", stream, Stream)
    settings = read_update_settings(settings)
    _check_update_is_allowed(stream, dataset, score_only, max_scored)
    if stream.certificate.stages:
        _check_same_first_prior(stream, settings)
        batch = _encode_later_batch(dataset, stream)
    else:
        stream, sample = _prepare_first_batch(key, stream, dataset, settings)
        assert sample.reading is not None
        batch = _EncodedBatch(sample.train, sample.test, sample.n_reserved, sample.reading)
    readings.log_reading(batch.reading)
    stream = _pin_stream_loss(stream)

    hashes = repeats.hash_batch(stream.encoder, dataset, batch.examples)
    is_users_model = not stream.network.is_built_in or stream.network.brings_weights
    problem = Problem.of(
        stream.encoder, len(batch.examples), dataset.name, own_model=is_users_model
    )
    recipe = _configure_update(stream, problem, settings).recipe
    learner = stages.choose_learner(stream.learner, stream.network, recipe, stream.loss)
    if not stream.posteriors:
        stream = dataclasses.replace(stream, posteriors={0: stages.make_first_prior(key, learner)})
    return Admitted(
        stream=stream,
        examples=batch.examples,
        test=batch.test,
        n_reserved=batch.n_reserved,
        hashes=hashes,
        learner=None if score_only else learner,
        max_scored=max_scored,
        reading=batch.reading,
        assumptions=(
            *batch.reading.assumptions,
            *doubts.describe_declarations(dataset.read_options),
        ),
    )


def _check_update_is_allowed(
    stream: Stream, dataset: Dataset, score_only: bool, max_scored: int
) -> None:
    """Refuses an update that this stream cannot make, whatever the batch's rows hold."""
    certificate = stream.certificate
    if convert_argument("max_scored", max_scored, int) < 1:
        raise RpbError(f"max_scored must be at least 1, not {max_scored}")
    if convert_argument("score_only", score_only, bool) and not certificate.stages:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")
    if not score_only:
        certificate.budget.weight(len(certificate.stages) + 1)  # Refuses a stage past the horizon.
    if stream.loss.name != certificate.loss:
        raise RpbError(f"the stream certifies the loss {certificate.loss!r}: pass it as `loss`")
    if dataset.groups is not None or dataset.subgroups:
        raise RpbError("a stream has no groups or subgroups: use `rpb train` for those")


def _check_same_first_prior(stream: Stream, settings: Mapping[str, Any]) -> None:
    """Refuses to change a setting that π_0 was made with."""
    for name in _SETTINGS_OF_FIRST_PRIOR:
        if name not in settings:
            continue
        at_start = stream.settings.get(name)
        # A stored stream keeps only a description of the user's own function, to be passed again.
        is_only_described = at_start == own_functions.name_function_kind(name)
        if settings[name] != at_start and not is_only_described:
            raise RpbError(f"{name} is fixed when a stream starts")


def _encode_later_batch(dataset: Dataset, stream: Stream) -> _EncodedBatch:
    """Encodes a batch after the first with the stream's encoder, and inspects it.

    It is refused if it raises a doubt that no option settles: a sign that its rows are not new and
    independent. A handful of rows that are copies of earlier ones are left out.
    """
    encoder = stream.encoder
    dataset, remarks = drop_unlabelled_test_set(dataset, encoder)
    examples = encoder.examples(dataset.x, dataset.y)
    test = None if dataset.x_test is None else encoder.examples(dataset.x_test, dataset.y_test)

    as_used = dataclasses.replace(dataset, x=encoder.read(dataset.x))
    found = inspection.inspect_dataset(as_used)
    hashes = repeats.hash_batch(encoder, dataset, examples.at(found.rows))
    raised = (*found.doubts, *repeats.find_repeats_of_earlier_batches(stream.seen, hashes))
    doubts.refuse_open_doubts(
        raised, dataset.read_options, has_classes=True, unusable=doubts.FIXED_BY_TRAINING
    )
    for message in remarks:
        warn(message)

    rows = repeats.drop_earlier_copies(stream.seen, encoder, as_used, found.rows)
    found = found._replace(copies=found.copies._replace(rows=rows))
    reading = readings.make_reading_of_examples(as_used, encoder, found)
    return _EncodedBatch(
        examples=examples.at(rows),
        test=None if test is None else test.at(found.copies.test_rows),
        n_reserved=0,
        reading=dataclasses.replace(reading, warnings=(*reading.warnings, *remarks)),
    )


def _prepare_first_batch(
    key: jax.Array, stream: Stream, dataset: Dataset, settings: Mapping[str, Any]
) -> tuple[Stream, Sample]:
    """Shuffles the first batch, fits the preprocessing on a slice of it, and builds the network.

    Returns the stream with both, and the encoded batch. The stream also records how the batch was
    read (`reading`), and the loss's values on made-up outputs (`loss_probes`), by which a changed
    loss is noticed later. A stream of format 1 is `by_seed_alone`: its shuffle comes from the key
    alone, with no hash of the data.
    """
    loss = stream.loss.for_labels(dataset.y.shape[1:])
    encoder = stream.encoder
    shuffle_key = derive_key(
        key if stream.by_seed_alone else derive_private_key(key), Purpose.SHUFFLE
    )
    shuffled = shuffle_dataset(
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
        sample = shuffled.encode_with(encoder, n_fitted=None)
        network, sample = restore_units_and_reserved(
            stream.network, sample, loss, stream.scaling, n_encoded=None
        )
        return dataclasses.replace(stream, network=network, reading=sample.reading), sample

    preparer = Preparer(key, shuffled, stream.model, loss, stream.scaling)
    config = _configure_update(stream, preparer.describe_problem(), settings)
    if isinstance(stream.model.definition, str):
        config = dataclasses.replace(config, model=stream.model.definition)
    network, sample = preparer.prepare(config)

    certificate = stream.certificate
    assumptions = (*certificate.assumptions, *sample.assumptions, state_model_assumption(network))
    if stream.learner is not None:
        assumptions += (OWN_LEARNER_ASSUMPTION,)
    budget = certificate.budget
    if budget.inequality == "betting":
        is_real_valued = loss.pinned(network).is_real_valued(network)
        budget = dataclasses.replace(budget, keeps_values=is_real_valued)
    definition = preparer.name_built_in_model(config) or stream.model.definition
    default_scaling = "none" if network.brings_weights else None
    prepared = dataclasses.replace(
        stream,
        certificate=dataclasses.replace(certificate, assumptions=assumptions, budget=budget),
        network=network,
        encoder=sample.encoder,
        model=dataclasses.replace(stream.model, definition=definition),
        loss_probes=compute_loss_probes(loss, network),
        reading=sample.reading,
        copy_rule=sample.copy_rule,
        scaling=stream.scaling or default_scaling,
    )
    return prepared, sample


def _pin_stream_loss(stream: Stream) -> Stream:
    """Returns the stream with its loss pinned to the program that it traces to now.

    All batches must be scored by one model and one loss, so it refuses if either has changed. A
    pinned function carries a hash of its traced program, by which a change is noticed.
    """
    stream.network.check_unchanged()
    loss = stream.loss.for_labels(stream.encoder.label_shape).pinned(stream.network)
    if isinstance(stream.loss.function, Pinned) and loss.function != stream.loss.function:
        raise RpbError(f"the loss {loss.name!r} computes something else than in earlier batches")
    return dataclasses.replace(stream, loss=loss)


def _configure_update(stream: Stream, problem: Problem, settings: Mapping[str, Any]) -> RunConfig:
    """Returns the stream's preset, overridden by its own settings and then by this update's."""
    chosen = {**stream.settings, **settings}
    for name, value in chosen.items():
        # The family of posteriors is needed for π_0 alone.
        if own_functions.is_description(value) and name != "posterior":
            raise RpbError(f"the stream started with its own {name}: pass `{name}` in every call")
    return presets.make_stream_config(stream.preset, problem).with_settings(**chosen)
