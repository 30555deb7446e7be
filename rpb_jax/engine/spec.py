"""The spec: from what a user asks for to a run whose every setting is decided.

It is resolved once, before any training, and a run directory stores it as `run.json`. A resumed run
takes its config, its encoder and the pilot's choices from there, and is refused if its command
changes any of them.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.arguments import check_instance
from rpb_jax.certificates import questions
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Dataset, Encoder, Examples, inspection
from rpb_jax.data.table import Table
from rpb_jax.engine import presets, undefined
from rpb_jax.engine.config import AIM_SETTINGS, PLAN_SETTINGS, SETTINGS, RunConfig, normalized
from rpb_jax.engine.fitting import seen_by_model, training_work
from rpb_jax.engine.measuring import measuring_work
from rpb_jax.engine.pilot import Choices, PilotTask
from rpb_jax.engine.preparing import (
    Prepared,
    Preparer,
    encoding_options,
    in_target_units,
    network_for,
)
from rpb_jax.engine.provenance import Origin
from rpb_jax.engine.thresholds import Target
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive, private_key, seed_key
from rpb_jax.networks import Model, Network
from rpb_jax.training import GradientLearner, Learner, Loss
from rpb_jax.trees import PyTree

# What decides the plain sample, whose size and shape a preset is told.
_BEFORE_THE_PRESET = ("seed", "classes", "scaling", "method")
_CHOOSE_A_METHOD = {"preset", "method", "classifier"}
_HOLDS_OUT = (
    "A table is trained with --preset=tight --method=holdout, which gives the lowest bound. For "
    "Recursive PAC-Bayes, pass --preset=fast."
)


class Begun(NamedTuple):
    """What a stored run has settled. The fields are those of its manifest, and its encoder."""

    origin: Origin
    config: RunConfig | None
    choices: Choices
    plan: Plan
    plan_alone: Plan | None
    encoder: Encoder | None


class Spec(NamedTuple):
    """A run that is ready to start. `config` is as it was asked for, before the pilot's choices."""

    config: RunConfig
    choices: Choices
    n_encoded: int | None
    prepared: Prepared
    plan: Plan
    learner: Learner
    stock_learner: GradientLearner
    loss: Loss
    plan_alone: Plan | None

    def work(self) -> float:
        """All the run's work, in the units of `Progress`."""
        training = training_work(self.plan, self.prepared.sample, self.learner)
        return training + measuring_work(self.plan)

    def with_frozen(self, frozen: PyTree) -> "Spec":
        """The spec with these values of the network's frozen arrays."""
        network = dataclasses.replace(self.prepared.network, frozen=frozen)
        stock = dataclasses.replace(self.stock_learner, network=network)
        learner = stock if self.learner is self.stock_learner else self.learner
        prepared = self.prepared._replace(network=network)
        return self._replace(prepared=prepared, learner=learner, stock_learner=stock)


