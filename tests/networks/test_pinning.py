import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import Model, RpbError
from rpb_jax.networks import MLP, Network, build_network

X = np.ones(3, np.float32)
apply = jax.jit(Network.apply)


def call(network):
    return apply(network, network.mean, X[None])[0, 0]


def in_scan(function):
    def step(carry, _):
        return function(carry), None

    return lambda x: jax.lax.scan(step, x, length=1)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, in_scan])
def test_a_changed_number_or_array_is_seen_through_jaxs_own_caches(wrap):
    setting = {"factor": 2.0}
    table = np.zeros(3000, np.float32)
    function = wrap(lambda x: setting["factor"] * x + jnp.asarray(table)[1500:1503])
    model = Model(lambda p, x: function(x @ p), np.eye(3), never_saw_data=True)
    first = build_network(jax.random.key(0), model, (3,), 3)
    assert call(first) == 2
    assert jax.tree.structure(first) == jax.tree.structure(first.pinned())
    first.check_unchanged()

    setting["factor"] = 3.0
    with pytest.raises(RpbError, match="has changed"):
        first.check_unchanged()
    second = first.pinned()
    assert call(second) == 3

    table[1500] = 1
    with pytest.raises(RpbError, match="has changed"):
        second.check_unchanged()
    assert call(second.pinned()) == 4


def test_a_network_notices_that_its_model_has_changed():
    sign = [1.0]
    model = Model(jax.jit(lambda p, x: sign[0] * x @ p), np.eye(3), never_saw_data=True)
    network = build_network(jax.random.key(0), model, (3,), 3)
    network.check_unchanged()
    assert call(network) == 1

    sign[0] = -1.0
    with pytest.raises(RpbError, match="has changed"):
        network.check_unchanged()
    assert call(network.pinned()) == -1


def test_built_in_models_are_not_traced_again():
    network = build_network(jax.random.key(0), MLP(3), (4,), 3)
    assert network.pinned() is network
