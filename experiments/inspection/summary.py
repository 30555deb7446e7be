"""The manual's table of the inspection's refusals."""

import json
from collections.abc import Iterator, Sequence

from experiments import common


def refusals() -> Iterator[Sequence[object]]:
    """How many tables of each kind were refused, passed with a narrower sentence, or passed."""
    path = common.ROOT / "experiments/results/inspection/held_out.json"
    entries = json.loads(path.read_text(encoding="utf-8")).values()
    yield "tables", "all", "refused", "passed, for the same values of a column", "passed"

    honest = [entry for entry in entries if not entry["subject"]]
    refused = sum(bool(entry["refusal"]) for entry in honest)
    narrowed = sum(bool(entry["alike_within"]) for entry in honest)
    yield "independent rows", len(honest), refused, narrowed, len(honest) - refused - narrowed

    # Here only what names the subject's column counts.
    panels = [entry for entry in entries if entry["subject"]]
    refused = sum(repr(entry["subject"]) in (entry["refusal"] or "") for entry in panels)
    narrowed = sum(entry["subject"] in entry["alike_within"] for entry in panels)
    yield "repeated subjects", len(panels), refused, narrowed, len(panels) - refused - narrowed
