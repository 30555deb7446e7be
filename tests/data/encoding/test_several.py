"""Examples that consist of several arrays."""

import json

import numpy as np
import pytest

from rpb_jax import RpbError, data

RNG = np.random.default_rng(0)
Y = np.arange(20) % 2
X = {
    "tokens": RNG.integers(2**31, size=(20, 3)),
    "lengths": RNG.integers(4, size=20),
    "mask": RNG.random((20, 3)) < 0.5,
    "image": RNG.integers(256, size=(20, 2, 2), dtype=np.uint8),
}


def test_each_array_comes_back_from_a_stored_encoder():
    encoder = data.prepare(data.from_arrays(X, Y)).encoder
    restored = data.Encoder.from_json(json.loads(json.dumps(encoder.to_json())))
    assert restored == encoder
    unpacked = restored.packing.unpack(restored.encode_inputs(dict(reversed(X.items()))))
    for name in ("tokens", "lengths", "mask"):
        np.testing.assert_array_equal(unpacked[name], X[name])
    assert unpacked["mask"].dtype == bool
    np.testing.assert_allclose(unpacked["image"], (X["image"] / 255 - 0.5) / 0.25, atol=1e-6)


def test_rows_in_a_tuple_and_columns_in_a_dict_are_one_input():
    assert data.from_arrays(tuple(X["mask"][:3]), Y[:3]).x.shape == (3, 3)
    assert data.prepare(data.from_arrays({"a": Y, "b": Y}, Y)).encoder.columns == ("a", "b")
    assert len(data.from_arrays((X["tokens"], X["tokens"]), Y).x.arrays) == 2


def test_every_array_is_in_the_fingerprint():
    changed = X | {"tokens": X["tokens"] // 2}
    assert len({data.prepare(data.from_arrays(x, Y)).fingerprint for x in (X, changed)}) == 2


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (X["tokens"], "as a tuple or a dict"),
        (tuple(X.values()), "a dict with the keys image, lengths, mask, tokens"),
        (X | {"lengths": X["lengths"][:5]}, "5 and 20 rows"),
        (X | {"lengths": X["lengths"] + 0.5}, r"x\['lengths'\] has values that are not 32-bit"),
        (X | {"tokens": [[1], [1, 2]]}, "pad them"),
    ],
)
def test_other_inputs_are_refused_with_the_cause(x, cause):
    with pytest.raises(RpbError, match=cause):
        data.prepare(data.from_arrays(X, Y)).encoder.encode_inputs(x)
