"""Certify a model that was trained elsewhere, from its predictions on rows it never saw."""

import sys

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.cli.common_flags import LIST, SWITCH, TEXT, WHOLE
from rpb_jax.data.stored_predictions import COLUMN_OPTIONS, FILE_OPTIONS

_SETTINGS: common_flags.Definitions = {
    "prediction_columns": (LIST, "The predicted classes, or two to compare (default: prediction)."),
    "metrics": (LIST, "Claims: error, recall, precision, false_positive_rate, balanced_error."),
    "confidence": common_flags.TRAINING["confidence"],
    "classes": common_flags.TRAINING["classes"],
    "seed": (WHOLE, "Chooses one row of each group, with the data (default: 0)."),
    "never_saw_data": (SWITCH, "Says what running this command declares anyway."),
    **{name: common_flags.READ_OPTIONS[name] for name in (*COLUMN_OPTIONS, *FILE_OPTIONS)},
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    TEXT(
        "dataset", None, "A table with the true labels and the predictions.", values, required=True
    )
    common_flags.define(values, _SETTINGS)
    common_flags.define_json(values)


def run(values: flags.FlagValues) -> None:
    from rpb_jax.cli.table import show
    from rpb_jax.stored_predictions import DECLARATION, certify_predictions

    settings = common_flags.given(values, _SETTINGS)
    certificate = certify_predictions(values.dataset, workdir=values.workdir, **settings)
    print(DECLARATION, file=sys.stderr if values.json else sys.stdout)
    show(certificate, as_json=values.json)
