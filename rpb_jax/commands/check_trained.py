"""`rpb check` for a run or a stream: what it does on new data, with or without labels."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import get_headline_claim
from rpb_jax.certificates.decisions import Decision, Marks
from rpb_jax.certificates.outcomes import Outcomes, compute_zero_one_losses
from rpb_jax.commands import check_rows
from rpb_jax.commands.check_rows import Observation
from rpb_jax.commands.serving import read_inputs_file
from rpb_jax.data import Dataset, Encoder, Examples, doubts, inspection, readings
from rpb_jax.data.copies import Copies
from rpb_jax.data.encoding.profile import ColumnProfile, profile_columns
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN
from rpb_jax.data.readers.frames import is_frame
from rpb_jax.data.sample import fingerprint_all_rows
from rpb_jax.data.table import NoLabelsError
from rpb_jax.engine import inputs
from rpb_jax.engine.predicting import Predictor
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream
from rpb_jax.training.losses import ZERO_ONE, Loss


def observe_examples(
    trained: Predictor,
    training_profile: dict[str, ColumnProfile],
    data: Any,
    loss: Loss | str,
    seed: int,
    options: Mapping[str, Any],
) -> Observation:
    """Reads and inspects new labelled rows, and runs the certified classifier on them.

    Copies count once if that was declared, and of each group one random row counts. The result's
    `reading`, the account of what was read, gets a profile of each column (its missing, unknown and
    extreme values) to compare with `training_profile`. The other arguments are those of `check`.
    """
    certificate = trained.certificate
    encoder = trained.encoder
    dataset = _read_labelled_rows(data, options, encoder)
    if certificate.unit is None and dataset.groups is not None:
        raise RpbError("the certificate is about single rows, so give no groups")
    if certificate.unit is not None and dataset.groups is None:
        raise check_rows.ask_for_groups(certificate)
    dataset = dataclasses.replace(dataset, x=encoder.read(dataset.x), x_test=None, y_test=None)

    found = inspection.inspect_dataset(dataset, is_for_training=False)
    examples = encoder.examples(dataset.x, dataset.y)
    without_copies = examples.at(found.rows)
    raised = (*_doubt_training_rows(trained, dataset, without_copies, found.copies), *found.doubts)
    doubts.refuse_open_doubts(
        raised, dataset.read_options, has_classes=True, unusable=doubts.FIXED_BY_TRAINING
    )
    reading = readings.make_reading_of_examples(dataset, encoder, found)

    rows = found.rows
    if dataset.groups is not None:
        rows = check_rows.choose_one_of_each_group(rows, dataset.groups, seed)
    subgroups = {
        name: Coded(column.values, column.codes[rows]) for name, column in dataset.subgroups.items()
    }
    subgroups = check_rows.select_claimed_subgroups(certificate, subgroups)
    outcomes = _run_classifier(trained, examples.at(rows), loss, seed)._replace(subgroups=subgroups)
    reading = dataclasses.replace(
        reading, profile=profile_columns(without_copies, training_profile)
    )
    return Observation(reading, {get_headline_claim(certificate).classifier: outcomes})


def observe_inputs(
    trained: Predictor,
    training_profile: dict[str, ColumnProfile],
    data: Any,
    seed: int,
    options: Mapping[str, Any],
) -> Observation:
    """Reads new rows without labels, and finds which are answered if a claim is about that.

    The result's `reading`, the account of what was read, gets a profile of each column (its
    missing, unknown and extreme values) to compare with `training_profile`. The other arguments are
    those of `check`.
    """
    certificate = trained.certificate
    encoder = trained.encoder
    options = dict(options)
    groups = options.pop("groups", None)
    if isinstance(data, str | os.PathLike):
        x, reading = read_inputs_file(data, encoder, options)
    elif options:
        raise RpbError(f"{next(iter(options))} has no meaning for inputs in memory: leave it out")
    else:
        x = encoder.read(data)
        reading = readings.make_reading_of_inputs("arrays", x, encoder)
    examples = encoder.examples(x)
    outcomes = {}
    if check_rows.has_claim_without_labels(certificate):
        rows = check_rows.choose_unlabelled_rows(certificate, x, groups, seed)
        is_answered = trained.answered(examples.at(rows))
        outcomes = check_rows.make_unlabelled_outcomes(certificate, is_answered)
    reading = dataclasses.replace(reading, profile=profile_columns(examples, training_profile))
    return Observation(reading, outcomes)


def _read_labelled_rows(data: Any, options: Mapping[str, Any], encoder: Encoder) -> Dataset:
    """Reads new data as the training data were read.

    Inputs alone are refused, so that a file which has lost its labels does not pass untested.
    """
    if is_frame(data) and encoder.packing is None:
        # A frame that comes alone holds its labels in a column.
        data = (data, None)
        options = {"label_column": encoder.label_column or DEFAULT_LABEL_COLUMN, **options}
    if not isinstance(data, Dataset | tuple | str | os.PathLike):
        raise _ask_for_labels(options, encoder)
    try:
        return inputs.as_dataset(data, options, encoder)
    except NoLabelsError as error:
        raise _ask_for_labels(options, encoder) from error


def _ask_for_labels(options: Mapping[str, Any], encoder: Encoder) -> RpbError:
    """Returns the error for rows without labels. For a table it names the column."""
    label_column = options.get("label_column") or encoder.label_column or DEFAULT_LABEL_COLUMN
    detail = f" (no column {label_column!r})" if encoder.columns else ""
    return RpbError(
        f"the rows have no labels{detail}: give them, or pass --nolabels (labels=False) to "
        "test only the claims that need none"
    )


def _doubt_training_rows(
    trained: Predictor, dataset: Dataset, examples: Examples, copies: Copies
) -> Iterator[Doubt]:
    """Yields a doubt if hashes show that the new data are those of training.

    A doubt is a reason to refuse data, which a declaration in `--assume` can settle. A stream
    remembers a hash of each row. A run has only hashes of its data as a whole.
    """
    encoder = trained.encoder
    if isinstance(trained, Stream):
        hashes = repeats.hash_batch(encoder, dataset, examples)
        for doubt in repeats.find_repeats_of_earlier_batches(trained.seen, hashes):
            yield doubt._replace(declaration=doubt.declaration or "new_rows")
        return
    fingerprint = fingerprint_all_rows(
        dataset, encoder.cell_rules, regression=encoder.classes is None
    )
    has_same_digest = trained.reading is not None and copies.have_digest(trained.reading.digest)
    if has_same_digest or fingerprint == trained.certificate.fingerprints["train"]:
        cause = "These are the rows that the run was trained on, and they show nothing of new ones"
        yield Doubt(f"{cause}: give new rows", declaration="new_rows")


def _run_classifier(
    trained: Predictor, examples: Examples, loss: Loss | str, seed: int
) -> Outcomes:
    """Returns the certified classifier's answer and loss on each example.

    It goes block by block, so that the outputs for all examples are never in memory together.
    """
    other_loss = None
    if trained.certificate.loss != ZERO_ONE.name:
        other_loss = trained._find_certified_loss(loss)
        compute_losses = other_loss.compile_for_rows()
    decision = trained._make_decision()
    answers = []
    losses = []
    marks = []
    start = 0
    for outputs in trained._compute_output_blocks(make_seed_key(seed), examples, stage=None):
        labels = examples.labels[start : start + len(outputs)]
        start += len(outputs)
        block_answers = Decision().choose_answers(outputs)
        answers.append(block_answers)
        if other_loss is None:
            losses.append(compute_zero_one_losses(labels, block_answers))
        else:
            losses.append(other_loss.in_range(compute_losses(outputs, labels)))
        if trained.certificate.rules:
            marks.append(decision.mark(trained._to_scores(outputs), labels))
    return Outcomes(
        losses=np.concatenate(losses),
        answers=np.concatenate(answers),
        labels=examples.labels,
        n_classes=len(trained.encoder.classes or ()),
        marks=_concatenate_marks(marks) if marks else None,
    )


def _concatenate_marks(blocks: list[Marks]) -> Marks:
    """Joins the blocks' records of which rows were wrong, answered, and covered by their set."""
    fields = zip(*blocks, strict=True)
    return Marks(*(np.concatenate(parts) for parts in fields))
