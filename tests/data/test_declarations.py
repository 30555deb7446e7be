"""What is refused by default, what settles each refusal, and what honest data may look like."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.dummy import DummyClassifier

import rpb_jax
from rpb_jax import RpbError, data, streams
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")
QUICK = {"model": "linear", "method": "holdout", "label_column": "label"}


def noise(n=600, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, 5)).round(3)).add_prefix("x")
    return rows.assign(label=rng.integers(2, size=n))


def visits(name, each=6):
    """Rows that are much alike within a person, but never equal."""
    rng = np.random.default_rng(1)
    people = noise(600 // each)
    rows = people.assign(**{name: rng.permutation(len(people)) + 1000}).sample(
        600, replace=True, random_state=0
    )
    return (
        rows.reset_index(drop=True) + np.c_[rng.normal(0, 0.1, (600, 5)), np.zeros((600, 2), int)]
    )


def prepare_sample(rows, *test, **options):
    return data.prepare(data.from_arrays(rows, None, *test, label_column="label", **options))


def with_averages(rows):
    return pd.concat([rows, rows.mean().round(2).to_frame().T.assign(label=0)])


REFUSED = {
    "independent:patient_id": visits("patient_id"),
    "independent:chart": visits("chart"),
    "known:seq": noise().sort_values("label").assign(seq=range(600)).sample(frac=1, random_state=0),
    "known:outcome": noise().assign(outcome=lambda rows: rows.label.map({0: "a", 1: "b"})),
    "no_totals": with_averages(noise()),
}


@pytest.mark.parametrize("declaration", REFUSED)
def test_a_refusal_names_its_declaration_which_becomes_an_assumption(declaration):
    with pytest.raises(RpbError, match=f"--assume=new_rows,known:x0,{declaration} to"):
        prepare_sample(REFUSED[declaration], assume="new_rows,known:x0")
    declared = prepare_sample(REFUSED[declaration], assume=declaration).assumptions[-1]
    assert declared.startswith("The user declares") and declaration.partition(":")[2] in declared


def test_a_last_row_without_a_label_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("name,amount,label\na,1,yes\nb,2,no\nTotal,3,\n")
    with pytest.raises(RpbError, match=r"row 4.*is a missing"):
        data.load(tmp_path / "t.csv")


@pytest.mark.parametrize("text", ["independent", "new_rows:x0", "everything"])
def test_an_unknown_declaration_is_refused(text):
    with pytest.raises(RpbError, match="--assume takes independent:COLUMN"):
        prepare_sample(noise(), assume=text)


def test_copies_count_once_or_all_as_declared_and_are_verified_so(tmp_path):
    rows = noise(200).sample(900, replace=True, random_state=0)
    distinct = len(rows.drop_duplicates())
    with pytest.raises(RpbError, match=r"--copies=once.*--copies=independent"):
        rpb_jax.train((rows, None), **QUICK)
    for copies, n in (("once", distinct), ("independent", 900)):
        run = rpb_jax.train((rows, None), workdir=tmp_path / copies, copies=copies, **QUICK)
        assert run.certificate.n == run.reading.rows == n == sum(run.reading.classes.values())
        assert any("equal rows" in sentence for sentence in run.certificate.assumptions)
        assert not rpb_jax.verify(tmp_path / copies, (rows, None), label_column="label").alarms
        scored = rows.assign(prediction=rows.label)
        assert rpb_jax.certify_predictions(scored, workdir=tmp_path / str(n), copies=copies).n == n
        assert not rpb_jax.verify(tmp_path / str(n), scored).alarms
    with pytest.raises(RpbError, match="other data"):
        rpb_jax.train((rows, None), workdir=tmp_path / "once", copies="independent", **QUICK)
    with pytest.raises(RpbError, match="other columns"):
        rpb_jax.certify_predictions(rows.label, rows.label, copies="once")


def test_counting_once_drops_a_group_that_came_again_and_copies_in_the_test_set():
    rows = pd.concat([noise(100)] * 4)
    test = pd.concat([noise(50, seed=1)] * 2)
    x = rows.drop(columns="label")
    groups = np.r_[np.arange(200) % 100, 100 + np.arange(200) % 100]
    arrays = x, rows.label, test.drop(columns="label"), test.label
    groups = {"groups": groups, "groups_test": 500 + np.arange(100)}
    sample = data.prepare(data.from_arrays(*arrays, **groups, copies="once"))
    assert (len(sample.train), len(sample.rows), len(sample.test)) == (100, 200, 50)


def test_copies_in_a_rare_class_alone_are_refused():
    rows = noise(10_000).assign(label=0)
    rare = noise(12, seed=1).assign(label=1)
    prepare_sample(pd.concat([rows, rare, rows[:12]]))
    with pytest.raises(RpbError, match="--copies"):
        prepare_sample(pd.concat([rows, rare, rare]))


@pytest.mark.parametrize(
    "form",
    [np.asarray, sparse.csr_array, pd.DataFrame, lambda x: [{"x": list(row)} for row in x]],
)
def test_any_estimator_has_its_rows_inspected(form):
    rows = noise(150).sample(600, replace=True, random_state=0)
    x = form(rows.drop(columns="label").to_numpy())
    y = rows.label.to_numpy()
    with pytest.raises(RpbError, match="--copies"):
        CertifiedClassifier(estimator=DummyClassifier()).fit(x, y)
    model = CertifiedClassifier(estimator=DummyClassifier(), settings={"copies": "once"}).fit(x, y)
    assert model.certificate_.n == pytest.approx(0.3 * len(rows.drop_duplicates()), abs=1)
    assert any("counts once" in sentence for sentence in model.certificate_.assumptions)


def test_an_identifier_is_refused_beside_stored_predictions_if_the_errors_cluster():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"userId": rng.integers(200, size=2000), "label": rng.integers(2, size=2000)}
    )
    rpb_jax.certify_predictions(rows.assign(prediction=rows.label ^ (rng.random(2000) < 0.2)))
    with pytest.raises(RpbError, match=r"'userId'.*--group_column"):
        rpb_jax.certify_predictions(rows.assign(prediction=rows.label ^ (rows.userId < 40)))


def test_two_models_that_always_differ_need_a_declaration():
    y = np.arange(100) % 2
    with pytest.raises(RpbError, match=r"differ on every row.*random_sample"):
        rpb_jax.certify_predictions(y, {"a": y, "b": 1 - y})
    assert (
        rpb_jax.certify_predictions(y, {"a": y, "b": 1 - y}, assume="random_sample").tightest < 0.1
    )


def test_a_stream_records_a_declared_overlap_and_asks_again_for_the_next(tmp_path):
    rows = noise(400)
    x = rows.drop(columns="label").to_numpy()
    y = rows.label.to_numpy()
    streams.update_stored(tmp_path, (x[:200], y[:200]), "linear", epochs=1)
    with pytest.raises(RpbError, match="came in earlier batches"):
        streams.update_stored(tmp_path, (x[150:300], y[150:300]))
    certificate = streams.update_stored(tmp_path, (x[150:300], y[150:300]), assume="new_rows")
    assert "equal earlier ones" in certificate.assumptions[-1]
    assert streams.verify(tmp_path) == certificate
    for use in (streams.update_stored, rpb_jax.check):
        with pytest.raises(RpbError, match="came in earlier batches"):
            use(tmp_path, (x[:140], y[:140]))


def test_the_training_rows_are_no_later_rows_in_any_order(tmp_path):
    rows = noise()
    rows.to_csv(tmp_path / "t.csv", index=False)
    run = rpb_jax.train(tmp_path / "t.csv", workdir=tmp_path / "run", **QUICK)
    with pytest.raises(RpbError, match="trained on"):
        rpb_jax.check(run, rows[::-1])
    command = "check", f"--workdir={tmp_path / 'run'}", f"--dataset={tmp_path / 't.csv'}"
    assert (rpb(*command), rpb(*command, "--assume=new_rows")) == (1, 0)


def test_honest_rows_with_redundant_columns_shops_and_stray_spaces_pass_in_silence():
    rng = np.random.default_rng(0)
    n = 3000
    shop = rng.zipf(1.5, n) % 300
    about_shop = {name: rng.normal(size=300).round(4)[shop] for name in ("lat", "lon", "size")}
    rows = pd.DataFrame({"store_id": shop, "postcode": 10001 + 7 * shop, **about_shop})
    rows["customer_id"] = rng.integers(900, size=n)
    rows["rating"] = rng.choice(["poor", "average"], n)
    rows["label"] = np.where((shop % 2 == 0) ^ (rng.random(n) < 0.1), "yes", "no")
    rows.loc[5, "label"] = " yes"
    rows.loc[n - 1, "rating"] = "average"
    for ignored in ("customer_id", "customer_id,postcode"):
        assert prepare_sample(rows, ignore_columns=ignored).encoder.classes == ("no", "yes")
    assert prepare_sample(noise().assign(label=np.arange(600) % 2 * 2 - 1)).encoder.classes == (
        -1,
        1,
    )


@pytest.mark.parametrize("nothing", [0.0, np.nan])
def test_a_kind_of_row_that_has_no_amount_is_no_copy(nothing):
    rng = np.random.default_rng(0)
    plan = rng.choice(["free", "basic", "plus"], 900)
    paid = np.where(plan == "free", nothing, rng.random(900))
    prepare_sample(pd.DataFrame({"plan": plan, "paid": paid, "label": plan == "free"}))
    with pytest.raises(RpbError, match="--copies"):  # Padding is.
        prepare_sample(pd.concat([noise(), noise(200).assign(label=0) * 0]))


def test_a_table_gets_a_hold_out_unless_the_settings_ask_for_something_else(tmp_path, capsys):
    rows = noise(120)
    path = tmp_path / "t.csv"
    rows.to_csv(path, index=False)
    assert rpb("train", f"--workdir={tmp_path / 'run'}", f"--dataset={path}", "--model=linear") == 0
    assert "--preset=tight --method=holdout" in capsys.readouterr().err

    def kind(run):
        return run.config.preset, run.certificate.method

    seeds = rpb_jax.train_seeds(path, "linear", seeds=(0, 1), split=(0.6, 0.4)).runs[1]
    assert kind(rpb_jax.load_run(tmp_path / "run")) == kind(seeds) == ("tight", "holdout")
    swept = rpb_jax.sweep(path, "linear", workdir=tmp_path / "sweep").best.row.folder
    others = [
        rpb_jax.train((rows.to_numpy()[:, :5], rows.label), "linear"),
        rpb_jax.load_run(swept),
    ]
    for settings in (
        {"stages": 3},
        {"draws": 1},
        {"classifier": "randomized"},
        {"gamma": 0.3},
    ):
        others.append(rpb_jax.train(path, "linear", **settings))
    assert set(map(kind, others)) == {("fast", "recursive")}
