"""`rpb export`: a run or a stream as an ONNX file, written only if it answers as `predict` does."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any, Unpack

from rpb_jax.base import files
from rpb_jax.base.errors import AlarmError, RpbError
from rpb_jax.certificates.base_certificate import closing_words, state_met_target, state_missed_aims
from rpb_jax.commands.serving import open_trained, read_inputs_file
from rpb_jax.data import Encoder, Reading, readings
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.read_keywords import ReadKeywords
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Table
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.exporting import PRODUCER, make_export_error
from rpb_jax.exporting.rare_values import check_holds_no_rare_value
from rpb_jax.run import Run
from rpb_jax.store import sweeps
from rpb_jax.store.targets import find_run_target
from rpb_jax.training.losses import reads_best_class_only


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    """What `export` returns: the file that was written, and how it compared with `predict`.

    Attributes:
      path: The file.
      inputs: The names of its inputs.
      outputs: The names of its outputs. The first is the prediction.
      rows: How many of the user's rows it was tried on.
      made_up_rows: How many made-up rows it was tried on.
      near_ties: On how many of all those rows rounding changed a label, an abstention or a set.
      met_target: The claim that meets the run's target, in words; None if no target was met.
      missed_aims: What the certificate says of each aim that was missed.
      public_columns: The columns whose values the file may hold however rare they are.
    """

    path: pathlib.Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rows: int
    made_up_rows: int
    near_ties: int
    met_target: str | None = None
    missed_aims: tuple[str, ...] = ()
    public_columns: tuple[str, ...] = ()


def export(
    certified: Predictor | str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: Any = None,
    model: ModelLike | None = None,
    *,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> Export:
    """Writes the certified classifier as one ONNX file, with its encoder and its certificate.

    It needs the extra `onnx`. For a table, the file has an input under each column's own name:
    numbers as doubles with NaN for a missing value, dates likewise as seconds since 1970 in UTC,
    and categories as strings with "" for a missing value. For an array it has `x`, as doubles.
    Its outputs are `label`, `probabilities`, and any `answered` and `label_set`; for a regression
    `prediction` and any `interval`; and last the network's `outputs`. An output whose name a
    column has taken gains "_". Its metadata hold the `guarantee` in words and, as JSON, the
    `certificate`, the `classes`, a description of the `inputs`, and any `public_columns`.

    The file reads a category as `predict` does: in any case, with stray spaces, and with accents
    in either Unicode form. Where it cannot be sure to, as with invisible marks, ligatures or
    unusual numerals, its call fails with a message that names the column. It also fails on pixels
    of another scale. It holds no cell of `data`, and no rare value outside the public columns.

    Args:
      certified: A `Run` or a `Stream` with one fixed network, or its directory. A model of your
        own may have dense layers, convolutions, pooling, normalization, attention, embeddings and
        the usual activations.
      output: The file, whose name ends in .onnx. An earlier export is replaced.
      data: Inputs to try it on, beside made-up ones: a file, or anything that `predict` takes.
      model: The model of a directory, unless that is a built-in model.
      overwrite: Replaces `output` whatever it holds.
      **options: Options for reading the file of inputs, as for `data.load_inputs`.

    Raises:
      AlarmError: If the certificate holds an alarm.
      RpbError: If the file, which is run against `predict` first, differs from it by more than
        about a thousandth of the outputs' spread. Also for a randomized classifier, a backbone,
        hashed text, picture files, a model with several inputs, and a classifier's loss of your
        own: serve those with `predict`.
    """
    try:
        from rpb_jax.exporting.trial import build_and_try
    except ImportError as error:
        raise RpbError("exporting needs the extra `onnx`: pip install 'rpb_jax[onnx]'") from error
    path = _resolve_onnx_path(output, overwrite)
    trained = _pay_for_being_picked(open_trained(certified, model))
    _check_exportable(trained)
    user_rows = _read_user_rows(trained.encoder, data, options)
    check_holds_no_rare_value(trained, user_rows)
    certificate = trained.certificate
    target = None
    if isinstance(trained, Run):
        target = find_run_target(trained.manifest, certificate.classes)
    guarantee = "\n".join(closing_words(certificate, target))
    input_names = _choose_input_names(trained.reading, user_rows)
    tried = build_and_try(trained, input_names, guarantee, user_rows)
    with files.open_replacement(path) as file:
        file.write(tried.content)
    return Export(
        path=path,
        inputs=tried.inputs,
        outputs=tried.outputs,
        rows=0 if user_rows is None else len(user_rows),
        made_up_rows=tried.made_up_rows,
        near_ties=tried.near_ties,
        met_target=" ".join(state_met_target(certificate, target)) or None,
        missed_aims=tuple(state_missed_aims(certificate)),
        public_columns=trained.encoder.public_columns,
    )


def _resolve_onnx_path(output: str | os.PathLike[str], overwrite: bool) -> pathlib.Path:
    """The path to write to. Without `overwrite`, it may hold nothing but an earlier export."""
    path = files.resolve_path(output, "--output")
    if path.suffix.lower() != ".onnx":
        raise RpbError(f"--output must be a path that ends in .onnx, not {output!r}")
    if not overwrite:
        names_producer_early = rb"\A.{0,24}" + PRODUCER.encode()
        files.check_replaceable(path, names_producer_early, "an earlier export", "pass --overwrite")
    return path


def _pay_for_being_picked(trained: Predictor) -> Predictor:
    """Gives a run of a sweep the certificate that holds although it was picked from several."""
    if not isinstance(trained, Run) or trained.workdir is None:
        return trained
    certificate = sweeps.certify_as_picked(
        trained.workdir, trained.manifest, trained.evidence, trained.certificate
    )
    return dataclasses.replace(trained, certificate=certificate)


def _check_exportable(trained: Predictor) -> None:
    """Refuses a contradicted certificate, and a classifier that no ONNX file can stand for."""
    alarms = trained.certificate.alarms
    if alarms:
        raise AlarmError(f"nothing was exported, since the certificate holds an alarm. {alarms[0]}")
    if not isinstance(trained._get_classifier(stage=None), FixedNetwork):
        raise RpbError(
            "a randomized classifier cannot be exported, since it needs fresh weights for every "
            "row: train with --method=holdout or --classifier=single"
        )
    encoder = trained.encoder
    if encoder.packing is not None:
        raise make_export_error("its model takes several inputs")
    loss = trained.certificate.loss
    if encoder.classes is not None and not reads_best_class_only(loss):
        raise make_export_error(f"the loss {loss!r} may decide in a way of its own")
    if encoder.mapping is not None:
        raise RpbError(
            "the run cannot be exported, since ONNX cannot hold its features exactly "
            f"({encoder.mapping.recorded.record.name}): serve it with `rpb predict` or `load_run`, "
            "or compute the features yourself and train on them as an array"
        )


def _read_user_rows(encoder: Encoder, data: Any, options: Mapping[str, Any]) -> Inputs | None:
    """The inputs that the user gave to try the file on, as the encoder reads them; or None."""
    if isinstance(data, str | os.PathLike):
        x, reading = read_inputs_file(data, encoder, options)
        readings.log_reading(reading)
        return x
    if options:
        name = next(iter(options))
        raise RpbError(f"{name} has no use without a file: give --dataset, or `data` in Python")
    return None if data is None else encoder.read(data)


def _choose_input_names(training: Reading | None, user_rows: Inputs | None) -> dict[str, str]:
    """By key, each column's name as the training data spelled it, or else as the user's rows do.

    `training` is the stored account of how the training data were read, which older runs lack. A
    key is a column's name in the normal form by which names are compared.
    """
    names = list(user_rows.raw.names) if isinstance(user_rows, Table) else []
    if training is not None:
        for names_of_one_kind in training.columns.values():
            names += names_of_one_kind
    # Of two spellings, the later wins.
    return {make_column_key(name): name for name in names}
