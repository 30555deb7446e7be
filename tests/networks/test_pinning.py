import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import Model, RpbError
from rpb_jax.networks import MLP, Network, build_network
from rpb_jax.networks.pinning import pin

X = np.ones(3, np.float32)
call = jax.jit(lambda function, x: function(x), static_argnums=0)


def in_scan(function):
    def step(carry, _):
        return function(carry), None

    return lambda x: jax.lax.scan(step, x, length=1)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, in_scan])
def test_a_changed_number_or_array_is_seen_through_jaxs_own_caches(wrap):
    setting, table = {"factor": 2.0}, np.zeros(3000, np.float32)
    function = wrap(lambda x: setting["factor"] * x + jnp.asarray(table)[1500:1503])
    first = pin(function, X)
    assert call(first, X)[0] == 2
    assert first == pin(first, X) and not first.has_changed()

    setting["factor"] = 3.0
    assert first.has_changed()
    second = pin(function, X)
    assert call(second, X)[0] == 3

    table[1500] = 1
    assert second.has_changed()
    assert call(pin(function, X), X)[0] == 4


def test_a_network_notices_that_its_model_has_changed():
    sign = [1.0]
    model = Model(jax.jit(lambda p, x: sign[0] * x @ p), np.eye(3), never_saw_data=True)
    network, apply = build_network(jax.random.key(0), model, (3,), 3), jax.jit(Network.apply)
    network.check_unchanged()
    assert apply(network, network.mean, X[None])[0, 0] == 1

    sign[0] = -1.0
    with pytest.raises(RpbError, match="has changed"):
        network.check_unchanged()
    assert apply(network.pinned(), network.mean, X[None])[0, 0] == -1


def test_stock_models_are_not_traced_again():
    network = build_network(jax.random.key(0), MLP(3), (4,), 3)
    assert network.pinned() is network
