import jax
import numpy as np
import optax
import pytest

from rpb_jax import Model, Recipe
from rpb_jax.networks import MLP, build_network
from tests.sampling.cases import first_output
from tests.training.learning import KEY, fitted, handed, recorder


@pytest.mark.slow
def test_each_pass_shows_every_example_exactly_once():
    # Each example has a weight of its own, whose gradient is the example's share of the batch.
    model = Model(lambda params, x: x @ params, np.zeros((140, 2), "f"), never_saw_data=True)
    network = build_network(KEY, model, (140,), 2)
    (examples,) = handed(np.eye(140, dtype="f"), np.arange(140) % 2)
    order = examples.take(np.arange(140))[0].argmax(1)
    read = []
    gradients = []

    def update(gradient, state, params):
        jax.debug.callback(lambda own: gradients.append(np.array(own)), gradient["mean"][order, 0])
        return gradient, state

    recipe = Recipe(
        optimizer=optax.GradientTransformation(lambda params: (), update),
        surrogate=first_output,
        augment=recorder(read),
        batch_size=8,
        point_epochs=2,
    )
    for n in (1, 7, 8, 9, 30):
        read.clear()
        gradients.clear()
        chunk = range(100, 100 + n)
        fitted(network, recipe, examples, chunk, deterministic=True)
        jax.effects_barrier()
        passes = []
        for shares in np.split(np.array(gradients), 2):
            passes.append(np.nonzero(shares)[1].tolist())
            assert sorted(passes[-1]) == list(chunk)
            sizes = np.count_nonzero(shares, axis=1)
            assert sizes.max() == min(n, 8)
            np.testing.assert_allclose(shares * sizes[:, None], shares > 0, atol=1e-6)
        assert n <= 8 or passes[0] != passes[1]
        # Not even the padding is of another chunk.
        assert set(np.argmax(read, 1)) == set(order[chunk])


def test_shifts_reach_every_offset_and_no_further():
    images = np.zeros((300, 7, 7, 1), np.float32)
    seen = []
    images[:, 3, 3] = np.arange(1, 301)[:, None]
    recipe = Recipe(shift=1, augment=recorder(seen), batch_size=10, point_epochs=1)
    network = build_network(KEY, MLP(2, ()), (7, 7, 1), 2)
    fitted(network, recipe, *handed(images, np.arange(300) % 2), deterministic=True)
    jax.effects_barrier()
    _, rows, columns, _ = np.nonzero(seen)
    assert len(rows) == 300
    assert set(zip(rows, columns, strict=True)) == {(r, c) for r in (2, 3, 4) for c in (2, 3, 4)}
