"""What all tables share: reading a study's stored results, and writing a time."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from experiments import common

# A table's header, and then its rows. A float is shown with four decimals, and None as a dash.
Rows = Iterator[Sequence[object]]

RESULTS = common.ROOT / "experiments/results"
_SECONDS_BY_UNIT = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6}


def read_results(study: str) -> dict[str, Any]:
    """Returns the entries that the repository holds for a study, such as "streams/mnist"."""
    return json.loads((RESULTS / f"{study}.json").read_bytes())


def format_time(seconds: float) -> str:
    """Writes a time with three digits, in the largest unit that it fills."""
    for unit, size in _SECONDS_BY_UNIT.items():
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"
