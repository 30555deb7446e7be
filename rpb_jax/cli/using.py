"""The commands that use a stored certificate: `verify`, `predict`, `check`, `export` and `report`.

What needs JAX is imported when a command runs, so that `--help` and a mistyped flag do not wait.
"""

import os
import pathlib
import secrets
from typing import Any

import numpy as np
from absl import flags

import rpb_jax
from rpb_jax.cli import common_flags
from rpb_jax.cli.common_flags import NUMBER, SWITCH, WHOLE
from rpb_jax.cli.terminal import ALARM, say, say_json, status_of
from rpb_jax.data import inspection
from rpb_jax.data.messages import listing
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.predictions import check_output
from rpb_jax.data.readers import kinds
from rpb_jax.data.table import Table
from rpb_jax.errors import RpbError
from rpb_jax.store.layout import is_stream

_ABOUT_MARKS = ("answered_error", "answered", "coverage")
_CHECK: common_flags.Definitions = {
    "labels": (SWITCH, "--nolabels tests only the claims that need no labels."),
    "false_alarm_rate": (NUMBER, "The chance of an alarm if all claims hold (default: 0.01)."),
    "seed": (WHOLE, "Repeats the draws, and the choice of a row of each group."),
    **common_flags.STORED_COLUMNS,
}


def verify_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The run's data, to measure the counts again.")
    common_flags.define_own_model(values)
    common_flags.define_loss(values)
    text = "For stored predictions, a file that must have the hash which they recorded."
    flags.DEFINE_string("model_file", None, text, values)
    common_flags.define_json(values)


def verify(values: flags.FlagValues) -> int:
    """Check a certificate against its files; with --dataset, measure again."""
    from rpb_jax.certificates import closing_words

    certificate = _verified(values)
    if values.json:
        say_json(certificate.to_json())
        return status_of([certificate])
    checked = "its files, every KL" if certificate.stages else "its files"
    print(f"The certificate checks out: {checked} and every bound.")
    if values.dataset is None:
        print("The counts were taken as stored: only the data can confirm them.")
    else:
        print("Measuring again gave the same counts.")
    say("It assumes:", *(f"- {sentence}" for sentence in certificate.assumptions))
    say(*closing_words(certificate))
    return status_of([certificate])


def _verified(values: flags.FlagValues) -> Any:
    options = common_flags.read_options(values)
    if not is_stream(pathlib.Path(values.workdir)):
        given = common_flags.given(values, ["loss", "backbone", "model_file"])
        return rpb_jax.verify(values.workdir, values.dataset, values.model, **given, **options)
    if values.dataset is not None or options:
        raise RpbError("a stream cannot be measured again: leave --dataset and its options out")
    if values.model_file is not None:
        raise RpbError("--model_file is for stored predictions, and a stream holds its own model")
    certificate = rpb_jax.streams.verify(values.workdir)
    if values.model is not None or values.backbone is not None:
        rpb_jax.streams.load(values.workdir, values.model, backbone=values.backbone)
    return certificate


def predict_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file of inputs; labels are ignored.", required=True)
    flags.DEFINE_string("output", None, "The .csv or .npy file to write.", values, required=True)
    flags.DEFINE_bool("overwrite", False, "Replace --output whatever it holds.", values)
    flags.DEFINE_string("id_column", None, "A column to copy next to the predictions.", values)
    common_flags.define_own_model(values)
    flags.DEFINE_bool("outputs", False, "Write the outputs instead of labels.", values)
    by_class = "With --outputs, name the columns by class instead of by number."
    flags.DEFINE_bool("class_names", False, by_class, values)
    stage = "The stage that predicts (default: the certified one); 0 is an untouched model."
    flags.DEFINE_integer("stage", None, stage, flag_values=values)
    seed = "Repeats a randomized classifier's draws; never reuse it (default: fresh entropy)."
    flags.DEFINE_integer("seed", None, seed, flag_values=values)


