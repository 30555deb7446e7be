import shutil
import signal

import filelock
import jax
import numpy as np
import optax
import pytest

from rpb_jax import Loss, RpbError, RpbWarning, streams
from tests.helpers import (
    ROOT,
    blobs,
    contents,
    edit_json,
    finish,
    killed_at_write,
    read_json,
    rpb,
    save_npz,
    spawn,
)

START = ("--model=linear", "--scaling=none", "--epochs=5", "--learning_rate=0.3", "--horizon=3")


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    return [save_npz(folder / f"{i}.npz", *blobs(200, seed=i)) for i in range(4)]


def update(workdir, batch, *flags):
    return ("update", f"--workdir={workdir}", f"--dataset={batch}", *flags)


@pytest.fixture(scope="module")
def two_batches(tmp_path_factory, batches):
    workdir = tmp_path_factory.mktemp("stream")
    assert rpb(*update(workdir, batches[0], *START)) == 0
    assert rpb(*update(workdir, batches[1])) == 0
    return workdir


@pytest.fixture
def stream(two_batches, tmp_path):
    return shutil.copytree(two_batches, tmp_path / "stream")


def test_the_commands_cover_a_stream_and_agree_with_python(stream, batches, tmp_path, capsys):
    assert rpb(*update(stream, batches[2], "--score_only")) == 0
    certificate = streams.verify(stream)
    assert f"deploy stage {certificate.best_stage}" in capsys.readouterr().out
    assert rpb("verify", f"--workdir={stream}") == 0
    output = tmp_path / "labels.npy"
    assert (
        rpb(
            "predict",
            f"--workdir={stream}",
            f"--dataset={batches[3]}",
            f"--output={output}",
            "--seed=0",
        )
        == 0
    )
    assert np.mean(np.load(output) != blobs(200, seed=3)[1]) < certificate.tightest

    state = streams.start("linear", horizon=3, scaling="none", epochs=5, learning_rate=0.3)
    for index in range(3):
        state, _ = streams.update(jax.random.key(0), state, batches[index], score_only=index == 2)
    assert state.certificate.stages == certificate.stages


def test_what_would_void_the_stream_is_refused_and_changes_nothing(
    stream, batches, finished_run, capsys
):
    before = contents(stream)
    for command, cause in (
        (update(stream, batches[0]), "those of batch 1"),
        (update(stream, batches[2], "--delta=0.1"), "delta = 0.025"),
        (update(stream, batches[2], "--horizon=9"), "horizon = 3"),
        (update(stream, batches[2], "--draws=2"), "draws = 1"),
        (update(stream, batches[2], "--model=mlp"), "model = linear"),
        (update(stream, batches[2], "--epochs=0"), "epochs"),
        (update(stream, batches[2], "--prior_std=0.1"), "prior_std is fixed"),
        (update(finished_run, batches[2]), "a run of `rpb train`"),
        (
            ("train", f"--workdir={stream}", f"--dataset={batches[2]}", "--model=linear"),
            "stream.json",
        ),
    ):
        assert rpb(*command) == 1
        assert cause in capsys.readouterr().err
    with filelock.FileLock(stream / ".lock"):
        assert rpb(*update(stream, batches[2])) == 1
    assert contents(stream) == before
    assert rpb(*update(stream, batches[2], *START)) == 0
    assert rpb(*update(stream, batches[3])) == 1
    assert "horizon of 3" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_update_is_finished_by_the_same_command_and_by_no_other(
    tmp_path, batches, two_batches, capsys
):
    first = update(tmp_path, batches[0], *START)
    second = update(tmp_path, batches[1])
    finish(spawn(*first, prelude=killed_at_write("certificate.json")), -signal.SIGKILL)
    assert rpb(*update(tmp_path, batches[1], *START)) == 1
    assert rpb(*first, "--delta=0.1") == 1
    assert rpb(*first) == 0
    standing = streams.verify(tmp_path)

    finish(spawn(*second, prelude=killed_at_write("stage_2.npz")), -signal.SIGKILL)
    assert streams.verify(tmp_path) == standing
    for other in (update(tmp_path, batches[2]), (*second, "--epochs=9")):
        assert rpb(*other) == 1
        assert "must be finished before any other" in capsys.readouterr().err

    finish(spawn(*second, prelude=killed_at_write("certificate.json", after=True)), -signal.SIGKILL)
    assert rpb(*second) == 0  # It counts already, and is not counted twice.
    assert contents(tmp_path) == contents(two_batches)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        (
            "certificate.json",
            lambda c: c["stages"][0]["counts"].update(posterior_only=0),
            "stage 1 counts",
        ),
        ("certificate.json", lambda c: c["stages"][1].update(kl=0.0), "stage 2 kl"),
        ("certificate.json", lambda c: c["history"][0].update(tightest=0.0), "history 1 tightest"),
        ("certificate.json", lambda c: c["budget"].update(delta=0.5), "budget"),
        ("batches/batch_1.json", lambda b: b.update(kl=0.0), "batch_1.json is not the file"),
    ],
)
def test_verify_names_a_change(stream, name, change, named):
    edit_json(stream / name, change)
    with pytest.raises(RpbError, match=named):
        streams.verify(stream)


