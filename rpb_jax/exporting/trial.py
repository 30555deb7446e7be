"""Runs a new ONNX model against `predict`, and refuses it if they differ by more than rounding."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime

from rpb_jax.base.errors import RpbWarning
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import shorten_error
from rpb_jax.engine.predicting import Predictor
from rpb_jax.exporting import make_export_error
from rpb_jax.exporting.model import build_onnx_file, compute_due_outputs
from rpb_jax.exporting.trial_rows import Feeds, make_feeds, make_up_rows

_ROWS_IN_A_CALL = 2048
# How far two runtimes' outputs may differ by rounding: by a share of a row's largest output, plus
# a share of its distance from the typical row.
_TOLERANCE_BY_SIZE = 1e-5
_TOLERANCE_BY_SPREAD = 1e-3
_LOG_ONLY_FATAL_ERRORS = 4


class TriedFile(NamedTuple):
    """An ONNX file that answered as `predict` does. The other fields are those of `Export`."""

    content: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    made_up_rows: int
    near_ties: int


class _TrialRows(NamedTuple):
    """Some rows as the graph takes them, and the outputs of the run's own network on them."""

    feeds: Feeds
    network_outputs: np.ndarray


def build_and_try(
    trained: Predictor, input_names: Mapping[str, str], guarantee: str, user_rows: Inputs | None
) -> TriedFile:
    """Builds the ONNX file, and tries it on made-up rows and on any rows of the user's.

    Args:
      trained: A run or a stream with one fixed network.
      input_names: For a table, the name to give each column's input, by the column's key.
      guarantee: What is certified in words, for the metadata.
      user_rows: Inputs that its encoder has read, or None.

    Raises:
      RpbError: If the file cannot be run, or differs from `predict` by more than rounding.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RpbWarning)  # These rows are odd on purpose.
        made_up = _prepare_trial_rows(trained, make_up_rows(trained.encoder))
    row_sets = [made_up]
    if user_rows is not None:
        row_sets.append(_prepare_trial_rows(trained, user_rows))

    content = build_onnx_file(trained, input_names, guarantee)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    try:
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        results = [_run_session(session, rows, input_names) for rows in row_sets]
    except Exception as error:  # onnxruntime's errors share no class of their own.
        raise make_export_error(_explain_runtime_error(error)) from error

    near_ties = 0
    for rows, file_outputs in zip(row_sets, results, strict=True):
        *decisions, network_outputs = file_outputs
        _check_network_outputs(network_outputs, rows.network_outputs)
        _check_decisions(trained, decisions, network_outputs)
        near_ties += _count_near_ties(trained, decisions, rows.network_outputs)
    return TriedFile(
        content=content,
        inputs=tuple(each.name for each in session.get_inputs()),
        outputs=tuple(each.name for each in session.get_outputs()),
        made_up_rows=len(made_up.network_outputs),
        near_ties=near_ties,
    )


def _prepare_trial_rows(trained: Predictor, x: Inputs) -> _TrialRows:
    """Returns rows to try the file on: as its inputs, and with the run's outputs on them."""
    feeds = make_feeds(trained.encoder, x)
    return _TrialRows(
        feeds, trained._compute_outputs(key=None, x=trained.encoder.examples(x), stage=None)
    )


def _run_session(
    session: onnxruntime.InferenceSession, rows: _TrialRows, input_names: Mapping[str, str]
) -> list[np.ndarray]:
    """Each of the file's outputs for all rows. The first row goes alone, the others in batches."""
    n = len(rows.network_outputs)
    batches = []
    for start, stop in itertools.pairwise([0, *range(1, n, _ROWS_IN_A_CALL), n]):
        feeds = {}
        for key, column in rows.feeds.items():
            cells = column[start:stop]
            is_text = cells.dtype == object
            feeds[input_names.get(key, key)] = cells if is_text else cells.astype(float)
        batches.append(session.run(None, feeds))
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _explain_runtime_error(error: Exception) -> str:
    """The message of the `Graph.fail_if` that failed, or else onnxruntime's own."""
    failed_node = re.search("Name:'(.+)' Status", str(error))
    if failed_node:
        return failed_node[1]
    return f"onnxruntime cannot run it ({shorten_error(error)})"


def _check_network_outputs(of_file: np.ndarray, of_run: np.ndarray) -> None:
    """Refuses a file whose network differs from the run's by more than rounding, on any row."""
    tolerance = _compute_rounding_tolerance(of_run)
    is_close = np.isclose(of_file, of_run, rtol=0, atol=tolerance, equal_nan=True)
    differs = ~is_close.all(axis=1)
    if differs.any():
        raise make_export_error(
            f"its outputs differ from those of `predict` on {differs.sum():,} of "
            f"{len(differs):,} rows, by more than rounding"
        )


def _check_decisions(
    trained: Predictor, decisions: Sequence[np.ndarray], network_outputs: np.ndarray
) -> None:
    """Refuses a file that decides otherwise than the run would from the same network outputs.

    Rounding in the network is no excuse here, since both start from the same numbers.
    """
    has_no_nan = ~np.isnan(network_outputs).any(axis=1)
    due_outputs = compute_due_outputs(trained, network_outputs)
    for found, due in zip(decisions, due_outputs.values(), strict=True):
        if due.dtype.kind == "f":
            agrees = np.allclose(found[has_no_nan], due[has_no_nan])
        else:
            agrees = bool(np.all(found[has_no_nan] == due[has_no_nan]))
        if not agrees:
            raise make_export_error("it decides otherwise than `predict`")


def _count_near_ties(
    trained: Predictor, decisions: Sequence[np.ndarray], outputs_of_run: np.ndarray
) -> int:
    """The rows on which rounding gave the file another label, abstention or set than the run."""
    if trained.encoder.classes is None:
        return 0
    n = len(outputs_of_run)
    is_changed = np.zeros(n, bool)
    due_outputs = compute_due_outputs(trained, outputs_of_run)
    for found, (name, due) in zip(decisions, due_outputs.items(), strict=True):
        if name != "probabilities":  # They decide nothing by themselves.
            is_changed |= (found != due).reshape(n, -1).any(axis=1)
    return int(is_changed.sum())


def _compute_rounding_tolerance(outputs: np.ndarray) -> np.ndarray:
    """What rounding may change in each row of outputs, in shape (rows, 1).

    Medians are used, so that a few extreme rows do not excuse the others.
    """
    finite = np.nan_to_num(outputs, posinf=0, neginf=0)
    sizes = np.abs(finite).max(axis=1, keepdims=True)
    spreads = np.abs(finite - np.median(finite, axis=0)).max(axis=1, keepdims=True)
    spreads = np.maximum(spreads, np.median(spreads))
    return _TOLERANCE_BY_SIZE * sizes + _TOLERANCE_BY_SPREAD * spreads
