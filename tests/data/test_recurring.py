"""Columns whose values recur: subjects, shops and leaks, and the refusal that lists the doubts."""

import pickle
import re
import shlex

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.dummy import DummyClassifier

import rpb_jax
from rpb_jax import RpbError, data, streams
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")
SAME_WARDS = 'new rows drawn as these were, from the same values of "Ward" and no others.'
QUICK = "--model=linear", "--preset=fast", "--method=holdout"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, n):
    return pd.DataFrame(rng.normal(size=(n, 4)).round(4)).add_prefix("x")


def prepare_sample(rows, **options):
    return data.prepare(data.from_arrays(rows, None, label_column="label", **options))


def find_doubt(rows, **options):
    """The columns that a refusal names."""
    try:
        prepare_sample(rows, **options)
    except RpbError as error:
        return re.findall(r"Column '(.*?)' ", str(error)) or [str(error)]
    return []


def wards(rng, n=2400):
    """Rows whose labels are merely alike within 40 wards."""
    ward = rng.integers(40, size=n)
    rates = rng.uniform(0.1, 0.9, 40)
    return noise(rng, n).assign(Ward=ward, label=rng.random(n) < rates[ward])


@pytest.mark.parametrize("options", [{}, {"ignore_columns": "calf"}])
@pytest.mark.parametrize("numbering", ["at random", "by class", "by class, unequal visits"])
def test_a_subject_that_fixes_the_label_is_refused_however_it_is_numbered(rng, numbering, options):
    visits = rng.integers(3, 15, 60) if "unequal" in numbering else np.full(60, 8)
    calf = np.repeat(np.arange(60), visits)
    diets = rng.permutation(60) if numbering == "at random" else np.arange(60)
    rows = noise(rng, len(calf)).assign(calf=calf, label=diets[calf] // 20)
    rows["x0"] += 1.5 * rng.normal(size=60)[calf]
    assert find_doubt(rows, **options) == ["calf"]
    assert len(prepare_sample(rows, group_column="calf").train) == 60


@pytest.mark.parametrize("spell", [int, "level {:02}".format])
def test_a_measurement_that_defines_the_label_is_a_doubt_only_as_an_input(rng, spell):
    score = rng.binomial(90, 0.5, 3000)
    rows = noise(rng, 3000).assign(
        score=list(map(spell, score)), label=np.digitize(score, [42, 48])
    )
    assert find_doubt(rows) == ["score"]
    assert prepare_sample(rows, ignore_columns="score").reading.alike_within == ()
    assert find_doubt(rows.sort_values("score"), ignore_columns="score") == []
    assert prepare_sample(rows, assume="known:score").reading.decisive == ("score",)


def test_a_panel_is_refused_unless_it_is_of_places(rng):
    firm = np.repeat(np.arange(80), 10)
    label = rng.random(800) < rng.beta(0.8, 0.8, 80)[firm]
    rows = noise(rng, 800).assign(firm=firm, year=np.tile(np.arange(10), 80), label=label)
    assert find_doubt(rows) == ["firm"]
    assert prepare_sample(rows.rename(columns={"firm": "shop"})).reading.alike_within == ("shop",)
    assert prepare_sample(rows.drop(columns="year")).reading.alike_within == ("firm",)


@pytest.mark.parametrize("name", ["rat", "rat_id"])
def test_a_small_panel_is_refused(rng, name):
    rat = np.repeat(np.arange(14), 9)
    rows = noise(rng, 126).assign(day=np.tile(np.arange(9), 14), label=rat % 2, **{name: rat})
    assert find_doubt(rows) == [name]


def test_what_goes_with_a_subject_gets_no_doubt_of_its_own_but_a_wider_unit_does(rng):
    pupil = np.repeat(np.arange(300), 3)
    rows = noise(rng, 900).assign(pupil=pupil, born=rng.integers(9000, size=300)[pupil])
    rows = rows.assign(teacher=pupil // 10, label=rng.integers(2, size=30)[pupil // 10])
    assert find_doubt(rows) == ["pupil", "teacher"]
    assert find_doubt(rows, group_column="pupil") == ["teacher"]
    assert find_doubt(rows, group_column="teacher") == []


def test_copies_that_are_declared_independent_are_no_subjects(rng):
    rows = (1000 * noise(rng, 150)).round().assign(label=rng.integers(2, size=150))
    assert find_doubt(rows.sample(700, replace=True, random_state=0), copies="independent") == []


@pytest.mark.parametrize("name", ["user_id", "chart"])
def test_repeats_that_lie_far_apart_in_a_long_table_are_seen(rng, name):
    person = np.tile(rng.permutation(120_000), 2)
    rows = {"x": rng.normal(size=len(person)), name: person}
    rows["label"] = rng.integers(2, size=120_000)[person]
    with pytest.raises(RpbError, match=f"^Column '{name}' has 120,000 different values in 240,000"):
        prepare_sample(rows)


@pytest.mark.parametrize("options", [{}, {"ignore_columns": "card"}])
@pytest.mark.parametrize("kind", [pa.int64(), pa.string_view()])
def test_subjects_with_19_digits_are_told_apart(rng, kind, options):
    person = np.repeat(np.arange(60), 5)
    card = pa.array(2**62 + person).cast(pa.string()).cast(kind)
    columns = {"x": rng.normal(size=300), "card": card, "label": rng.integers(2, size=60)[person]}
    assert find_doubt(pa.table(columns), **options) == ["card"]


def test_only_a_column_that_numbers_the_rows_is_said_to(rng):
    rows = noise(rng, 200).assign(label=np.repeat(["a", "b"], 100))
    pay = np.sort(rng.integers(20_000, 90_000, (2, 100))).ravel()
    assert find_doubt(rows.assign(pay=pay, dose=np.tile(np.arange(100), 2))) == []
    assert find_doubt(rows.assign(pay=np.sort(pay))) == ["pay"]
    assert find_doubt(rows.assign(seq=range(200)).sample(frac=1, random_state=0)) == ["seq"]


def test_row_names_are_left_out_unless_their_kind_is_declared(rng):
    rows = noise(rng, 200).assign(rownames=range(200), label=np.repeat(["a", "b"], 100))
    assert prepare_sample(rows).reading.columns["ignored"] == ("rownames",)
    assert find_doubt(rows, categorical_columns="rownames") == ["rownames"]


def test_a_trend_in_a_measurement_narrows_nothing(rng):
    age = rng.integers(18, 80, 5000)
    rows = noise(rng, 5000).assign(age=age, label=rng.random(5000) < (age - 15) / 70)
    assert prepare_sample(rows).reading.alike_within == ()


def test_every_kind_of_certificate_speaks_of_the_same_wards(rng, tmp_path):
    rows = wards(rng)
    x = rows.drop(columns="label")
    run = rpb_jax.train((x, rows.label), "linear", method="holdout", workdir=tmp_path)
    stream = streams.start("linear", epochs=1)
    for part in (slice(100), slice(100, None)):
        stream, _ = streams.update(jax.random.key(0), stream, (x[part], rows.label[part]))
    for certificate in (
        run.certificate,
        pickle.loads(pickle.dumps(run.certificate)),
        rpb_jax.verify(tmp_path, (x, rows.label)),
        stream.certificate,
        rpb_jax.certify_predictions(rows.assign(prediction=True)),
        CertifiedClassifier(estimator=DummyClassifier()).fit(x, rows.label).certificate_,
    ):
        assert certificate.guarantee().endswith(SAME_WARDS)
    grouped = rpb_jax.certify_predictions(rows.assign(prediction=True), group_column="Ward")
    assert "same values" not in grouped.guarantee()


def test_one_refusal_lists_every_doubt_with_flags_that_can_be_pasted(rng, tmp_path, capsys):
    person = np.repeat(np.arange(100), 4)
    label = rng.choice(["no", "yes"], 100)[person]
    rows = noise(rng, 400).assign(label=label, note="n", **{"Patient ID": person})
    rows['it\'s, "twin"'] = np.char.upper(label)
    rows.loc[10:22, "label"] = ""
    rows.to_csv(tmp_path / "t.csv", index=False)
    command = "train", f"--dataset={tmp_path / 't.csv'}", "--ignore_columns=note", *QUICK
    assert rpb(*command, f"--workdir={tmp_path / 'refused'}") == 1
    heading, *lines = capsys.readouterr().err.splitlines()
    assert "3 doubts" in heading and "13 of 400 rows" in lines[0]
    flags = [re.findall(r"add (--.*?) to (?:the command|declare)", line) for line in lines]
    for choice in (0, -1):
        pasted = shlex.split(" ".join(each[choice] for each in flags))
        assert rpb(*command, *pasted, f"--workdir={tmp_path / str(choice)}") == 0
    run = rpb_jax.load_run(tmp_path / "0")
    assert run.encoder.columns == ("x0", "x1", "x2", "x3")
    assert run.reading.left_out == {"without a label": 13}
    assert any("without a label" in sentence for sentence in run.certificate.assumptions)
    assert not rpb_jax.verify(tmp_path / "0", tmp_path / "t.csv").alarms


def test_loading_lists_the_other_doubts_beside_those_of_the_file(rng, tmp_path):
    rows = noise(rng, 200).assign(seq=range(200), label=np.repeat(["EU", "US", "NA", ""], 50))
    rows.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(RpbError, match=r"(?s)'' is a.*'NA' is a.*--missing= .*'seq' numbers"):
        data.load(tmp_path / "t.csv")
    kept = data.load(tmp_path / "t.csv", missing="", assume="missing_at_random")
    assert set(kept.y) == {"EU", "US", "NA"}


@pytest.mark.parametrize("form", ["array", "frame", "column"])
def test_unlabelled_rows_in_memory_go_with_their_groups(rng, form):
    x = noise(rng, 60)
    y = [None if row % 3 == 0 else row % 2 for row in range(60)]
    arguments = {"array": (x.to_numpy(), y), "frame": (x, y), "column": (x.assign(y=y), None)}[form]
    options = {"groups": np.arange(60), "label_column": "y" if form == "column" else None}
    with pytest.raises(RpbError, match=r"20 of 60 rows.*--assume=missing_at_random"):
        data.from_arrays(*arguments, **options)
    dataset = data.from_arrays(*arguments, **options, assume="missing_at_random")
    rows = np.array(dataset.groups.values)[dataset.groups.codes]
    assert rows.tolist() == [row for row in range(60) if row % 3]
    assert dataset.y.tolist() == (rows % 2).tolist()
    assert data.prepare(dataset).reading.left_out == {"without a label": 20}


def test_unlabelled_stored_predictions_are_left_out_only_as_declared(tmp_path):
    rows = pd.DataFrame({"label": ["a", "b", None, "a"] * 50, "prediction": "a"})
    with pytest.raises(RpbError, match="50 of 200 rows"):
        rpb_jax.certify_predictions(rows)
    assert rpb_jax.certify_predictions(rows, workdir=tmp_path, assume="missing_at_random").n == 150
    assert not rpb_jax.verify(tmp_path, rows).alarms
