"""Reads a compiled program's memory, kernels and loops from what XLA says about it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import jax

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%([^\s,]+)")
_TURNS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_EXCHANGE = re.compile(r"all-|collective-|reduce-scatter")
# These only name memory, or await an operation that was counted when it started.
_LAUNCHES_NOTHING = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|add-dependency|after-all|.*-done"
)


class Loop(TypedDict):
    """A loop of a compiled program.

    Attributes:
      depth: How many loops are around it.
      turns: None if the device finds that out as it goes, and so waits for the host at every turn.
      kernels: Those of one turn, with all turns of the loops inside. One that waits counts once.
      exchanges: How many of these kernels exchange data among the devices.
    """

    depth: int
    turns: int | None
    kernels: int
    exchanges: int


class Cost(TypedDict):
    """What one call of a program costs each device.

    Attributes:
      argument_bytes: The memory of its arguments.
      result_bytes: That of the results that do not take an argument's place.
      temporary_bytes: That of all else.
      kernels: Launches of fused kernels, library calls, copies and exchanges, as for a `Loop`.
      exchanges: See `Loop`.
      branches: Conditionals, each of which waits for the host. Their kernels are not counted.
      loops: All its loops, each before those inside it.
    """

    argument_bytes: int
    result_bytes: int
    temporary_bytes: int
    kernels: int
    exchanges: int
    branches: int
    loops: list[Loop]


class _Work(NamedTuple):
    kernels: int
    exchanges: int
    branches: int
    loops: list[Loop]


def read_cost(compiled: jax.stages.Compiled) -> Cost:
    """The cost of a program that was compiled for a GPU."""
    computations = {}
    for entry, name, body in _COMPUTATION.findall(compiled.as_text()):
        computations["ENTRY" if entry else name] = body.splitlines()
    work = _count_work(computations, "ENTRY", depth=0)
    memory = compiled.memory_analysis()
    return Cost(
        argument_bytes=memory.argument_size_in_bytes,
        result_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        **work._asdict(),
    )


def count_waits(cost: Cost) -> int:
    """How many of its loops and conditionals wait for the host."""
    return cost["branches"] + sum(loop["turns"] is None for loop in cost["loops"])


def find_step(programs: Sequence[Cost]) -> Loop:
    """Returns the training step with the most kernels, among those of the training programs.

    In each program, the loop with the most turns is taken to be the one over the steps.
    """
    steps = [max(program["loops"], key=lambda loop: loop["turns"] or 0) for program in programs]
    return max(steps, key=lambda loop: loop["kernels"])


def _count_work(computations: dict[str, list[str]], name: str, depth: int) -> _Work:
    """Adds up the work of the computation `name`, which lies inside `depth` loops."""
    parts = list(_list_work(computations, name, depth))
    return _Work(
        kernels=sum(part.kernels for part in parts),
        exchanges=sum(part.exchanges for part in parts),
        branches=sum(part.branches for part in parts),
        loops=[loop for part in parts for loop in part.loops],
    )


def _list_work(computations: dict[str, list[str]], name: str, depth: int) -> Iterator[_Work]:
    """The work of each instruction of a computation."""
    for line in computations[name]:
        operation = _OPERATION.search(line)[1]
        if operation == "while":
            body = _count_work(computations, _CALLED.search(line)[1], depth + 1)
            known = _TURNS.search(line)
            turns = int(known[1]) if known else None
            loop = Loop(depth=depth, turns=turns, kernels=body.kernels, exchanges=body.exchanges)
            times = 1 if turns is None else turns
            yield _Work(
                times * body.kernels, times * body.exchanges, body.branches, [loop, *body.loops]
            )
        elif operation in ("call", "async-start"):
            yield _count_work(computations, _CALLED.search(line)[1], depth)
        elif operation == "conditional":
            yield _Work(kernels=0, exchanges=0, branches=1, loops=[])
        elif not _LAUNCHES_NOTHING.fullmatch(operation):
            is_exchange = _EXCHANGE.match(operation) is not None
            yield _Work(kernels=1, exchanges=int(is_exchange), branches=0, loops=[])
