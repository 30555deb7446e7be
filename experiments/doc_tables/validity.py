"""The table of how often bounds were false, with and without planted faults."""

from experiments.bound_studies.outcome import FAULT, Outcome
from experiments.doc_tables.stored import Rows, read_results


def tabulate_studies() -> Rows:
    """For each study, the honest cases that failed too often, and the faults that it caught."""
    studies = {
        "the inequalities, claims and groups": _read_outcomes("bound_studies/validity"),
        "whole runs of `train`": _read_cases("pipeline_validity"),
        "thresholds and checks": _read_cases("threshold_validity"),
        "streams": _read_outcomes("streams/validity"),
        "comparisons": _read_cases("replacement/validity"),
    }
    yield "study", "cases", "false too often", "planted faults", "caught"
    for study, outcomes in studies.items():
        honest = [outcome.is_caught for title, outcome in outcomes if FAULT not in title]
        planted = [outcome.is_caught for title, outcome in outcomes if FAULT in title]
        yield study, len(honest), sum(honest), len(planted), sum(planted)


def _read_outcomes(study: str) -> list[tuple[str, Outcome]]:
    """Reads a study that stores one outcome for each entry, with their titles."""
    return [(title, Outcome(**fields)) for title, fields in read_results(study).items()]


def _read_cases(study: str) -> list[tuple[str, Outcome]]:
    """Reads a study whose entries each hold the outcomes of a case and of its planted faults."""
    outcomes = []
    for case in read_results(study).values():
        outcomes += [(title, Outcome(**fields)) for title, fields in case.items()]
    return outcomes
