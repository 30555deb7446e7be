"""Shuffling, and that nothing fitted depends on rows after the reserved ones."""

import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data

pytestmark = pytest.mark.filterwarnings("error")

N = 600
RESERVED = 60
Y = np.arange(N) % 2
X = np.random.default_rng(0).normal([0, 1e9, -5], [1e-6, 10, 100], (N, 3))


def order_of(y, **settings):
    """The source row at each position."""
    numbered = data.from_arrays(np.arange(len(y)), y)
    train = data.prepare(numbered, scaling="none", **settings).train
    return train.take(np.arange(len(y)))[0][:, 0].tolist()


def test_shuffles_are_pinned():
    assert order_of(Y[:8]) == [1, 3, 2, 0, 6, 5, 4, 7]


def test_one_changed_label_or_another_seed_reshuffles():
    changed = np.concatenate([Y[:-1], [0]])
    for other in (order_of(changed), order_of(Y, seed=1)):
        assert np.mean(np.equal(other, order_of(Y))) < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_data_drawn_from_the_runs_own_seed_is_not_sorted(seed):
    y = np.random.default_rng(seed).random(2000) < 0.1
    assert y[order_of(y, seed=seed)[1000:]].mean() == pytest.approx(0.1, abs=0.035)


def test_no_row_of_a_sorted_file_keeps_its_half():
    y = np.arange(40) < 4
    rng = np.random.default_rng(0)
    samples = [data.prepare(data.from_arrays(rng.normal(size=40), y)) for _ in range(200)]
    late = [sample.train.labels[20:].sum() for sample in samples]
    # Hypergeometric: a fixed permutation would give the same count every time.
    assert np.mean(late) == pytest.approx(2, abs=0.25)
    assert np.var(late) == pytest.approx(0.92, abs=0.3)


def test_more_rows_can_be_reserved(encoded):
    sample = data.prepare(data.from_arrays(X, Y), n_reserved=200)
    assert sample.n_reserved == 200 and "first 200" in sample.assumptions[1]
    np.testing.assert_allclose(encoded(sample)[0][:200].mean(axis=0), 0, atol=1e-5)
    first = sample.train.first(7)
    np.testing.assert_array_equal(first.labels, encoded(sample)[1][:7])
    assert sample.rows is sample.train and sample.rows_before(7) == len(first) == 7


def test_a_binned_array_is_encoded_like_a_table(shuffle, encoded):
    sample = data.prepare(data.from_arrays(X, Y), bins=6)
    table = data.prepare(data.from_arrays(dict(zip("abc", X.T, strict=True)), Y), bins=6)
    assert sample.train.input_shape[0] > 3 * 6
    np.testing.assert_array_equal(encoded(sample)[0], encoded(table)[0])
    stored = data.Encoder.from_json(sample.encoder.to_json())
    np.testing.assert_array_equal(stored.encode_inputs(X[shuffle(N)]), encoded(sample)[0])


def test_a_given_encoder_is_not_fitted_again():
    encoder = data.prepare(data.from_arrays(X, Y)).encoder
    later = data.prepare(data.from_arrays(X[:9] * 2, Y[:9]), encoder=encoder)
    assert (later.encoder, later.n_reserved, len(later.train)) == (encoder, 0, 9)
    assert any("taken as fitted on other data" in sentence for sentence in later.assumptions)


