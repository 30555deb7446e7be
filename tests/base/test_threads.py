import contextlib
import os
import threading
from concurrent import futures

import numpy as np
import pytest

import rpb_jax

# No public call can make two threads meet inside it, as the one that compiles ahead may.
from rpb_jax.base.trees import cache_per_structure
from tests.helpers import blobs


def test_threads_that_ask_at_once_get_the_same_object():
    both_inside = threading.Barrier(2, timeout=0.5)

    @cache_per_structure
    def made(tree):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait()
        return object()

    with futures.ThreadPoolExecutor(2) as threads:
        one, other = threads.map(made, [np.zeros(3), np.ones(3)])
    assert one is other is made(np.zeros(3)) is not made(np.zeros(4))


@pytest.mark.slow
def test_the_pilot_chooses_the_same_on_any_number_of_cores(monkeypatch):
    def certify_on(cores):
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        run = rpb_jax.train(blobs(900), preset="tight", method="holdout")
        return run.manifest.choices, run.certificate

    assert certify_on(1) == certify_on(4)
