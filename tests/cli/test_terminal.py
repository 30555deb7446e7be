"""Ctrl-C, and standard streams that are closed or full."""

import json
import os
import signal
import subprocess
import sys

import pytest

import rpb_jax
from tests.helpers import QUICK_FLAGS, ROOT, blobs, finish, flags_of, rpb, spawn

# Python ignores an exception in a callback of the garbage collector, and JAX has one.
CTRL_C_WHILE_COLLECTING = """
import gc, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def press(*_):
    if "jax" in sys.modules:
        gc.callbacks.remove(press)
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(1000): pass
gc.callbacks.append(press)
"""


@pytest.mark.slow
def test_ctrl_c_is_not_swallowed_while_importing(tmp_path):
    process = spawn("train", f"--workdir={tmp_path}", prelude=CTRL_C_WHILE_COLLECTING)
    _, err = finish(process, 128 + signal.SIGINT)
    assert err.strip() == "rpb: error: interrupted: the same command goes on from here"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("redirection", "status"), [(">/dev/full", 1), (">&- 2>&-", 0), ("2>/dev/full", 0)]
)
def test_a_lost_terminal_loses_no_training(redirection, status, tmp_path, data_file):
    command = [
        sys.executable,
        "-m",
        "rpb_jax",
        "train",
        f"--workdir={tmp_path}",
        f"--dataset={data_file}",
    ]
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *command, *QUICK_FLAGS]
    done = subprocess.run(shell, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == status
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    assert ("cannot print the result (No space left" in done.stderr) == bool(status)
    assert rpb_jax.verify(tmp_path).tightest < 1


def test_json_is_all_that_is_printed(run_copy, data_file, capsys):
    stored = json.loads((run_copy / "certificate.json").read_text())
    capsys.readouterr()
    for command in (("train", f"--dataset={data_file}", *QUICK_FLAGS), ("verify",)):
        assert rpb(*command, f"--workdir={run_copy}", "--json") == 0
        assert json.loads(capsys.readouterr().out) == stored


def test_train_takes_every_flag_as_a_keyword():
    for name in flags_of("train") - {"json", "seeds", "keep_best", "side_by_side"}:
        with pytest.raises(rpb_jax.RpbError) as refusal:
            rpb_jax.train(blobs(), **{name: object()})
        assert "there is no setting" not in str(refusal.value)


def test_several_seeds_end_with_their_mean(tmp_path, data_file, capsys):
    command = ("train", f"--workdir={tmp_path}", f"--dataset={data_file}", *QUICK_FLAGS)
    assert rpb(*command, "--seeds=0,1") == 0
    mean = sum(rpb_jax.verify(tmp_path / f"seed_{seed}").tightest for seed in (0, 1)) / 2
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"The mean is {mean:.4f}")
    assert rpb(*command, "--seeds=0,x") == 1
