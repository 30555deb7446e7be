"""The second step: from what a user gave to a run whose every setting is decided.

That happens once, before any training. A run that is resumed takes it all from its manifest: see
`resuming.py`.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from rpb_jax.backend.processes import broadcast_from_first_process
from rpb_jax.base.records import as_plain
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Examples, Sample
from rpb_jax.data.sample import shuffle_dataset
from rpb_jax.engine import configuring, planning, stages, tuning
from rpb_jax.engine.compiling_ahead import compile_during_training
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.fitting import estimate_training_work
from rpb_jax.engine.identity import add_identity
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.learner_fields import hash_fields
from rpb_jax.engine.manifests import RunManifest, record_config
from rpb_jax.engine.measuring import estimate_measuring_work
from rpb_jax.engine.pilot import Choices
from rpb_jax.engine.pilot_search import PilotTask
from rpb_jax.engine.preparing import Preparer
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key, make_seed_key
from rpb_jax.training import own_functions
from rpb_jax.training.learner import Learner
from rpb_jax.training.losses import Loss


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready for `fit`.

    Attributes:
      manifest: All that was decided about the run, as it is stored.
      sample: The shuffled and encoded examples.
      network: The model as a pure function, with its starting weights.
      learner: What trains each stage.
      first_prior: π_0.
      loss: The loss to certify, pinned to the network.
      model: The model as the user handed it in.
    """

    manifest: RunManifest
    sample: Sample
    network: Network
    learner: Learner
    first_prior: Posterior
    loss: Loss
    model: Model

    @property
    def key(self) -> jax.Array:
        """The key that `fit` and `measure` get."""
        return self.manifest.key

    @property
    def training_plan(self) -> Plan:
        """The manifest's plan; but a sweep's run trains as it would alone, at the whole of δ."""
        return self.manifest.plan_alone or self.manifest.plan

    @property
    def total_work(self) -> float:
        """The work of training and measuring, in the units of `Progress`."""
        plan = self.training_plan
        return estimate_training_work(plan, self.sample, self.learner) + estimate_measuring_work(
            plan
        )


def set_up(
    given: Given, *, paying: Callable[[Plan], Plan] | None = None, is_draft: bool = False
) -> Setup:
    """Decides everything about a new run, short of training it.

    A run has two configs. The asked one is the preset with the user's changes, and is what the
    manifest stores. The final one also has the pilot's choices, and is what the run follows.

    Both the pilot and the encoder see only the first shuffled examples, which the plan then keeps
    out of evaluation.

    Args:
      given: What the user gave to `train`.
      paying: For a run that may be picked as the best of several, a function that shrinks a plan's
        δ and δ′ to this run's part of them.
      is_draft: For a caller that only checks the settings: the pilot trains nothing, and doubts
        about the data are listed in the sample instead of being raised.
    """
    given = configuring.add_table_defaults(given)
    early_settings = configuring.read_early_settings(given)
    preparer = _make_preparer(given, early_settings, is_draft)
    asked_config = configuring.decide_config(given, preparer, early_settings.method)
    questions = planning.collect_questions(asked_config, preparer.plain_sample)

    choices = Choices()
    if asked_config.pilot is not None:
        draft_plan = planning.make_draft_plan(given, asked_config, preparer.plain_sample, questions)
        if paying is not None:
            draft_plan = paying(draft_plan)
        choices = _run_pilot(given, preparer, asked_config, draft_plan, is_draft)
    final_config = asked_config
    if choices.settings:
        final_config = asked_config.with_settings(**choices.settings)

    n_encoded = _count_examples_for_encoder(given, final_config, choices, preparer.plain_sample)
    network, sample = preparer.prepare(final_config, n_encoded)
    if choices.offsets is not None:
        network = network.with_offsets(np.array(choices.offsets))
    network = dataclasses.replace(network, frozen=broadcast_from_first_process(network.frozen))
    loss = given.loss.pinned(network)
    plan = planning.make_final_plan(given, final_config, choices, questions, network, sample, loss)
    learner = stages.choose_learner(given.learner, network, final_config.recipe, loss)

    has_own_learner = given.learner is not None
    manifest = RunManifest.for_sample(
        sample,
        model=preparer.name_built_in_model(final_config) or network.name,
        stock_model=given.model.is_built_in,
        loss=loss.name,
        scaling=preparer.choose_scaling(network),
        n_encoded=n_encoded,
        plan=plan if paying is None else paying(plan),
        plan_alone=None if paying is None else plan,
        recipe=own_functions.dump_recipe(final_config.recipe, network, loss),
        learner=type(learner).__qualname__ if has_own_learner else None,
        learner_fields=hash_fields(learner) if has_own_learner else None,
        choices=choices,
        config=_record_asked_config(asked_config, sample.encoder, network, loss),
    )
    prior = stages.make_first_prior(manifest.key, learner)
    manifest = add_identity(manifest, sample.encoder, network, loss, prior)
    return Setup(manifest, sample, network, learner, prior, loss, given.model)