def resolve(
    preparer: Preparer,
    config: RunConfig | None,
    settings: Mapping[str, Any],
    *,
    plan: Callable[..., Plan] | None = None,
    learner: Any = None,
    begun: Begun | None = None,
    paying: Callable[[Plan], Plan] | None = None,
    holds_out_tables: bool = False,
    is_draft: bool = False,
) -> Spec:
    """Decides the config, lets the pilot choose, and makes the sample, the network and the plan.

    Args:
      preparer: The data, the model and the loss.
      config: The settings to start from; by default those of the preset in `settings`.
      settings: Changes to them. With `plan`, those that a config lacks are that function's.
      plan: The user's own method.
      learner: The user's own `Learner`, or a function that makes one of the network.
      begun: The stored run, if it was started before.
      paying: Gives a plan the budget under which its run may be picked among several.
      holds_out_tables: Whether a table gets a hold-out, unless the settings ask for something else.
      is_draft: Lets the pilot train nothing, for a caller that only checks the settings.
    """
    settings = normalized(settings)
    for_plan = {} if plan is None else _arguments_of_plan(settings)
    settings = {n: settings[n] for n in settings.keys() - for_plan}
    if config is None and begun is not None and (began := begun.config) is not None:
        if all(settings.get(name, was) == was for name, was in _kind_of(began).items()):
            config, settings = began, {n: settings[n] for n in settings.keys() - {"preset"}}
    elif holds_out_tables and (config, plan, learner, begun) == (None,) * 4:
        settings |= _for_a_table(preparer.dataset, settings)
    config = _config(preparer, config, dict(settings))
    if not preparer.format.states_terms:  # Its stored plan does not say that it is one of several.
        config = dataclasses.replace(config, best_of=1)
    if plan is not None and config.pilot is not None:
        config = dataclasses.replace(config, pilot=config.pilot.keeping(["plan"]))

    def planned(config: RunConfig, n: int, n_reserved: int, guess: float | None = None) -> Plan:
        if plan is None:
            return config.plan(n, n_reserved, guess)
        check_instance(
            "the result of plan", made := plan(n, n_reserved=n_reserved, **for_plan), Plan
        )
        return dataclasses.replace(made, best_of=max(made.best_of, config.best_of))

    plain = preparer.sample(config)
    n, classes = len(plain.train), plain.encoder.classes
    metrics = (*config.metrics, *(config.pilot.claims(classes) if config.pilot else ()))
    subgroups = {column: values for column, (values, _) in plain.subgroups.items()}
    aims = {name: getattr(config, name) for name in AIM_SETTINGS}
    asked = questions(metrics, classes or (), subgroups, **aims)

    if begun is not None:
        asked = dataclasses.replace(asked, target=(begun.plan.questions or asked).target)
    elif config.pilot is not None and config.pilot.target is not None:
        asked = dataclasses.replace(asked, target=Target.parse(config.pilot.target).aim(classes))

    def asking(plan: Plan) -> Plan:
        return plan.asking(asked) if preparer.format.lists_claims or asked.count else plan

    if begun is not None:
        choices = begun.choices
    else:
        draft = asking(planned(config, n, plain.n_reserved))
        draft, piloted = draft if paying is None else paying(draft), config
        if is_draft and config.pilot is not None:
            idle = dataclasses.replace(config.pilot, effort="none", target=None)
            piloted = dataclasses.replace(config, pilot=idle if idle.class_weights else None)
        choices = _pilot_choices(preparer, piloted, draft, stock_learner=learner is None)
    chosen = config.with_settings(**choices.settings)
    n_reserved = max(plain.n_reserved, choices.n_read)
    if chosen.encode_first_chunk:
        n_reserved = _unused(planned(chosen, n, n_reserved))
    n_encoded = None if n_reserved == plain.n_reserved else n_reserved
    prepared = preparer.prepare(seed_key(config.seed), chosen, n_encoded)
    if choices.offsets is not None:
        moved = prepared.network.with_offsets(np.array(choices.offsets))
        prepared = prepared._replace(network=moved)

    n_reserved = max(prepared.sample.n_reserved, choices.n_read)
    loss = preparer.loss.pinned(prepared.network)
    if (
        asked.aims
        and not classes
        and (loss.label_shape or loss.arguments(prepared.network)[0].size > 1)
    ):
        raise RpbError(
            "--coverage gives intervals for a model that predicts one number: leave it out"
        )
    final = planned(chosen, n, n_reserved, choices.error_guess)
    final = asking(_for_loss(final, loss, prepared, choices))
    if _unused(final) < choices.n_read:
        raise RpbError(
            f"the pilot has read the first {choices.n_read} examples, but the plan evaluates from "
            f"example {_unused(final)} on: evaluate on none of the n_reserved that it is given"
        )
    # A plan or a learner of the user's own keeps its budget, and may start from other weights.
    is_given = prepared.network.brings_weights and plan is None and learner is None
    part = chosen.untouched_share if preparer.format.tests_untouched_model else 0
    if part and is_given and final.is_one_network:
        final = final.testing_untouched(
            part, seen_by_model(final, prepared.network, prepared.sample)
        )
    elif settings.get("untouched_share"):
        raise RpbError(
            "untouched_share is for a model that brings all its weights, with the stock plans and "
            "learner, under --method=holdout or --classifier=single: leave it out"
        )
    stock = GradientLearner(prepared.network, chosen.recipe, loss)
    stock.check()
    learner = stock if learner is None else own_learner(learner, prepared.network)
    paid = None if paying is None else paying(final)
    if begun is not None:
        paid = begun.plan if begun.plan_alone else None
    alone = None if paid is None else final
    return Spec(config, choices, n_encoded, prepared, paid or final, learner, stock, loss, alone)


def _kind_of(config: RunConfig) -> dict[str, str | None]:
    return {"preset": config.preset, "method": config.method}


