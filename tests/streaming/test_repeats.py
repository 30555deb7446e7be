"""Inputs and identifiers that came in earlier batches."""

import numpy as np
import pandas as pd
import pytest

from rpb_jax import RpbError, streams


def batch(seed, first_patient, n=120):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, 4)).round(4)).add_prefix("x")
    rows["patient_id"] = [f"P{number}" for number in range(first_patient, first_patient + n)]
    rows["plan_id"] = rng.integers(8, size=n)
    return rows.assign(label=rng.integers(2, size=n))


@pytest.fixture
def update(tmp_path):
    """Adds a batch to a stream whose first one was written twice."""

    def add(rows, **options):
        rows.to_csv(tmp_path / "batch.csv", index=False)
        return streams.update_stored(tmp_path / "stream", tmp_path / "batch.csv", **options)

    first = pd.concat([batch(0, 0)] * 2)
    add(first, model="linear", epochs=1, copies="once", ignore_columns="patient_id")
    return add


def test_once_is_not_remembered_and_inputs_alone_are(update):
    with pytest.raises(RpbError, match="examples repeat"):
        update(pd.concat([batch(1, 1000)] * 2))
    with pytest.raises(RpbError, match="came in earlier batches"):
        update(batch(0, 1000).assign(label=lambda rows: 1 - rows.label))
    with_a_handful = pd.concat([batch(1, 1000), batch(0, 0)[:3]])
    assert update(with_a_handful).history[-1].n_seen == 240


def test_a_named_identifier_that_came_before_needs_a_declaration(update):
    update(batch(1, 1000))
    with pytest.raises(RpbError, match=r"25% .*'patient_id'.*--assume=independent:patient_id"):
        update(batch(2, 90))
    declared = update(batch(2, 90), assume="independent:patient_id")
    assert "'patient_id'" in declared.assumptions[-1]
