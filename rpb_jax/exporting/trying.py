"""Runs a new ONNX model against `predict`, and refuses it if they differ by more than rounding."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from rpb_jax.base.errors import RpbWarning
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import first_line
from rpb_jax.engine.predicting import Predictor
from rpb_jax.exporting import refusal, served
from rpb_jax.exporting.rows import feeds_of, made_up

_ROWS_AT_ONCE = 2048
# How far two runtimes' outputs may differ by rounding, as parts of a row's largest output and of
# its distance from the typical row.
_OF_SIZE, _OF_SPREAD = 1e-5, 1e-3


class Tried(NamedTuple):
    """The content of a file that passed, and what `Export` says of it."""

    content: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    made_up_rows: int
    near_ties: int


def build_and_try(trained: Predictor, names: Mapping[str, str], given: Inputs | None) -> Tried:
    """The model, with these names for its columns, tried on made-up rows and on any given ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RpbWarning)  # These rows are odd on purpose.
        tried = [_Rows.of(trained, made_up(trained.encoder))]
    tried += [] if given is None else [_Rows.of(trained, given)]
    content = served.build(trained, names)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        found = [rows.run(session, names) for rows in tried]
    except Exception as error:  # onnxruntime's errors share no class of their own.
        said = re.search("Name:'(.+)' Status", str(error))  # What `Graph.unless` has to say.
        raise refusal(
            said[1] if said else f"onnxruntime cannot run it ({first_line(error)})"
        ) from error
    return Tried(
        content,
        tuple(each.name for each in session.get_inputs()),
        tuple(each.name for each in session.get_outputs()),
        len(tried[0].outputs),
        sum(rows.near_ties(own, trained) for rows, own in zip(tried, found, strict=True)),
    )


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Some rows as the graph takes them, and the run's own outputs on them."""

    feeds: dict[str, np.ndarray]
    outputs: np.ndarray

    @classmethod
    def of(cls, trained: Predictor, x: Inputs) -> "_Rows":
        return cls(
            feeds_of(trained.encoder, x), trained._outputs(None, trained.encoder.examples(x), None)
        )

    def run(self, session: Any, names: Mapping[str, str]) -> list[np.ndarray]:
        """The graph's outputs, for one row and then for batches of the others."""
        starts, parts = [0, *range(1, len(self.outputs), _ROWS_AT_ONCE)], []
        for rows in map(slice, starts, [*starts[1:], None]):
            feeds = {
                names.get(key, key): cells[rows]
                if cells.dtype == object
                else cells[rows].astype(float)
                for key, cells in self.feeds.items()
            }
            parts.append(session.run(None, feeds))
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def near_ties(self, found: list[np.ndarray], trained: Predictor) -> int:
        """How many rows are decided otherwise. Refuses a graph for which rounding is no excuse."""
        *decided, outputs = found
        is_close = np.isclose(outputs, self.outputs, 0, _room(self.outputs), equal_nan=True)
        differs = ~is_close.all(axis=1)
        if differs.any():
            raise refusal(
                f"its outputs differ from those of `predict` on {differs.sum():,} of "
                f"{len(differs):,} rows, by more than rounding"
            )
        is_defined = ~np.isnan(outputs).any(axis=1)
        for given, due in zip(decided, served.decided(trained, outputs), strict=True):
            given, due = given[is_defined], due[is_defined]
            if not (np.allclose(given, due) if due.dtype.kind == "f" else np.all(given == due)):
                raise refusal("it decides otherwise than `predict`")
        if trained.encoder.classes is None:
            return 0
        pairs = list(zip(decided, served.decided(trained, self.outputs), strict=True))
        del pairs[1]  # The probabilities, which decide nothing by themselves.
        changed = [(one != other).reshape(len(one), -1).any(axis=1) for one, other in pairs]
        return int(np.any(changed, axis=0).sum())


def _room(outputs: np.ndarray) -> np.ndarray:
    """What rounding may change in each row. A few extreme rows must not excuse the others."""
    finite = np.nan_to_num(outputs, posinf=0, neginf=0)
    sizes, spreads = (
        np.abs(a).max(1, keepdims=True) for a in (finite, finite - np.median(finite, 0))
    )
    return _OF_SIZE * sizes + _OF_SPREAD * np.maximum(spreads, np.median(spreads))
