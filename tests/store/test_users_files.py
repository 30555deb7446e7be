"""A file that we did not write is never changed or removed."""

import pytest

import rpb_jax
from rpb_jax import RpbError, streams
from tests.helpers import QUICK, blobs


@pytest.mark.parametrize(
    "name",
    [
        *("metrics.jsonl", "evidence.json", "preprocessing.json", "stream.json", "run.json"),
        *("certificate.json", "checkpoint.npz", "pending.json", ".lock", "posteriors"),
        *("posteriors/stage_1.npz", "batches/batch_1.json"),
    ],
)
def test_a_directory_with_one_of_our_names_is_refused_and_left_alone(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(RpbError):
        rpb_jax.train(blobs(), workdir=tmp_path, **QUICK)
    with pytest.raises(RpbError):
        streams.update_stored(tmp_path, blobs(), "linear")
    left = {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert {path: text for path, text in left.items() if text} == {tmp_path / name: '{"mine": 1}'}


def test_divergence_removes_the_runs_own_files_alone(tmp_path):
    mine = [tmp_path / "notes.txt", tmp_path / "run.json.partial"]
    for path in mine:
        path.write_text("mine")

    def add_a_file(progress):
        mine.append(tmp_path / "posteriors/mine.txt")
        mine[-1].write_text("mine")

    with pytest.raises(RpbError, match="diverged"):
        settings = {**QUICK, "per_stage": {2: {"learning_rate": 1e6}}}
        rpb_jax.train(blobs(), workdir=tmp_path, progress=add_a_file, **settings)
    left = {path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"}
    assert left == set(mine)