def test_array_scaling_comes_from_the_reserved_rows(shuffle, encoded):
    sample = data.prepare(data.from_arrays(X, Y))
    assert sample.n_reserved == RESERVED
    first = encoded(sample)[0][:RESERVED]
    np.testing.assert_allclose(first.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(first.std(axis=0), 1, atol=1e-5)

    changed = X.copy()
    changed[shuffle(N)[RESERVED:]] *= 1e20
    changed[shuffle(N)[-1]] = np.nan
    other = data.prepare(data.from_arrays(changed, Y, changed[:5], 1 - Y[:5]))
    assert other.encoder == sample.encoder and other.fingerprint != sample.fingerprint
    x = encoded(other)[0]
    assert np.abs(x).max() == 10 and not x[-1].any()


def test_later_rows_never_change_a_tables_encoding(shuffle, encoded):
    table = {"size": X[:, 2].tolist(), "doors": [2, 4] * (N // 2), "color": ["a", "b", "c"] * 200}
    sample = data.prepare(data.from_arrays(table, Y))
    for row in shuffle(N)[RESERVED:]:
        table["size"][row] = None
        table["doors"][row] = f"x{row}"
        table["color"][row] = f"new{row}"
    table["color"][shuffle(N)[RESERVED]] = None
    with pytest.warns(RpbWarning, match=r"'doors': 'x\d+' is not a number|unknown categories"):
        other = data.prepare(data.from_arrays(table, Y))
    assert other.encoder == sample.encoder and other.train.input_shape == (5,)
    np.testing.assert_array_equal(encoded(other)[0][:RESERVED], encoded(sample)[0][:RESERVED])
    assert not encoded(other)[0][RESERVED:].any()


def test_column_types_and_gap_indicators():
    table = {
        "a gaps": [None if i % 3 == 0 else i for i in range(N)],
        "b codes": [2, 4, "more"] * 200,
        "c stray": ["oops" if i % 5 == 0 else i for i in range(N)],
        "d empty": [None] * N,
    }
    with pytest.warns(RpbWarning, match="'oops' is not a number"):
        encoder = data.prepare(data.from_arrays(table, Y)).encoder
    row = {"a gaps": [None], "b codes": ["4.0"], "c stray": [None], "d empty": [None]}
    assert encoder.encode_inputs(row).tolist() == [[0, 1, 0, 1, 0, 0, 1, 0, 1]]


def test_identifiers_and_sentences_teach_little():
    with pytest.warns(RpbWarning, match="'id' has another text in almost every row"):
        sample = data.prepare(data.from_arrays({"id": [f"u{i}" for i in range(N)], "a": Y}, Y))
    assert sample.train.input_shape == (1,)
    sentences = data.from_arrays({"note": [f"the card {i} is lost" for i in range(N)]}, Y)
    advice = "--text_columns"
    with pytest.warns(RpbWarning, match=advice), pytest.raises(RpbError, match=advice):
        data.prepare(sentences)


def test_test_rows_that_are_training_rows_are_refused():
    fresh = np.random.default_rng(1).normal(size=(90, 3))
    dataset = data.from_arrays(X, Y, np.vstack([X[:10], fresh]), Y[:100])
    with pytest.raises(RpbError, match="10 of 100 test examples are also training"):
        data.prepare(dataset)


def test_rows_that_meet_by_chance_get_no_warning():
    x = np.random.default_rng(0).integers(0, 6000, 2 * N)
    assert np.isin(x[N:] * 2 + Y, x[:N] * 2 + Y).sum() > 15
    data.prepare(data.from_arrays(x[:N], Y, x[N:], Y))


def test_sparse_matrices_equal_their_dense_form():
    sparse = pytest.importorskip("scipy.sparse")
    for kind in (sparse.csr_matrix, sparse.coo_array, sparse.dok_matrix):
        np.testing.assert_array_equal(data.from_arrays(kind(X), Y).x, X)
    with pytest.raises(RpbError, match="is sparse, and would take"):
        data.from_arrays(sparse.csr_matrix((N, 10**8)), Y)


def test_a_row_counter_is_refused():
    with pytest.raises(RpbError, match="'id' numbers the rows"):
        data.prepare(data.from_arrays({"id": range(1, N + 1)}, np.sort(Y)))


def test_constant_columns_stay_tame():
    x = np.column_stack([np.full(N, 0.1), np.zeros(N), X[:, 0]])
    encoder = data.prepare(data.from_arrays(x, Y)).encoder
    np.testing.assert_allclose(encoder.encode_inputs([[0.11, 2, 0]])[0, :2], [0.1, 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "shape", "scaling", "expected"),
    [
        (np.uint8, (2, 2), "auto", np.float32(-127.5 / 63.75)),
        (np.uint8, (2, 2), "none", np.float32(0)),
        (np.float64, (4,), "none", np.float32(0)),
        (np.int64, (4,), "none", np.int32(0)),
    ],
)
def test_nothing_is_reserved_when_nothing_is_fitted(dtype, shape, scaling, expected):
    x = np.arange(40).reshape(10, *shape).astype(dtype)
    sample = data.prepare(data.from_arrays(x, Y[:10]), scaling=scaling)
    first = sample.encoder.encode_inputs(x).flat[0]
    assert (sample.n_reserved, first, first.dtype) == (0, expected, expected.dtype)
    assert sample.train.input_dtype == expected.dtype


def test_declared_classes(encoded, shuffle):
    y = np.array([30, -1, 7])[np.arange(N) % 3]
    with pytest.warns(RpbWarning, match=r"200 of 600 examples.*\(7\)"):
        sample = data.prepare(data.from_arrays(X, y), classes=["30", "-1", "5"])
    assert sample.encoder.classes == (30, -1, 5) and "declared" in sample.assumptions[0]
    np.testing.assert_array_equal(encoded(sample)[1], np.array([0, 1, -1])[shuffle(N) % 3])


def test_test_labels_add_no_class():
    with pytest.warns(RpbWarning, match="not among the classes"):
        sample = data.prepare(data.from_arrays(X, Y, X[:2], [1, 9]))
    assert sample.encoder.classes == (0, 1) and "read from" in sample.assumptions[0]
    assert sample.test.take(np.arange(2))[1].tolist() == [1, -1]


def test_regression_keeps_its_targets(encoded, shuffle):
    sample = data.prepare(data.from_arrays(X, X[:, 2]), regression=True)
    assert sample.encoder.classes is None
    np.testing.assert_array_equal(encoded(sample)[1], X[shuffle(N), 2].astype("f4"), strict=True)


def test_many_duplicates_are_refused():
    with pytest.raises(RpbError, match="600 of 1,200 examples repeat"):
        data.prepare(data.from_arrays(np.vstack([X, X]), np.tile(Y, 2)))


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        ([[1], [2]], [0], {}, "2 rows but y has 1"),
        ([], [], {}, "empty"),
        ([[1, 2], [3]], [0, 1], {}, "equal length"),
        ([["a"], ["b"]], [0, 1], {}, "dict of columns"),
        ({"a": [1], "b": [1, 2]}, [0, 1], {}, "lengths 1, 2"),
        ([[1, 2], [3, np.inf]], [0, 1], {}, r"x\[1, 1\] is inf"),
        ([1, 1e300], [0, 1], {}, "too large for float32"),
        ([1, np.nan], [0, 1], {"scaling": "none"}, "which is missing"),
        ([1, 2**40], [0, 1], {"scaling": "none"}, "32-bit"),
        ([1, 2], [0, np.nan], {}, r"y\[1\]: the label is missing"),
        ([1, 2], ["a", np.nan], {}, r"y\[1\]: the label is missing"),
        ([1, 2], np.ma.array([0, 1], mask=[0, 1]), {}, r"y\[1\]: the label is missing"),
        ([1, 2], np.eye(2), {}, "argmax"),
        ([1, 2], [3, 3], {}, "Every example has the label 3"),
        (X, X[:, 2], {}, "look like measurements"),
        ([1, 2], ["a", "b"], {"regression": True}, "not numbers"),
        ([1, 2], [0, 1], {"classes": [0, 1, "1"]}, "different"),
        ([1, 2], [0, 1], {"scaling": "max"}, "--scaling"),
        ([1, 2], [0, 1], {"seed": -1}, "--seed"),
        ([1, 2], [0, 1], {"seed": "1"}, "--seed"),
        ([1, 2], [0, 1], {"classes": 2}, "a list"),
        ([1, 2], [0, 1], {"classes": np.int64(2)}, "a list"),
        ([1, 2], [0, 1], {"scaling": np.ones(2)}, "--scaling"),
        ([1, 2], [0, 1], {"n_reserved": 3}, "from 1 to 2"),
        ([1, 2], [0, 1], {"bins": 1.5}, "bins"),
        ([1, 2], [0, 1], {"encoder": {}}, "Encoder"),
        (None, [0, 1], {}, "x has type"),
        ([1, 2], None, {}, "y has shape"),
        ({"a": np.float32(1)}, [0], {}, "single value"),
        ({"a": np.ones((2, 2))}, [0, 1], {}, "one value a cell"),
    ],
)
def test_bad_examples_and_settings(x, y, settings, message):
    with pytest.raises(RpbError, match=message):
        data.prepare(data.from_arrays(x, y), **settings)


def test_pandas_frame_equals_its_columns():
    pd = pytest.importorskip("pandas")
    columns = {"a": [None, *X[1:, 0]], "b": ["u", None, "v"] * 200, "c": [1, None] * 300}
    frame = pd.DataFrame(columns, index=np.arange(N)[::-1]).astype({"b": "category", "c": "Int64"})
    one = data.prepare(data.from_arrays(frame, pd.Series(Y, frame.index).map({0: "no", 1: "yes"})))
    other = data.prepare(data.from_arrays(columns, np.array(["no", "yes"])[Y]))
    assert (one.fingerprint, one.encoder) == (other.fingerprint, other.encoder)


def test_row_hashes_follow_the_content_alone():
    def hashes(x, y=Y[:4]):
        return data.row_hashes(data.from_arrays(x, y)).tolist()

    images = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    assert hashes(images) == hashes(images.reshape(4, 4).astype(float), ["0", "1"] * 2)
    assert hashes(images)[::-1] == hashes(images[::-1], Y[:4][::-1])
    assert hashes(X[:4, ::2]) == hashes(X[:4, ::2].astype(np.float32))
    assert not set(hashes(images)) & set(hashes(images, 1 - Y[:4]))
    assert len(set(hashes(10**9 + np.arange(4), [0] * 4))) == 4
    # Streams store these.
    assert [hashes(x, [1])[0] for x in ([[7]], [[0.5]], {"a": [0.5], "b": ["c"]})] == [
        1407172886058936025,
        15605255541866524183,
        8039130867296882184,
    ]


@pytest.mark.parametrize("as_table", [False, True])
def test_a_run_that_encodes_its_data_twice_ends_with_the_sample_of_prepare(as_table):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    y = rng.integers(3, size=400)
    parts = [dict(zip("abc", p.T, strict=True)) if as_table else p for p in (x[:300], x[300:])]
    groups = {"groups": np.arange(300) // 2, "groups_test": 1000 + np.arange(100) // 2}
    dataset = data.from_arrays(parts[0], y[:300], parts[1], y[300:], **groups)
    settings = {"method": "holdout", "split": (90, 60), "encode_first_chunk": True, "epochs": 1}
    run = rpb_jax.train(dataset, "linear", seed=3, bins=8, **settings)
    sample = data.prepare(dataset, seed=3, n_reserved=90, bins=8)
    assert (run.encoder, run.manifest.reading) == (sample.encoder, sample.reading)
    assert set(sample.assumptions) <= set(run.certificate.assumptions)
    key = run.manifest.key
    assert rpb_jax.measure(key, run.plan, run.network, sample, run.posteriors) == run.evidence
