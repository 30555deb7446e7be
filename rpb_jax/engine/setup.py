"""The second step: from what a user gave to a run whose every setting is decided.

That happens once, before any training. A run that is resumed takes it all from its manifest: see
`resuming.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.processes import from_first_process
from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain
from rpb_jax.certificates.asking import Questions, questions
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Examples, Sample, inspection
from rpb_jax.data.copies import shrink_last_chunk
from rpb_jax.data.sample import shuffle
from rpb_jax.data.table import Table
from rpb_jax.engine import presets, stages, tuning
from rpb_jax.engine.config import AIM_SETTINGS, PLAN_SETTINGS, RunConfig
from rpb_jax.engine.fitting import training_work
from rpb_jax.engine.identity import add_identity
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.learner_fields import hash_fields
from rpb_jax.engine.manifests import RunManifest, config_record
from rpb_jax.engine.measuring import measuring_work
from rpb_jax.engine.offsets import target_aim
from rpb_jax.engine.pilot import Choices, PilotTask
from rpb_jax.engine.preparing import Preparer, seen_by_model
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import Purpose, derive, private_key, seed_key
from rpb_jax.training import own_functions
from rpb_jax.training.learner import Learner
from rpb_jax.training.losses import Loss

# What decides the plain sample, whose size and shape a preset is told.
_BEFORE_THE_PRESET = ("seed", "sample_size", "classes", "scaling", "method")
_CHOOSE_A_METHOD = {"preset", "method", "classifier"}
_HOLDS_OUT = (
    "A table is trained with --preset=tight --method=holdout, which gives the lowest bound. For "
    "Recursive PAC-Bayes, pass --preset=fast."
)


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready for `fit`: its manifest, and the objects that this describes."""

    manifest: RunManifest
    sample: Sample
    network: Network
    learner: Learner
    first_prior: Posterior
    loss: Loss
    model: Model

    @property
    def key(self) -> jax.Array:
        return self.manifest.key

    @property
    def training_plan(self) -> Plan:
        """The manifest's plan; but a sweep's run trains as it would alone, at the whole of δ."""
        return self.manifest.plan_alone or self.manifest.plan

    def work(self) -> float:
        """All the run's work, in the units of `Progress`."""
        plan = self.training_plan
        return training_work(plan, self.sample, self.learner) + measuring_work(plan)


def set_up(
    given: Given, *, paying: Callable[[Plan], Plan] | None = None, is_draft: bool = False
) -> Setup:
    """Shuffles, decides the config, lets the pilot choose, and makes sample, network and plan.

    The manifest keeps the config as it was asked for, and the pilot's choices beside it. Both the
    pilot and the encoder see only first examples, which the plan then keeps out of evaluation.

    Args:
      given: From `inputs.read`.
      paying: Gives a plan the budget under which its run may be picked among several.
      is_draft: For a caller that only checks the settings: the pilot trains nothing, and doubts
        about the data are left in the sample.
    """
    given = given.changed(**_for_a_table(given))
    preparer, config = _shuffled_and_configured(given, is_draft)
    asked, choices = _questions(config, preparer.plain), Choices()
    if config.pilot is not None:
        draft = plan_of(given, config, len(preparer.plain.train), preparer.plain.n_reserved).asking(
            asked
        )
        choices = _pilot_choices(
            given, preparer, config, paying(draft) if paying else draft, is_draft
        )
    chosen = config.with_settings(**choices.settings) if choices.settings else config

    n_encoded = _examples_for_encoder(given, chosen, choices, preparer.plain)
    network, sample = preparer.prepare(chosen, n_encoded)
    if choices.offsets is not None:
        network = network.with_offsets(np.array(choices.offsets))
    network = dataclasses.replace(network, frozen=from_first_process(network.frozen))
    loss = given.loss.pinned(network)

    plan = _final_plan(given, chosen, choices, asked, network, sample, loss)
    learner = stages.learner_for(given.learner, network, chosen.recipe, loss)
    manifest = RunManifest.of(
        sample,
        model=preparer.built_in_model(chosen) or network.name,
        stock_model=given.model.is_built_in,
        loss=loss.name,
        scaling=preparer.scaling,
        n_encoded=n_encoded,
        plan=plan if paying is None else paying(plan),
        plan_alone=None if paying is None else plan,
        recipe=own_functions.recipe_record(chosen.recipe, network, loss),
        learner=None if given.learner is None else type(learner).__qualname__,
        learner_fields=None if given.learner is None else hash_fields(learner),
        choices=choices,
        config=config_record(config, network, loss)
        | {"classes": config.classes and as_plain(sample.encoder.classes)},
    )
    prior = stages.first_prior(manifest.key, learner)
    manifest = add_identity(manifest, sample.encoder, network, loss, prior)
    return Setup(manifest, sample, network, learner, prior, loss, given.model)


