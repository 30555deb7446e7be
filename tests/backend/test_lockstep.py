import functools
import signal

import flax.linen as nn
import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import noise
from rpb_jax.backend import lockstep
from tests.helpers import QUICK, QUICK_FLAGS, blobs, finish, killed_at_write, rpb, spawn


def scaled(x, factor):
    return x * factor


def job(x, factors, program="same"):
    call = functools.partial(lockstep.Call, scaled, (np.float32(x),), program=program, size=4)
    return [jax.device_get(lockstep.call(call(np.int32(factor)))) for factor in factors]


def test_like_calls_are_joined_and_each_job_gets_its_own_result():
    jobs = [(1, [2, 3]), (10, [2, 3, 4]), (100, [2, 5]), (1000, [2], "another")]
    results = lockstep.run([functools.partial(job, *each) for each in jobs])
    assert results == [[2, 3], [20, 30, None], [200, None], [None]]
    assert lockstep.width() == 1


def test_the_other_jobs_finish_when_one_fails():
    done = []
    with pytest.raises(ZeroDivisionError):
        lockstep.run([lambda: job(1, [2]) and 1 / 0, lambda: done.append(job(5, [2, 2]))])
    assert done == [[10, None]]


def test_waiting_jobs_clean_up_when_the_joined_call_fails():
    cleaned = []

    def work():
        try:
            lockstep.call(lockstep.Call(lambda: None, (), 0, "same", size=0))
        finally:
            cleaned.append(True)

    with pytest.raises(ZeroDivisionError):
        lockstep.run([work, work])
    assert cleaned == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", nn.Dense(3)])
def test_seeds_side_by_side_train_as_they_would_alone(model, compilations):
    train = functools.partial(
        rpb_jax.train_seeds, blobs(), seeds=[3, 1, 2], **QUICK | {"model": model}
    )
    reports = []
    together = train(side_by_side=True, progress=reports.append).runs
    assert compilations.count("jit(_vmapped)") == 1 and "jit(run_steps)" not in compilations
    assert reports[-1].done == reports[-1].total
    for seed, alone in train().runs.items():
        ours, theirs = (jax.tree.leaves(run.posteriors.stages) for run in (together[seed], alone))
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-3)
    assert len({run.certificate.bound for run in together.values()}) == 3


@pytest.mark.slow
def test_runs_of_format_1_keep_their_noise_side_by_side():
    def weights(seed):
        with noise.training_as_in(1):
            return jax.tree.leaves(rpb_jax.train(blobs(), seed=seed, **QUICK).posteriors.stages)

    together, _ = lockstep.run([functools.partial(weights, seed) for seed in range(2)])
    for one, other in zip(together, weights(0), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3)


@pytest.mark.slow
def test_sigterm_saves_every_run_and_they_go_on(tmp_path, data_file):
    command = ["train", f"--workdir={tmp_path}", f"--dataset={data_file}", *QUICK_FLAGS]
    command += ["--seeds=0,1", "--side_by_side"]
    finish(
        spawn(*command, prelude=killed_at_write("stage_1.npz", signal="SIGTERM")),
        128 + signal.SIGTERM,
    )
    assert len(list(tmp_path.glob("seed_?/checkpoint*"))) == 2
    assert rpb(*command) == 0
    for seed in range(2):
        rpb_jax.verify(tmp_path / f"seed_{seed}", data_file)
