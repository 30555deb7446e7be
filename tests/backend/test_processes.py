import signal

import jax
import pytest

from rpb_jax import RpbError
from rpb_jax.backend import processes, termination


@pytest.fixture
def joins(monkeypatch):
    """What would be asked of JAX. Nothing is contacted."""
    calls = {}
    monkeypatch.setattr(jax.config, "update", calls.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: calls.update(named))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return calls


def test_a_cluster_is_asked_only_on_request(joins):
    processes.join()
    assert not joins
    processes.join("127.0.0.1:1", 2, 1)
    assert joins["cluster_detection_method"] == "deactivate"
    assert joins["jax_enable_compilation_cache"] is joins["jax_enable_preemption_service"] is False
    processes.join(cluster="tpu")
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
        processes.join(*arguments)
    assert not joins


@pytest.mark.parametrize("given", [0, 1])
def test_the_files_are_with_the_process_that_was_started_as_the_first(monkeypatch, given):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("jax._src.distributed.global_state.process_id", given)
    monkeypatch.setattr(jax, "process_index", lambda: 1 - given)
    assert processes.is_first_process() == (given == 0)


def test_sigterm_is_held_back_but_never_lost():
    with pytest.raises(termination.Terminated) as stop, termination.deferred():
        assert not termination.is_requested()
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        assert termination.is_requested()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert stop.value.code == 143
    assert not termination.is_requested()


@pytest.mark.parametrize(("visible", "taken"), [("3", [0]), ("0,1,2,3", None)])
def test_a_slurm_task_that_sees_one_gpu_takes_it(joins, monkeypatch, visible, taken):
    for name in ("JOB_ID", "STEP_NODELIST", "NTASKS", "PROCID", "LOCALID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    processes.join(cluster="slurm")
    assert joins["local_device_ids"] == taken
