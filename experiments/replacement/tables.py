"""The manual's tables about comparisons, from the stored results."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from experiments import common


def _stored(name: str) -> dict[str, Any]:
    return json.loads((common.ROOT / f"experiments/results/replacement/{name}.json").read_text())


def _contrast(labels: int | None, random_rows: int) -> tuple[str, str]:
    if labels is None:
        return "more than the pool has", f"{random_rows:,}"
    if labels == 0:
        return "none", f"{random_rows:,}"
    return f"{labels:,}", f"{random_rows:,} ({random_rows / labels:.1f}×)"


def replacement_labels() -> Iterator[Sequence[Any]]:
    yield (
        "old model, then new",
        "pool",
        "errors",
        "disagree",
        "margin, points",
        "labels, 50%",
        "random rows, 50%",
        "labels, 90%",
        "random rows, 90%",
    )
    for name, case in _stored("real_data").items():
        pairs = zip(case["labels"], case["random_rows"], strict=True)
        yield (
            name,
            f"{case['rows']:,}",
            f"{case['old_error']:.2%}, {case['new_error']:.2%}",
            f"{case['disagreement']:.2%}",
            f"{100 * case['margin']:.1f}",
            *(cell for pair in pairs for cell in _contrast(*pair)),
        )


def replacement_validity() -> Iterator[Sequence[Any]]:
    yield "case", "false", "allowed"
    for case in _stored("validity").values():
        for name, outcome in case.items():
            yield name, f"{outcome['rate']:.3g}", f"{outcome['allowed']:.3g}"


def replacement_cost() -> Iterator[Sequence[Any]]:
    yield "pool", "call", "time", "CPU time", "peak memory"
    stored = _stored("cost")
    for pool in (stored["smaller pool"], stored["larger pool"]):
        for call in ("first call", "with labels"):
            cost = pool[call]
            yield (
                f"{pool['rows']:,} rows, {pool['megabytes']} MB",
                call,
                f"{cost['seconds']} s",
                f"{cost['cpu_seconds']} s",
                f"{cost['gigabytes']:.1f} GB",
            )
