"""Nothing that is stored is the value of one row, or of a few."""

import json

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import data
from tests.helpers import contents

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
N = 3000


def table():
    """Firms have many rows, and people one to four. Every number occurs once."""
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(200), 1 + np.arange(200) % 4)
    firms = rng.integers(40, size=N - len(people))
    return pd.DataFrame(
        {
            "payer": [*map("Firm {}".format, firms), *map("Person {}".format, people)],
            "tariff": np.r_[firms * 7919 % 1000, rng.integers(10**6, 10**7, 200)[people]],
            "income": rng.normal(5e4, 1e4, N).round(3),
            "bonus": np.r_[123456.0, np.zeros(N - 1)],
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.permutation(20_000)[:N], "D"),
            "label": np.r_[firms % 2, rng.integers(2, size=200)[people]],
        }
    )


def numbers_in(record):
    if isinstance(record, dict | list):
        parts = record.values() if isinstance(record, dict) else record
        return {number for part in parts for number in numbers_in(part)}
    return {record} if isinstance(record, float) else set()


def test_no_file_holds_a_rare_value_or_a_single_cell(tmp_path):
    rows = table()
    run = rpb_jax.train(
        (rows, None),
        "linear",
        label_column="label",
        label_statistics=True,
        workdir=tmp_path,
        assume="known:payer",
    )
    rpb_jax.export(run, tmp_path / "model.onnx", rows.assign(payer=["Jane Roe", *rows.payer[1:]]))
    rpb_jax.report(tmp_path)
    assert run.encoder.to_json()["inputs"]["statistics"]
    stored = b"".join(contents(tmp_path).values())
    assert b"Firm 7" in stored and b"Person" not in stored and b"Jane" not in stored
    records = [json.loads(path.read_text("utf-8")) for path in tmp_path.glob("*.json")]
    days = (rows.born - pd.Timestamp("1970-01-01")).dt.days
    cells = {*rows.income, *np.float32(rows.income).tolist(), days.min(), days.max(), 123456.0}
    assert numbers_in(records) & {*cells, *rows.tariff[rows.tariff > 1000]} == set()
    known, strangers = (rows[-500:].assign(income=0.0, born=rows.born[0]) for _ in range(2))
    strangers = strangers.assign(payer="Somebody else")
    assert np.array_equal(*(run.encoder.encode_inputs(each) for each in (known, strangers)))


@pytest.mark.parametrize(("people", "is_stored"), [(4, False), (5, True)])
def test_groups_are_counted_and_not_their_rows(people, is_stored):
    rng = np.random.default_rng(0)
    person = np.arange(2000) // 10
    x = {
        "illness": np.where(person < people, "rare", "common"),
        "dose": np.where(person < people, 900.0, rng.normal(size=2000)),
    }
    dataset = data.from_arrays(x, rng.integers(2, size=2000), groups=person)
    stored = json.dumps(data.prepare(dataset, n_reserved=200, bins=8).encoder.to_json())
    assert ('"rare"' in stored, "900.0" in stored) == (is_stored, is_stored)


def test_only_the_reserved_rows_are_counted():
    names = [f"town {i % 100}" for i in range(1000)]
    dataset = data.from_arrays(
        {"town": names, "size": np.sin(range(1000))}, np.arange(1000) // 100 % 2
    )
    sizes = [
        len(
            data.prepare(dataset, n_reserved=n).encoder.to_json()["inputs"]["columns"][1][
                "categories"
            ]
        )
        for n in (60, 1000)
    ]
    assert sizes == [0, 100]


def test_an_arrays_column_with_one_number_keeps_only_its_size():
    x = np.random.default_rng(0).normal(size=(100, 2)) * [1, 0]
    x[3, 1] = 777.0
    stored = data.prepare(data.from_arrays(x, np.arange(100) % 2), n_reserved=100).encoder.to_json()
    assert (stored["inputs"]["mean"][1], stored["inputs"]["scale"][1]) == (0, 64)
