"""Which rows count where some repeat others, and that a stored result finds them again."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, certificates, data
from tests.store.format_4_runs import DATA, FOLDER

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")
QUICK = {"model": "linear", "method": "holdout", "label_column": "label"}


def make_measurements(n=600, seed=0):
    """Rows that are never equal by chance."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, 5)).round(4)).add_prefix("x")
    return rows.assign(label=rng.integers(2, size=n))


def stack_frames(*frames):
    return pd.concat(frames, ignore_index=True)


def prepare(rows, test=None, regression=False, **options):
    dataset = data.from_arrays(rows, None, test, None, label_column="label", **options)
    return data.prepare(dataset, regression=regression)


def with_defaults(kind):
    """A third of the rows are of one kind, which chance repeats."""
    rows = make_measurements(900)
    rows.loc[:299, ["x0", "x1", "x2", "x3", "x4"]] = kind
    return rows


@pytest.mark.parametrize("regression", [False, True])
def test_equal_inputs_are_repeats_whatever_their_labels(regression):
    rows = stack_frames(make_measurements(200), make_measurements(200))
    rows["label"] = np.arange(400) / 7 if regression else np.arange(400) // 200
    with pytest.raises(RpbError, match="200 of 400 examples repeat"):
        prepare(rows, regression=regression)
    assert len(prepare(rows, regression=regression, copies="once").train) == 200


