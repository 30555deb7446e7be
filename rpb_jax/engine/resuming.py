"""The second step for a stored run: its setup is read, and only what the user gave is compared."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, find_changed_entries
from rpb_jax.base.trees import are_within_tolerance, flatten_by_path
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Dataset, Encoder, Sample
from rpb_jax.data.labels import make_class_key
from rpb_jax.data.messages import itemize
from rpb_jax.data.sample import shuffle_dataset
from rpb_jax.engine import inputs, stages
from rpb_jax.engine.config import PLAN_SETTINGS, RunConfig
from rpb_jax.engine.configuring import apply_user_settings
from rpb_jax.engine.identity import hash_subgroups
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.learner_fields import hash_fields
from rpb_jax.engine.manifests import RunManifest, record_config
from rpb_jax.engine.planning import make_method_plan
from rpb_jax.engine.preparing import restore_units_and_reserved
from rpb_jax.engine.setup import Setup
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.training import own_functions
from rpb_jax.training.learner import Learner
from rpb_jax.training.losses import Loss

# Relative to an array's largest entry: above other hardware's rounding, below another start.
_START_TOLERANCE = 1e-2
_PRIOR_TOLERANCE = 1e-4


class AnotherRunError(RpbError):
    """What was given is not what the stored run began with. The message is the difference."""


class _ChangedSetting(NamedTuple):
    """A setting that a stored run had at one value, and that is now given at another."""

    name: str
    stored: object
    given: object


def restore_setup(
    given: Given,
    manifest: RunManifest,
    encoder: Encoder,
    network: Network,
    built_network: Network,
    prior: Posterior,
) -> Setup:
    """Rebuilds the setup that a stored run had. Nothing is fitted or decided again.

    Args:
      given: What the user gave to `train` this time. The data and the user's own functions are
        taken from it, and the rest is only compared.
      manifest: The stored manifest.
      encoder: The stored encoder.
      network: The user's model, or the built-in one, with the stored starting values.
      built_network: The same with the values that it brings itself.
      prior: The stored π_0.

    Raises:
      AnotherRunError: If the data, the model, the learner or a setting is not the stored run's.
    """
    stored_config = manifest.restore_config()
    loss = inputs.as_loss(given.loss, manifest.loss).for_labels(encoder.label_shape)
    if loss.name != manifest.loss:
        raise AnotherRunError(f"loss = {manifest.loss}, not {loss.name}")
    encoder.check_options(given.dataset.read_options)
    sample = restore_sample(given.dataset, manifest, encoder)
    if sample is None or sample.fingerprints != manifest.fingerprints:
        raise AnotherRunError("other data")
    _check_same_subgroups(manifest, sample)
    _check_same_start(given.model, manifest, network, built_network, loss)

    config = apply_user_settings(given.config or stored_config, given)
    in_units, reserving = restore_units_and_reserved(
        network, sample, loss, config.scaling, manifest.n_encoded
    )
    # A run that began without a regression's units may have kept no examples aside for them.
    if reserving.n_reserved <= manifest.plan.n_reserved:
        network = in_units
        sample = reserving
    if manifest.learner_fields is not None:
        network = _restore_first_weights(network, built_network)
    loss = loss.pinned(network)
    recipe = config.with_settings(**manifest.choices.settings).recipe
    learner = stages.choose_learner(given.learner, network, recipe, loss)

    config_record = record_config(config, network, loss)
    changes = list(_find_changed_settings(given, manifest, config, config_record))
    learner_name = None if given.learner is None else type(learner).__qualname__
    if learner_name != manifest.learner:
        changes.append(_ChangedSetting("learner", manifest.learner, learner_name))
    if changes:
        change = changes[0]
        was = "the default" if change.stored is None else change.stored
        raise AnotherRunError(f"{change.name} = {was}, not {change.given}")
    if manifest.learner_fields is not None:
        _check_same_learner(manifest, learner, prior)
    return Setup(manifest, sample, network, learner, prior, loss, given.model)


def restore_sample(dataset: Dataset, manifest: RunManifest, encoder: Encoder) -> Sample | None:
    """The data in the order and under the encoder of a stored run; None if they are others."""
    config_record = manifest.config or {}
    shuffled = shuffle_dataset(
        dataset,
        seed=manifest.seed,
        sample_size=config_record.get("sample_size"),
        classes=encoder.classes if manifest.declared_classes else None,
        regression=encoder.classes is None,
        rules=encoder.cell_rules,
        by_seed_alone=manifest.by_seed_alone,
        copy_rule=manifest.copy_rule,
        is_stored=True,
    )
    if shuffled.fingerprint != manifest.fingerprints["train"]:
        return None
    return shuffled.encode_with(encoder, manifest.n_encoded)


def _check_same_subgroups(manifest: RunManifest, sample: Sample) -> None:
    """Refuses other subgroup columns than the run's, and other values or rows in them."""
    questions = manifest.plan.questions
    stored = questions.subgroups if questions else {}
    if stored.keys() != sample.subgroups.keys():
        was = itemize(list(stored)) or "none"
        now = itemize(list(sample.subgroups)) or "none"
        raise AnotherRunError(f"subgroups = {was}, not {now}")
    hashes = hash_subgroups(sample)
    for column, coded in sample.subgroups.items():
        has_same_names = tuple(stored[column]) == tuple(coded.values)
        has_same_rows = manifest.subgroups is None or manifest.subgroups[column] == hashes[column]
        if not (has_same_names and has_same_rows):
            raise AnotherRunError(f"other subgroups in {column!r}")


