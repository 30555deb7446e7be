"""No command destroys a file or a result, and a damaged directory is refused in words."""

import os
import pathlib
import shutil

import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, streams
from tests.helpers import QUICK, blobs, contents, rpb, save_npz

SHORT = {"epochs": 1, "scaling": "none"}
COMMANDS = {
    "run": lambda folder: rpb_jax.train(blobs(), workdir=folder, **QUICK),
    "seeds": lambda folder: rpb_jax.train_seeds(blobs(), workdir=folder, seeds=(0, 1), **QUICK),
    "sweep": lambda folder: rpb_jax.sweep(blobs(), workdir=folder, **QUICK),
    "stream": lambda folder: streams.update_stored(folder, blobs(), "linear", **SHORT),
    "predictions": lambda folder: rpb_jax.certify_predictions(
        blobs()[1], blobs(seed=1)[1], workdir=folder
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for name, command in COMMANDS.items():
        command(folder / name)
    return folder


@pytest.mark.parametrize("owner", COMMANDS)
def test_no_command_takes_over_the_directory_of_another(owner, made):
    before = contents(made / owner)
    for name in COMMANDS.keys() - {owner}:
        with pytest.raises(RpbError, match="holds"):
            COMMANDS[name](made / owner)
    assert contents(made / owner) == before


@pytest.mark.parametrize("kind", ["run", "stream", "predictions"])
def test_verify_names_any_file_that_is_missing_or_a_folder(kind, made, tmp_path):
    folder = shutil.copytree(made / kind, tmp_path / kind)
    for name in rpb_jax.verify(folder).files:
        (folder / name).rename(tmp_path / "aside")
        with pytest.raises(RpbError, match=f"{name} is missing"):
            rpb_jax.verify(folder)
        (folder / name).mkdir()
        with pytest.raises(RpbError, match=f"{name} is not a file"):
            rpb_jax.verify(folder)
        (folder / name).rmdir()
        (tmp_path / "aside").rename(folder / name)


def test_a_directory_that_cannot_be_read_is_refused_in_words(made, monkeypatch):
    stat = os.stat

    def forbidden(path, **options):
        if str(path).startswith(f"{made}/"):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", forbidden)
    for command in (rpb_jax.load_run, rpb_jax.verify, rpb_jax.report, *COMMANDS.values()):
        with pytest.raises(RpbError, match="cannot be read: Permission denied"):
            command(made / "run")


def test_a_stream_never_overwrites_a_batch(made, tmp_path):
    folder = shutil.copytree(made / "stream", tmp_path / "stream")
    first = contents(folder)

    def crash(certificate):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # It leaves `pending.json` behind.
        streams.update_stored(folder, blobs(seed=1), announce=crash)
    (folder / "certificate.json").unlink()
    before = contents(folder)
    for seed in (1, 2):
        with pytest.raises(RpbError, match=r"certificate\.json is missing"):
            streams.update_stored(folder, blobs(seed=seed))
    assert contents(folder) == before

    (folder / "pending.json").unlink()
    for name, content in first.items():  # A backup is copied over it.
        (folder / name).write_bytes(content)
    with pytest.raises(RpbError, match="of an earlier date"):
        streams.update_stored(folder, blobs(seed=2))


@pytest.mark.parametrize("read", [streams.load, streams.verify])
def test_a_stream_is_read_while_an_update_finishes(read, made, tmp_path, monkeypatch):
    folder = shutil.copytree(made / "stream", tmp_path / "stream")
    read_bytes = pathlib.Path.read_bytes
    due = [True]

    def overtaken(path):
        if path.name == "stage_0.npz" and due and due.pop():
            streams.update_stored(folder, blobs(seed=1), score_only=True)
        return read_bytes(path)

    monkeypatch.setattr(pathlib.Path, "read_bytes", overtaken)
    found = read(folder)
    assert len(getattr(found, "certificate", found).history) == 2


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("dataset", "output"), [("~/x.npy", "x.npy"), ("x.npy", "~/x.npy"), ("link.npy", "x.npy")]
)
def test_predict_never_replaces_its_input(dataset, output, made, home, capsys):
    np.save("x.npy", blobs()[0])
    os.symlink("x.npy", "link.npy")
    before = contents(home)
    flags = f"--workdir={made / 'run'}", f"--dataset={dataset}", f"--output={output}"
    assert rpb("predict", *flags, "--overwrite") == 1
    assert "would be lost" in capsys.readouterr().err
    assert contents(home) == before


def test_a_tilde_is_the_home_folder_in_every_path(made, home):
    save_npz(home / "blobs.npz", *blobs())
    rpb_jax.train("~/blobs.npz", workdir="~/run", **QUICK)
    assert rpb("report", "--workdir=~/run", "--output=~/page.html") == 0
    assert {path.name for path in home.iterdir()} == {
        "blobs.npz",
        "run",
        "page.html",
        "page_figures",
    }
    (home / "run").rename(home / "~")
    assert rpb_jax.verify("./~").n == 600


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    path = tmp_path / "predictions.csv"
    rpb_jax.data.write_predictions(path, ["ill", "well"])
    path.chmod(mode)
    rpb_jax.data.write_predictions(path, ["well", "ill"])
    assert path.stat().st_mode & 0o777 == mode
