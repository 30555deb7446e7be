"""Small problems that many tests share, so that they share compiled programs too."""

import contextlib
import hashlib
import io
import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax.cli.main import main
from rpb_jax.data import shuffling

ROOT = pathlib.Path(__file__).parent.parent
BUILT_IN_MODELS = (
    "linear",
    "mlp",
    "wide_mlp",
    "cnn",
    "edges",
    "wide_edges",
    "paper_mlp",
    "paper_cnn",
)
QUICK = {"model": "linear", "stages": 3, "epochs": 5, "scaling": "none", "learning_rate": 0.3}
QUICK_FLAGS = [f"--{name}={value}" for name, value in QUICK.items()]


def blobs(n=600, seed=0):
    """Three overlapping classes in four dimensions; the best error rate is about 0.03."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    return (3 * np.eye(4)[y] + rng.normal(size=(n, 4))).astype(np.float32), y


def blobs_with_test():
    return (*blobs(), *blobs(300, seed=1))


def by_path(tree):
    """The leaves by names such as "Dense_0/kernel", as `frozen` and stored runs spell them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def save_npz(path, *arrays):
    np.savez(path, **dict(zip(("x", "y", "x_test", "y_test"), arrays, strict=False)))
    return str(path)


def hold_shuffle(monkeypatch, order=np.arange):
    """Makes `order(n)` the shuffle of any n rows."""
    # Private: any change of the data gives another shuffle, so later rows cannot change alone.
    monkeypatch.setattr(shuffling, "draw_permutation", lambda n, *_: order(n))


def rpb(*arguments):
    """Runs a command in this process."""
    return main([str(argument) for argument in arguments])


def _listed_by_help(pattern, *command):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert rpb(*command, "--helpfull") == 0
    names = re.findall(pattern, out.getvalue(), re.MULTILINE)
    assert names
    return names


def commands():
    """The commands that `rpb --help` lists."""
    return _listed_by_help(r"^  rpb (\w+)")


def flags_of(command):
    """All flags of a command, as `--helpfull` lists them."""
    return set(_listed_by_help(r"^  --(\w+)$", command))


def spawn(*arguments, prelude="", env=None, cwd=None):
    """Starts a command in a process of its own, after the Python statements of `prelude`."""
    code = f"{prelude}\nfrom rpb_jax.cli.main import run\nrun()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def killed_at_write(name, *, times=1, signal="SIGKILL", after=False):
    """A prelude: the process signals itself when a file of this name is about to be in place."""
    return f"""
import os, signal
from rpb_jax.store import run_stores
run_stores.CHECKPOINT_SECONDS = 0
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to it.
replace = os.replace
writes = 0
def replace_or_die(source, target):
    global writes
    is_named = os.path.basename(target) == {name!r}
    if is_named:
        writes += 1
    is_fatal = is_named and writes == {times}
    if not is_fatal or {after}:
        replace(source, target)
    if is_fatal:
        os.kill(os.getpid(), signal.{signal})
os.replace = replace_or_die
"""


def read_json(path):
    return json.loads(pathlib.Path(path).read_text())


def edit_json(path, change):
    record = read_json(path)
    change(record)
    pathlib.Path(path).write_text(json.dumps(record))


def rehash(workdir, name):
    """Forges the certificate's hash of a file that a test has changed."""
    digest = hashlib.sha256((workdir / name).read_bytes()).hexdigest()
    edit_json(workdir / "certificate.json", lambda c: c["files"].update({name: digest}))


def contents(directory):
    """Every file's bytes by name."""
    files = (path for path in pathlib.Path(directory).rglob("*") if path.is_file())
    return {str(p.relative_to(directory)): p.read_bytes() for p in files if p.name != ".lock"}


def shown_and_measured_again(case, workdir, stored):
    """What a finished run's command gives in a copy of it, and again without its last files."""
    run = rpb_jax.train(case.data, workdir=workdir, **case.settings)
    assert contents(workdir) == contents(stored)
    for file in ("certificate.json", "evidence.json"):
        (workdir / file).unlink()
    return run, rpb_jax.train(case.data, workdir=workdir, **case.settings)


def assert_states(certificate, workdir):
    """The certificate says all that the directory's file does. Today's may say more."""

    def check(opened, stored):
        if isinstance(stored, dict):
            for name, value in stored.items():
                check(opened[name], value)
        elif isinstance(stored, list):
            for pair in zip(opened, stored, strict=True):
                check(*pair)
        else:
            assert opened == stored

    opened = json.loads(certificate.to_json())
    stored = read_json(workdir / "certificate.json")
    if stored["loss"] != "zero_one" and stored["claims"][0]["metric"] == "error":
        first = stored["claims"][0]
        # Format 2 stated a loss as an error, divided by its scale.
        scale = opened["claims"][0]["upper"] / first["upper"]
        assert scale == pytest.approx(round(scale)) and opened["claims"][0]["metric"] == "loss"
        assert opened["claims"][0]["estimate"] == pytest.approx(scale * first["estimate"])
        first |= {name: opened["claims"][0][name] for name in ("metric", "upper", "estimate")}
    check(opened, stored)
