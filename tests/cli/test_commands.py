import csv
import sys

import numpy as np
import pytest

import rpb_jax
from rpb_jax import Progress
from tests.certificates.formulas import raised
from tests.helpers import QUICK_FLAGS, blobs, commands, finish, read_json, rpb, save_npz, spawn


def train(workdir, data_file, *flags):
    return rpb("train", f"--workdir={workdir}", f"--dataset={data_file}", *QUICK_FLAGS, *flags)


def test_train_prints_the_table_and_the_guarantee_and_stores_the_fixed_layout(
    tmp_path, data_file, capsys
):
    flags = ("--gamma=0.3", "--delta=0.04", "--delta_mc=0.002", "--draws=2", "--split=100,200,300")
    assert train(tmp_path, data_file, *flags) == 0
    out, err = capsys.readouterr()
    assert "training stage 2/3" in err
    certificate = read_json(tmp_path / "certificate.json")
    header, *rows = out.strip().splitlines()[:4]
    for row, stage in zip(rows, certificate["stages"], strict=True):
        cells = dict(zip(header.split(), row.split(), strict=True))
        assert int(cells["n_eval"]) == stage["n_eval"]
        assert stage["bound"] <= float(cells["B_t"]) < stage["bound"] + 1e-4
    assert out.splitlines()[-1].startswith(
        "With 95.8% confidence, the randomized classifier of stage 3"
    )
    assert "mean weights is not the certified classifier" in out

    # The flags reach the evaluation.
    first, _, last = certificate["stages"]
    assert [stage["n_eval"] for stage in certificate["stages"]] == [600, 500, 300]
    assert first["bound"] == pytest.approx(
        raised(
            first["counts"]["posterior_only"],
            kl=first["kl"],
            n=600,
            m=1200,
            d=0.04 / 3,
            d_mc=0.002 / 3,
        )
    )
    assert last["bound"] == pytest.approx(
        last["excess_bound"] + 0.3 * certificate["stages"][1]["bound"]
    )
    for t in range(4):
        with np.load(tmp_path / f"posteriors/stage_{t}.npz") as arrays:
            assert set(arrays) == {
                f"{part}/Dense_0/{leaf}" for part in ("mean", "std") for leaf in ("bias", "kernel")
            }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gamma=1.5"], "gamma must be in [0, 1]"),
        (["--gamma=-0.1"], "gamma must be in [0, 1]"),
        (["--gamma=half"], "--gamma=half"),
        (["--delta=0.7", "--delta_mc=0.3"], "below 1"),
        (["--stages=601"], "more stages (601) than examples (600)"),
        (["--stages=two"], "--stages"),
        (["--split=1,2,3"], "sums to 6"),
        (["--method=holdout"], "holdout has no setting stages"),
        (["--method=best"], "method must be one of"),
        (["--preset=best"], "preset must be one of"),
        (["--model=resnet"], "not 'resnet'"),
        (["--model=no_such_module:factory"], "cannot be imported"),
        (["--loss=math:pi"], "must name an rpb_jax.Loss"),
        (["--seed=-1"], "seed"),
        (["--process_id=0"], "--coordinator"),
        (["--gama=0.5"], "gama"),
        (["extra"], "unexpected argument"),
        (["--dataset=missing.npz"], "missing.npz"),
        (["--learning_rate=1e6"], "diverged"),
    ],
)
def test_bad_flags_and_divergence_give_one_line_and_no_run(
    flags, cause, tmp_path, data_file, capsys
):
    assert train(tmp_path, data_file, *flags) != 0
    out, err = capsys.readouterr()
    (line,) = [line for line in err.splitlines() if "% of the run" not in line]
    assert line.startswith("rpb: error: ") and cause in line
    assert out == ""
    assert not list(tmp_path.rglob("*.json"))


def test_help_imports_no_jax():
    prelude = "import atexit, sys\natexit.register(lambda: print('jax' in sys.modules, end=''))"
    out, _ = finish(spawn("train", "--help", prelude=prelude))
    assert "--workdir" in out and out.endswith("False")


def test_every_command_has_help_and_needs_a_workdir(capsys):
    assert rpb("--help") == 0
    assert rpb("nonsense") == 2
    for name in commands():
        assert rpb(name, "--help") == 0
        assert rpb(name) == 2
        assert "workdir" in capsys.readouterr().err


