"""Runs several jobs side by side, and joins their like calls into one vmapped program.

Each job has a thread, but only one thread runs at a time: until its job makes a `call`, or ends.
So no code, not even a user's, needs to be safe for threads.
"""

import collections
import functools
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from rpb_jax import compiling
from rpb_jax.backend.trees import PyTree

Result = TypeVar("Result")

# A joined call of this size has long filled any accelerator.
_MOST_BYTES = 2**31
_own = threading.local()


class Call(NamedTuple):
    """`function(*arguments, shared)`, for a function that JAX can trace.

    Attributes:
      function: What is called.
      arguments: PyTrees of arrays.
      shared: A number. Only calls with the same one are joined.
      program: Is equal for calls that compute the same function of their arrays.
      size: About the bytes that the call works on.
    """

    function: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]
    shared: Any
    program: Hashable
    size: int


def width() -> int:
    """How many jobs share the device with the present one, itself included."""
    return _own.job.width if hasattr(_own, "job") else 1


def call(wanted: Call) -> PyTree | None:
    """Inside a job: the result, or None if no other job makes a like call."""
    _own.job.said.put(wanted)
    if isinstance(answer := _own.job.told.get(), BaseException):
        raise answer
    return answer


def run(works: Sequence[Callable[[], Result]]) -> list[Result]:
    """The works' results. If one fails, the others go on to their ends before that is raised."""
    jobs = [_Job(work, len(works)) for work in works]
    try:
        waiting = {job: made for job in jobs if (made := job.go_on(None))}
        while waiting:
            answers: dict[_Job, PyTree | None] = {}
            for group in _groups(waiting):
                answers |= dict(zip(group, _results([waiting[job] for job in group]), strict=True))
            waiting = {job: made for job in waiting if (made := job.go_on(answers[job]))}
    except BaseException as error:
        for job in jobs:
            job.stop(error)
        raise
    for job in jobs:
        if job.error is not None:
            raise job.error
    return [job.result for job in jobs]


class _Job:
    def __init__(self, work: Callable[[], Any], width: int) -> None:
        self.width = width
        self.result: Any = None
        self.error: BaseException | None = None
        self.told: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.said: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(work,))

    def go_on(self, answer: PyTree | None) -> Call | None:
        """Lets the job run until its next call, which it returns, or to its end."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self.told.put(answer)
        return self.said.get()

    def stop(self, error: BaseException) -> None:
        """Has the job's next call raise the error, and waits until it has cleaned up."""
        while self._thread.is_alive():
            self.told.put(error)
            self._thread.join(1)

    def _run(self, work: Callable[[], Any]) -> None:
        _own.job = self
        try:
            self.result = work()
        except BaseException as error:
            self.error = error
        self.said.put(None)


def _groups(calls: dict[_Job, Call]) -> Iterator[list[_Job]]:
    alike = collections.defaultdict(list)
    for job, made in calls.items():
        alike[made.function, made.program, int(made.shared)].append(job)
    for jobs in alike.values():
        most = max(1, _MOST_BYTES // calls[jobs[0]].size)
        yield from (jobs[start : start + most] for start in range(0, len(jobs), most))


def _results(calls: list[Call]) -> list[PyTree | None]:
    if len(calls) == 1:
        return [None]
    first, leaves = calls[0], [jax.tree.leaves(each.arguments) for each in calls]
    return _vmapped(first.function, jax.tree.structure(first.arguments), leaves, first.shared)


@compiling.jit(compiling.Runs.OFTEN, static_argnums=(0, 1))
def _vmapped(
    function: Callable, structure: Any, leaves: list[list[jax.Array]], shared: Any
) -> list[PyTree]:
    stacked = structure.unflatten(map(jnp.stack, zip(*leaves, strict=True)))
    results = jax.vmap(lambda arguments: function(*arguments, shared))(stacked)
    return [jax.tree.map(functools.partial(_row, i), results) for i in range(len(leaves))]


def _row(index: int, array: jax.Array) -> jax.Array:
    return array[index]
