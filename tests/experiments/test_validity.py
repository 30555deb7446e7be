"""A seeded part of the studies of whole runs and streams, and the results that they stored."""

import json

import pytest

from experiments import pipeline_validity, threshold_validity
from experiments.bound_studies.outcome import FAULT, Outcome
from experiments.streams import validity
from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noise, uninformed", "noise, uninformed, single"])
def test_no_run_is_false_where_a_planted_fault_makes_nearly_all_false(name):
    outcomes = pipeline_validity.measure_case(name, range(8))
    # These bounds fail far less often than they may, so even one false run in eight is a defect.
    assert outcomes.pop(name).rate == 0
    assert outcomes and all(outcome.is_caught for outcome in outcomes.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sorted file, holdout", "data from the run's seed, holdout", "shops, holdout"]
)
def test_no_order_of_the_rows_and_no_label_statistic_makes_a_hold_out_lucky(name):
    outcomes = pipeline_validity.measure_case(name, range(30))
    # The exact tail uses its δ in full. Were it to fail twice as often, 40% would seldom be met.
    assert outcomes.pop(name).rate <= 0.4
    assert outcomes and all(outcome.is_caught for outcome in outcomes.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", validity.CASES)
def test_streams_hold_and_a_broken_accounting_is_caught(name):
    outcome = validity.measure_case(name, 40)
    assert outcome.is_caught if name.startswith(FAULT) else outcome.rate <= outcome.allowed


@pytest.mark.parametrize(
    "study",
    ["bound_studies/validity", "streams/validity", "pipeline_validity", "threshold_validity"],
)
def test_the_stored_results_catch_every_fault_and_nothing_else(study):
    stored = json.loads((ROOT / f"experiments/results/{study}.json").read_bytes())
    by_case = {"pipeline_validity": pipeline_validity, "threshold_validity": threshold_validity}
    if study in by_case:
        assert stored.keys() == by_case[study].CASES.keys()
        stored = {title: found for case in stored.values() for title, found in case.items()}
    caught = {title for title, found in stored.items() if Outcome(**found).is_caught}
    assert caught and caught == {title for title in stored if FAULT in title}
