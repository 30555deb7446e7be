import contextlib
import threading
from concurrent import futures

import numpy as np

# No public call can make two threads meet inside it, as the one that compiles ahead may.
from rpb_jax.base.trees import per_structure


def test_threads_that_ask_at_once_get_the_same_object():
    both_inside = threading.Barrier(2, timeout=0.5)

    @per_structure
    def made(tree):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait()
        return object()

    with futures.ThreadPoolExecutor(2) as threads:
        one, other = threads.map(made, [np.zeros(3), np.ones(3)])
    assert one is other is made(np.zeros(3)) is not made(np.zeros(4))
