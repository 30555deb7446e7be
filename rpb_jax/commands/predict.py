"""`rpb predict`: the certified classifier's answers for a file of inputs, as a file."""

import secrets
from typing import Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.commands.serving import open_trained, read_inputs
from rpb_jax.data import inspection
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.predictions import Block, check_output, write_blocks
from rpb_jax.data.readers import kinds
from rpb_jax.data.table import Table
from rpb_jax.engine.predicting import Predictor
from rpb_jax.randomness.keys import seed_key


def predict_file(
    workdir: str,
    dataset: str,
    output: str,
    model: Any = None,
    *,
    backbone: Any = None,
    overwrite: bool = False,
    id_column: str | None = None,
    outputs: bool = False,
    class_names: bool = False,
    stage: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> tuple[int, BaseCertificate]:
    """Writes the predictions, and returns their number and the certificate. See the flags' help."""
    is_csv = output.lower().endswith(".csv")
    files.check_not_an_input(files.resolve_path(output, "--output"), [dataset, *options.values()])
    if class_names and not outputs:
        raise RpbError("--class_names names the columns of --outputs: pass both")
    id_columns = [] if id_column is None else [id_column]
    if kinds.kind_of(dataset) == "pictures" and is_csv:
        id_columns = id_columns or ["file"]
    path = check_output(output, id_columns, with_classes=class_names, overwrite=overwrite)
    trained = open_trained(workdir, model, backbone=backbone)
    if class_names and trained.encoder.classes is None:
        raise RpbError("a regression has no classes: leave out --class_names")

    x, reading = read_inputs(dataset, trained.encoder, options)
    inspection.announced(reading)
    ids = {name: _cells(x, name) for name in id_columns}
    key = seed_key(secrets.randbits(64) if seed is None else seed)

    def predict_block(values: np.ndarray) -> Block:
        marks = _marks(trained, values) if stage is None else {}
        if marks and not is_csv:
            raise RpbError(
                "abstentions, sets and intervals need named columns: end --output in .csv"
            )
        return Block(trained._predictions(values, outputs), marks)

    blocks = map(predict_block, trained._output_blocks(key, x, stage))
    classes = trained.encoder.classes if class_names else None
    write_blocks(path, blocks, ids=ids, classes=classes)
    return len(x), trained.certificate


def _marks(trained: Predictor, outputs: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that the certificate's thresholds add to the predictions."""
    decision, classes, marks = trained._decision(), trained.encoder.classes, {}
    if decision.confident is not None:
        marks["answered"] = decision.answered(trained._scores(outputs))
    if decision.covering is not None and classes is None:
        marks |= zip(("lower", "upper"), decision.intervals(outputs).T, strict=True)
    elif decision.covering is not None:
        sets = decision.sets(trained._scores(outputs)).T
        marks |= {f"in_set_{name}": column for name, column in zip(classes, sets, strict=True)}
    return marks


def _cells(x: object, name: str) -> list[str]:
    """A column's cells as they were written; for pictures, their paths."""
    if isinstance(x, Pictures):
        return [str(path) for path in x.sources]
    if not isinstance(x, Table):
        raise RpbError("--id_column names a column, and --dataset is no table: leave it out")
    texts, codes = x.raw.cells(x.raw.key_of(name, "id_column")).spelled
    return [texts[code] for code in codes.tolist()]
