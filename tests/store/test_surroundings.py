"""File systems without locks or without writing, two writers at once, and a damaged cache."""

import errno
import os

import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError
from tests.helpers import QUICK, finish, spawn

Y = np.arange(200) % 2


def without_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)


@pytest.mark.slow
def test_a_killed_run_resumes_without_flock(data_file, tmp_path):
    flags = (
        "train",
        f"--workdir={tmp_path}",
        f"--dataset={data_file}",
        "--model=linear",
        "--stages=2",
    )
    no_flock = "import errno, fcntl, os\ndef flock(*_): raise OSError(errno.ENOSYS, '')\n"
    no_flock += "fcntl.flock = flock\n"
    finish(spawn(*flags, prelude=no_flock + "os.replace = lambda *_: os._exit(9)"), 9)
    assert (tmp_path / ".lock").read_bytes()
    assert "confidence" in finish(spawn(*flags, prelude=no_flock))[0]
    assert not list(tmp_path.rglob("*.partial"))


def test_locks_that_fail_are_named(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.EOPNOTSUPP)
    with pytest.raises(RpbError, match="cannot lock"):
        rpb_jax.certify_predictions(Y, Y, workdir=tmp_path)


def test_a_finished_run_needs_no_lock(run_copy, data_file, monkeypatch):
    without_flock(monkeypatch, errno.EROFS)
    assert rpb_jax.train(data_file, workdir=run_copy, **QUICK).certificate == rpb_jax.verify(
        run_copy
    )


def test_of_two_writers_of_one_file_the_one_that_succeeds_has_written_it(tmp_path, monkeypatch):
    path = tmp_path / "labels.npy"
    fsync = os.fsync

    def overtaken(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        rpb_jax.data.write_predictions(path, [2])

    monkeypatch.setattr(os, "fsync", overtaken)
    with pytest.raises(RpbError, match="cannot write"):
        rpb_jax.data.write_predictions(path, [1])
    assert np.load(path).tolist() == [2] and os.listdir(tmp_path) == ["labels.npy"]


@pytest.mark.slow
def test_a_truncated_entry_of_the_compilation_cache_is_replaced(finished_run, data_file, tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    flags = f"--workdir={finished_run}", f"--dataset={data_file}", f"--output={tmp_path / 'p.csv'}"
    finish(spawn("predict", *flags, env=cache))
    entry = max(tmp_path.glob("*-cache"), key=lambda path: path.stat().st_size)
    os.truncate(entry, entry.stat().st_size // 2)
    said = [finish(spawn("predict", *flags, env=cache))[1] for _ in range(2)]
    assert ["compilation cache" in each for each in said] == [True, False]