def _for_a_table(dataset: Dataset, settings: Mapping[str, Any]) -> dict[str, str]:
    """The preset and method with the lowest bound on a table, if the settings leave them open."""
    x, n = dataset.x, len(dataset.y)
    is_list_of_texts = isinstance(x, Table) and x.options.text_columns and not dataset.read_options
    if not isinstance(x, Table) or is_list_of_texts or settings.keys() & _CHOOSE_A_METHOD:
        return {}
    try:
        about_plan = {name: settings[name] for name in settings.keys() & set(PLAN_SETTINGS)}
        RunConfig(method="holdout").with_settings(**about_plan).plan(n)
    except RpbError:
        return {}
    inspection.LOG.debug("%s", _HOLDS_OUT)
    return {"preset": "tight", "method": "holdout"}


def _config(preparer: Preparer, config: RunConfig | None, settings: dict) -> RunConfig:
    preset = settings.pop("preset", None)
    if config is None:
        early = RunConfig(**{name: settings[name] for name in settings.keys() & _BEFORE_THE_PRESET})
        problem = preparer.problem(early)
        problem = dataclasses.replace(problem, fresh_layers=preparer.fresh_layers(early))
        config = presets.preset_for(preset or "fast", problem, early.method, preparer.format)
    elif preset is not None:
        raise RpbError("a config holds its preset's settings already: give one of the two")
    check_instance("config", config, RunConfig)
    if isinstance(name := preparer.model.definition, str):
        settings["model"] = presets.stock_model_in(config.preset, name)
    return config.with_settings(**settings)


def _arguments_of_plan(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {n: value for n, value in settings.items() if n in PLAN_SETTINGS or n not in SETTINGS}


def _for_loss(plan: Plan, loss: Loss, prepared: Prepared, choices: Choices) -> Plan:
    if prepared.sample.format.keeps_loss_values and loss.is_real_valued(prepared.network):
        return plan.keeping_values(choices.error_guess, choices.variance_guess)
    return plan


def _unused(plan: Plan) -> int:
    """How many first examples no stage is evaluated on."""
    return min(stage.evaluate.start for stage in plan.stages if stage.evaluate)


def _pilot_choices(
    preparer: Preparer, config: RunConfig, draft: Plan, *, stock_learner: bool
) -> Choices:
    if config.pilot is None:
        return Choices()
    n_read, first = config.pilot.reads(draft), draft.stages[0]
    is_warm_start = config.recipe.warm_start and first.evaluate is None
    key = seed_key(config.seed)
    prepared = preparer.prepare(key, config, n_read or None)
    sample, key = prepared.sample, private_key(key, preparer.format)

    def network(name: str | None) -> Network:
        return prepared.network if name is None else network_for(key, Model(name), sample.encoder)

    def other(name: str, statistics: bool) -> tuple[Network, Examples]:
        options = encoding_options(config, name, preparer.format)
        if sample.encoder._has_statistics:
            options["label_statistics"] = statistics
        own = preparer.sample(config, n_reserved=n_read, **options)
        model = dataclasses.replace(prepared.model, definition=name)
        built = network_for(key, model if name == prepared.model_name else Model(name), own.encoder)
        return in_target_units(built, own, preparer.loss, n_read)[0], own.first_units(n_read)

    loss = preparer.loss.pinned(prepared.network)
    task = PilotTask(
        examples=sample.first_units(n_read),
        plan=draft,
        classes=sample.encoder.classes,
        model=prepared.model_name if prepared.is_stock else None,
        network=network,
        recipe=config.recipe,
        loss=loss,
        tunable=stock_learner and (first.deterministic or is_warm_start),
        keeps_values=_for_loss(draft, loss, prepared, Choices()).keeps_values,
        other=other,
        has_statistics=sample.encoder._has_statistics,
    )
    with undefined.as_cause(prepared.network, task.examples):
        choices = config.pilot.choose(derive(key, Purpose.PILOT), task)
    return dataclasses.replace(choices, n_read=n_read)  # What it was shown, whatever it says.


def own_learner(given: Any, network: Network) -> Learner:
    """The user's learner, or the one that their class or function makes of the network."""
    is_factory = inspect.isclass(given) or (callable(given) and not isinstance(given, Learner))
    learner = given(network) if is_factory else given
    if not isinstance(learner, Learner):
        raise RpbError(
            "a learner has the methods initial(key) and fit(key, prior, examples, stage), which "
            f"a {type(learner).__name__} lacks"
        )
    return learner