def config_as_asked(start: RunConfig, given: Given) -> RunConfig:
    """The config with the user's changes. The pilot leaves alone what they have decided."""
    settings, name = dict(given.settings), given.model.definition
    if isinstance(name, str):
        settings["model"] = presets.built_in_model_in(start.preset, name)
    config = start.with_settings(**settings)
    if config.pilot is None:
        return config
    decided = ["plan"] * (given.plan is not None) + ["model"] * bool(given.model.frozen)
    return dataclasses.replace(config, pilot=config.pilot.keeping(decided))


def plan_of(
    given: Given, config: RunConfig, n: int, n_reserved: int, error_guess: float | None = None
) -> Plan:
    """The plan of the user's own method, or else of the config's. See `RunConfig.plan`."""

    def fit_split(split: Any) -> Any:
        return split if config.sample_size else shrink_last_chunk(split, given.dataset, n)

    if given.plan is None:
        fitted = dataclasses.replace(config, split=fit_split(config.split))
        return fitted.plan(n, n_reserved, error_guess)
    settings = dict(getattr(given.plan, "keywords", {}))
    if "split" in settings:
        settings["split"] = fit_split(settings["split"])
    plan = given.plan(n, **settings | {"n_reserved": n_reserved})
    check_instance("the result of plan", plan, Plan)
    return dataclasses.replace(plan, best_of=max(plan.best_of, config.best_of))


def _shuffled_and_configured(given: Given, is_draft: bool) -> tuple[Preparer, RunConfig]:
    """The shuffled data, and the config: the user's, or that of the preset for such data."""
    settings = {name: given.settings[name] for name in given.settings.keys() & _BEFORE_THE_PRESET}
    early = dataclasses.replace(given.config or RunConfig(), **settings)
    shuffled = shuffle(
        given.dataset,
        seed=early.seed,
        sample_size=early.sample_size,
        classes=early.classes,
        regression=given.loss.regression,
        feature_map=given.feature_map,
        copy_rule=given.copy_rule,
        is_stored=is_draft,
    )
    preparer = Preparer(seed_key(early.seed), shuffled, given.model, given.loss, early.scaling)
    preset = given.settings.get("preset", "fast")
    start = given.config or presets.preset_for(preset, preparer.problem(), early.method)
    return preparer, config_as_asked(start, given)


def _examples_for_encoder(
    given: Given, config: RunConfig, choices: Choices, plain: Sample
) -> int | None:
    """How many first examples the encoder is fitted on; None for the default slice."""
    n = max(plain.n_reserved, choices.n_read)
    if config.encode_first_chunk:
        n = plan_of(given, config, len(plain.train), n).first_evaluated
    return None if n == plain.n_reserved else n


def _for_a_table(given: Given) -> dict[str, str]:
    """The preset and method with the lowest bound on a table, if the settings leave them open."""
    x, settings = given.dataset.x, given.settings
    is_open = (given.config, given.plan, given.learner) == (None,) * 3
    if not is_open or settings.keys() & _CHOOSE_A_METHOD or not isinstance(x, Table):
        return {}
    if x.raw.options.text_columns and not given.dataset.read_options:  # A plain list of texts.
        return {}
    try:
        about_plan = {name: settings[name] for name in settings.keys() & set(PLAN_SETTINGS)}
        RunConfig(method="holdout").with_settings(**about_plan).plan(len(x))
    except RpbError:
        return {}
    inspection.LOG.debug("%s", _HOLDS_OUT)
    return {"preset": "tight", "method": "holdout"}


