"""Several rows of one patient or customer, and subgroups."""

import numpy as np
import pytest

from rpb_jax import RpbError, data

pytestmark = pytest.mark.filterwarnings("error")

# Patient p has 1 + p % 4 rows, which are scattered over the table.
PATIENTS = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 1 + np.arange(100) % 4))
N = len(PATIENTS)
ROWS = np.arange(N)
Y = np.arange(N) % 2
TABLE = {"dose": np.sin(ROWS), "patient": PATIENTS, "sex": np.array(["M", None, "F"])[ROWS % 3]}


def source_rows(examples):
    return examples.take(np.arange(len(examples)))[0][:, 0]


def numbered(seed=0, **keywords):
    return data.prepare(data.from_arrays(ROWS, Y, **keywords), scaling="none", seed=seed)


def test_groups_stay_together_and_count_once():
    sample = numbered(groups=PATIENTS)
    units = PATIENTS[source_rows(sample.train)]
    rows = source_rows(sample.rows)
    assert sorted(units) == list(range(100)) and sorted(rows) == list(ROWS)
    for position in (0, 1, 37, 100):
        cut = sample.rows_before(position)
        assert set(PATIENTS[rows[:cut]]) == set(units[:position])
        assert set(PATIENTS[rows[cut:]]) == set(units[position:])
    assert "a random row of a new group, every group weighing the same" in sample.assumptions[-1]


def test_each_row_of_a_group_and_each_group_is_equally_likely():
    orders = np.array([source_rows(numbered(seed, groups=PATIENTS).train) for seed in range(100)])
    sizes = np.bincount(PATIENTS)
    ranks = np.array([np.sum(PATIENTS[:row] == PATIENTS[row]) for row in ROWS])
    of_four = ranks[orders][sizes[PATIENTS[orders]] == 4]
    np.testing.assert_allclose(np.bincount(of_four) / len(of_four), 0.25, atol=0.03)
    assert sizes[PATIENTS[orders[:, :20]]].mean() == pytest.approx(2.5, abs=0.1)


def test_the_fingerprint_covers_the_groups():
    prints = {numbered(groups=groups).fingerprint for groups in (None, PATIENTS, PATIENTS[::-1])}
    assert len(prints) == 3


def test_a_column_a_file_and_an_array_give_the_same_groups(save, encoded):
    lines = (f"{d},{p}.0,{s or ''},{y}\n" for d, p, s, y in zip(*TABLE.values(), Y, strict=True))
    inputs = {"dose": TABLE["dose"], "sex": TABLE["sex"]}
    first, *others = map(
        data.prepare,
        (
            data.from_arrays(TABLE, Y, group_column="patient"),
            data.from_arrays(TABLE | {"y": Y}, None, group_column="patient", label_column="y"),
            data.load(save("dose,Patient,sex,label\n" + "".join(lines)), group_column="patient"),
            data.from_arrays(inputs, Y, groups=PATIENTS.astype(str)),
        ),
    )
    assert first.encoder.columns == ("dose", "sex") and first.group_column == "patient"
    for other in others:
        assert other.fingerprint == first.fingerprint
        np.testing.assert_equal(encoded(other), encoded(first))


def test_the_encoding_is_fitted_on_the_reserved_groups_alone():
    sample = data.prepare(data.from_arrays(ROWS, Y, groups=PATIENTS))
    assert sample.n_reserved == 20
    reserved = source_rows(sample.rows.first(sample.rows_before(20)))
    assert (reserved.mean(), reserved.std()) == pytest.approx((0, 1), abs=1e-5)


def test_subgroups_follow_the_row_that_stands_for_a_group():
    sample = numbered(groups=PATIENTS, subgroups={"sex": TABLE["sex"]})
    values, codes = sample.subgroups["sex"]
    assert values == ("F", "M", "(missing)") and "taken as known" in sample.assumptions[-1]
    assert [values[code] for code in codes] == [
        sex or "(missing)" for sex in TABLE["sex"][source_rows(sample.train)]
    ]


def test_a_subgroup_column_stays_an_input_unless_it_is_ignored():
    def prepare_sample(**options):
        return data.prepare(data.from_arrays(TABLE, Y, group_column="patient", **options))

    assert prepare_sample(subgroup_columns="sex").fingerprint == prepare_sample().fingerprint
    hidden = prepare_sample(subgroup_columns=["sex"], ignore_columns="sex")
    assert hidden.encoder.columns == ("dose",) and list(hidden.subgroups) == ["sex"]
    assert hidden.fingerprint != prepare_sample(ignore_columns="sex").fingerprint


def test_a_test_set_keeps_one_row_of_each_group():
    test = {"x_test": [-1, -2, -3, -4], "y_test": Y[:4], "groups": PATIENTS}
    assert len(numbered(**test, groups_test=[100, 101, 100, 101]).test) == 2
    with pytest.raises(RpbError, match="1 of the test set's 2 groups also occur in training"):
        numbered(**test, groups_test=["7", "new", "7", "7"])


@pytest.mark.parametrize(
    ("name", "options"), [("id", {}), ("PatientID", {}), ("chart", {"ignore_columns": "chart"})]
)
def test_a_repeating_identifier_is_refused(name, options):
    table = {"dose": TABLE["dose"], name: PATIENTS}
    data.prepare(data.from_arrays(table, Y, **options))  # Here a patient's rows are not alike.
    with pytest.raises(RpbError, match=f"'{name}' has 100 different values.*--group_column"):
        data.prepare(data.from_arrays(table, PATIENTS % 2, **options))


def test_other_columns_may_repeat():
    table = {"dose": TABLE["dose"], "paid": PATIENTS, "weight": PATIENTS + 0.5, "id": 7 * ROWS}
    data.prepare(data.from_arrays(table, Y, ignore_columns="weight,id"))


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (TABLE, {"group_column": "sex"}, "row 1, column 'sex': '' is a missing"),
        (TABLE, {"group_column": "ward"}, "set --group_column to one of"),
        (TABLE, {"group_column": "patient", "groups": PATIENTS}, "give one of them"),
        (TABLE, {"delimiter": ";"}, "no meaning for a table in memory"),
        (ROWS, {"group_column": "patient"}, "no meaning for an array"),
        (ROWS, {"groups": PATIENTS[1:]}, "249 values for 250 rows"),
        (ROWS, {"groups": np.where(ROWS == 3, np.nan, ROWS)}, "row 3.*is a missing"),
        (ROWS, {"subgroups": "sex"}, "single value"),
    ],
)
def test_bad_groups(x, keywords, message):
    with pytest.raises(RpbError, match=message):
        data.from_arrays(x, Y, **keywords)