def test_a_designed_experiment_has_equal_inputs_and_no_copies():
    rows = pd.DataFrame({"dose": np.arange(300) % 10, "week": np.arange(300) // 10 % 5})
    rows["label"] = np.random.default_rng(0).normal(size=300)
    assert len(prepare(rows, regression=True).train) == 300
    doses = rows[["label"]].assign(dose=np.tile([0.0137, 0.41283, 3.77191], 100))
    assert len(prepare(doses, regression=True).train) == 300


def test_once_keeps_a_random_row_in_whatever_order_they_stand():
    rows = stack_frames(*(make_measurements(600).assign(label=label) for label in (0, 1, 1)))
    kept = prepare(rows, copies="once").reading
    assert kept.classes["0"] == pytest.approx(200, abs=40)
    assert prepare(rows[::-1], copies="once").reading.digest == kept.digest


@pytest.mark.parametrize(
    "rows",
    [
        with_defaults(0.0),
        with_defaults(37.4218),
        (make_measurements(1500) * 1.5).round().assign(label=np.arange(1500) % 2),
    ],
    ids=["zeros", "filled with the mean", "small whole numbers"],
)
@pytest.mark.parametrize("rounds", [1, 2])
def test_once_is_refused_where_it_would_merge_independent_rows(rows, rounds):
    with pytest.raises(RpbError, match=r"equal by chance.*without the copies") as refusal:
        prepare(stack_frames(*[rows] * rounds), copies="once")
    assert "independent" not in str(refusal.value)


def test_a_refusal_offers_only_what_would_work():
    with pytest.raises(RpbError, match="without the copies") as refusal:
        prepare(stack_frames(with_defaults(0.0), with_defaults(0.0)))
    assert "--copies" not in str(refusal.value)


def test_a_refusal_shows_the_commonest_rows_and_the_shares_of_the_classes():
    rows = make_measurements(100).assign(label=["rare"] * 10 + ["usual"] * 90)
    oversampled = stack_frames(rows, *[rows[:10]] * 7, rows[:1].loc[[0] * 10])
    shown = r"occur 18, 8, 8, 8, 8 times.*'rare' 50.0% and 10.0%, 'usual' 50.0% and 90.0%"
    with pytest.raises(RpbError, match=shown):
        prepare(oversampled)
    with pytest.raises(RpbError, match=shown):
        rpb_jax.certify_predictions(oversampled.assign(prediction="usual"))


def test_a_handful_counts_once_and_chance_repeats_all_count():
    rows = with_defaults(0.0).assign(plan=list("abc") * 300)
    copied = stack_frames(rows, rows[-6:])
    for each in (copied, copied.assign(ticket=np.random.default_rng(0).permutation(906))):
        assert prepare(each).reading.left_out == {"copies": 6}
    assert len(prepare(copied, copies="independent").train) == 906


def test_many_unlikely_pairs_are_copies_though_each_alone_may_be_chance():
    rows = make_measurements(2000).drop(columns=["x3", "x4"]).round(2)
    with pytest.raises(RpbError, match="examples repeat"):
        prepare(stack_frames(rows, rows[:120]))
    assert len(prepare(stack_frames(rows, rows[:20])).train) <= 2002


@pytest.mark.parametrize("how", [{"method": "holdout"}, {"plan": certificates.holdout}])
def test_the_last_chunk_shrinks_by_the_handful_and_the_run_is_found_again(how, tmp_path):
    rows = stack_frames(make_measurements(296), make_measurements(296)[:4]), None
    settings = {"label_column": "label", "split": (200, 100), "workdir": tmp_path, **how}
    run = rpb_jax.train(rows, "linear", **settings)
    assert (run.plan.stages[0].train.stop, run.plan.n) == (200, 296)
    assert rpb_jax.train(rows, "linear", **settings).certificate == run.certificate
    assert not rpb_jax.verify(tmp_path, rows, label_column="label").alarms


def test_copies_in_a_test_set_are_refused_or_count_once():
    rows = make_measurements()
    test = make_measurements(200, seed=1)
    with pytest.raises(RpbError, match="In the test set, 200 of 400 examples repeat"):
        prepare(rows, stack_frames(test, test))
    assert prepare(rows, stack_frames(test, test), copies="once").n_test == 200
    assert prepare(rows, stack_frames(test, test[:3], rows[:2])).n_test == 200
    with pytest.raises(RpbError, match="also training examples"):
        prepare(rows, rows[:100].assign(label=1 - rows.label))


def test_once_holds_for_its_file_and_not_for_new_data(tmp_path):
    stack_frames(make_measurements(150), make_measurements(150)).to_csv(
        tmp_path / "first.csv", index=False
    )
    stack_frames(make_measurements(90, 1), make_measurements(90, 1)).to_csv(
        tmp_path / "new.csv", index=False
    )
    run = rpb_jax.train(tmp_path / "first.csv", workdir=tmp_path / "run", copies="once", **QUICK)
    assert rpb_jax.verify(tmp_path / "run", tmp_path / "first.csv") == run.certificate
    reordered = data.from_arrays(make_measurements(150)[::-1], None, label_column="label")
    with pytest.raises(RpbError, match="fitted on some of these rows"):
        data.prepare(reordered, encoder=rpb_jax.load_run(tmp_path / "run").encoder)
    for new in (tmp_path / "new.csv", pd.read_csv(tmp_path / "new.csv")):
        with pytest.raises(RpbError, match="examples repeat"):
            rpb_jax.check(run, new)
    assert rpb_jax.check(run, tmp_path / "new.csv", copies="once").reading.rows == 90


def scored(risk, seed=0):
    rng = np.random.default_rng(seed)
    label = 1 * (rng.random(len(risk)) < risk)
    return pd.DataFrame({"site": rng.integers(5, size=len(risk)), "risk": risk, "label": label})


def certify_scores(rows, **options):
    return rpb_jax.certify_predictions(rows, score_columns="1=risk", **options)


@pytest.mark.parametrize("columns", [["site", "risk", "label"], ["risk", "label"]])
def test_scores_tell_rows_apart_but_equal_ones_alone_are_no_copies(columns):
    rng = np.random.default_rng(1)
    rows = scored(rng.random(1500))[columns]
    for copied in (stack_frames(rows, rows), stack_frames(rows, rows[:400])):
        with pytest.raises(RpbError, match="examples repeat"):
            certify_scores(copied)
        assert certify_scores(copied, copies="once").n == 1500
    of_a_tree = scored(rng.choice(rng.random(40), 1500))[columns]
    assert certify_scores(of_a_tree).n == 1500
    with pytest.raises(RpbError, match="equal by chance"):
        certify_scores(of_a_tree, copies="once")


def test_one_case_with_several_random_answers_is_not_several_examples():
    rng = np.random.default_rng(0)
    rows = stack_frames(*[make_measurements(200)] * 4).assign(prediction=rng.integers(2, size=800))
    with pytest.raises(RpbError, match=r"but for their predictions.*--group_column"):
        rpb_jax.certify_predictions(rows, copies="once")
    tries = rows.drop(columns=["label", "prediction"]).assign(passed=rng.random(800) < 0.9)
    assert rpb_jax.certify_predictions(tries, passed_columns="passed", copies="once").n == 200


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_large_table_is_searched_without_holding_its_columns(form, tmp_path, monkeypatch):
    monkeypatch.setattr("rpb_jax.data.limits.is_large", lambda cells, size=0: cells > 1000)

    def certify(rows, **options):
        rows = rows.assign(prediction=1 * (rows.x0 > 0), note="a, b")
        if form == "frame":
            return rpb_jax.certify_predictions(rows, **options)
        getattr(rows, f"to_{form}")(tmp_path / f"t.{form}", index=False)
        return rpb_jax.certify_predictions(tmp_path / f"t.{form}", **options)

    rows = make_measurements()
    assert certify(stack_frames(rows, rows[:5])).n == 600
    assert certify((rows > 0).astype(int)).n == 600
    copied = stack_frames(rows, rows[:100])
    assert certify(copied, copies="once").n == 600
    with pytest.raises(RpbError, match="100 of 700 examples repeat another one exactly"):
        certify(copied)
    with pytest.raises(RpbError, match="but for column 'line'"):
        certify(copied.assign(line=range(700)))


def test_a_certificate_that_left_out_rows_which_are_no_copies_gets_an_alarm(tmp_path):
    rows = make_measurements().assign(prediction=1)
    copied = stack_frames(rows, rows[:4])
    rpb_jax.certify_predictions(copied, workdir=tmp_path)
    record = json.loads((tmp_path / "stored_predictions.json").read_text())
    assert len(record["copy_rule"]["left_out"]) == 4
    assert not rpb_jax.verify(tmp_path, copied).alarms
    (alarm,) = rpb_jax.verify(tmp_path, copied.assign(x0=np.arange(604) / 7)).alarms
    assert "counted 600 rows" in str(alarm)


def test_scores_that_an_earlier_format_merged_are_found_again(tmp_path):
    workdir = shutil.copytree(FOLDER / "scores_once", tmp_path / "scores")
    rows = pd.read_csv(DATA / "scored_copies.csv")
    assert rpb_jax.verify(workdir, rows).n == rpb_jax.verify(workdir).n


def test_an_encoder_is_not_taken_as_fitted_elsewhere_if_it_saw_these_rows():
    rows = make_measurements()

    def encode(rows, encoder, seed=0, **options):
        dataset = data.from_arrays(rows, None, label_column="label", **options)
        return data.prepare(dataset, encoder=encoder, seed=seed)

    own = prepare(rows)
    stored = data.Encoder.from_json(json.loads(json.dumps(own.encoder.to_json())))
    for encoder in (own.encoder, stored):
        assert encode(rows, encoder).n_reserved == own.n_reserved > 0
        assert encode(make_measurements(seed=1), encoder).n_reserved == 0
        with pytest.raises(RpbError, match="--assume=fitted_elsewhere"):
            encode(rows, encoder, seed=1)
    for overlapping in (rows[::-1], rows[:400], stack_frames(rows, make_measurements(seed=1))):
        with pytest.raises(RpbError, match="fitted on some of these rows"):
            encode(overlapping, own.encoder)
    declared = encode(rows, stored, seed=1, assume="fitted_elsewhere")
    assert declared.n_reserved == 0 and "never saw these rows" in declared.assumptions[-1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_numbers_that_are_equal_in_float32_alone_have_a_chance():
    rng = np.random.default_rng(0)
    size = rng.normal(size=3000)
    size[1] = np.nextafter(size[0], 9)
    rooms = rng.choice(["one", "two", "studio"], 3000)
    rooms[1] = rooms[0]
    sample = data.prepare(data.from_arrays({"rooms": list(rooms), "size": size}, size > 0))
    assert len(sample.train) >= 2998