def test_an_update_does_not_build_on_a_changed_certificate(stream, batches, capsys):
    edit_json(stream / "certificate.json", lambda c: c["stages"][0].update(held_out_errors=0))
    assert rpb(*update(stream, batches[2])) == 1
    assert "does not check out" in capsys.readouterr().err


def test_format_1_opens_and_goes_on(tmp_path, batches):
    stored = shutil.copytree(ROOT / "tests/streams/format_1", tmp_path / "stream")
    assert streams.verify(stored).tightest == read_json(stored / "certificate.json")["tightest"]
    assert len(streams.update_stored(stored, batches[2]).stages) == 3
    assert streams.verify(stored).format_version == 5
    assert len(streams.load(stored).predict(jax.random.key(0), blobs(3)[0])) == 3


def test_an_interrupted_first_update_of_format_1_is_finished_as_it_began(tmp_path):
    begun = shutil.copytree(ROOT / "tests/streams/format_1_interrupted", tmp_path / "s")
    prior = dict(np.load(begun / "posteriors/stage_0.npz"))
    certificate = streams.update_stored(begun, blobs(200), "linear", preset="tight")
    (stage,) = certificate.stages
    assert stage.n_eval == 166 and certificate.budget.inequality == "split_kl"
    # No stage was finished, so the prior is made again from the seed.
    for name, array in dict(np.load(begun / "posteriors/stage_0.npz")).items():
        np.testing.assert_allclose(array, prior[name], rtol=1e-6)
    assert read_json(begun / "stream.json")["format_version"] == 1
    assert streams.verify(begun) == certificate


def test_a_drift_alarm_is_stored_and_shown_by_every_later_command(stream, batches, capsys):
    x, y = blobs(200, seed=50)
    with pytest.warns(RpbWarning, match="may have drifted"):
        streams.update_stored(stream, (x, (y + 1) % 3), score_only=True)
    capsys.readouterr()
    predict = ("predict", f"--dataset={batches[3]}", f"--output={stream}/labels.csv")
    for command in (("update", f"--dataset={batches[2]}"), ("verify",), predict):
        assert rpb(*command, f"--workdir={stream}") == 3
        out = capsys.readouterr().out
        assert "ALARM" in out and "Do not rely" in out and "deploy" not in out
    edit_json(stream / "certificate.json", lambda c: c["alarms"].clear())
    with pytest.raises(RpbError, match="alarms"):
        streams.verify(stream)
    assert rpb(*update(stream, batches[3], "--score_only")) == 1


@pytest.mark.slow
def test_later_batches_are_read_as_the_first_one_was(tmp_path):
    def write(name, seed):
        x, y = blobs(200, seed)
        rows = [
            f"{a:.3f};{b:.3f};{c:.3f};{kind}".replace(".", ",")
            for (a, b, c, _), kind in zip(x, y, strict=True)
        ]
        (tmp_path / name).write_text("\n".join(["a;b;c;kind", *rows]))
        return tmp_path / name

    options = {"label_column": "kind", "decimal": ",", "epochs": 20, "learning_rate": 0.3}
    streams.update_stored(tmp_path / "stream", write("1.csv", 0), "linear", **options)
    certificate = streams.update_stored(tmp_path / "stream", write("2.csv", 1), score_only=True)
    assert certificate.stages[0].held_out_errors < 40


@pytest.mark.slow
def test_a_reopened_stream_keeps_its_loss_and_its_optimizer(tmp_path, batches):
    loss = Loss.from_costs(1 - np.eye(3))
    start = {"classes": None, "epochs": 1}
    streams.update_stored(
        tmp_path, batches[0], "linear", loss=loss, optimizer=optax.sgd(0.1), **start
    )
    with pytest.raises(RpbError, match="certifies the loss 'cost matrix"):
        streams.update(jax.random.key(0), streams.load(tmp_path), batches[1])
    with pytest.raises(RpbError, match="pass `optimizer` in every call"):
        streams.update_stored(tmp_path, batches[1], loss=loss)
