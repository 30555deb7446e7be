"""Alarms, closing words, settings of the wrong type, and certificates of format 1."""

import json
import pickle
import shutil

import msgspec
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Certificate, RpbError, certificates, certify
from rpb_jax.certificates import (
    BatchEvidence,
    Counts,
    Evidence,
    Plan,
    StageEvidence,
    StreamBudget,
    StreamCertificate,
    certify_update,
    closing_words,
    deltas_for,
    questions,
    tabulate,
)
from tests.helpers import ROOT, edit_json


def held_out(test_error=None, classes=("a", "b"), **more):
    plan = certificates.holdout(2000, split="uniform").asking(questions("recall", classes))
    labels = np.arange(1000) < 170
    stage = StageEvidence(None, Counts(830, 170), test_error)
    return certify(plan, Evidence((stage,), confusions=tabulate(labels, 0 * labels, 2), **more))


def stream(*errors, n=500):
    certificate = StreamCertificate.empty(StreamBudget())
    batches = [BatchEvidence(n=2000, kl=1.0, counts={1: Counts(1600, 400)})]
    batches += [BatchEvidence(n=n, kl=None, counts={1: Counts(n - k, k)}) for k in errors]
    for batch in batches:
        certificate = certify_update(certificate, batch)
    return certificate


@pytest.mark.parametrize("size", [{"n_test": 693}, {"mean_network": Counts(500, 193)}])
def test_a_test_error_significantly_above_the_bound_is_an_alarm(size):
    assert not held_out(0.22, **size).alarms
    certificate = held_out(0.31, **size)
    assert [(alarm.n, alarm.error) for alarm in certificate.alarms] == [(693, 0.31)]
    for text in (str(certificate), certificate._repr_html_(), " ".join(closing_words(certificate))):
        assert "ALARM" in text and "Do not rely" in text


def test_a_drift_is_never_forgotten():
    assert "deploy stage 1" in closing_words(stream(100, 120))[0]
    certificate = stream(420, 0, 0, 0)
    assert [(alarm.batch, alarm.error) for alarm in certificate.alarms] == [(2, 0.84)]
    assert "drifted" in str(certificate) and "deploy" not in " ".join(closing_words(certificate))
    assert msgspec.json.decode(certificate.to_json(), type=StreamCertificate) == certificate


def test_a_drift_shows_in_tiny_batches_and_in_a_retired_stage():
    assert not stream(2, n=2).alarms and stream(*[2] * 4, n=2).alarms
    batch = BatchEvidence(n=500, kl=None, counts={}, deployed_errors=420)
    assert certify_update(stream(), batch).alarms


def test_a_stage_keeps_its_lowest_bound():
    assert stream(130).tightest == stream().tightest
    assert stream(20, 120).stages[0].held_out_bound == stream(20).stages[0].held_out_bound


def test_the_closing_words_name_the_baseline_and_end_with_the_guarantee():
    certificate = held_out(unit="patient")
    first, *_, claim, last = closing_words(certificate)
    assert 'most frequent class, "a", which errs on 17.00%' in first
    assert 'at least 0.00% of the examples of class "b"' in claim
    assert last == str(certificate) and "a random row of a new group (patient)" in last


def test_an_earlier_stage_with_a_lower_bound_is_offered():
    stages = StageEvidence(1.0, Counts(1800, 200)), StageEvidence(50.0, Counts(800, 100, 0, 100))
    certificate = certify(certificates.recursive(2000, stages=2), Evidence(stages))
    assert certificate.best_stage == 1 and certificate.tightest == certificate.stages[1].tightest
    assert closing_words(certificate)[0].startswith("Stage 1 has a lower bound")


def test_users_text_stays_text_in_a_notebook():
    page = held_out(classes=("<script>", "{bound}"), unit="<img>")._repr_html_()
    assert "<script" not in page and "<img" not in page
    assert "&lt;script&gt;" in page and "{bound}" in page and "<table>" in stream()._repr_html_()


@pytest.mark.parametrize("confidence", [0.95, 0.9, 0.965, 0.999999, 0.5, 0.01, np.float32(0.8)])
def test_a_confidence_reads_as_it_was_typed(confidence):
    delta, delta_mc = deltas_for(confidence)
    ledger = certificates.holdout(10, delta=delta, delta_mc=delta_mc).ledger
    assert str(ledger.confidence) == str(confidence) and delta / delta_mc == pytest.approx(2.5)


@pytest.mark.parametrize("wrong", ["x", None, [[1]], {"a": 1}, 1j])
@pytest.mark.parametrize(
    "name",
    [
        "n",
        "split",
        "gamma",
        "reference_share",
        "inequality",
        "classifier",
        "draws",
        "delta",
        "delta_mc",
        "n_reserved",
    ],
)
def test_a_setting_of_the_wrong_type_is_refused(name, wrong):
    with pytest.raises(RpbError):
        certificates.recursive(**{"n": 100, "inequality": "betting", name: wrong})


@pytest.mark.parametrize(
    "call",
    [
        lambda: deltas_for(95),
        lambda: deltas_for("0.95"),
        lambda: certificates.uninformed(10, prior_grid=True),
        lambda: certificates.informed(10, inequality="betting", error_guess="low"),
        lambda: certify(certificates.uninformed(10), {}),
        lambda: Evidence([(1.0, Counts(10))]),
        lambda: Counts("1"),
        lambda: StreamBudget(gamma="half"),
        lambda: certify_update(stream(), None),
        lambda: stream().statement(2),
        lambda: held_out().statement(-1),
    ],
)
def test_other_wrong_arguments_are_refused(call):
    with pytest.raises(RpbError):
        call()


def stored(path, kind, *inside):
    plain = json.loads((ROOT / "tests" / path).read_bytes())
    return msgspec.convert(plain[inside[0]] if inside else plain, kind, str_keys=True)


def numbers(certificate):
    return pytest.approx([x for s in certificate.stages for x in (s.bound, s.tightest)], abs=1e-12)


def test_a_run_of_format_1_gives_the_numbers_that_it_stored():
    old = stored("runs/format_1/certificate.json", Certificate)
    plan = stored("runs/format_1/run.json", Plan, "plan")
    new = certify(plan, stored("runs/format_1/evidence.json", Evidence))
    assert numbers(new).expected == numbers(old) and new.claims


def test_a_stream_of_format_1_replays_to_the_numbers_that_it_stored(tmp_path):
    old = stored("streams/format_1/certificate.json", StreamCertificate)
    workdir = shutil.copytree(ROOT / "tests/streams/format_1", tmp_path / "stream")
    new = rpb_jax.streams.verify(workdir)
    assert numbers(new).expected == numbers(old) and new.claims[0].n == new.stages[0].n_eval
    edit_json(workdir / "certificate.json", lambda c: c["stages"][0].update(bound=0.3))
    with pytest.raises(RpbError, match=r"stage 1 bound is 0\.3"):
        rpb_jax.streams.verify(workdir)


def test_a_pickled_certificate_holds_its_text_and_names_no_record():
    for certificate in (held_out(), stream(420, 0)):
        pickled = pickle.dumps(certificate)
        assert pickle.loads(pickled) == certificate
        assert certificate.to_json().encode() in pickled and b"certificates.claims" not in pickled
