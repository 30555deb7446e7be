"""What the core takes beside one array of float32, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rpb_jax import RpbError, RpbWarning, core
from rpb_jax.posteriors import Gaussian, LowRank
from tests.core.models import KEY, TRAINING, apply, assert_same, prior, problem, stage

X, Y = problem()


def recursion(apply=apply, prior=None, x=X, y=Y, **settings):
    prior = prior or Gaussian.around({"w": jnp.zeros((4, 2)), "b": jnp.zeros(2)}, 0.5)
    return core.recursion(KEY, apply, prior, x, y, **({"ends": (200, 800)} | TRAINING | settings))


def train(apply=apply, prior=None, x=X, y=Y, **settings):
    prior = prior or Gaussian.around({"w": jnp.zeros((4, 2)), "b": jnp.zeros(2)}, 0.5)
    settings = {"start": 0, "stop": 400} | TRAINING | settings
    return core.train_stage(KEY, apply, prior, x, y, **settings)[0]


def test_a_sequence_model_takes_a_tree_of_inputs_and_learns_a_class_for_each_position():
    generator = np.random.default_rng(0)
    tokens = generator.integers(3, size=(800, 5))
    mask = np.arange(5) < generator.integers(1, 6, size=(800, 1))

    def tag(table, x):
        return table[x["tokens"]] * x["mask"][..., None]

    def token_error(outputs, labels):
        return jnp.mean(outputs.argmax(-1) != labels, where=labels >= 0)

    labels = np.where(mask, (tokens + 1) % 3, -100)
    start = Gaussian.around(np.zeros((3, 3)), 0.5)
    result = recursion(tag, start, {"tokens": tokens, "mask": mask}, labels, loss=token_error)
    assert result.tightest[-1] < 0.1 and result.info.error[0, 0] > 0.3


def test_lists_are_rows_unless_each_item_has_all_the_rows():
    order = core.shuffle(KEY, X[:9], Y[:9]).order
    for x in (X[:9].tolist(), list(X[:9])):
        assert_same(core.shuffle(KEY, x, Y[:9].tolist()), (X[order], Y[order], order))
    x, y, order = core.shuffle(KEY, [X, 2 * X + 1j], {"class": Y, "weight": X[:, 0]})
    assert_same((x, y), ([X[order], 2 * X[order] + 1j], [Y[order], X[order, 0]]))


def test_each_leaf_has_its_own_deviation():
    mean = {"body": (np.ones((2, 2)), np.ones(2)), "head": np.ones((3, 2)), "steps": np.arange(2)}
    start = Gaussian.around(mean, {"body": (0.25, 0.0), "head": np.array([1, 2]), "steps": 1})
    assert_same(start.std, [np.full((2, 2), 0.25), 0, np.tile([1, 2], (3, 1)), 0])
    assert_same(Gaussian.around(mean, {"body": 0.5, "head": 1, "steps": 0}).std["body"], [0.5] * 2)
    for std in (np.array([0.1, 1.0]), (0.1, 1.0), {"body": 1, "head": np.ones(3), "steps": 1}):
        with pytest.raises(RpbError, match="std"):
            Gaussian.around(mean, std)


MIXED = {"order": np.array([2, 0, 3, 1]), "key": KEY, "features": np.eye(4, dtype=np.float32)}


def apply_mixed(params, x):
    return x[:, params["order"]] @ params["features"] @ params["head"]


@pytest.mark.parametrize("family", [Gaussian, LowRank])
def test_frozen_leaves_stay_as_they_are_and_cost_nothing(family):
    mean = MIXED | {"head": np.zeros((4, 2), np.float32)}
    start = family.start(KEY, *Gaussian.around(mean, dict.fromkeys(mean, 0.5) | {"features": 0}))
    result = jax.jit(lambda start: recursion(apply_mixed, start))(start)
    first = stage(result.posteriors, 0)
    assert result.tightest[-1] < 0.2 and first.kl(start) == pytest.approx(float(result.kl[0]), 1e-3)
    for drawn in (first.sample(KEY), first.sample_with_log_ratio(KEY, start)[0]):
        assert drawn["key"] == KEY
        assert_same([drawn["order"], drawn["features"]], [MIXED["order"], MIXED["features"]])


@pytest.mark.parametrize("parameterization", ["relative", "softplus"])
def test_single_weights_without_noise_do_not_move(parameterization):
    std = {"w": np.full((4, 2), 0.5, np.float32), "b": np.zeros(2, np.float32)}
    std["w"][0, 0] = 0
    start = Gaussian(prior().mean, std)
    posterior = train(prior=start, parameterization=parameterization)
    assert posterior.mean["w"][0, 0] == 0 < posterior.mean["w"][0, 1]
    assert_same([posterior.mean["b"], posterior.std["b"]], [0, 0])
    assert 0 < posterior.kl(start) <= posterior.pure_kl(start) < 100


@pytest.mark.parametrize("std", [{"w": 0.5, "b": 0}, {"w": 0.5, "b": np.array([0.5, 0])}])
def test_moving_what_the_prior_holds_fixed_has_no_finite_price(std):
    start = Gaussian.around(prior().mean, std)
    moved = start.moved_to(start.mean | {"b": jnp.ones(2)})
    for posterior in (moved, prior()):
        prices = posterior.kl(start), posterior.pure_kl(start)
        ratios = (
            posterior.sample_with_log_ratio(KEY, start)[1],
            posterior.pure_sample_with_log_ratio(KEY, start)[1],
        )
        assert np.isnan([*prices, *ratios]).all()


def test_16_bit_weights_and_8_bit_labels_train_as_wider_ones():
    def linear(weights, x):
        return x @ weights

    wide = train(linear, Gaussian.around(jnp.zeros((4, 300)), 0.5))
    short = Gaussian(jnp.zeros((4, 300), jnp.bfloat16), jnp.full((4, 300), 0.5, jnp.bfloat16))
    assert_same(train(linear, short, y=Y.astype(np.uint8)), wide)
    assert Gaussian.around(*short).mean.dtype == np.float32


def test_a_loss_without_a_gradient_is_pointed_out(recwarn):
    def trace(loss):
        jax.eval_shape(lambda: recursion(y=X[:, 0], loss=loss, clip_at=3))

    trace(lambda outputs, target: jnp.where(target > 0, jnp.abs(outputs[0] - target), 0))
    assert not recwarn.list
    for loss in (
        lambda outputs, target: jnp.abs(outputs[0] - target) > 1,
        lambda outputs, target: jnp.abs(jnp.round(outputs[0]) - target),
    ):
        with pytest.warns(RpbWarning, match="gradient of 0"):
            trace(loss)


def test_a_loss_of_classes_needs_no_derivative():
    def on_host(outputs, label):
        result = jax.ShapeDtypeStruct((), np.float32)
        return jax.pure_callback(np.tanh, result, outputs[label] ** 2, vmap_method="expand_dims")

    assert jax.eval_shape(lambda: recursion(loss=on_host)).bound.shape == (2,)


@pytest.mark.slow
def test_hooks_can_be_written_with_public_names():
    def noisy_outputs(key, apply, posterior, x):
        return apply(posterior.sample(key), x)

    def own_objective(key, apply, posterior, prior, batch, goal, *, kl):
        outputs = core.draw_outputs(key, apply, posterior, batch.x).values
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, batch.y)
        risk = jnp.sum(batch.shares() * losses)
        value = risk + kl / goal.n_eval
        return value, core.Info(value, risk, kl, risk)

    for objective in (functools.partial(core.objective, outputs=noisy_outputs), own_objective):
        assert np.mean(apply(train(objective=objective).mean, X).argmax(1) != Y) < 0.1


def test_n_eval_stands_for_rows_that_are_not_given():
    assert_same(train(x=X[:400], y=Y[:400], n_eval=800), train())


COMPLEX = {"w": np.zeros((4, 2), np.complex64), "b": np.zeros(2, np.float32)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prior": Gaussian(COMPLEX, prior().std)}, "w is complex"),
        ({"prior": Gaussian(prior().mean, 0.5)}, "std must be a PyTree like"),
        ({"prior": Gaussian(prior().mean, {"w": jnp.ones(2), "b": jnp.ones(2)})}, "of that shape"),
        ({"prior": prior(-1)}, "std must be finite and at least 0"),
        ({"prior": prior({"w": 0, "b": 0})}, "nothing to train"),
        ({"prior": prior().mean}, "must be a distribution"),
        ({"apply": lambda params, x: 1j * apply(params, x)}, "real outputs"),
        ({"y": Y + np.int64(2**32)}, "overflows JAX's int32"),
        ({"x": X.astype(np.float64) * 1e60}, "overflows JAX's float32"),
        ({"x": {"a": np.ma.masked_less(X, 0)}}, r"x\['a'\] has masked entries"),
        ({"x": {"a": X, "b": X[1:]}}, "every array of x and y"),
        ({"y": Y.astype(str)}, "must hold numbers"),
        ({"y": Y[:, None]}, "one class a row"),
        ({"y": X[:, :2, None], "loss": lambda out, y: (out - y) ** 2}, "one number for an example"),
        ({"gamma": 1.5}, r"gamma must be in \[0, 1\]"),
        ({"delta": 0}, "delta must be strictly between"),
        ({"steps": [5, 5, 5]}, "steps must be one value or 2"),
        ({"shares": [0, 0]}, "shares are all 0"),
        ({"shares": [-1, 2]}, "shares must be finite and at least 0"),
        ({"classifier": "mean"}, "classifier must be"),
        ({"classifier": "single", "draws": 5}, "scored once"),
        ({"objective": "kl"}, "objective must be a function"),
        ({"excess": [True, False]}, "excess must be True or False"),
        ({"block_bytes": 0}, "block_bytes must be"),
    ],
)
def test_bad_arguments_are_named(changes, cause):
    with pytest.raises(RpbError, match=cause):
        recursion(**changes)


def test_a_complex_posterior_has_no_kl():
    with pytest.raises(RpbError, match="complex"):
        Gaussian.around(COMPLEX, 0.5)
    with pytest.raises(RpbError, match="complex"):
        Gaussian(COMPLEX, prior().std).kl(prior())


@pytest.mark.parametrize("name", ["weight", "reference"])
def test_a_column_in_a_batch_is_not_crossed_with_its_rows(name):
    batch = core.Batch(X, Y, **{name: np.ones((800, 1))})
    with pytest.raises(RpbError, match=rf"batch.{name} must have the shape \(800,\)"):
        core.objective(KEY, apply, prior(), prior(), batch, core.Goal(800, 1))
