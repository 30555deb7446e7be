import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import rpb_jax
from rpb_jax import Loss, Model, RpbError, certificates, presets
from rpb_jax.networks import MLP
from tests.helpers import QUICK, blobs, blobs_with_test, read_json
from tests.networks import models

KEY = jax.random.key(0)
METHODS = ("recursive", "uninformed", "informed", "informed_excess", "holdout")
BASELINE = {name: value for name, value in QUICK.items() if name != "stages"}
OWN = {name: value for name, value in QUICK.items() if name != "model"}


def error_on_fresh_examples(run):
    x, y = blobs(20_000, seed=9)
    return np.mean(run.predict(KEY, x) != y)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "uninformed"},
        {"method": "informed"},
        {"method": "informed_excess"},
        {"method": "holdout"},
        {"inequality": "bernstein", "reference_share": 0.2, "stages": 2},
        {"prior_grid": certificates.PriorGrid(), "shares": (1, 0, 2), "stages": 3, "draws": 3},
        {"preset": "tight"},
    ],
)
@pytest.mark.slow
def test_every_method_is_stored_verified_and_true_on_fresh_examples(settings, tmp_path):
    data = blobs_with_test()
    run = rpb_jax.train(data, workdir=tmp_path, point_learning_rate=0.3, **BASELINE, **settings)
    assert error_on_fresh_examples(run) < run.certificate.tightest <= run.certificate.bound < 0.9
    assert rpb_jax.verify(tmp_path, data) == run.certificate


class Memoriser(nn.Module):
    """Has parameters in places where no dense layer is."""

    @nn.compact
    def __call__(self, ids):
        return nn.Embed(400, 2)(ids[:, 0]) * self.param("gain", nn.initializers.ones, (2,))


@pytest.mark.slow
def test_memorised_random_labels_are_not_certified():
    labels = np.random.default_rng(0).integers(2, size=400)
    data = (np.arange(400)[:, None], labels)
    run = rpb_jax.train(data, Memoriser(), stages=3, epochs=30, learning_rate=0.5, kl_weight=1e-3)
    assert run.certificate.train_error < 0.1
    assert min(stage.tightest for stage in run.certificate.stages) > 0.5


@pytest.mark.slow
def test_an_nnx_factory_with_an_optax_optimizer_and_own_labels(tmp_path):
    x, y = blobs()
    names = np.array(["cat", "=dog", "Ωl"])
    settings = {**OWN, "workdir": tmp_path, "optimizer": optax.adamw(0.3)}
    run = rpb_jax.train((x, names[y]), models.RegularisedNnx, **settings)
    assert np.mean(run.predict(KEY, x) != names[y]) < run.certificate.tightest < 0.6
    loaded = rpb_jax.load_run(tmp_path, models.RegularisedNnx)
    np.testing.assert_array_equal(loaded.predict(KEY, x), run.predict(KEY, x))
    with pytest.raises(RpbError, match="name it with --model"):
        rpb_jax.load_run(tmp_path)
    with pytest.raises(RpbError, match="recipe optimizer"):
        rpb_jax.train(
            (x, names[y]), models.RegularisedNnx, **{**settings, "optimizer": optax.adamw(0.2)}
        )


def two_layers(params, x):
    return nn.relu(x @ params["body"]) @ params["head"]


@pytest.mark.slow
def test_pretrained_weights_are_the_priors_mean_and_a_change_of_code_is_noticed(tmp_path):
    params = {"body": np.eye(4, dtype="f"), "head": np.eye(4, 3, dtype="f")}
    model = Model(two_layers, params, frozen=["body"], never_saw_data=True)
    run = rpb_jax.train(blobs(), model, workdir=tmp_path, **OWN)
    assert any("The user declares" in sentence for sentence in run.certificate.assumptions)
    with np.load(tmp_path / "posteriors/stage_0.npz") as prior:
        assert set(prior) == {"mean/head", "std/head"}
        np.testing.assert_array_equal(prior["mean/head"], params["head"])
    assert error_on_fresh_examples(run) < run.certificate.tightest < 0.25

    # Loading needs the code and the shapes; the values and what is frozen are stored.
    blank = jax.tree.map(np.zeros_like, params)
    assert rpb_jax.verify(tmp_path, blobs(), Model(two_layers, blank)) == run.certificate
    with pytest.raises(RpbError, match="code or its starting weights have changed"):
        rpb_jax.load_run(tmp_path, Model(lambda p, x: nn.gelu(x @ p["body"]) @ p["head"], params))
    with pytest.raises(RpbError, match="does not fit the stored weights"):
        rpb_jax.load_run(tmp_path, MLP(3))