def _restore_first_weights(stored: Network, built: Network) -> Network:
    """The network as a user's learner first got it. The stored one starts at the centre of π_0."""
    weights = built.with_random(flatten_by_path(stored.mean)).mean
    if stored.units is not None:
        weights = stored.units.convert_to_target(weights)
    return dataclasses.replace(stored, mean=weights)


def _check_same_learner(manifest: RunManifest, learner: Learner, stored_prior: Posterior) -> None:
    """Refuses a learner of the user's own that has other fields, or makes another π_0."""
    changed = [
        name for name, _, _ in find_changed_entries(manifest.learner_fields, hash_fields(learner))
    ]
    if changed:
        raise AnotherRunError(f"a learner that had another value of {itemize(changed)}")
    prior = stages.make_first_prior(manifest.key, learner)
    if manifest.plan.prior_grid is None:
        was = stored_prior.to_arrays()
        now = prior.to_arrays()
    else:  # The stored variance may be the one that stage 1 chose.
        was = flatten_by_path(stored_prior.mean)
        now = flatten_by_path(prior.mean)
    is_same = was.keys() == now.keys() and all(
        are_within_tolerance(was[path], now[path], _PRIOR_TOLERANCE) for path in was
    )
    if not is_same:
        raise AnotherRunError("a learner that made another first prior")


def _check_same_start(
    model: Model, manifest: RunManifest, stored: Network, built: Network, loss: Loss
) -> None:
    """Refuses a model that freezes other parameters than the run's, or starts from other weights.

    `stored` is the network with the run's starting values, and `built` that with the model's.
    """
    if model.frozen:
        random_in_only_one = (
            flatten_by_path(built.mean).keys() ^ flatten_by_path(stored.mean).keys()
        )
        if random_in_only_one:
            paths = itemize(sorted(random_in_only_one))
            raise AnotherRunError(f"other frozen parameters ({paths})")
    if model.is_built_in:
        return
    was = flatten_by_path(stored.all_params(stored.mean))
    now = flatten_by_path(built.all_params(built.mean))
    # A learner of the user's own may have moved the random weights, and a regression's units do.
    was_moved = manifest.learner is not None or (loss.regression and not built.brings_weights)
    compared_paths = flatten_by_path(stored.frozen["params"]) if was_moved else was
    if not all(
        are_within_tolerance(was[path], now[path], _START_TOLERANCE) for path in compared_paths
    ):
        raise AnotherRunError("other starting weights")


def _find_changed_settings(
    given: Given, manifest: RunManifest, config: RunConfig, config_record: Mapping[str, Any]
) -> Iterator[_ChangedSetting]:
    """Yields the settings that differ from the stored ones, unless they come to the same.

    `config` is the one that is asked for now, and `config_record` is that as plain data.
    """
    stored_plan = manifest.plan_alone or manifest.plan
    stored_record = manifest.config or {}
    ignored = {"model"}  # The model is known by its weights and outputs.
    if given.plan is not None:
        plan = make_method_plan(given, config, stored_plan.n, stored_plan.n_reserved)
        for difference in find_changed_entries(
            _outline_plan(stored_plan), _outline_plan(plan), "plan"
        ):
            yield _ChangedSetting(*difference)
    else:
        differs = any(stored_record.get(name) != config_record[name] for name in PLAN_SETTINGS)
        # A default may have been spelled out.
        if differs and _give_same_plan(config, manifest.restore_config(), stored_plan):
            ignored.update(PLAN_SETTINGS)
    if config.scaling == manifest.scaling:
        ignored.add("scaling")

    names = stored_record.keys() - ignored
    was = _select_for_comparing(stored_record, names)
    now = _select_for_comparing(config_record, names)
    for name, stored, asked in find_changed_entries(was, now):
        # A function that was stored without a hash may be any.
        is_function = own_functions.is_description(stored)
        only_adds_hash = is_function and str(asked).startswith(f"{stored} ")
        if not only_adds_hash:
            yield _ChangedSetting(name, stored, asked)


def _give_same_plan(one: RunConfig, other: RunConfig, stored_plan: Plan) -> bool:
    """Whether two configs plan alike for the stored plan's examples, `best_of` apart."""
    first, second = (
        dataclasses.replace(config, best_of=1).plan(stored_plan.n, stored_plan.n_reserved)
        for config in (one, other)
    )
    return first == second


def _select_for_comparing(
    config_record: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """The named settings, without what may differ between two calls that mean the same."""
    selected = {name: value for name, value in config_record.items() if name in names}
    if selected.get("pilot"):
        # It lists which settings were spelled out, and those are compared themselves.
        selected["pilot"] = selected["pilot"] | {"keeps": None}
    if selected.get("classes"):
        selected["classes"] = [make_class_key(label) for label in selected["classes"]]
    return selected


def _outline_plan(plan: Plan) -> dict[str, Any]:
    """What a method decides of a plan, as plain data.

    The bets and the shares of further claims are left out, since a run adds them afterwards.
    """
    stage_shares = [share for share in plan.ledger.shares if share.stage and share.index is None]
    total_delta = sum(share.delta for share in stage_shares)
    randomized_stages = [stage for stage in plan.stages if not stage.deterministic]
    outline = {
        "method": plan.method,
        "draws": plan.draws,
        "classifier": plan.classifier,
        "prior_grid": plan.prior_grid,
        "delta": plan.ledger.delta,
        "delta_mc": plan.ledger.delta_mc,
        "stages": [
            (stage.train, stage.evaluate, stage.reference, stage.gamma) for stage in plan.stages
        ],
        "shares": [round(share.delta / total_delta, 9) for share in stage_shares],
        "betting": [bool(stage.loss_bets or stage.excess_bets) for stage in randomized_stages],
    }
    return as_plain(outline)
