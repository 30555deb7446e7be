import dataclasses
import warnings

import jax
import numpy as np
import pytest

from rpb_jax import RpbError, RpbWarning, streams
from tests.helpers import blobs

KEY = jax.random.key(0)


def start_stream(**settings):
    settings = {"scaling": "none", "epochs": 5, "learning_rate": 0.3, **settings}
    return streams.start("linear", classes=[0, 1, 2], **settings)


def after(stream, *sizes, **options):
    for size in sizes:
        batch = blobs(size, seed=100 + len(stream.certificate.history))
        stream, _ = streams.update(KEY, stream, batch, **options)
    return stream


def test_bounds_tighten_and_hold_on_fresh_examples():
    early = after(start_stream(), 300, 300)
    late = after(after(early, 300), 2000, score_only=True)
    assert [stage.n_eval for stage in late.certificate.stages] == [2900, 2600, 2300]
    assert [stage.n_held_out for stage in late.certificate.stages] == [2600, 2300, 2000]
    x, y = blobs(20_000, seed=9)
    for t, stage in enumerate(late.certificate.stages, 1):
        assert np.mean(late.predict(KEY, x, stage=t) != y) < stage.tightest
    assert late.certificate.stages[0].tightest < early.certificate.stages[0].tightest
    assert late.certificate.tightest < 0.15
    assert len(early.certificate.stages) == 2  # Updating changed no earlier state.
    assert after(early, 300).certificate == after(early, 300).certificate


def test_any_batch_size_without_a_new_compilation(compilations):
    stream = after(start_stream(), 40, 40)
    compilations.clear()
    stream = after(stream, 1, 2, 777, 130)
    assert not [name for name in compilations if "run_steps" in name or "outputs" in name]
    assert stream.certificate.stages[0].n_eval == 990


def test_rows_that_preprocessing_saw_are_never_scored():
    stream = after(start_stream(scaling="auto"), 1)
    assert (stream.certificate.stages[0].n_eval, stream.certificate.tightest) == (0, 1)
    assert after(stream, 50).certificate.stages[0].n_first == 50
    assert after(start_stream(scaling="auto"), 600).certificate.stages[0].n_eval == 540


def test_retiring_bounds_the_work_and_keeps_the_best_deployable():
    stream = after(start_stream(), 2000, 2000)
    stream = after(stream, *[5] * 10, max_scored=2)
    certificate = stream.certificate
    assert [stage.retired for stage in certificate.stages] == [True] * 10 + [False] * 2
    assert certificate.stages[certificate.best_stage - 1].retired
    assert len(stream.posteriors) <= 5
    assert len(stream.predict(KEY, blobs(3)[0])) == 3


def test_an_undeclared_label_counts_as_an_error():
    stream = after(start_stream(), 300)
    with pytest.warns(RpbWarning) as caught:
        _, certificate = streams.update(KEY, stream, (blobs(50)[0], np.full(50, 7)))
    assert "50 of 50 examples" in str(caught[0].message)
    assert certificate.stages[1].counts.both == 50


def test_divergence_repeats_the_last_stage_and_the_batch_counts():
    with pytest.warns(RpbWarning, match="Stage 2 repeats stage 1"):
        stream = after(after(start_stream(), 300), 300, learning_rate=1e6)
    assert (stream.certificate.stages[1].kl, stream.certificate.stages[0].n_eval) == (0, 600)


def test_drift_raises_an_alarm_and_ordinary_batches_do_not():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RpbWarning)
        stream = after(start_stream(), 500, 500, 500)
    x, y = blobs(200, seed=50)
    with pytest.warns(RpbWarning, match="may have drifted"):
        streams.update(KEY, stream, (x, (y + 1) % 3))


def test_refusals():
    stream = after(start_stream(horizon=2), 100, 100)
    x, y = blobs(100, seed=100)
    with pytest.raises(RpbError, match="those of batch 1"):
        streams.update(KEY, stream, (x[::-1], y[::-1]), score_only=True)
    with pytest.raises(RpbError, match="horizon of 2"):
        after(stream, 10)
    with pytest.raises(RpbError, match="delta is fixed"):
        after(stream, 10, score_only=True, delta=0.5)
    with pytest.raises(RpbError, match="first batch must train"):
        after(start_stream(), 10, score_only=True)
    assert dataclasses.astuple(after(stream, 10, score_only=True).certificate.history[-1])[0] == 210


@pytest.mark.slow
def test_a_column_that_the_model_ignores_hides_no_repeat():
    x, y = blobs(100)
    table = dict(zip("abcd", x.T, strict=True))
    stream, _ = streams.update(KEY, start_stream(), (table, y))
    with pytest.raises(RpbError, match="those of batch 1"):
        streams.update(KEY, stream, ({**table, "exported": np.arange(100)}, y))


def numbered(n, seed, values=2**48):
    """n rows that are drawn from so many possible ones."""
    numbers = np.random.default_rng(seed).integers(values, size=n)
    return (numbers[:, None] >> np.array([0, 12, 24, 36]) & 4095).astype("f") / 4096, numbers % 3


def scored(stream, x, y, **options):
    return streams.update(KEY, stream, (x, y), score_only=True, copies="independent", **options)[0]


def test_partial_overlap_is_found_even_after_the_sketch_is_full():
    old = numbered(100_000, 0)
    stream = scored(after(start_stream(), 40), *old)
    assert max(map(np.size, jax.tree.leaves(stream.seen))) == 2**14
    mixed = (np.concatenate([a[:300], b]) for a, b in zip(old, numbered(700, 1), strict=True))
    with pytest.raises(RpbError, match="came in earlier batches"):
        scored(stream, *mixed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
@pytest.mark.parametrize(("values", "size"), [(4, 8), (300, 60), (5000, 400)])
def test_chance_repeats_of_discrete_data_are_never_refused_and_copies_are(values, size):
    stream, _ = streams.update(KEY, start_stream(), numbered(1, 0, values))
    for seed in range(1, 300):
        stream = scored(stream, *numbered(1 + seed % size, seed, values))
    x, y = numbered(2000, 0, values=30)
    stream = scored(stream, x, y, assume="new_rows")
    with pytest.raises(RpbError, match="sent again is no new sample"):
        scored(stream, x[::-1], y[::-1], assume="new_rows")
