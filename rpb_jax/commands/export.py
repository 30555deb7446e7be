"""`rpb export`: a run or a stream as an ONNX file, written only if it answers as `predict` does."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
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
      public_columns: The columns whose values the file may hold however rare they are.
    """

    path: pathlib.Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rows: int
    made_up_rows: int
    near_ties: int
    missed_aims: tuple[str, ...] = ()
    public_columns: tuple[str, ...] = ()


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
    _check_holds_no_rare_value(trained, given)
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
        public_columns=trained.encoder.public_columns,
    )


def _check_holds_no_rare_value(trained: Predictor, given: Inputs | None) -> None:
    """Refuses an encoder from before the rule on rare values, unless it is shown to keep it."""
    encoding = trained.encoder._encoding
    if trained.encoder.is_anonymous or not isinstance(encoding, TableEncoding):
        return
    group_column = trained.certificate.unit
    for statistic in encoding.statistics:
        # Its counts are of rows, and say nothing of groups.
        if group_column is not None or statistic.fewest_rows < FEWEST_HOLDERS:
            raise _rare_values_error(statistic.columns[0], "train again in a new directory")
    for feature in encoding.features:
        if not isinstance(feature, CategoricalFeature) or not feature.categories:
            continue
        if not _are_all_common(feature, given, group_column):
            holders = "rows" if group_column is None else "groups"
            raise _rare_values_error(
                feature.name,
                f"show with --dataset that {FEWEST_HOLDERS} {holders} have each of its "
                "categories, or train again in a new directory",
            )


def _are_all_common(
    feature: CategoricalFeature, given: Inputs | None, group_column: str | None
) -> bool:
    """Whether enough of the given rows, or of their groups, have each of a column's categories."""
    if not isinstance(given, Table):
        return False
    rows = np.arange(len(given))
    if group_column is None:
        units = rows
    elif column_key(group_column) in given.raw.by_key:
        units = roles.groups_in(given.raw, column_key(group_column)).codes
    else:
        return False
    slots = feature.codes(given.columns[feature.name], rows)
    return set(anonymity.common(slots, units)) >= set(range(len(feature.categories)))


def _rare_values_error(column: str, fix: str) -> RpbError:
    return RpbError(
        "the run cannot be exported, since an earlier release may have stored rare values of the "
        f"column {column!r}, which can name single people: {fix}"
    )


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