def predict(values: flags.FlagValues) -> int:
    """Predict with the certified classifier: its fixed network or, if randomized, fresh draws."""
    from rpb_jax.keys import seed_key
    from rpb_jax.opening import open_trained, read_inputs

    if pathlib.Path(values.output).resolve() == pathlib.Path(values.dataset).resolve():
        raise RpbError("--output is the file of inputs, which would be lost: choose another")
    if values.class_names and not values.outputs:
        raise RpbError("--class_names names the columns of --outputs: pass both")
    id_columns = [] if values.id_column is None else [values.id_column]
    if kinds.kind_of(values.dataset) == "pictures" and values.output.lower().endswith(".csv"):
        id_columns = id_columns or ["file"]
    check_output(
        values.output, id_columns, with_classes=values.class_names, overwrite=values.overwrite
    )
    run = open_trained(values.workdir, values.model, backbone=values.backbone)
    encoder = run.encoder
    if values.class_names and encoder.classes is None:
        raise RpbError("a regression has no classes: leave out --class_names")
    inputs, reading = read_inputs(values.dataset, encoder, common_flags.read_options(values))
    inspection.announced(reading)
    ids = {name: _cells(inputs, name) for name in id_columns}
    key = seed_key(secrets.randbits(64) if values.seed is None else values.seed)
    outputs = run._outputs(key, inputs, values.stage)
    labels = run._predictions(outputs, values.outputs)
    marks = {} if values.stage is not None else _marks(run, outputs)
    if marks and not values.output.lower().endswith(".csv"):
        raise RpbError("abstentions, sets and intervals need named columns: end --output in .csv")
    classes = encoder.classes if values.class_names else None
    rpb_jax.data.write_predictions(values.output, labels, ids=ids, classes=classes, marks=marks)
    say(f"Wrote {len(labels)} predictions to {values.output}.")
    if values.stage is None:
        about_marks = (c for c in run.certificate.claims if c.metric in _ABOUT_MARKS)
        say(*(rule for rule in run.certificate.rules if rule.is_met), *about_marks)
    say(run.certificate.statement(values.stage))
    return status_of([run.certificate])


def _marks(run: Any, outputs: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that the certificate's thresholds add to the predictions."""
    decision, classes, marks = run._decision(), run.encoder.classes, {}
    if decision.confident is not None:
        marks["answered"] = decision.answered(run._scores(outputs))
    if decision.covering is not None and classes is None:
        marks |= zip(("lower", "upper"), decision.intervals(outputs).T, strict=True)
    elif decision.covering is not None:
        sets = decision.sets(run._scores(outputs)).T
        marks |= {f"in_set_{name}": column for name, column in zip(classes, sets, strict=True)}
    return marks


def _cells(inputs: object, name: str) -> list[str]:
    """A column's cells as they were written; for pictures, their paths."""
    if isinstance(inputs, Pictures):
        return [str(path) for path in inputs.sources]
    if not isinstance(inputs, Table):
        raise RpbError("--id_column names a column, and --dataset is no table: leave it out")
    texts, codes = inputs.raw.reader(inputs.raw.key_of(name, "id_column")).spelled()
    return [texts[code] for code in codes.tolist()]


def check_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file of later rows.", required=True)
    common_flags.define_own_model(values)
    common_flags.define_loss(values)
    common_flags.define(values, _CHECK)
    flags.DEFINE_bool("json", False, "Print the findings alone, as JSON.", values)


def check(values: flags.FlagValues) -> int:
    """Test every claim on later rows, and exit with 3 on an alarm."""
    given = common_flags.given(values, ["loss", "backbone", *_CHECK])
    options = common_flags.read_options(values)
    found = rpb_jax.check(values.workdir, values.dataset, values.model, **given, **options)
    if values.json:
        say_json(found.to_json())
    else:
        say(*str(found).split("\n"))
    return ALARM if found.alarm else 0


def export_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    flags.DEFINE_string("output", None, "The .onnx file to write.", values, required=True)
    flags.DEFINE_bool("overwrite", False, "Replace --output whatever it holds.", values)
    common_flags.define_data(values, None, "Rows to try the file on, beside made-up ones.")
    flags.DEFINE_string("model", None, "package.module:factory, for a model of your own.", values)


def export(values: flags.FlagValues) -> None:
    """Write the certified classifier, its encoder and its certificate as one ONNX file."""
    given = {"overwrite": values.overwrite, **common_flags.read_options(values)}
    done = rpb_jax.export(values.workdir, values.output, values.dataset, values.model, **given)
    rows = f"{done.rows:,} of your rows and " * bool(done.rows) + f"{done.made_up_rows:,} made-up"
    ties = f", but for {done.near_ties:,} near ties that rounding decides" * bool(done.near_ties)
    say(
        f"Wrote {done.path}. It answers as `rpb predict` does on {rows} rows{ties}.",
        f"Inputs: {listing(done.inputs, 12)}. Outputs: {listing(done.outputs)}.",
        "Its metadata describe the inputs, and hold the certificate.",
        *done.missed_aims,
    )


def report_flags(values: flags.FlagValues) -> None:
    text = "The directory of a certificate, of seeds or of a sweep. Repeat it to compare several."
    flags.DEFINE_multi_string("workdir", None, text, values, required=True)
    flags.DEFINE_string("output", None, "The HTML file (default: in the first directory).", values)


def report(values: flags.FlagValues) -> int:
    """Write one HTML page about a certificate or a sweep, or compare several."""
    from rpb_jax.reports.page import written

    lists = ([value] if os.path.exists(value) else value.split(",") for value in values.workdir)
    page, certificates = written([path for paths in lists for path in paths], values.output)
    say(f"Wrote {page}.", *dict.fromkeys(alarm for each in certificates for alarm in each.alarms))
    return status_of(certificates)
