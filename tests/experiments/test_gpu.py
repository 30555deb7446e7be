"""Compiles a few of the stored programs for H100s again, and holds them to their stored costs."""

import shutil
import subprocess
import sys

import pytest

from experiments.gpu import costs
from tests.helpers import ROOT, edit_json, read_json

needs_compiler = pytest.mark.skipif(
    not (ROOT / "build/cuda").exists(), reason="needs `make cuda-compiler`"
)


def run_study(*flags):
    command = [sys.executable, "-m", "experiments.gpu", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def compile_again(folder, gpus, *names):
    """The stored entries, and those of a study that lacked the named ones."""
    shutil.copytree(ROOT / "experiments/results/gpu", folder / "gpu")
    path = folder / f"gpu/h100_x{gpus}.json"
    stored = read_json(path)
    edit_json(path, lambda entries: [entries.pop(name) for name in names])
    done = run_study(f"--gpus={gpus}", f"--results={folder}")
    assert done.returncode == 0, done.stderr
    return stored, read_json(path)


def training_step(run):
    return costs.find_step([each for each in run["programs"] if each["name"] == "run_steps"])


@pytest.mark.studies
@needs_compiler
def test_the_default_run_compiles_for_eight_gpus_and_never_waits_for_the_host(tmp_path):
    stored, found = compile_again(tmp_path, 8, "fast, table")
    programs = found["fast, table"]["programs"]
    # Only a GPU's run gathers its rows on the device.
    assert {"run_steps", "_gather", "_fresh_outputs"} <= {each["name"] for each in programs}
    assert not any(map(costs.count_waits, programs))
    step = training_step(found["fast, table"])
    stored_step = training_step(stored["fast, table"])
    assert 0 < step["exchanges"] <= stored_step["exchanges"]
    assert step["exchanges"] < step["kernels"] <= 1.1 * stored_step["kernels"]


@pytest.mark.studies
@needs_compiler
def test_the_core_compiles_for_a_gpu_and_keeps_to_its_blocks_under_vmap(tmp_path):
    in_blocks = "8 keys, convolutional, 128 MiB"
    stored, found = compile_again(tmp_path, 1, "recursion, linear", in_blocks)
    recursion = found["recursion, linear"]
    stored_recursion = stored["recursion, linear"]
    # The bounds search until they converge, so their loops do wait.
    assert 0 < costs.count_waits(recursion) <= costs.count_waits(stored_recursion)
    step = costs.find_step([recursion])
    assert step["turns"] == 1000
    assert step["kernels"] <= 1.1 * costs.find_step([stored_recursion])["kernels"]
    assert 2**27 < found[in_blocks]["temporary_bytes"] <= 8 * 2**27


@pytest.mark.slow
def test_the_study_says_how_to_get_a_missing_compiler(tmp_path):
    done = run_study(f"--cuda_compiler={tmp_path}", f"--results={tmp_path}")
    assert done.returncode == 1
    assert "make cuda-compiler" in done.stderr
    assert not any(tmp_path.iterdir())
