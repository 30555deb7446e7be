import errno
import os
import signal

import filelock
import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError
from rpb_jax.store import run_stores
from tests import helpers
from tests.helpers import QUICK, QUICK_FLAGS, contents, finish, killed_at_write, rpb, spawn


def command(workdir, data_file):
    return ("train", f"--workdir={workdir}", f"--dataset={data_file}", *QUICK_FLAGS)


@pytest.mark.slow
def test_real_kills_and_ctrl_c_end_in_the_same_files(tmp_path, data_file, finished_run):
    train = command(tmp_path, data_file)
    for prelude, status in (
        (killed_at_write("probe.npz"), -signal.SIGKILL),  # Before any training.
        (killed_at_write("checkpoint.npz", times=2), -signal.SIGKILL),  # Within stage 1.
        (killed_at_write("stage_2.npz", signal="SIGINT"), 130),
        (killed_at_write("certificate.json"), -signal.SIGKILL),  # After measuring.
    ):
        _, err = finish(spawn(*train, prelude=prelude), status)
        assert "Traceback" not in err
        assert not (tmp_path / "certificate.json").exists()
    assert rpb("verify", f"--workdir={tmp_path}") == 1
    assert rpb(*train) == 0
    assert contents(tmp_path) == contents(finished_run)


class Stop(Exception):
    pass


def interrupt_run(workdir, data_file, activity):
    def stop(progress):
        if progress.activity == activity:
            raise Stop(progress.done)

    with pytest.raises(Stop) as stopped:
        rpb_jax.train(data_file, workdir=workdir, progress=stop, **QUICK)
    return stopped.value.args[0]


@pytest.mark.parametrize("activity", ["training stage 3/3", "measuring"])
def test_work_goes_on_from_the_checkpoint(activity, tmp_path, data_file, finished_run, monkeypatch):
    monkeypatch.setattr(run_stores, "CHECKPOINT_SECONDS", 0)
    reached = interrupt_run(tmp_path, data_file, activity)
    reports = []
    rpb_jax.train(data_file, workdir=tmp_path, progress=reports.append, **QUICK)
    assert reports[0].activity == activity
    assert reports[0].done > reached or activity == "measuring"
    assert reports[-1].done == reports[-1].total
    assert contents(tmp_path) == contents(finished_run)


def test_a_full_disk_loses_nothing(tmp_path, data_file, finished_run, monkeypatch):
    def full(descriptor):
        if any(tmp_path.glob("posteriors/.stage_2.npz.*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(RpbError, match=r"stage_2.npz \(No space left"):
            rpb_jax.train(data_file, workdir=tmp_path, **QUICK)
    assert not list(tmp_path.rglob("*.partial"))
    rpb_jax.train(data_file, workdir=tmp_path, **QUICK)
    assert contents(tmp_path) == contents(finished_run)


def test_a_damaged_checkpoint_is_refused_with_the_way_out(tmp_path, data_file, monkeypatch):
    monkeypatch.setattr(run_stores, "CHECKPOINT_SECONDS", 0)
    interrupt_run(tmp_path, data_file, "training stage 2/3")
    checkpoint = tmp_path / "checkpoint.npz"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-40])
    with pytest.raises(RpbError, match=r"checkpoint.npz is damaged.*delete it"):
        rpb_jax.train(data_file, workdir=tmp_path, **QUICK)


def test_a_finished_run_is_shown_again_and_never_overwritten(run_copy, data_file, tmp_path, capsys):
    before = contents(run_copy)
    assert rpb(*command(run_copy, data_file)) == 0
    assert "holds this run already" in capsys.readouterr().err
    other_data = helpers.save_npz(tmp_path / "other.npz", *helpers.blobs(seed=5))
    for flag, cause in (
        ("--gamma=0.4", "gamma = the default, not 0.4"),
        ("--epochs=6", "epochs = 5, not 6"),
        ("--seed=1", "seed = 0, not 1"),
        ("--model=mlp", "model = linear, not mlp"),
        ("--frozen=Dense_0/bias", "Dense_0/bias"),
        (f"--dataset={other_data}", "other data"),
    ):
        assert rpb(*command(run_copy, data_file), flag) == 1
        assert cause in capsys.readouterr().err
    (run_copy / "run.json").rename(tmp_path / "run.json")
    assert rpb(*command(run_copy, data_file)) == 1
    (tmp_path / "run.json").rename(run_copy / "run.json")
    assert contents(run_copy) == before


def test_a_second_process_is_refused(tmp_path, data_file):
    with filelock.FileLock(tmp_path / ".lock"):
        _, err = finish(spawn(*command(tmp_path, data_file)), 1)
    assert "another process is working" in err
    assert contents(tmp_path) == {}


def test_a_start_that_other_hardware_rounded_differently_is_resumed(tmp_path, data_file):
    def nudge(by):
        path = tmp_path / "posteriors/stage_0.npz"
        arrays = dict(np.load(path))
        arrays["mean/Dense_0/kernel"] *= np.float32(1 + by)
        np.savez(path, **arrays)

    interrupt_run(tmp_path, data_file, "training stage 2/3")
    nudge(1.0)
    with pytest.raises(RpbError, match="starting weights have changed"):
        rpb_jax.train(data_file, workdir=tmp_path, **QUICK)
    nudge(-0.5 + 1e-6)
    run = rpb_jax.train(data_file, workdir=tmp_path, **QUICK)
    assert rpb_jax.verify(tmp_path, data_file) == run.certificate


def test_a_run_and_a_sweep_from_before_a_setting_existed_go_on(tmp_path, data_file):
    def forget(config):
        del config["recipe"]["shift"], config["untouched_share"]

    run = tmp_path / "run"
    interrupt_run(run, data_file, "training stage 2/3")
    helpers.edit_json(run / "run.json", lambda manifest: forget(manifest["config"]))
    with pytest.raises(RpbError, match="shift = 0, not 1"):
        rpb_jax.train(data_file, workdir=run, shift=1, **QUICK)
    finished = rpb_jax.train(data_file, workdir=run, **QUICK)
    assert rpb_jax.verify(run, data_file) == finished.certificate

    before = rpb_jax.sweep(data_file, workdir=tmp_path / "sweep", **QUICK)
    helpers.edit_json(
        tmp_path / "sweep/sweep.json", lambda grid: forget(grid["runs"][0]["decided"])
    )
    assert rpb_jax.sweep(data_file, workdir=tmp_path / "sweep", **QUICK).rows == before.rows


def test_a_plan_of_ones_own_is_compared_with_the_stored_one(tmp_path, data_file):
    settings = QUICK | {"workdir": tmp_path, "plan": rpb_jax.certificates.recursive}
    run = rpb_jax.train(data_file, **settings)
    assert rpb_jax.train(data_file, **settings).certificate == run.certificate
    for change in ({"shares": (1, 1, 2)}, {"inequality": "betting"}, {"split": "uniform"}):
        with pytest.raises(RpbError, match=r"holds a run with .*plan"):
            rpb_jax.train(data_file, **settings, **change)


def test_a_default_may_be_spelled_out_and_other_weights_are_refused(tmp_path, data_file):
    def model(weight):
        kernel = np.full((4, 3), weight, np.float32)
        return rpb_jax.Model(lambda w, x: x @ w, kernel, never_saw_data=True)

    def train(weight, **more):
        return rpb_jax.train(
            data_file, workdir=tmp_path, **QUICK | {"model": model(weight)}, **more
        )

    assert train(0.1).certificate == train(0.1, gamma=0.5, confidence=0.965).certificate
    with pytest.raises(RpbError, match="other starting weights"):
        train(0.2)
