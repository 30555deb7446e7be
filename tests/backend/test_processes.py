import contextlib
import signal

import jax
import pytest

import rpb_jax
from rpb_jax import RpbError
from tests.helpers import QUICK, blobs


class Stop(Exception):
    """Ends a run as soon as the test has seen enough."""


def stop(*_):
    raise Stop


@pytest.fixture
def joins(monkeypatch):
    """What would be asked of JAX. Nothing is contacted."""
    calls = {}

    def initialize(*_, **named):
        calls.update(named)
        stop()

    monkeypatch.setattr(jax.config, "update", calls.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return calls


def join(*arguments, **named):
    """Starts a run, which finds its other processes before it looks for its data."""
    names = ("coordinator", "num_processes", "process_id", "cluster")
    with contextlib.suppress(Stop):
        rpb_jax.train("absent.csv", **dict(zip(names, arguments, strict=False)), **named)


def test_a_cluster_is_asked_only_on_request(joins):
    with pytest.raises(RpbError, match=r"absent\.csv"):
        join()
    assert not joins
    join("127.0.0.1:1", 2, 1)
    assert joins["cluster_detection_method"] == "deactivate"
    assert joins["jax_enable_compilation_cache"] is joins["jax_enable_preemption_service"] is False
    join(cluster="tpu")
    assert joins["cluster_detection_method"] == "gcetpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2, 2), "--process_id below"),
        (("127.0.0.1:1",), "--num_processes"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        ((None, None, None, "slurm"), "SLURM_JOB_ID is not set"),
        ((None, None, None, "cloud"), "one of slurm"),
    ],
)
def test_flags_that_cannot_work_are_refused(joins, arguments, message):
    with pytest.raises(RpbError, match=message):
        join(*arguments)
    assert not joins


@pytest.mark.parametrize("given", [0, 1])
def test_the_files_are_with_the_process_that_was_started_as_the_first(monkeypatch, tmp_path, given):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("jax._src.distributed.global_state.process_id", given)
    monkeypatch.setattr(jax, "process_index", lambda: 1 - given)
    # The second process finds no first one to compare its settings with.
    with pytest.raises(RpbError if given else Stop, match="than process 0" if given else None):
        rpb_jax.train(blobs(), workdir=tmp_path, progress=stop, **QUICK)
    assert (tmp_path / "run.json").exists() == (given == 0)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["at once", "after the last checkpoint"])
def test_sigterm_is_held_back_but_never_lost(tmp_path, when):
    handlers = []

    def terminate(now):
        if not handlers and (when == "at once" or now.done == now.total):
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
            handlers.append(signal.getsignal(signal.SIGTERM))

    with pytest.raises(SystemExit) as stopped:
        rpb_jax.train(blobs(), workdir=tmp_path, progress=terminate, **QUICK)
    assert stopped.value.code == 143
    assert handlers == [signal.SIG_DFL]  # A second one would stop the process at once.
    assert (tmp_path / "checkpoint.npz").exists() == (when == "at once")
    assert (tmp_path / "certificate.json").exists() == (when != "at once")
    rpb_jax.train(blobs(), workdir=tmp_path / "next", **QUICK)


@pytest.mark.parametrize(("visible", "taken"), [("3", [0]), ("0,1,2,3", None)])
def test_a_slurm_task_that_sees_one_gpu_takes_it(joins, monkeypatch, visible, taken):
    for name in ("JOB_ID", "STEP_NODELIST", "NTASKS", "PROCID", "LOCALID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    join(cluster="slurm")
    assert joins["local_device_ids"] == taken
