"""The manual's tables from the stored costs."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from experiments import common
from experiments.gpu.costs import Cost, Loop, count_waits

_TRAINING = ("run_steps", "_vmapped")
_MEASURING = ("_fresh_outputs", "_fixed_outputs")
_UNDER_VMAP = "8 keys, "


def _read_stored(devices: int) -> dict[str, Any]:
    path = common.ROOT / f"experiments/results/gpu/h100_x{devices}.json"
    entries = json.loads(path.read_text())
    del entries["versions"]
    return entries


def _format_bytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _find_peak(programs: Sequence[Cost]) -> str:
    """The most memory that one of them needs."""
    sizes = (p["argument_bytes"] + p["result_bytes"] + p["temporary_bytes"] for p in programs)
    return _format_bytes(max(sizes))


def find_step(programs: Sequence[Cost]) -> Loop:
    """The step with the most kernels. A training program's longest loop takes its steps."""
    steps = (max(program["loops"], key=lambda loop: loop["turns"] or 0) for program in programs)
    return max(steps, key=lambda loop: loop["kernels"])


def _select(run: dict[str, Any], *names: str) -> list[Cost]:
    return [program for program in run["programs"] if program["name"] in names]


def gpu_runs() -> Iterator[Sequence[Any]]:
    yield (
        "preset and data",
        "GPUs",
        "programs",
        "kernels a step",
        "exchanges a step",
        "memory of training",
        "memory of measuring",
        "waits for the host",
    )
    for devices in (1, 8):
        for name, run in _read_stored(devices).items():
            if "programs" in run:
                training = _select(run, *_TRAINING)
                step = find_step(training)
                yield (
                    name,
                    devices,
                    len(run["programs"]),
                    step["kernels"],
                    step["exchanges"],
                    _find_peak(training),
                    _find_peak(_select(run, *_MEASURING)),
                    sum(map(count_waits, run["programs"])),
                )


def gpu_core() -> Iterator[Sequence[Any]]:
    yield (
        "function and network",
        "GPUs",
        "kernels a step",
        "exchanges a step",
        "temporary memory",
        "waits for the host",
    )
    for devices in (1, 8):
        for name, cost in _read_stored(devices).items():
            if "programs" in cost or name.startswith(_UNDER_VMAP):
                continue
            step = {} if name.startswith("measure_stage") else find_step([cost])
            memory = _format_bytes(cost["temporary_bytes"])
            yield (
                name,
                devices,
                step.get("kernels"),
                step.get("exchanges"),
                memory,
                count_waits(cost),
            )


def gpu_blocks() -> Iterator[Sequence[Any]]:
    yield "keys, network and `block_bytes`", "temporary memory", "kernels in all"
    stored = _read_stored(1)
    for network in ("dense", "convolutional"):
        costs = {f"1 key, {network}, the default": stored[f"measure_stage, {network}"]}
        costs |= {name: stored[name] for name in stored if name.startswith(_UNDER_VMAP + network)}
        for name, cost in costs.items():
            yield name, _format_bytes(cost["temporary_bytes"]), f"{cost['kernels']:,}"
