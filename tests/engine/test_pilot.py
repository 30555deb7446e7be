"""The pilot: what it may see, and what it chooses."""

import dataclasses
import math

import flax.linen as nn
import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data, presets
from tests.helpers import hold_shuffle

N = 1200
TIGHT = {"preset": "tight", "classifier": "single"}


def band(n=N, seed=0):
    """A rare class that fills a band of the first column, which no linear rule finds."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    return x, np.where(np.abs(x[:, 0] + 0.15 * rng.normal(size=n)) < 0.35, "Yes", "No")


def pilot(**changes):
    usual = presets.tight(presets.Problem(n=N, input_shape=(3,))).pilot
    return dataclasses.replace(usual, **changes)


@pytest.fixture
def unshuffled(monkeypatch):
    hold_shuffle(monkeypatch)


@pytest.mark.parametrize(
    "aim",
    [
        {},
        pytest.param({"target": "recall:Yes>=0.7"}, marks=pytest.mark.slow),
        pytest.param({"class_weights": "balanced"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_later_rows_change_no_choice_and_earlier_ones_do(unshuffled, aim):
    def train_on(x, y):
        return rpb_jax.train((x, y), **TIGHT, **aim)

    x, y = band()
    first = train_on(x, y)
    choices = first.manifest.choices
    n_read = choices.n_read
    start = first.plan.stages[-1].evaluate.start
    assert 0 < n_read <= start

    other_x = x.copy()
    other_y = y.copy()
    other_x[n_read:] = 100 * x[n_read:] + 7
    other_y[n_read:] = y[n_read:][::-1]
    assert train_on(other_x, other_y).manifest.choices == choices
    other_x[:start] = x[:start]
    assert train_on(other_x, y).encoder == first.encoder
    other_y[: n_read // 4] = "Yes"
    assert train_on(x, other_y).manifest.choices != choices


@pytest.mark.parametrize(
    ("settings", "n_read"),
    [
        ({**TIGHT, "split": (0.2, 0.8)}, 240),
        ({**TIGHT, "split": (0.2, 0.8), "target": "recall:Yes>=0.5"}, 300),
        ({"preset": "fast", "class_weights": "balanced"}, 600),
    ],
)
def test_the_pilot_reads_no_row_that_a_users_plan_evaluates_on(settings, n_read):
    run = rpb_jax.train(band(), "linear", epochs=1, **settings)
    first_evaluated = min(stage.evaluate.start for stage in run.plan.stages if stage.evaluate)
    assert first_evaluated == run.manifest.choices.n_read == n_read


def test_what_the_user_set_is_left_alone():
    run = rpb_jax.train(band(), **TIGHT, split=(0.6, 0.4), sparsity=0.001)
    assert run.manifest.choices.settings.keys() == {"ridge", "dropout"}
    assert (len(run.plan.stages[0].train), run.manifest.recipe["sparsity"]) == (720, 0.001)


@pytest.mark.slow
def test_tight_finds_the_band_and_its_last_stage_trains():
    run = rpb_jax.train((*band(), *band(4000, seed=1)), seed=1, **TIGHT)
    assert run.certificate.test_error < run.certificate.tightest < 0.16  # Always "No" errs 0.27.
    assert run.certificate.stages[-1].kl > 0.01
    assert run.plan.error_guess == pytest.approx(run.certificate.test_error, rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "metric", "relation", "level"),
    [
        (TIGHT, "recall", ">=", 0.9),
        (TIGHT, "precision", ">=", 0.85),
        ({"preset": "tight", "method": "holdout"}, "false_positive_rate", "<=", 0.04),
    ],
)
def test_the_certificate_meets_the_target(settings, metric, relation, level):
    run = rpb_jax.train(band(4000), target=f"{metric}:Yes{relation}{level}", **settings)
    (claim,) = run.certificate.claims[1:]
    assert (claim.metric, claim.class_) == (metric, "Yes")
    assert claim.upper <= level if relation == "<=" else claim.lower >= level


@pytest.mark.slow
def test_fast_meets_a_target_for_most_seeds():
    """Its randomized classifier is not the network that the pilot chose the threshold for."""
    runs = rpb_jax.train_seeds(band(4000), seeds=[*range(5)], target="recall:Yes>=0.75").runs
    lowers = [run.certificate.claims[1].lower for run in runs.values()]
    assert np.median(lowers) >= 0.75 and min(lowers) > 0.7


@pytest.mark.slow
def test_a_run_with_a_pilot_is_stored_resumed_and_repeated(tmp_path):
    settings = {**TIGHT, "class_weights": {"Yes": 5}}
    run = rpb_jax.train(band(), workdir=tmp_path, **settings)
    assert run.network.frozen["offsets"] == pytest.approx([0, math.log(5)], abs=1e-4)
    assert np.mean(run.predict(x=band(seed=1)[0]) == "Yes") > np.mean(band(seed=1)[1] == "Yes")
    assert rpb_jax.train(band(), workdir=tmp_path, **settings).certificate == run.certificate
    again = rpb_jax.train(band(), config=rpb_jax.load_run(tmp_path).config)
    assert again.certificate.tightest == run.certificate.tightest
    with pytest.raises(RpbError, match="class_weight"):
        rpb_jax.train(band(), workdir=tmp_path, **TIGHT, class_weights={"Yes": 2})


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "most"), [("tight", 0.07), ("fast", 0.14)])
def test_a_users_linear_layer_is_trained_long_enough(preset, most):
    x = np.random.default_rng(0).normal(size=(800, 10))
    assert rpb_jax.train((x, x.sum(1) > 0), nn.Dense(2), preset=preset).certificate.tightest < most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "settings"),
    [
        (10, {}),
        (10, {"method": "holdout"}),
        (200, {"stages": 3, "gamma": 0.5, "inequality": "split_kl"}),
        (200, {"shares": (1, 1)}),
        (200, {"method": "uninformed"}),
        (200, {"method": "informed_excess"}),
        (200, {"plan": rpb_jax.certificates.informed}),
        (200, {"loss": rpb_jax.Loss.from_costs([[0, 1, 1], [0.5, 0, 1], [1, 1, 0]])}),
        (200, {"loss": rpb_jax.Loss.clipped_error(2.0)}),
    ],
)
def test_tight_takes_awkward_tasks(n, settings):
    x, _ = band(n)
    y = (x[:, 0] > 0).astype(int)
    y[0] = 2  # A class of one example.
    certificate = rpb_jax.train((x, y), preset="tight", **settings).certificate
    assert 0 < certificate.tightest <= (1 if n == 10 or "shares" in settings else 0.7)


@pytest.mark.slow
def test_the_first_chunk_grows_where_more_examples_help():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 10))
    settings = {"preset": "tight", "method": "holdout", "pilot": pilot(effort="glance")}

    def first_chunk(y):
        return len(rpb_jax.train((x, y), "linear", **settings).plan.stages[0].train)

    assert first_chunk(x[:, 0] + rng.normal(size=len(x)) > 1) == 5000
    assert 7000 < first_chunk(x.argmax(1)) <= 8500


@pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
@pytest.mark.parametrize(
    ("weights", "expected"),
    [("balanced", [1, 9.5 / 1.5, 19]), ("b=4, 2=0.5", [1, 4, 0.5]), ({2.0: 3}, [1, 1, 3])],
)
def test_class_weights_become_their_logarithms(unshuffled, weights, expected):
    y = ["a"] * 9 + ["b", "undeclared"] + ["a", "b", "2"] * 10
    settings = {"method": "holdout", "split": (11, 30), "classes": ("a", "b", 2), "epochs": 1}
    run = rpb_jax.train((band(41)[0], y), "linear", class_weights=weights, **settings)
    assert run.manifest.choices.offsets == tuple(np.log(expected).round(4))


def offsets_for(target, scores, labels, n_read):
    """What the pilot adds to the logits (0, score) of a model that training does not change."""
    model = rpb_jax.Model(
        lambda w, x: x * np.arange(2) + 0 * w, np.ones(1, "f"), never_saw_data=True
    )
    # For a target it reads three times `most_examples`.
    reading = pilot(effort="none", fraction=0.9, most_examples=n_read // 3, most_steps=1)
    settings = {"method": "holdout", "split": (n_read, len(labels) - n_read), "epochs": 1}
    dataset = data.from_arrays(scores, labels, copies="independent")
    run = rpb_jax.train(dataset, model, pilot=reading, target=target, **settings)
    assert run.manifest.choices.n_read == n_read
    return np.array(run.manifest.choices.offsets)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "threshold"),
    # The scores are N(±1, 1), and the classes equally frequent.
    [
        ("recall:1>=0.95", 1 - 1.645),
        ("recall:1>=50%", 0),
        ("false_positive_rate:1<=0.05", 1.645 - 1),
        ("precision:1>=0.95", 0.98),
    ],
)
def test_a_threshold_is_the_ideal_one_with_a_margin_that_shrinks(unshuffled, text, threshold):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1_000_000)
    scores = 2 * labels - 1 + rng.normal(size=len(labels))
    roomy, cramped = (offsets_for(text, scores[:n], labels[:n], 42_000) for n in (None, 62_000))
    assert -roomy == pytest.approx([0, threshold], abs=0.08)
    assert abs(cramped[1]) > abs(roomy[1]) + 0.03 or threshold == 0


def test_a_hopeless_target_gets_a_warning():
    labels = np.arange(400) % 2
    scores = np.random.default_rng(0).normal(size=400)
    with pytest.warns(RpbWarning, match="No threshold"):
        offsets_for("precision:1>=0.9", scores, labels, 201)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "recall>=0.8"}, "must look like"),
        ({"target": "recall:Yes<=0.8"}, "must look like"),
        ({"target": "recall:Yes>=80"}, "must look like"),
        ({"target": 0.8}, "must be text"),
        ({"target": "recall:Maybe>=0.8"}, "names no class"),
        ({"target": "precision:Yes>=0.8"}, "classifier=single"),
        ({"target": "recall:Yes>=0.8"}, "bring more examples"),
        ({"target": "recall:Yes>=0.8", "class_weights": "balanced"}, "one of them"),
        ({"class_weights": "even"}, "must be balanced"),
        ({"class_weights": {"Yes": 0}}, "must be positive"),
        ({"class_weights": {"Yes": "much"}}, "class_weights must be"),
        ({"dropout": 1.0}, "dropout must be"),
    ],
)
def test_a_bad_aim_is_refused(settings, message):
    with pytest.raises(RpbError, match=message):
        rpb_jax.train(band(30), **settings)


def test_the_papers_presets_have_no_pilot_and_own_models_no_bins():
    problem = presets.Problem(n=N, input_shape=(3,))
    assert [preset(problem).pilot for preset in (presets.paper, presets.fast)] == [None, None]
    own = dataclasses.replace(problem, own_model=True)
    assert presets.tight(problem).bins > presets.tight(own).bins == presets.fast(own).bins == 0


def test_texts_with_few_features_of_the_users_own_get_a_linear_model():
    problem = rpb_jax.presets.Problem(n=1000, input_shape=(64,), is_table=True, is_text=True)
    assert rpb_jax.presets.tight(problem).pilot.models == ("linear",)
