"""What a researcher plugs in: learners, families, functions and configs."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpb_jax
from rpb_jax import Posteriors, Recipe, RpbError, RpbWarning, certificates, data, presets, streams
from rpb_jax.posteriors import Gaussian, LowRank
from tests.helpers import QUICK, blobs, read_json

KEY = jax.random.key(0)


class ClassMeans:
    """A learner without gradients, which notes what it is shown."""

    def __init__(self, network=None):
        self.shown = []

    def initial(self, key):
        return self.around(np.zeros((4, 3), "f"))

    def fit(self, key, prior, examples, stage):
        self.shown.append((stage.number, len(examples)))
        with pytest.raises((RpbError, IndexError)):
            examples.take(np.array([len(examples)]))
        x, y = examples.take(np.arange(len(examples)))
        stage.log.report(1.0, [{"step": 1, "rows": len(x)}])
        return self.around(np.stack([x[y == c].mean(0) for c in range(3)], 1))

    def around(self, kernel):
        return Gaussian.around({"Dense_0": {"kernel": kernel, "bias": np.zeros(3, "f")}}, 0.4)


def test_a_learner_is_shown_its_own_and_earlier_chunks_alone(tmp_path):
    learner = ClassMeans()
    reports = []
    run = rpb_jax.train(
        blobs(), learner=learner, workdir=tmp_path, progress=reports.append, **QUICK
    )
    assert learner.shown == [(1, 150), (2, 300), (3, 600)]
    assert [report.metrics["rows"] for report in reports if report.stage] == [150, 300, 600]
    x, y = blobs(5000, seed=9)
    assert np.mean(rpb_jax.load_run(tmp_path).predict(KEY, x) != y) < run.certificate.tightest < 0.3
    assert "own learner used no examples but" in run.certificate.assumptions[-1]
    with pytest.raises(RpbError, match="learner = ClassMeans"):
        rpb_jax.train(blobs(), workdir=tmp_path, **QUICK)
    stream = streams.start("linear", scaling="none", learner=ClassMeans)
    assert streams.update(KEY, stream, blobs())[1].stages[0].counts.posterior_error < 0.15


def test_a_learner_that_changes_its_prior_in_place_pays_the_same_kl():
    class InPlace(ClassMeans):
        def fit(self, key, prior, examples, stage):
            fitted = super().fit(key, prior, examples, stage)
            prior.mean["Dense_0"]["kernel"][:] = fitted.mean["Dense_0"]["kernel"]
            return prior

    honest, in_place = (
        rpb_jax.train(blobs(), learner=cls, **QUICK) for cls in (ClassMeans, InPlace)
    )
    assert in_place.certificate.stages == honest.certificate.stages


def test_a_learner_that_changes_a_streams_reference_in_place_pays_the_same_kl():
    class InPlace(ClassMeans):
        def fit(self, key, prior, examples, stage):
            fitted = super().fit(key, prior, examples, stage)
            if stage.reference is not None:
                stage.reference.mean["Dense_0"]["kernel"][:] = fitted.mean["Dense_0"]["kernel"]
            return fitted

    def second_kl(learner):
        stream = streams.start("linear", scaling="none", learner=learner)
        for seed in range(2):
            stream, certificate = streams.update(KEY, stream, blobs(seed=seed))
        return certificate.stages[1].kl

    assert second_kl(InPlace) == second_kl(ClassMeans) > 0


def test_posteriors_from_outside_need_a_declaration_which_is_recorded():
    run = rpb_jax.train(blobs(), **QUICK)
    sample = data.prepare(data.from_arrays(*blobs()), scaling="none")

    def assumptions(posteriors):
        evidence = rpb_jax.measure(KEY, run.plan, run.network, sample, posteriors)
        assert evidence.stages == run.evidence.stages
        return " ".join(rpb_jax.certify(run.plan, evidence).assumptions)

    stages = run.posteriors.stages
    assert "outside" not in assumptions(run.posteriors)
    assert "made outside" in assumptions(Posteriors.from_outside(stages, kept_to_plan=True))
    with pytest.raises(RpbError, match=r"kept_to_plan=True.*never true of .* core\.recursion"):
        Posteriors.from_outside(stages)
    replaced = run.posteriors._replace(stages=(stages[1], *stages[1:]))
    with pytest.raises(RpbError, match=r"not the posteriors that `fit` made.*from_outside"):
        rpb_jax.measure(KEY, run.plan, run.network, sample, replaced)


@pytest.mark.parametrize("classifier", ["randomized", "single"])
@pytest.mark.slow
def test_the_low_rank_family_is_trained_stored_and_verified(classifier, tmp_path):
    settings = {**QUICK, "model": "mlp", "posterior": "low_rank", "classifier": classifier}
    run = rpb_jax.train(blobs(), workdir=tmp_path, **settings)
    assert rpb_jax.verify(tmp_path, blobs()) == run.certificate
    loaded = rpb_jax.load_run(tmp_path)
    x, y = blobs(5000, seed=9)
    assert isinstance(loaded.posteriors.stages[-1], LowRank)
    assert np.mean(loaded.predict(KEY, x) != y) < run.certificate.tightest < 0.6


@pytest.mark.slow
def test_own_functions_steer_training_and_are_recorded(tmp_path):
    plain = rpb_jax.train(blobs(), **QUICK).certificate.stages[0].kl
    own = {
        "objective": lambda risk, epsilon: risk + 100 * epsilon,
        "surrogate": lambda outputs, label: 1 - jax.nn.softmax(outputs)[label],
        "augment": lambda key, x: x + 0.1 * jax.random.normal(key, x.shape),
        "learning_rate": optax.linear_schedule(0.3, 0.0, 10),
    }
    run = rpb_jax.train(blobs(), workdir=tmp_path, **{**QUICK, **own})
    assert run.certificate.stages[0].kl < plain / 3
    assert {read_json(tmp_path / "run.json")["recipe"][name][:8] for name in own} == {"function"}
    with pytest.raises(RpbError, match="recipe augment"):
        rpb_jax.train(blobs(), workdir=tmp_path, **{**QUICK, **own, "augment": lambda _, x: -x})
    with pytest.raises(RpbError, match="pass that function again"):
        rpb_jax.train(blobs(), config=rpb_jax.load_run(tmp_path).config)
    with pytest.raises(RpbError, match="must return one number"):
        rpb_jax.train(blobs(), **QUICK, surrogate=lambda outputs, label: outputs)


@pytest.mark.slow
def test_a_stage_can_have_its_own_settings():
    still = {"schedule": lambda step: jnp.zeros(())}
    stages = rpb_jax.train(blobs(), per_stage={2: still}, **QUICK).certificate.stages
    assert [stage.kl > 0 for stage in stages] == [True, False, True]
    with pytest.raises(RpbError, match="prior_std is no setting that one stage"):
        Recipe(per_stage={2: {"prior_std": 1.0}})


@pytest.mark.slow
def test_a_step_size_meant_for_weights_is_warned_of_before_training():
    def stop(progress):
        raise StopIteration

    with pytest.warns(RpbWarning, match="units of the prior's σ"), pytest.raises(StopIteration):
        rpb_jax.train(blobs(), optimizer=optax.adam(1e-3), progress=stop, **QUICK)


def test_a_stored_run_gives_its_config_and_evidence_and_measures_again(finished_run, data_file):
    run = rpb_jax.load_run(finished_run)
    assert (run.config.stages, run.config.recipe.epochs) == (3, 5)
    assert rpb_jax.certify(run.plan, run.evidence).stages == run.certificate.stages
    assert run.measure(data_file) == run.evidence
    assert run.measure(data_file, jax.random.key(1)).stages != run.evidence.stages
    assert rpb_jax.train(data_file, config=run.config).evidence == run.evidence


def test_keywords_a_recipe_and_a_config_are_views_of_one_thing():
    by_keywords = rpb_jax.train(blobs(), **QUICK)
    config = presets.fast(presets.Problem(n=600, input_shape=(4,))).with_settings(**QUICK)
    assert config == by_keywords.config
    plan = {"stages": 3, "scaling": "none"}
    assert rpb_jax.train(blobs(), "linear", recipe=config.recipe, **plan).config == config
    with pytest.raises(RpbError, match="no setting epoch: try epochs"):
        config.with_settings(epoch=3)


def test_a_confidence_stands_for_both_deltas():
    assert rpb_jax.train(blobs(), confidence=0.95, **QUICK).certificate.confidence == 0.95
    with pytest.raises(RpbError, match="either it or them"):
        rpb_jax.train(blobs(), confidence=0.95, delta=0.01, **QUICK)


def test_a_run_in_memory_can_be_saved_and_pickled(tmp_path):
    run = rpb_jax.train(blobs(), **QUICK)
    x = blobs()[0]
    saved = run.save(tmp_path)
    assert rpb_jax.verify(tmp_path, blobs()) == saved
    assert dataclasses.replace(saved, files={}) == run.certificate
    copy = pickle.loads(pickle.dumps(run))
    assert copy.certificate == run.certificate
    np.testing.assert_array_equal(copy.predict(KEY, x), run.predict(KEY, x))


def test_the_best_of_several_seeds_is_paid_for(tmp_path):
    result = rpb_jax.train_seeds(
        blobs(), seeds=[0, 1, 2], keep_best=True, workdir=tmp_path, **QUICK
    )
    stored = [rpb_jax.verify(tmp_path / f"seed_{seed}") for seed in range(3)]
    assert 0.0349 < sum(c.delta + c.delta_mc for c in stored) <= 0.035
    assert result.best_seed == np.argmin([c.tightest for c in stored])
    assert result.deviation == pytest.approx(np.std([c.tightest for c in stored], ddof=1))
    assert str(result).splitlines()[-1].startswith("With 96.5% confidence")
    with pytest.raises(RpbError, match="keep_best=True"):
        _ = rpb_jax.train_seeds(blobs(), seeds=[0, 1], **QUICK).best_seed


@pytest.mark.parametrize(
    "name",
    [
        *(field.name for field in dataclasses.fields(rpb_jax.RunConfig)),
        *(field.name for field in dataclasses.fields(Recipe)),
        *("data", "workdir", "loss", "plan", "progress", "config", "learner", "confidence"),
        *("frozen", "never_saw_data", "label_column"),
    ],
)
def test_a_setting_of_the_wrong_type_is_refused_by_name(name):
    with pytest.raises(RpbError):
        rpb_jax.train(**{"data": blobs(), **QUICK, name: object()})


@pytest.mark.parametrize("key", [0, "0", None, np.zeros(3), jax.random.split(KEY)])
def test_a_key_of_the_wrong_type_is_refused(key, finished_run):
    run = rpb_jax.load_run(finished_run)
    sample = data.prepare(data.from_arrays(*blobs()), scaling="none")
    for call in (
        lambda: run.predict(key, blobs()[0]),
        lambda: rpb_jax.fit(key, certificates.uninformed(600), run.network, sample, Recipe()),
        lambda: streams.update(key, streams.start("linear"), blobs()),
    ):
        with pytest.raises(RpbError, match="key"):
            call()