def test_verify_says_what_it_checked(finished_run, data_file, tmp_path, capsys):
    assert rpb("verify", f"--workdir={finished_run}") == 0
    assert "taken as stored" in capsys.readouterr().out
    assert rpb("verify", f"--workdir={finished_run}", f"--dataset={data_file}") == 0
    assert "Measuring again" in capsys.readouterr().out
    assert rpb("verify", f"--workdir={tmp_path}") == 1


def test_predictions_on_fresh_examples_err_less_than_certified(finished_run, tmp_path):
    x, y = blobs(20_000, seed=9)
    np.save(tmp_path / "x.npy", x)

    def predict(*flags):
        files = (f"--dataset={tmp_path / 'x.npy'}", f"--output={tmp_path / 'y.npy'}")
        assert rpb("predict", f"--workdir={finished_run}", *files, *flags) == 0
        return np.load(tmp_path / "y.npy")

    assert (
        np.mean(predict("--seed=1") != y) < read_json(finished_run / "certificate.json")["tightest"]
    )
    np.testing.assert_array_equal(predict("--seed=1"), predict("--seed=1"))
    assert np.any(predict() != predict())
    assert np.mean(predict("--stage=1") != y) > np.mean(predict() != y)
    same = f"{tmp_path / 'x.npy'}"
    assert rpb("predict", f"--workdir={finished_run}", f"--dataset={same}", f"--output={same}") == 1


@pytest.mark.slow
def test_a_messy_table_gives_the_clean_ones_certificate_and_predicts_by_column_name(tmp_path):
    x, y = blobs(300)
    rows = [
        [f"{1000 * a:.1f}", f"{b:.3f}", ["café", "y"][int(c > 1)], ["low", "=mid", "high"][k]]
        for (a, b, c, _), k in zip(x, y, strict=True)
    ]
    rows[200][1] = ""
    rows[250][2] = "new"
    rows.sort(key=lambda row: row[-1])
    (tmp_path / "clean.csv").write_text(
        "".join(",".join(row) + "\n" for row in [["a", "b", "c", "kind"], *rows]), "utf-8"
    )
    messy = [
        "Survey 2026",
        "",
        " A ;B;C;Kind",
        *("; ".join(row).replace(".", ",") for row in rows),
        "",
    ]
    (tmp_path / "messy.csv").write_bytes("\r\n".join(messy).encode("cp1252"))
    for name in ("clean", "messy"):
        assert (
            train(
                tmp_path / name, tmp_path / f"{name}.csv", "--label_column=kind", "--scaling=auto"
            )
            == 0
        )
    clean, messy = (read_json(tmp_path / name / "certificate.json") for name in ("clean", "messy"))
    assert clean["stages"] == messy["stages"]
    assert clean["stages"][0]["n_eval"] == 300 - clean["n_reserved"] < 300

    (tmp_path / "new.csv").write_text("c,b,a\n" + "y,9,-2000\n" * 5, "utf-8")
    files = (f"--dataset={tmp_path / 'new.csv'}", f"--output={tmp_path / 'out.csv'}", "--seed=0")
    assert rpb("predict", f"--workdir={tmp_path / 'clean'}", *files) == 0
    with open(tmp_path / "out.csv") as file:
        assert list(csv.reader(file))[1:] == [["'=mid"]] * 5


def test_a_factory_is_imported_only_when_the_flag_names_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from rpb_jax.networks import MLP\nmake = lambda num_classes: MLP(num_classes, ())"
    (tmp_path / "own_model.py").write_text(source)
    data_file = save_npz("data.npz", *blobs())
    assert train("run", data_file, "--model=own_model:make") == 0
    del sys.modules["own_model"]
    predict = ("predict", "--workdir=run", f"--dataset={data_file}", "--output=y.csv")
    assert rpb("verify", "--workdir=run") == 0
    assert rpb(*predict) == 1
    assert "--model" in capsys.readouterr().err
    assert "own_model" not in sys.modules
    assert rpb(*predict, "--model=own_model:make") == 0


def test_progress_estimates_the_time_left(finished_run, data_file, monkeypatch, capsys):
    now = [0]

    def slow_training(*_, progress, **__):
        progress(Progress("training stage 1/2", 10, 100))
        now[0] = 80
        progress(Progress("training stage 2/2", 50, 100))
        return rpb_jax.load_run(finished_run)

    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(rpb_jax, "train", slow_training)
    assert train(finished_run, data_file) == 0
    assert [line for line in capsys.readouterr().err.splitlines() if "%" in line] == [
        "training stage 1/2: 10% of the run",
        "training stage 2/2: 50% of the run, about 01:40 left",
    ]
