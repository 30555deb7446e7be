import dataclasses

import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError
from rpb_jax.store import records
from tests.helpers import blobs, edit_json, rehash


def move_a_count(stage):
    stage["counts"]["neither"] += 20
    stage["counts"]["reference_only"] -= 20


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda c: c["stages"][1]["counts"].update(both=0), "stage 2 counts both is 0"),
        (lambda c: move_a_count(c["stages"][1]), "stage 2 counts neither"),
        (lambda c: c["stages"][2].update(kl=0.0), "stage 3 kl is 0.0"),
        (lambda c: c["stages"][0].update(bound=0.01), "stage 1 bound is 0.01"),
        (lambda c: c.update(bound=c["bound"] - 1e-7), ": bound is"),
        (lambda c: c.update(tightest=0.01), ": tightest is 0.01"),
        (lambda c: c.update(confidence=0.999), "confidence"),
        (lambda c: c.update(test_error=0.0), "test_error"),
        (lambda c: c["mean_network"].update(bound=0.0), "mean_network bound"),
        (lambda c: c["ledger"][0].update(delta=0.5), "ledger 1 delta"),
        (lambda c: c["assumptions"].pop(), "number of assumptions"),
        (lambda c: c["stages"].pop(), "number of stages"),
        (lambda c: c["files"].clear(), "run.json is not the file"),
        (lambda c: c.update(bound="low"), "damaged.*bound"),
        (lambda c: c.update(bound=float("nan")), "damaged"),
        (lambda c: c.update(format_version=4), "format version 4.*upgrade"),
        (lambda c: c.update(format_version=0), "damaged: there is no format version 0"),
    ],
)
def test_a_changed_certificate_fails_and_says_where(run_copy, change, named):
    edit_json(run_copy / "certificate.json", change)
    with pytest.raises(RpbError, match=named):
        rpb_jax.verify(run_copy)


def test_every_changed_or_missing_file_is_named(run_copy):
    for name in rpb_jax.verify(run_copy).files:
        path = run_copy / name
        original = path.read_bytes()
        path.write_bytes(original + b" ")
        with pytest.raises(RpbError, match=f"{name} is not the file"):
            rpb_jax.verify(run_copy)
        path.unlink()
        with pytest.raises(RpbError, match=f"{name} is missing"):
            rpb_jax.verify(run_copy)
        path.write_bytes(original)


def test_changed_weights_with_a_matching_hash_fail_by_their_kl(run_copy):
    name = "posteriors/stage_3.npz"
    arrays = records.read_arrays(run_copy / name)
    arrays["mean/Dense_0/bias"] += np.float32(0.01)
    records.write_arrays(run_copy / name, arrays)
    rehash(run_copy, name)
    with pytest.raises(RpbError, match=r"stage 3 kl is .* but the weights give"):
        rpb_jax.verify(run_copy)


def test_consistently_forged_counts_fail_only_when_measured_again(run_copy, data_file):
    honest = rpb_jax.verify(run_copy, data_file)
    plan = rpb_jax.load_run(run_copy).plan
    edit_json(run_copy / "evidence.json", lambda e: move_a_count(e["stages"][1]))
    evidence = records.read_record(run_copy / "evidence.json", rpb_jax.certificates.Evidence)
    forged = dataclasses.replace(rpb_jax.certify(plan, evidence), files=honest.files)
    (run_copy / "certificate.json").write_text(forged.to_json())
    rehash(run_copy, "evidence.json")
    assert rpb_jax.verify(run_copy).bound != honest.bound
    with pytest.raises(RpbError, match=r"stage 2 counts neither .* measuring again"):
        rpb_jax.verify(run_copy, data_file)


def test_other_data_is_refused_and_the_test_set_is_optional(finished_run):
    with pytest.warns(rpb_jax.RpbWarning, match="mean network was not measured"):
        assert rpb_jax.verify(finished_run, blobs()) == rpb_jax.verify(finished_run)
    with pytest.raises(RpbError, match="not the data"):
        rpb_jax.verify(finished_run, blobs(seed=4))
