import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import rpb_jax
from rpb_jax import Model, RpbError
from rpb_jax.networks import CNN, MLP, build_network
from tests.helpers import BUILT_IN_MODELS, by_path
from tests.networks import models

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def build(model, classes=3):
    return build_network(KEY, model, (4,), classes)


class Built(BaseException):
    """Ends a run with the network that its learner would get."""


def built_in(name, input_shape, classes):
    def learner(network):
        raise Built(network)

    x = np.random.default_rng(0).normal(size=(100, *input_shape)).astype(np.float32)
    with pytest.raises(Built) as built:
        rpb_jax.train((x, np.arange(100) % classes), name, scaling="none", learner=learner)
    return built.value.args[0]


def shapes(name, input_shape, classes):
    network = built_in(name, input_shape, classes)
    outputs = jax.eval_shape(network.apply, network.mean, jnp.zeros((2, *input_shape)))
    assert outputs.shape == (2, classes)
    return [leaf.shape for path, leaf in by_path(network.mean).items() if path.endswith("kernel")]


@pytest.mark.slow
def test_the_papers_networks():
    assert shapes("paper_mlp", (28, 28, 1), 10) == [(784, 600), (600, 600), (600, 600), (600, 10)]
    assert shapes("paper_cnn", (28, 28, 1), 10) == [
        (3, 3, 1, 32),
        (3, 3, 32, 64),
        (9216, 128),
        (128, 10),
    ]


def test_an_unknown_name_is_refused_with_the_built_in_models():
    with pytest.raises(RpbError, match=f"one of {', '.join(BUILT_IN_MODELS)} or"):
        built_in("absent", (4,), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_built_in_models_take_any_input_shape(name):
    for input_shape in ((1,), (30,), (5, 40), (32, 32, 3), (4, 6, 6, 2)):
        assert shapes(name, input_shape, 7)[-1][-1] == 7


def test_every_leaf_is_random_or_frozen():
    network = build(Model(models.Regularised(), frozen=["Dense_0", "*/scale"]))
    assert set(by_path(network.mean)) == {"BatchNorm_0/bias", "Dense_1/bias", "Dense_1/kernel"}
    assert set(by_path(network.frozen)) == {
        "params/BatchNorm_0/scale",
        "params/Dense_0/bias",
        "params/Dense_0/kernel",
        "state/batch_stats/BatchNorm_0/mean",
        "state/batch_stats/BatchNorm_0/var",
    }


def test_linen_uses_the_given_statistics_and_no_dropout():
    variables = models.Regularised().init(KEY, X, train=False)
    variables["batch_stats"]["BatchNorm_0"] = {"mean": np.ones(8, "f"), "var": np.full(8, 4, "f")}
    layers = variables["params"]
    expected = (
        np.maximum((X @ layers["Dense_0"]["kernel"] - 1) / 2, 0) @ layers["Dense_1"]["kernel"]
    )
    for definition in (models.Regularised(), models.Regularised().apply):
        network = build(Model(definition, variables, never_saw_data=True))
        assert not any("batch_stats" in path for path in by_path(network.mean))
        np.testing.assert_allclose(network.apply(network.mean, X), expected, atol=1e-4)


def test_nnx_is_put_in_evaluation_mode_and_left_unchanged():
    module = models.RegularisedNnx(3, nnx.Rngs(1))
    module(X + 5)  # Moves the running statistics.
    network = build(Model(module, never_saw_data=True))
    assert not module.dropout.deterministic
    module.eval()
    np.testing.assert_allclose(network.apply(network.mean, X), module(X), atol=1e-5)
    assert set(by_path(network.frozen)) == {"state/norm/mean", "state/norm/var"}


def test_a_bare_function_with_one_logit_and_integer_parameters():
    params = ([np.ones(4)], {"order": np.array([3, 2, 1, 0])})
    model = Model(lambda p, x: x[:, p[1]["order"]] @ p[0][0], params, never_saw_data=True)
    network = build(model, classes=2)
    assert list(by_path(network.mean)) == ["0/0"]
    np.testing.assert_allclose(
        network.apply(network.mean, X), np.c_[np.zeros(5), X.sum(1)], atol=1e-5
    )


def test_a_bound_module_brings_its_weights():
    bound = nn.Dense(3).bind({"params": {"kernel": np.ones((4, 3)), "bias": np.ones(3)}})
    np.testing.assert_array_equal(build(Model(bound, never_saw_data=True)).mean["bias"], np.ones(3))


def test_a_model_of_positive_inputs_with_a_squeezed_logit_has_a_probe():
    model = Model(lambda p, x: (jnp.log(x) @ p).squeeze(), np.ones((4, 1)), never_saw_data=True)
    assert np.isfinite(build(model, classes=2).probe()[0, ::2]).all()


class TrainingBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))


