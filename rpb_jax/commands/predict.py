"""`rpb predict`: the certified classifier's answers for a file of inputs, as a file."""

import secrets
from typing import Unpack

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.commands.serving import open_trained, read_inputs_file
from rpb_jax.data import readings
from rpb_jax.data.output_files import (
    PredictionBlock,
    check_prediction_path,
    write_prediction_blocks,
)
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.read_keywords import ReadKeywords
from rpb_jax.data.readers import kinds
from rpb_jax.data.table import Table
from rpb_jax.engine.keywords import BackboneLike, ModelLike
from rpb_jax.engine.predicting import Predictor
from rpb_jax.randomness.keys import make_seed_key


def predict_file(
    workdir: str,
    dataset: str,
    output: str,
    model: ModelLike | None = None,
    *,
    backbone: BackboneLike | None = None,
    overwrite: bool = False,
    id_column: str | None = None,
    outputs: bool = False,
    class_names: bool = False,
    stage: int | None = None,
    seed: int | None = None,
    **options: Unpack[ReadKeywords],
) -> tuple[int, BaseCertificate]:
    """Writes the predictions for a file, and returns their number and the certificate.

    Args:
      workdir: The directory of a run or a stream.
      dataset: The file of inputs. Any labels in it are ignored.
      output: The .csv or .npy file to write. Where the certificate has thresholds, a .csv file is
        needed, and gets the column `answered`, one `in_set_CLASS` for each class, or `lower` and
        `upper`.
      model: The run's model, unless that is a built-in model.
      backbone: As for `load_run`.
      overwrite: Whether to replace an `output` that holds anything but earlier predictions.
      id_column: A column to copy next to the predictions. Pictures get their paths by default.
      outputs: Whether to write the network's outputs instead of labels.
      class_names: With `outputs`, whether to name the columns by class instead of by number.
      stage: The stage that predicts, without any thresholds; by default the certified one.
      seed: Repeats a randomized classifier's draws. By default they are fresh.
      **options: How the file is read, where that differs from the training data.
    """
    is_csv = output.lower().endswith(".csv")
    files.check_not_an_input(files.resolve_path(output, "--output"), [dataset, *options.values()])
    if class_names and not outputs:
        raise RpbError("--class_names names the columns of --outputs: pass both")
    id_columns = [] if id_column is None else [id_column]
    if kinds.detect_source_kind(dataset) == "pictures" and is_csv:
        id_columns = ["file" if id_column is None else id_column]
    path = check_prediction_path(
        output, id_columns, has_named_columns=class_names, overwrite=overwrite
    )
    trained = open_trained(workdir, model, backbone=backbone)
    if class_names and trained.encoder.classes is None:
        raise RpbError("a regression has no classes: leave out --class_names")

    x, reading = read_inputs_file(dataset, trained.encoder, options)
    readings.log_reading(reading)
    ids = {name: _read_id_cells(x, name) for name in id_columns}
    key = make_seed_key(secrets.randbits(64) if seed is None else seed)

    def predict_block(values: np.ndarray) -> PredictionBlock:
        """Turns some rows' outputs into predictions, and any columns that thresholds add."""
        marks = _compute_threshold_columns(trained, values) if stage is None else {}
        if marks and not is_csv:
            raise RpbError(
                "abstentions, sets and intervals need named columns: end --output in .csv"
            )
        return PredictionBlock(trained._to_predictions(values, outputs), marks)

    blocks = map(predict_block, trained._compute_output_blocks(key, x, stage))
    classes = trained.encoder.classes if class_names else None
    write_prediction_blocks(path, blocks, ids=ids, classes=classes)
    return len(x), trained.certificate


def _compute_threshold_columns(trained: Predictor, outputs: np.ndarray) -> dict[str, np.ndarray]:
    """Computes the columns that the certificate's thresholds add to the predictions, by name."""
    decision = trained._make_decision()
    classes = trained.encoder.classes
    columns = {}
    if decision.confident is not None:
        columns["answered"] = decision.is_answered(trained._to_scores(outputs))
    if decision.covering is None:
        return columns
    if classes is None:
        columns["lower"], columns["upper"] = decision.build_intervals(outputs).T
        return columns
    sets = decision.build_sets(trained._to_scores(outputs))
    for name, is_in_set in zip(classes, sets.T, strict=True):
        columns[f"in_set_{name}"] = is_in_set
    return columns


def _read_id_cells(x: object, name: str) -> list[str]:
    """Returns a column's cells as they were written; for pictures, their paths."""
    if isinstance(x, Pictures):
        return [str(path) for path in x.sources]
    if not isinstance(x, Table):
        raise RpbError("--id_column names a column, and --dataset is no table: leave it out")
    texts, codes = x.raw.get_cells(x.raw.find_key(name, "id_column")).tidy_texts
    return [texts[code] for code in codes.tolist()]
