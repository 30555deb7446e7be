"""`rpb export`: a run or a stream as an ONNX file, written only if it answers as `predict` does."""

import dataclasses
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import AlarmError, RpbError
from rpb_jax.certificates.base_certificate import missed_aims
from rpb_jax.commands.serving import open_trained, read_inputs
from rpb_jax.data import Encoder, Reading, inspection, roles
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.anonymity import FEWEST_HOLDERS
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.sample import fitted_count
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import Table
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.exporting import PRODUCER, refusal
from rpb_jax.run import Run
from rpb_jax.store import sweeps
from rpb_jax.training.losses import reads_best_class_only


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    """A file that was written, and how it compared with `predict`.

    Attributes:
      path: The file.
      inputs: The names of its inputs.
      outputs: Those of its outputs. The first is the prediction.
      rows: How many of the user's rows it was tried on.
      made_up_rows: How many made-up ones.
      near_ties: On how many of all those rounding changed a label, an abstention or a set.
      missed_aims: What the certificate says of each aim that was missed.
    """

    path: pathlib.Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rows: int
    made_up_rows: int
    near_ties: int
    missed_aims: tuple[str, ...] = ()


def export(
    certified: Any,
    output: str | os.PathLike[str],
    data: Any = None,
    model: Any = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Export:
    """Writes the certified classifier as one ONNX file, with its encoder and its certificate.

    The file is run against `predict` first, and is refused if they differ by more than rounding.
    It is refused too if the certificate holds an alarm. It keeps no cell of `data`.

    Args:
      certified: A `Run` or a `Stream` with one fixed network, or its directory.
      output: The file, whose name ends in .onnx. An earlier export is replaced.
      data: Inputs to try it on, beside made-up ones: a file, or anything that `predict` takes.
      model: The model of a directory, unless that is a built-in model.
      overwrite: Replaces `output` whatever it holds.
      **options: Further options for reading the file of inputs.
    """
    try:
        from rpb_jax.exporting import trying
    except ImportError as error:
        raise RpbError("exporting needs the extra `onnx`: pip install 'rpb_jax[onnx]'") from error
    path = _checked_output(output, overwrite)
    trained = open_trained(certified, model)
    if isinstance(trained, Run) and trained.workdir is not None:
        records = trained.manifest, trained.evidence, trained.certificate
        trained = dataclasses.replace(
            trained, certificate=sweeps.paid_for(trained.workdir, *records)
        )
    reading = trained.reading
    _check_exportable(trained)
    given = _given_rows(trained.encoder, data, options)
    for column in _may_hold_rare_values(trained, reading, given):
        raise RpbError(
            f"the run cannot be exported, since an earlier release may have stored rare values of "
            f"the column {column!r}, which can name single people: train again in a new directory, "
            f"or show with --dataset that {FEWEST_HOLDERS} rows have each of its categories"
        )
    tried = trying.build_and_try(trained, _column_names(reading, given), given)
    with files.replacing(path) as file:
        file.write(tried.content)
    return Export(
        path=path,
        inputs=tried.inputs,
        outputs=tried.outputs,
        rows=0 if given is None else len(given),
        made_up_rows=tried.made_up_rows,
        near_ties=tried.near_ties,
        missed_aims=tuple(missed_aims(trained.certificate)),
    )


def _may_hold_rare_values(
    trained: Predictor, reading: Reading | None, given: Inputs | None
) -> Iterator[str]:
    """The columns of which an encoder of an earlier release may know a value of a few rows."""
    encoding, unit = trained.encoder._encoding, trained.certificate.unit
    if trained.encoder.is_anonymous or not isinstance(encoding, TableEncoding):
        return
    for statistic in encoding.statistics:  # Their counts are of rows, and say nothing of groups.
        if unit is not None or statistic.fewest_rows < FEWEST_HOLDERS:
            yield statistic.columns[0]
    for feature in encoding.features:
        if not isinstance(feature, CategoricalFeature) or not feature.categories:
            continue
        if isinstance(given, Table) and (unit is None or column_key(unit) in given.raw.by_key):
            rows = np.arange(len(given))
            slots = feature.codes(given.columns[feature.name], rows)
            units = roles.groups_in(given.raw, column_key(unit)).codes if unit else rows
            if set(anonymity.common(slots, units)) >= set(range(len(feature.categories))):
                continue
        elif unit is None and _has_no_rare_tail(feature, _rows_fitted(trained), reading):
            continue
        yield feature.name


def _rows_fitted(trained: Predictor) -> int:
    if isinstance(trained, Run):
        return fitted_count(trained.manifest.n_encoded, trained.plan.n)
    return fitted_count(None, trained.certificate.history[0].n_seen)


def _has_no_rare_tail(feature: CategoricalFeature, n: int, reading: Reading | None) -> bool:
    """Whether the stored shares show a few frequent categories, and no row with any other."""
    later = reading.profile.get(feature.name) if reading else None
    # The share is at least this if any value was alone among the n rows.
    has_lone_values = (feature.unknown_share or 1) >= 2 / (n + 1) or bool(later and later.unknown)
    return not has_lone_values and n >= 2 * FEWEST_HOLDERS * len(feature.categories)


def _check_exportable(trained: Predictor) -> None:
    for alarm in trained.certificate.alarms:
        raise AlarmError(f"nothing was exported, since the certificate holds an alarm. {alarm}")
    encoder, loss = trained.encoder, trained.certificate.loss
    if not isinstance(trained._classifier(None), FixedNetwork):
        raise RpbError(
            "a randomized classifier cannot be exported, since it needs fresh weights for every "
            "row: train with --method=holdout or --classifier=single"
        )
    if encoder.packing is not None:
        raise refusal("its model takes several inputs")
    if encoder.classes is not None and not reads_best_class_only(loss):
        raise refusal(f"the loss {loss!r} may decide in a way of its own")
    if encoder.mapping is not None:
        raise RpbError(
            "the run cannot be exported, since ONNX cannot hold its features exactly "
            f"({encoder.mapping.recorded.record.name}): serve it with `rpb predict` or `load_run`, "
            "or compute the features yourself and train on them as an array"
        )


def _given_rows(encoder: Encoder, data: Any, options: Mapping[str, Any]) -> Inputs | None:
    if not isinstance(data, str | os.PathLike):
        for name in options:
            raise RpbError(f"--{name} is for reading a file of rows, which needs --dataset")
        return None if data is None else encoder.read(data)
    x, reading = read_inputs(data, encoder, options)
    inspection.announced(reading)
    return x


def _column_names(reading: Reading | None, given: Inputs | None) -> dict[str, str]:
    """By key, the columns as the training data spelled them; or else as the given rows do."""
    names = list(given.raw.names) if isinstance(given, Table) else []
    names += [name for some in (reading.columns.values() if reading else ()) for name in some]
    return {column_key(name): name for name in names}


def _checked_output(output: Any, overwrite: bool) -> pathlib.Path:
    path = files.resolve_path(output, "--output")
    if path.suffix.lower() != ".onnx":
        raise RpbError(f"--output must be a path that ends in .onnx, not {output!r}")
    if not overwrite:
        mark = rb"\A.{0,24}" + PRODUCER.encode()
        files.check_replaceable(path, mark, "an earlier export", "pass --overwrite")
    return path