class OwnBatchStatistics(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x - x.mean(0))


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x + jax.random.normal(self.make_rng("noise"), x.shape))


class Pair(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x), x


class RunningMean(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(4, 3, rngs=rngs)
        self.mean = nnx.Variable(jnp.zeros(4))

    def __call__(self, x):
        self.mean[...] = self.mean[...] + x.mean(0)
        return self.layer(x)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (TrainingBatchNorm(), "fitted on evaluation data"),
        (RunningMean, "fitted on evaluation data"),
        (OwnBatchStatistics(), "depends on the others in its batch"),
        (Noisy(), "random numbers of its own"),
        (Pair(), "one array"),
        (MLP(5), "5 logits, but there are 3 classes"),
        (Model(MLP(3), frozen="Dense_9"), "the parameters are Dense_0/bias"),
        (Model(MLP(3), frozen="*"), "no parameter left"),
        (Model(lambda p, x: x @ p, np.ones((4, 3))), "never_saw_data"),
        (lambda: models.TiedNnx(nnx.Rngs(0)), "never_saw_data"),
        (
            Model(lambda p, x: x @ p, np.ones((9, 3)), never_saw_data=True),
            "fails on inputs of shape",
        ),
        (lambda: 3, "must return a Flax module"),
        (3, "not a int"),
    ],
)
def test_unsound_or_unfit_models_are_refused_with_the_reason(model, cause):
    with pytest.raises(RpbError, match=cause):
        build(model)


def test_variables_are_what_the_users_own_model_takes():
    linen = build(Model(models.Regularised(), frozen="Dense_0"))
    moved = jax.tree.map(lambda leaf: leaf + 1, linen.mean)
    assert set(linen.variables(moved)) == {"params", "batch_stats"}
    np.testing.assert_array_equal(linen.variables(moved)["params"]["Dense_1"]["bias"], np.ones(3))

    network = build(models.RegularisedNnx)
    module = models.RegularisedNnx(3, nnx.Rngs(5))
    nnx.update(module, network.variables(network.mean))
    module.eval()
    np.testing.assert_allclose(module(X), network.apply(network.mean, X), atol=1e-5)


def test_offsets_move_the_outputs_and_leave_the_probe():
    network = build(MLP(3))
    moved = network.with_offsets([9, 9, 9]).with_offsets([0, 1, 2])
    difference = moved.apply(moved.mean, X) - network.apply(network.mean, X)
    np.testing.assert_allclose(difference, np.tile([0, 1, 2], (5, 1)), atol=1e-5)
    assert moved.matches_probe(network.probe()[0])
    with pytest.raises(RpbError, match="3 finite numbers"):
        network.with_offsets([1, 2])


def test_a_built_in_convolutional_model_starts_as_its_module_does():
    start = built_in("cnn", (4,), 3).restarted(KEY)
    jax.tree.map(np.testing.assert_array_equal, start, build(CNN(3)).mean)


def test_a_built_in_dense_model_starts_from_the_distribution_of_its_module():
    network = built_in("mlp", (4,), 3)
    start = network.restarted(KEY)
    for name, layer in build(MLP(3)).mean.items():
        kernel = start[name]["kernel"]
        assert kernel.dtype == np.float32 and kernel.shape == layer["kernel"].shape
        assert stats.ks_2samp(kernel.ravel(), layer["kernel"].ravel()).pvalue > 0.01
        assert 1.8 < np.abs(kernel).max() * len(kernel) ** 0.5 < 2
        np.testing.assert_array_equal(start[name]["bias"], layer["bias"])
    jax.tree.map(np.testing.assert_array_equal, start, network.restarted(KEY))
    other = network.restarted(jax.random.fold_in(KEY, 1))
    assert not np.array_equal(other["Dense_0"]["kernel"], start["Dense_0"]["kernel"])
