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
from experiments.benchmark.warm_process import load_first_digits, time_work
from rpb_jax import core, networks, posteriors

_SMALL = flags.DEFINE_bool("small", False, "Only shows that the command works, in a few minutes.")
_AS_CPU = flags.DEFINE_string("as_cpu", None, "Internal: be the second process, in this folder.")
# Each takes another path on the device: sampled activations, fresh weights for each example, and
# fixed features with products in bfloat16.
_RUNS: dict[str, dict[str, Any]] = {
    "mlp": {"model": "mlp"},
    "cnn": {"model": "cnn"},
    "edges": {"model": "edges", "bfloat16": True},
}
# Training amplifies rounding, so two devices' bounds are close but not equal.
_BOUND_TOLERANCE = 0.05


def _load_digits() -> rpb_jax.data.Dataset:
    return load_first_digits(200 if _SMALL.value else 4000)


def _make_recursion() -> Callable[[jax.Array], jax.Array]:
    """Returns B_T of the core's recursion on some digits, as a pure function of the key."""
    n = 4000
    model = networks.MLP(num_classes=10, hidden=())
    x, y = rpb_jax.data.prepare(load_first_digits(n)).train.take(np.arange(n))

    def compute_bound(key: jax.Array) -> jax.Array:
        prior = posteriors.Gaussian.around(model.init(key, x[:1]), std=0.05)
        settings = {"ends": (n // 4, n // 2, n), "optimizer": optax.adam(0.05), "steps": 100}
        return core.recursion(key, model.apply, prior, x, y, **settings).bound[-1]

    return compute_bound


def _make_keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count)


def _train_runs(folder: pathlib.Path) -> dict[str, float]:
    """Returns the bound of each run, and those of the core for two keys under `jit` and `vmap`."""
    if _SMALL.value:
        names = ["edges"]
        settings = {"stages": 2, "epochs": 20, "draws": 1}
    else:
        names = list(_RUNS)
        settings = {"stages": 2, "epochs": 4, "draws": 4}
    bounds = {}
    for name in names:
        run = rpb_jax.train(_load_digits(), workdir=folder / name, **settings, **_RUNS[name])
        bounds[name] = run.certificate.bound
    core_bounds = jax.jit(jax.vmap(_make_recursion()))(_make_keys(2)).tolist()
    return bounds | {f"the core with key {i}": bound for i, bound in enumerate(core_bounds)}


def _check_runs(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
    """Says whether the other process's runs verify here, and by how much their counts differ."""
    sample = rpb_jax.data.prepare(_load_digits())
    results = {}
    for workdir in sorted(folder.iterdir()):
        run = rpb_jax.load_run(workdir)
        refusal = None
        try:
            rpb_jax.verify(workdir, _load_digits())
        except rpb_jax.RpbError as error:
            refusal = str(error)
        again = rpb_jax.measure(jax.random.key(0), run.plan, run.network, sample, run.posteriors)
        ours = _stack_counts(again)
        theirs = _stack_counts(run.evidence)
        # A draw that is counted otherwise leaves one cell and enters another.
        moved = int(np.abs(ours - theirs).sum()) // 2
        draws = int(ours.sum())
        results[workdir.name] = {"refusal": refusal, "draws": draws, "counted_otherwise": moved}
    return results


def _stack_counts(evidence: rpb_jax.certificates.Evidence) -> np.ndarray:
    return np.array([dataclasses.astuple(stage.counts) for stage in evidence.stages])


def measure_agreement() -> dict[str, Any]:
    """Trains on both sides, and checks each side's runs on the other."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        bounds = _train_runs(folder / "device")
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
            "checks": {"on the device": _check_runs(folder / "cpu"), "on the CPU": cpu["checks"]},
        }


def _act_as_cpu(folder: pathlib.Path) -> None:
    """Does the second process's part of `measure_agreement`."""
    result = {"bounds": _train_runs(folder / "cpu"), "checks": _check_runs(folder / "device")}
    (folder / "cpu.json").write_text(json.dumps(result))


def list_faults(agreement: dict[str, Any]) -> list[str]:
    """Says what is wrong in a result of `measure_agreement`.

    The counts need no test of their own: `verify` lets them differ only where rounding breaks ties.
    """
    faults = []
    for where, checks in agreement["checks"].items():
        for name, check in checks.items():
            if check["refusal"]:
                faults.append(f"{name} does not verify {where}: {check['refusal']}")
    for name, on_device in agreement["bounds"]["device"].items():
        on_cpu = agreement["bounds"]["cpu"][name]
        is_close = abs(on_device - on_cpu) <= _BOUND_TOLERANCE
        if not is_close:
            faults.append(
                f"{name} certifies {on_device:.4f} on the device, but {on_cpu:.4f} on the CPU"
            )
    return faults


def time_seeds() -> dict[str, float]:
    """Returns the seconds that eight seeds take in turn and side by side, once each is compiled."""

    def train(side_by_side: bool) -> None:
        rpb_jax.train_seeds(
            _load_digits(), "mlp", seeds=list(range(8)), side_by_side=side_by_side, stages=2
        )

    ways: dict[str, Callable[[], Any]] = {"in turn": functools.partial(train, side_by_side=False)}
    if jax.device_count() == 1:
        ways["side by side"] = functools.partial(train, side_by_side=True)
    recurse = jax.jit(_make_recursion())
    recurse_under_vmap = jax.jit(jax.vmap(_make_recursion()))
    ways["the core, in turn"] = lambda: [recurse(key) for key in _make_keys(8)]
    ways["the core, under vmap"] = lambda: recurse_under_vmap(_make_keys(8))
    # The first of the two calls compiles.
    return {name: min(time_work(work), time_work(work)) for name, work in ways.items()}


def time_paper_run() -> dict[str, Any]:
    """Times the paper's MNIST run with T = 6, compiling included, if MNIST can be had."""
    try:
        mnist = common.load("mnist")
    except (rpb_jax.RpbError, ImportError) as error:  # Only a download needs TFDS.
        return {"left_out": str(error)}
    started = time.perf_counter()
    certificate = rpb_jax.train(mnist, preset="paper", stages=6).certificate
    return {"seconds": time.perf_counter() - started, **common.summarize_certificate(certificate)}


def main(_: list[str]) -> None:
    """Compares the accelerator with the CPU, stores the times, and fails if the two disagree."""
    if _AS_CPU.value:
        _act_as_cpu(pathlib.Path(_AS_CPU.value))
        return
    # Or JAX would leave PyTorch no memory on a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    suffix = "_small" if _SMALL.value else ""
    results = common.Results(f"accelerator/{jax.default_backend()}{suffix}")
    results.write("machine", common.describe_machine() | {"devices": jax.device_count()})
    agreement = results.write("agreement", measure_agreement())
    speed_cases = ["dense"] if _SMALL.value else speed.CASES
    for name in speed_cases:
        results.write(name, speed.time_network(name, small=_SMALL.value))
    if not _SMALL.value:
        results.write("seeds", time_seeds())
        results.write("paper_run", time_paper_run())
    faults = list_faults(agreement)
    if faults:
        sys.exit("\n".join(faults))
    print(f"{jax.devices()[0].device_kind} and the CPU agree. The times are in {results.path}.")


if __name__ == "__main__":
    app.run(main)