def _questions(config: RunConfig, sample: Sample) -> Questions:
    """The claims and aims. A target adds the claim that shows whether it was met."""
    classes, metrics, target = sample.encoder.classes, config.metrics, None
    if config.pilot is not None and config.pilot.target is not None:
        target = target_aim(config.pilot.target, classes)
        assert classes is not None and target.label is not None
        metrics = (*metrics, f"{target.metric}:{classes[target.label]}")
    subgroups = {column: coded.values for column, coded in sample.subgroups.items()}
    aims = {name: getattr(config, name) for name in AIM_SETTINGS}
    return dataclasses.replace(questions(metrics, classes or (), subgroups, **aims), target=target)


def _pilot_choices(
    given: Given, preparer: Preparer, config: RunConfig, draft: Plan, is_draft: bool
) -> Choices:
    """Shows the pilot the first examples, and no others."""
    pilot = config.pilot
    assert pilot is not None
    if is_draft:
        if pilot.class_weights is None:
            return Choices()
        pilot = dataclasses.replace(pilot, effort="none")
    n_read, first = pilot.reads(draft), draft.stages[0]

    def candidate(changes: tuning.Settings) -> tuple[Network, Examples]:
        network, sample = preparer.prepare(dataclasses.replace(config, **changes), n_read or None)
        return network, sample.first_units(n_read)

    network, sample = preparer.prepare(config, n_read or None)
    loss = given.loss.pinned(network)
    is_warm_start = config.recipe.warm_start and not first.evaluate
    task = PilotTask(
        examples=sample.first_units(n_read),
        plan=draft,
        classes=sample.encoder.classes,
        model=preparer.built_in_model(config),
        candidate=lambda changes: candidate(changes) if changes else (network, task.examples),
        recipe=config.recipe,
        loss=loss,
        tunable=given.learner is None and (first.deterministic or is_warm_start),
        keeps_values=loss.is_real_valued(network) and draft.keeping_values().keeps_values,
        has_statistics=sample.encoder.has_statistics,
    )
    choices = pilot.choose(derive(private_key(seed_key(config.seed)), Purpose.PILOT), task)
    return dataclasses.replace(choices, n_read=n_read)  # What it was shown, whatever it says.


def _final_plan(
    given: Given,
    config: RunConfig,
    choices: Choices,
    asked: Questions,
    network: Network,
    sample: Sample,
    loss: Loss,
) -> Plan:
    """The plan with its bets, its claims and any test of the untouched model."""
    if asked.aims and loss.regression and (loss.label_shape or loss.arguments(network)[0].size > 1):
        raise RpbError(
            "--coverage gives intervals for a model that predicts one number: leave it out"
        )
    n_reserved = max(sample.n_reserved, choices.n_read)
    plan = plan_of(given, config, len(sample.train), n_reserved, choices.error_guess)
    if loss.is_real_valued(network):
        plan = plan.keeping_values(choices.error_guess, choices.variance_guess)
    plan = plan.asking(asked)
    if plan.first_evaluated < choices.n_read:
        raise RpbError(
            f"the pilot has read the first {choices.n_read} examples, but the plan evaluates from "
            f"example {plan.first_evaluated} on: evaluate on none of the n_reserved it is given"
        )
    # A plan or a learner of the user's own keeps its budget, and may start from other weights.
    is_given = network.brings_weights and given.plan is None and given.learner is None
    if config.untouched_share and is_given and plan.is_one_network:
        return plan.testing_untouched(config.untouched_share, seen_by_model(plan, network, sample))
    if given.settings.get("untouched_share"):
        raise RpbError(
            "untouched_share is for a model that brings all its weights, with the built-in plans "
            "and learner, under --method=holdout or --classifier=single: leave it out"
        )
    return plan