@pytest.mark.slow
def test_a_cost_matrix_is_certified():
    costs = np.array([[0, 0.1, 0.2], [1, 0, 0.5], [0.3, 0.3, 0]])
    run = rpb_jax.train(blobs(), loss=Loss.from_costs(costs), **QUICK)
    x, y = blobs(20_000, seed=9)
    assert costs[y, run.predict(KEY, x)].mean() < run.certificate.tightest < 0.3
    assert "expected loss (cost matrix" in run.certificate.statement()


@pytest.mark.slow
def test_a_clipped_regression_error_is_certified():
    x = blobs()[0]
    fresh = blobs(20_000, seed=9)[0]
    run = rpb_jax.train((x, x[:, 0] / 2), loss=Loss.clipped_error(2.0), **QUICK)
    errors = np.minimum(np.abs(run.predict(KEY, fresh) - fresh[:, 0] / 2) / 2, 1)
    assert errors.mean() < run.certificate.tightest < 0.5


@pytest.mark.slow
def test_a_loss_with_its_own_decision_is_true_of_the_outputs_and_gives_no_labels():
    loss = Loss("never class 0", lambda outputs, label: 1 + jax.numpy.argmax(outputs[1:]) != label)
    run = rpb_jax.train(blobs(), loss=loss, **QUICK)
    x, y = blobs(20_000, seed=9)
    outputs = run.predict(KEY, x, outputs=True)
    assert np.mean(1 + outputs[:, 1:].argmax(1) != y) < run.certificate.tightest
    with pytest.raises(RpbError, match="decides otherwise"):
        run.predict(KEY, x)


@pytest.mark.slow
def test_weights_from_a_factory_get_their_inputs_unscaled():
    def factory():
        return Model(lambda p, x: x @ p, np.eye(4, 3), never_saw_data=True)

    assert rpb_jax.train(blobs(), factory, stages=1, epochs=1).certificate.n_reserved == 0


@pytest.mark.slow
def test_optimizers_with_keys_or_values_work_and_line_searches_are_refused(tmp_path):
    noisy = optax.chain(optax.noisy_sgd(0.3, key=0), optax.contrib.reduce_on_plateau())
    assert rpb_jax.train(blobs(), optimizer=noisy, **QUICK).certificate.stages[0].kl > 0
    with pytest.raises(RpbError, match="optimizer cannot be used"):
        rpb_jax.train(blobs(), optimizer=optax.lbfgs(), workdir=tmp_path, **QUICK)
    assert not list(tmp_path.iterdir())


def test_a_low_rank_posterior_is_refused_where_a_stage_fits_one_network():
    with pytest.raises(RpbError, match="low_rank stays in a fixed subspace"):
        rpb_jax.train(blobs(), "linear", preset="tight", posterior="low_rank")


def test_a_plan_of_ones_own():
    def plan(n, n_reserved):
        return certificates.recursive(n, split=(0.1, 0.9), gamma=0.25, n_reserved=n_reserved)

    stages = rpb_jax.train(blobs(), plan=plan, **BASELINE).certificate.stages
    assert [(stage.n_train, stage.gamma) for stage in stages] == [(60, 0.25), (540, 0.25)]


@pytest.mark.slow
def test_the_paper_preset_trains_its_convolutional_network(tmp_path):
    x, y = blobs(300)
    images = x.reshape(-1, 2, 2, 1).repeat(4, 1).repeat(4, 2)
    # So few examples would otherwise not pay for any KL.
    small = {"stages": 2, "epochs": 20, "batch_size": 20, "kl_weight": 1e-3}
    run = rpb_jax.train((images, y), "cnn", workdir=tmp_path, preset="paper", **small)
    assert read_json(tmp_path / "run.json")["model"] == "paper_cnn"
    assert run.certificate.train_error < 0.2


def test_presets_give_a_plan_for_any_size_method_and_number_of_stages():
    with pytest.raises(RpbError, match=f"one of {', '.join(METHODS)}, not"):
        rpb_jax.RunConfig(method="another")
    for n in (2, 5, 600, 60_000, 10**7):
        problem = presets.Problem(n=n, input_shape=(20,))
        for preset in (presets.fast, presets.tight, presets.paper, presets.neurips):
            for method in METHODS:
                assert preset(problem, method).plan(n, n // 5).n == n
            for settings in (
                {"stages": 2},
                {"split": (0.5, 0.5)},
                {"stages": 2, "split": "uniform"},
            ):
                assert len(preset(problem).with_settings(**settings).plan(n).stages) == 2