def _make_preparer(given: Given, settings: configuring.EarlySettings, is_draft: bool) -> Preparer:
    """Inspects and shuffles the data, and returns what encodes them and builds the network."""
    shuffled = shuffle_dataset(
        given.dataset,
        seed=settings.seed,
        sample_size=settings.sample_size,
        classes=settings.classes,
        regression=given.loss.regression,
        feature_map=given.feature_map,
        copy_rule=given.copy_rule,
        is_stored=is_draft,
    )
    return Preparer(
        make_seed_key(settings.seed), shuffled, given.model, given.loss, settings.scaling
    )


def _run_pilot(
    given: Given, preparer: Preparer, config: RunConfig, draft_plan: Plan, is_draft: bool
) -> Choices:
    """Shows the config's pilot the first examples, and no others, and returns its choices.

    The pilot is a trial training that chooses settings, such as the model. `draft_plan` is the plan
    without its choices. With `is_draft`, it only checks the class weights and trains nothing.
    """
    pilot = config.pilot
    assert pilot is not None
    if is_draft:
        if pilot.class_weights is None:
            return Choices()
        pilot = dataclasses.replace(pilot, effort="none")  # It still checks the class weights.
    n_read = pilot.reads(draft_plan)
    n_encoded = n_read or None
    network, sample = preparer.prepare(config, n_encoded)
    loss = given.loss.pinned(network)
    examples = sample.first_units(n_read)

    def prepare_candidate(changes: tuning.Settings) -> tuple[Network, Examples]:
        if not changes:
            return network, examples
        changed_config = dataclasses.replace(config, **changes)
        changed_network, changed_sample = preparer.prepare(changed_config, n_encoded)
        return changed_network, changed_sample.first_units(n_read)

    first_stage = draft_plan.stages[0]
    is_warm_start = config.recipe.warm_start and not first_stage.evaluate
    starts_with_one_network = first_stage.deterministic or is_warm_start
    task = PilotTask(
        examples=examples,
        plan=draft_plan,
        classes=sample.encoder.classes,
        model=preparer.name_built_in_model(config),
        candidate=prepare_candidate,
        recipe=config.recipe,
        loss=loss,
        tunable=given.learner is None and starts_with_one_network,
        keeps_values=loss.is_real_valued(network) and draft_plan.keeping_values().keeps_values,
        has_statistics=sample.encoder.has_statistics,
    )
    key = derive_key(derive_private_key(make_seed_key(config.seed)), Purpose.PILOT)
    with compile_during_training(draft_plan, network, sample, loss):
        choices = pilot.choose(key, task)
    # What the pilot was shown counts, whatever it says that it read.
    return dataclasses.replace(choices, n_read=n_read)


def _count_examples_for_encoder(
    given: Given, config: RunConfig, choices: Choices, plain_sample: Sample
) -> int | None:
    """How many first examples the encoder is fitted on; None for the default slice.

    It gets those that the pilot has read, and with `encode_first_chunk` all that no bound uses.
    """
    n_encoded = max(plain_sample.n_reserved, choices.n_read)
    if config.encode_first_chunk:
        plan = planning.make_method_plan(given, config, len(plain_sample.train), n_encoded)
        n_encoded = plan.first_evaluated
    return None if n_encoded == plain_sample.n_reserved else n_encoded


def _record_asked_config(
    config: RunConfig, encoder: Encoder, network: Network, loss: Loss
) -> dict[str, object]:
    """The config as plain data, with any declared classes as the encoder spells and orders them."""
    record = record_config(config, network, loss)
    if config.classes:
        record["classes"] = as_plain(encoder.classes)
    return record
