"""Checks and times the package on whatever accelerator JAX finds, and stores the result.

This process has the accelerator, and a second one has only the CPU. Each trains some runs and the
core's recursion, then verifies the other's runs and measures them again. Then the paper's
configurations are timed.
"""

import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

import rpb_jax
from experiments import common
from experiments.benchmark import speed
from experiments.benchmark.warm_process import digits, seconds
from rpb_jax import core, networks, posteriors

_SMALL = flags.DEFINE_bool("small", False, "Only shows that the command works, in a few minutes.")
_AS_CPU = flags.DEFINE_string("as_cpu", None, "Internal: be the second process, in this folder.")
# Sampled activations; weights for each example; fixed features, and products in bfloat16.
_RUNS: dict[str, dict[str, Any]] = {
    "mlp": {"model": "mlp"},
    "cnn": {"model": "cnn"},
    "edges": {"model": "edges", "bfloat16": True},
}
# Training amplifies rounding, so two devices' bounds are close but not equal.
_BOUND_TOLERANCE = 0.05


def _data() -> rpb_jax.data.Dataset:
    return digits(200 if _SMALL.value else 4000)


def _recursion() -> Callable[[jax.Array], jax.Array]:
    """B_T of the core's recursion, as a pure function of the key."""
    n, model = 4000, networks.MLP(10, hidden=())
    x, y = rpb_jax.data.prepare(digits(n)).train.take(np.arange(n))

    def bound(key: jax.Array) -> jax.Array:
        prior = posteriors.Gaussian.around(model.init(key, x[:1]), 0.05)
        settings = {"ends": (n // 4, n // 2, n), "optimizer": optax.adam(0.05), "steps": 100}
        return core.recursion(key, model.apply, prior, x, y, **settings).bound[-1]

    return bound


def _keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count)


def _train(folder: pathlib.Path) -> dict[str, float]:
    """The bound of each run, and those of the core for two keys under `jit` and `vmap`."""
    names, epochs = (["edges"], 20) if _SMALL.value else (_RUNS, 4)
    settings = {"stages": 2, "epochs": epochs, "draws": 1 if _SMALL.value else 4}
    bounds = {
        name: rpb_jax.train(
            _data(), workdir=folder / name, **settings, **_RUNS[name]
        ).certificate.bound
        for name in names
    }
    of_the_core = jax.jit(jax.vmap(_recursion()))(_keys(2)).tolist()
    return bounds | {f"the core with key {i}": bound for i, bound in enumerate(of_the_core)}


def _check(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
    """Whether the runs of the other process verify here, and by how much their counts differ."""
    results, sample = {}, rpb_jax.data.prepare(_data())
    for workdir in sorted(folder.iterdir()):
        run, refusal = rpb_jax.load_run(workdir), None
        try:
            rpb_jax.verify(workdir, _data())
        except rpb_jax.RpbError as error:
            refusal = str(error)
        again = rpb_jax.measure(jax.random.key(0), run.plan, run.network, sample, run.posteriors)
        ours, theirs = (
            [count for stage in evidence.stages for count in dataclasses.astuple(stage.counts)]
            for evidence in (again, run.evidence)
        )
        moved = sum(abs(one - other) for one, other in zip(ours, theirs, strict=True)) // 2
        results[workdir.name] = {"refusal": refusal, "draws": sum(ours), "counted_otherwise": moved}
    return results


def agreement() -> dict[str, Any]:
    """Trains on both sides, and checks each side's runs on the other."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        bounds = _train(folder / "device")
        # With two CPU devices the sides differ even on a machine without an accelerator.
        subprocess.run(
            [sys.executable, "-m", __spec__.name, f"--as_cpu={folder}", f"--small={_SMALL.value}"],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
            cwd=common.ROOT,
            check=True,
        )
        cpu = json.loads((folder / "cpu.json").read_text())
        return {
            "bounds": {"device": bounds, "cpu": cpu["bounds"]},
            "checks": {"on the device": _check(folder / "cpu"), "on the CPU": cpu["checks"]},
        }


def faults(result: dict[str, Any]) -> list[str]:
    """What is wrong in a result of `agreement`. `verify` allows the counts only rounding's ties."""
    found = [
        f"{name} does not verify {where}: {check['refusal']}"
        for where, checks in result["checks"].items()
        for name, check in checks.items()
        if check["refusal"]
    ]
    device, cpu = result["bounds"]["device"], result["bounds"]["cpu"]
    return found + [
        f"{name} certifies {device[name]:.4f} on the device, but {cpu[name]:.4f} on the CPU"
        for name in device
        if not abs(device[name] - cpu[name]) <= _BOUND_TOLERANCE
    ]


def seeds() -> dict[str, float]:
    """The seconds that eight seeds take in turn and side by side, once each way is compiled."""

    def work(side_by_side: bool) -> None:
        rpb_jax.train_seeds(_data(), "mlp", seeds=[*range(8)], side_by_side=side_by_side, stages=2)

    ways = {"in turn": False} | ({"side by side": True} if jax.device_count() == 1 else {})
    timed: dict[str, Callable[[], Any]] = {
        name: functools.partial(work, way) for name, way in ways.items()
    }
    one, all_at_once = jax.jit(_recursion()), jax.jit(jax.vmap(_recursion()))
    timed["the core, in turn"] = lambda: [one(key) for key in _keys(8)]
    timed["the core, under vmap"] = lambda: all_at_once(_keys(8))
    return {name: min(seconds(each), seconds(each)) for name, each in timed.items()}


def paper_run() -> dict[str, Any]:
    """The paper's MNIST run with T = 6, compiling included, if MNIST can be had."""
    try:
        mnist = common.load("mnist")
    except (rpb_jax.RpbError, ImportError) as error:  # Only a download needs TFDS.
        return {"left_out": str(error)}
    started = time.perf_counter()
    certificate = rpb_jax.train(mnist, preset="paper", stages=6).certificate
    return {"seconds": time.perf_counter() - started, **common.summary(certificate)}


def main(_: list[str]) -> None:
    if _AS_CPU.value:
        folder = pathlib.Path(_AS_CPU.value)
        result = {"bounds": _train(folder / "cpu"), "checks": _check(folder / "device")}
        (folder / "cpu.json").write_text(json.dumps(result))
        return
    # Or JAX would leave PyTorch no memory on a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    results = common.Results(f"accelerator/{jax.default_backend()}" + "_small" * _SMALL.value)
    results.write("machine", common.machine() | {"devices": jax.device_count()})
    found = faults(results.write("agreement", agreement()))
    for name in ["dense"] if _SMALL.value else speed.CASES:
        results.write(name, speed.compare(name, small=_SMALL.value))
    if not _SMALL.value:
        results.write("seeds", seeds())
        results.write("paper_run", paper_run())
    if found:
        sys.exit("\n".join(found))
    print(f"{jax.devices()[0].device_kind} and the CPU agree. The times are in {results.path}.")


if __name__ == "__main__":
    app.run(main)
