"""The table of what the inspection of data refuses."""

from experiments.doc_tables.stored import Rows, read_results


def tabulate_refusals() -> Rows:
    """How many tables of each kind were refused, passed with a narrower sentence, or passed."""
    entries = read_results("inspection/held_out").values()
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
