"""The manual's tables of the core's studies, from their stored results."""

import json
from collections.abc import Iterator
from typing import Any

from experiments import common

Rows = Iterator[tuple[Any, ...]]


def _read(name: str) -> dict[str, Any]:
    return json.loads((common.ROOT / f"experiments/results/{name}.json").read_text())


def core_transformer() -> Rows:
    """The last stage of each accounting."""
    yield "accounting", "KL or log-ratio", "E_T", "B_T", "`tightest`", "test error"
    for name, entry in _read("core_transformer").items():
        bounds = (entry[field][-1] for field in ("excess_bound", "bound", "tightest"))
        yield name, f"{entry['kl'][-1]:.1f}", *bounds, entry["test_error"]


def core_measuring() -> Rows:
    """The processor time of measuring, on one device and on eight."""
    yield "model", "rows counted", "one device", "eight devices", "ratio", "same counts"
    for name, entry in _read("core_devices").items():
        for stage, part in {"all_rows": 1, "last_half": 2}.items():
            if stage not in entry:
                continue
            times = entry[stage]
            is_same = times["counts"]["one"] == times["counts"]["all"]
            yield (
                name,
                f"{entry['rows'] // part:,} of {entry['rows']:,}",
                f"{times['one']:.2f} s",
                f"{times['all']:.2f} s",
                f"{times['ratio']:.2f}",
                "yes" if is_same else "no",
            )


def core_memory() -> Rows:
    """What one of eight devices holds."""
    memory = _read("core_devices")["memory"]
    yield "", "the whole sample", "one of eight devices"
    yield "rows after the shuffle", f"{memory['rows']:,}", f"{memory['most_rows_on_a_device']:,}"
    yield (
        "memory in a recursion",
        f"{memory['bytes_of_all_rows'] / 1e6:.0f} MB",
        f"{memory['bytes_on_a_device'] / 1e6:.0f} MB",
    )
