import dataclasses

import msgspec
import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError
from tests.helpers import QUICK, blobs, blobs_with_test, edit_json, rehash


def read_stored_evidence(workdir):
    text = (workdir / "evidence.json").read_bytes()
    return msgspec.json.decode(text, type=rpb_jax.certificates.Evidence)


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
        (lambda c: c.update(format_version=6), "format version 6.*upgrade"),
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
    arrays = dict(np.load(run_copy / name))
    arrays["mean/Dense_0/bias"] += np.float32(0.01)
    np.savez(run_copy / name, **arrays)
    rehash(run_copy, name)
    with pytest.raises(RpbError, match=r"stage 3 kl is .* but the weights give"):
        rpb_jax.verify(run_copy)


def test_consistently_forged_counts_fail_only_when_measured_again(run_copy, data_file):
    honest = rpb_jax.verify(run_copy, data_file)
    plan = rpb_jax.load_run(run_copy).plan
    edit_json(run_copy / "evidence.json", lambda e: move_a_count(e["stages"][1]))
    evidence = read_stored_evidence(run_copy)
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


@pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
def test_a_forged_test_error_fails_though_the_test_sets_groups_are_unknown(tmp_path):
    data = blobs_with_test()
    groups = np.arange(600) // 2
    run = rpb_jax.train(data, groups=groups, workdir=tmp_path, **QUICK)
    assert rpb_jax.verify(tmp_path, data, groups=groups) == run.certificate
    # Without the account of the data, as in format 2, only the data tell the test set's size.
    edit_json(tmp_path / "run.json", lambda manifest: manifest.pop("reading"))
    edit_json(tmp_path / "evidence.json", lambda e: e["stages"][-1].update(test_error=0.9))
    forged = rpb_jax.certify(run.plan, read_stored_evidence(tmp_path))
    forged = dataclasses.replace(forged, files=run.certificate.files)
    (tmp_path / "certificate.json").write_text(forged.to_json())
    for name in ("run.json", "evidence.json"):
        rehash(tmp_path, name)
    with pytest.raises(RpbError, match=r"test error of stage 3 is 0\.9, but measuring again"):
        rpb_jax.verify(tmp_path, data, groups=groups)
