"""Sweeps: their runs, shards, tables, and what may be said of the best run."""

import dataclasses
import json
import statistics
import zipfile

import filelock
import numpy as np
import optax
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, certificates
from tests.helpers import (
    QUICK,
    blobs,
    blobs_with_test,
    contents,
    finish,
    flags_of,
    rpb,
    save_npz,
    spawn,
)

DATA = blobs()
SHARED = {name: value for name, value in QUICK.items() if name != "stages"}
GRID = {"vary": {"stages": [2, 3]}, "seeds": [0, 1], **SHARED}
FLAGS = [f"--{name}={value}" for name, value in SHARED.items()]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return rpb_jax.sweep(DATA, workdir=tmp_path_factory.mktemp("sweep"), **GRID)


def test_each_row_is_the_run_that_train_gives(done):
    table = pd.read_csv(done.workdir / "results.csv")
    assert table[["stages", "seed"]].values.tolist() == [[2, 0], [2, 1], [3, 0], [3, 1]]
    alone = rpb_jax.train(DATA, stages=3, seed=1, **SHARED).certificate
    assert (table.bound[3], table.tightest[3]) == pytest.approx(
        (alone.bound, alone.tightest), 1e-14
    )
    paid = rpb_jax.load_run(done.row(1, stages=3).folder).certificate
    assert [s.counts for s in paid.stages] == [s.counts for s in alone.stages]
    assert paid.best_of == 4 and paid.bound > alone.bound
    for figure in (table.bound[2:], table.tightest[2:]):
        spread = f"{statistics.mean(figure):.4f} ± {statistics.stdev(figure):.4f}"
        assert spread in str(done) and spread in (done.workdir / "results.md").read_text("utf-8")
        assert spread.replace("±", r"$\pm$") in (done.workdir / "results.tex").read_text("utf-8")
    assert (done.workdir / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_best_run_pays_for_every_planned_one(tmp_path):
    vary = {"learning_rate": [0.3, 1e12]}
    settings = QUICK | {"learning_rate": None, "seeds": range(4), "shard": "0/2"}
    found = rpb_jax.sweep(DATA, workdir=tmp_path, vary=vary, **settings)
    statuses = [row.status for row in found.rows]
    assert statuses == ["finished", "pending"] * 2 + ["failed", "pending"] * 2
    assert "diverged" in pd.read_csv(tmp_path / "results.csv").reason[4]
    row, corrected = found.best
    assert row.certificate.tightest == min(found.rows[i].certificate.tightest for i in (0, 2))
    plan = certificates.recursive(600, stages=3, delta=0.025 / 8, delta_mc=0.01 / 8)
    expected = rpb_jax.certify(plan, rpb_jax.load_run(row.folder).evidence)
    assert corrected.tightest == pytest.approx(expected.tightest, 1e-9)
    assert corrected.tightest > row.certificate.tightest and corrected.confidence == 0.965
    assert str(found).endswith(corrected.guarantee())


def test_a_varied_confidence_does_not_enlarge_the_sweeps_budget(tmp_path):
    found = rpb_jax.sweep(DATA, workdir=tmp_path, vary={"confidence": [0.5, 0.99]}, **QUICK)
    assert found.best.row.settings == {"confidence": "0.5"}
    assert sum(share.total for share in found.best.certificate.ledger) <= 0.035 / 2


def test_shards_in_any_order_give_the_same_files(done, tmp_path):
    rpb_jax.sweep(DATA, workdir=tmp_path, shard="2/3", **GRID)
    rpb_jax.sweep(DATA, workdir=tmp_path, shard="0/3", **GRID | {"vary": {"stages": [3, 2]}})
    assert [row.status for row in rpb_jax.load_sweep(tmp_path).rows].count("pending") == 1
    rpb_jax.sweep(DATA, workdir=tmp_path, shard="1/3", **GRID)
    assert contents(tmp_path) == contents(done.workdir)


def test_an_interrupted_sweep_trains_only_what_is_left(done, tmp_path):
    def stop_in_the_third_run(progress):
        if len(list(tmp_path.glob("*/*/certificate.json"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rpb_jax.sweep(DATA, workdir=tmp_path, progress=stop_in_the_third_run, **GRID)
    heard = []
    rpb_jax.sweep(DATA, workdir=tmp_path, progress=heard.append, **GRID)
    assert not any("/2" in progress.activity for progress in heard) and heard
    assert contents(tmp_path) == contents(done.workdir)


def test_a_run_that_another_process_holds_is_no_failure(tmp_path):
    rpb_jax.sweep(DATA, workdir=tmp_path, shard="4/5", **GRID)
    with filelock.FileLock(tmp_path / "stages=2/seed_0/.lock"):
        found = rpb_jax.sweep(DATA, workdir=tmp_path, shard="0/4", **GRID)
    assert {row.status for row in found.rows} == {"pending"} and found.best is None


@pytest.mark.parametrize("forgets", [False, True])
def test_an_enlarged_grid_has_no_corrected_bound_ever_again(tmp_path, forgets):
    small = {"seeds": [0], **QUICK}
    assert rpb_jax.sweep(DATA, workdir=tmp_path, **small).best
    for path in tmp_path.glob("*.*") if forgets else ():
        path.unlink()
    for seeds in ([0, 1], [0]):
        found = rpb_jax.sweep(DATA, workdir=tmp_path, **small | {"seeds": seeds})
        assert len(found.rows) == 2 and found.best is None and "runs were added" in str(found)


def test_the_best_run_keeps_its_aims_and_pays_in_its_folder_and_its_export(tmp_path):
    aims = {"method": "holdout", "target": "recall:1>=0.6", "coverage": 0.9}
    found = rpb_jax.sweep(DATA, "linear", workdir=tmp_path, seeds=range(4), **aims)
    row, paid = found.best
    assert paid == rpb_jax.verify(row.folder, DATA) and paid.tightest > row.certificate.tightest
    assert (paid.best_of, paid.confidence, row.certificate.best_of) == (4, 0.965, 1)
    assert [(rule.metric, rule.is_met) for rule in paid.rules] == [("coverage", True)]
    exported = rpb_jax.export(row.folder, tmp_path / "best.onnx")
    assert "label_set" in exported.outputs and b'"best_of": 4' in exported.path.read_bytes()
    again = rpb_jax.train(DATA, "linear", workdir=row.folder, seed=row.seed, **aims)
    assert again.certificate == paid


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vary": {"stages": [2, 10**6]}}, "with stages=1000000: more stages"),
        ({"vary": {"stagse": [2]}}, "try stages"),
        ({"vary": {"method": ["informed", "holdout"], "gamma": [0.5]}}, "no setting gamma"),
        ({"vary": [{"method": "holdout", "stages": 2}, {"stages": 2}]}, "no setting stages"),
        ({"vary": {"sample_size": [100, 601]}}, "sample_size is 601, but there are only 600"),
        ({"vary": {"class_weights": ["0=2", "9=2"]}}, "names no class"),
        ({"vary": {"epochs": [1, 2]}}, "also given one value"),
        ({"vary": {"stages": [2, 2]}}, "listed twice"),
        ({"vary": {"stages": 2}}, "a list of values"),
        ({"vary": "stages"}, "a dict of lists"),
        ({"seeds": [0, -1]}, "seed"),
        ({"seeds": []}, "at least one"),
        ({"shard": "2/2"}, "shard must be"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(tmp_path, change, cause):
    with pytest.raises(RpbError, match=cause):
        rpb_jax.sweep(DATA, workdir=tmp_path / "new", **GRID | change)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": blobs(seed=1)}, "other data"),
        ({"data": blobs(seed=1), "seeds": [7]}, "other data"),
        ({"epochs": 6}, "epochs = 5, not 6"),
        ({"confidence": 0.9}, "delta"),
    ],
)
def test_another_experiment_is_refused_and_changes_nothing(done, change, cause):
    before = contents(done.workdir)
    with pytest.raises(RpbError, match=cause):
        rpb_jax.sweep(workdir=done.workdir, **{"data": DATA, **GRID, **change})
    assert contents(done.workdir) == before


def test_a_users_own_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(RpbError, match=r"results\.csv"):
        rpb_jax.sweep(DATA, workdir=tmp_path, **GRID)
    assert contents(tmp_path) == {"results.csv": b"mine"}


def test_a_list_may_hold_objects_and_seeds_and_a_changed_object_is_refused(tmp_path):
    def swept(rate):
        vary = [{"optimizer": optax.adam(r), "stages": 2} for r in (0.1, rate)]
        vary.append({"method": "holdout", "seed": 7})
        return rpb_jax.sweep(DATA, "linear", workdir=tmp_path, vary=vary, epochs=2)

    found = swept(0.3)
    assert [(row.status, row.seed) for row in found.rows] == [("finished", s) for s in (0, 0, 7)]
    assert len(found.cells) == 3 and swept(0.3).to_csv() == found.to_csv()
    with pytest.raises(RpbError, match="optimizer"):
        swept(0.2)


def test_a_users_text_stays_text_in_every_table(tmp_path):
    name = "=cmd|<b>50%_\x1b$&"
    loss = rpb_jax.Loss(name, lambda outputs, label: outputs.argmax() != label)
    found = rpb_jax.sweep(DATA, workdir=tmp_path, vary={"loss": [loss]}, **QUICK)
    assert pd.read_csv(tmp_path / "results.csv").loss[0] == "'" + name
    assert r"=cmd\|\<b\>50%\_\\x1b\$\&" in found.to_markdown()
    assert r"\textgreater{}50\%\_\textbackslash{}x1b\$\&" in found.to_latex()
    assert "\x1b" not in str(found) and found.rows[0].folder.parent.parent == tmp_path
    assert "<b>50" not in rpb_jax.report(tmp_path).read_text("utf-8")


def test_the_report_of_a_sweep_states_the_corrected_bound_alone(done, tmp_path):
    page = rpb_jax.report(done.workdir, tmp_path / "sweep.html").read_text("utf-8")
    row, corrected = done.best
    assert corrected.guarantee() in page and row.certificate.guarantee() not in page
    assert str(done.cells[0].spreads["bound"]) in page
    page = rpb_jax.report(row.folder.parent, tmp_path / "seeds.html").read_text("utf-8")
    assert page.count("<article") == 2 and "Over these 2 seeds" in page
    with pytest.raises(RpbError, match="holds several runs") as refusal:
        rpb_jax.verify(done.workdir)
    assert rpb_jax.verify(str(refusal.value).partition("such as ")[2]).stages


def test_the_command_reads_its_file_once_and_parses_values_as_their_flags(
    tmp_path, monkeypatch, capsys
):
    opened = []
    open_member = zipfile.ZipFile.open

    def counting(archive, member, mode="r", **options):
        if mode == "r" and archive.filename == str(tmp_path / "d.npz"):
            opened.append(member)
        return open_member(archive, member, mode, **options)

    monkeypatch.setattr(zipfile.ZipFile, "open", counting)
    (tmp_path / "grid.txt").write_text('# Two by two\n--vary=split="0.5,0.5",uniform\n--stages=2\n')
    command = (
        "sweep",
        f"--workdir={tmp_path / 's'}",
        f"--dataset={save_npz(tmp_path / 'd.npz', *DATA)}",
    )
    flags = *command, f"--flagfile={tmp_path / 'grid.txt'}", *FLAGS
    assert rpb(*flags, "--vary=revisit=true,false", "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert len(opened) == len(DATA) and printed["best"]["certificate"]["best_of"] == 4
    assert printed["rows"][1]["settings"] == {"split": "0.5,0.5", "revisit": "false"}
    for bad in ("revisit=maybe", "stages=3", "split=uniform", "nothing=1", "gamma", "workdir=a"):
        assert rpb(*flags, f"--vary={bad}") == 1
        assert len(capsys.readouterr().err.splitlines()) == 1


def test_every_plain_setting_of_a_recipe_is_a_flag():
    plain = {field.name for field in dataclasses.fields(rpb_jax.Recipe)} - {"augment", "per_stage"}
    for command in ("train", "sweep", "update"):
        assert plain <= flags_of(command)


@pytest.mark.slow
def test_shards_may_run_at_the_same_time(done, tmp_path):
    flags = (
        f"--workdir={tmp_path / 's'}",
        f"--dataset={save_npz(tmp_path / 'd.npz', *DATA)}",
        *FLAGS,
    )
    grid = "--vary=stages=2,3", "--seeds=0,1"
    for process in [spawn("sweep", *flags, *grid, f"--shard={i}/2") for i in range(2)]:
        finish(process)
    together = pd.read_csv(tmp_path / "s/results.csv")
    np.testing.assert_allclose(together.bound, [row.certificate.bound for row in done.rows], 0.05)
    assert rpb_jax.load_sweep(tmp_path / "s").best.certificate.best_of == 4


def test_each_stage_has_a_line_and_the_figure_is_a_pdf_too(done):
    table = pd.read_csv(done.workdir / "stages.csv")
    assert len(table) == 2 * (2 + 3)
    lines = table[(table.stages == 3) & (table.seed == 1)]
    stages = done.row(1, stages=3).certificate.stages
    assert lines.stage.tolist() == [1, 2, 3] and np.isnan(lines.excess_bound.iloc[0])
    assert lines.kl.tolist() == pytest.approx([stage.kl for stage in stages])
    np.testing.assert_allclose(lines.empirical_error, [s.counts.posterior_error for s in stages])
    np.testing.assert_allclose(lines.excess_bound[1:], [s.excess_bound for s in stages[1:]])
    assert (done.workdir / "results.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("second", "branch"),
    [((9000, 0, 0, 1000), "recursive"), ((8000, 1000, 1000, 0), "plain")],
)
def test_a_stages_line_names_the_branch_that_won(done, second, branch):
    # A posterior that errs exactly where its reference does has almost no excess loss.
    counts = [certificates.Counts(90_000, 10_000), certificates.Counts(*second)]
    stages = map(certificates.StageEvidence, (0.0, 5.0), counts)
    plan = certificates.recursive(100_000, split=(90_000, 10_000))
    certificate = rpb_jax.certify(plan, certificates.Evidence(tuple(stages)))
    row = dataclasses.replace(done.rows[0], certificate=certificate)
    lines = dataclasses.replace(done, rows=(row,)).stages()
    assert [stage.branch for _, stage in lines] == ["plain", branch]


def test_a_pdf_or_a_table_that_the_user_put_there_is_kept(tmp_path):
    rpb_jax.sweep(DATA, workdir=tmp_path, shard="4/5", **GRID)
    for name in ("results.pdf", "stages.csv"):
        (tmp_path / name).write_text("mine")
    with pytest.warns(rpb_jax.RpbWarning, match="left as it is"):
        rpb_jax.sweep(DATA, workdir=tmp_path, shard="4/5", **GRID)
    assert contents(tmp_path)["results.pdf"] == contents(tmp_path)["stages.csv"] == b"mine"


def test_a_setting_applies_to_the_methods_that_take_it(tmp_path):
    vary = {"stages": [2, 3], "method": ["informed", "recursive", "holdout"]}
    found = rpb_jax.sweep(DATA, workdir=tmp_path, vary=vary, gamma=0.25, shard="1/4", **SHARED)
    assert [row.settings for row in found.rows] == [
        {"method": "informed"},
        {"stages": "2", "method": "recursive"},
        {"method": "holdout"},
        {"stages": "3", "method": "recursive"},
    ]
    assert found.best.certificate.best_of == 4 and found.best.certificate.stages[1].gamma == 0.25


def test_a_learning_curve_certifies_nested_subsets_that_verify(tmp_path):
    found = rpb_jax.sweep(DATA, workdir=tmp_path, vary={"sample_size": [150, 600]}, **QUICK)
    small, whole = found.rows
    assert (small.certificate.n, whole.certificate.n) == (150, 600)
    assert "150 of the 600" in " ".join(small.certificate.assumptions)
    assert rpb_jax.verify(small.folder, DATA).n == 150
    alone = rpb_jax.train(DATA, **QUICK).certificate
    assert [s.counts for s in whole.certificate.stages] == [s.counts for s in alone.stages]
    with pytest.raises(RpbError, match="sample_size = 150, not 200"):
        rpb_jax.train(DATA, workdir=small.folder, sample_size=200, **QUICK)


def test_a_subset_of_sorted_groups_is_random_and_keeps_each_group_whole():
    x, y, x_test, y_test = blobs_with_test()
    order = np.argsort(y)
    groups = {"groups": np.arange(600) // 3, "groups_test": 200 + np.arange(len(y_test))}
    data = rpb_jax.data.from_arrays(x[order], y[order], x_test, y_test, **groups)
    certificate = rpb_jax.train(data, sample_size=90, **QUICK).certificate
    assert certificate.n == 90 and "The 270 rows form 90 groups" in str(certificate.assumptions)
    # The file's first 90 groups lack a class, so a model of them would err on a third of all.
    assert certificate.test_error < 0.3
