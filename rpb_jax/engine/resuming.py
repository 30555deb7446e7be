"""The second step for a stored run: its setup is read, and only what the user gave is compared."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, differences
from rpb_jax.base.trees import alike, by_path
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Dataset, Encoder, Sample
from rpb_jax.data.labels import class_key
from rpb_jax.data.messages import listing
from rpb_jax.data.sample import shuffle
from rpb_jax.engine import inputs, stages
from rpb_jax.engine.config import PLAN_SETTINGS, RunConfig
from rpb_jax.engine.identity import hash_subgroups
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.learner_fields import hash_fields
from rpb_jax.engine.manifests import RunManifest, config_record
from rpb_jax.engine.preparing import as_begun
from rpb_jax.engine.setup import Setup, config_as_asked, plan_of
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.training import own_functions
from rpb_jax.training.learner import Learner
from rpb_jax.training.losses import Loss

# Relative to an array's largest entry: above other hardware's rounding, below another start.
_SAME_START = 1e-2
_SAME_PRIOR = 1e-4


class AnotherRunError(RpbError):
    """What was given is not what the stored run began with. The message is the difference."""


def resume(
    given: Given,
    manifest: RunManifest,
    encoder: Encoder,
    network: Network,
    built: Network,
    prior: Posterior,
) -> Setup:
    """The setup that a stored run had. Nothing is fitted or decided again.

    Args:
      given: From `inputs.read`. Of it, the data and the user's own functions are used.
      manifest: The stored manifest.
      encoder: The stored encoder.
      network: The user's model, or the built-in one, with the stored starting values.
      built: The same with the values that it brings itself.
      prior: The stored π_0.
    """
    stored_config = manifest.run_config()
    loss = inputs.as_loss(given.loss, manifest.loss).for_labels(encoder.label_shape)
    if loss.name != manifest.loss:
        raise AnotherRunError(f"loss = {manifest.loss}, not {loss.name}")
    encoder.check_options(given.dataset.read_options)
    sample = stored_sample(given.dataset, manifest, encoder)
    if sample is None or sample.fingerprints != manifest.fingerprints:
        raise AnotherRunError("other data")
    _check_same_subgroups(manifest, sample)
    _check_same_start(given.model, manifest, network, built, loss)
    config = config_as_asked(given.config or stored_config, given)
    in_units, reserving = as_begun(network, sample, loss, config.scaling, manifest.n_encoded)
    # A run that began without a regression's units may have kept no examples aside for them.
    if reserving.n_reserved <= manifest.plan.n_reserved:
        network = in_units
        sample = reserving
    if manifest.learner_fields is not None:
        network = _restore_first_weights(network, built)
    loss = loss.pinned(network)
    recipe = config.with_settings(**manifest.choices.settings).recipe
    learner = stages.learner_for(given.learner, network, recipe, loss)
    own_learner = None if given.learner is None else type(learner).__qualname__
    changes = [
        *_other_settings(given, manifest, config, config_record(config, network, loss)),
        *differences(manifest.learner, own_learner, "learner"),
    ]
    if changes:
        where, was, now = changes[0]
        raise AnotherRunError(f"{where} = {'the default' if was is None else was}, not {now}")
    if manifest.learner_fields is not None:
        _check_same_learner(manifest, learner, prior)
    return Setup(manifest, sample, network, learner, prior, loss, given.model)


def stored_sample(dataset: Dataset, manifest: RunManifest, encoder: Encoder) -> Sample | None:
    """The data as the run saw them, in its order and under its encoder; None for other data."""
    shuffled = shuffle(
        dataset,
        seed=manifest.seed,
        sample_size=(manifest.config or {}).get("sample_size"),
        classes=encoder.classes if manifest.declared_classes else None,
        regression=encoder.classes is None,
        rules=encoder.cell_rules,
        by_seed_alone=manifest.by_seed_alone,
        copy_rule=manifest.copy_rule,
        is_stored=True,
    )
    if shuffled.fingerprint != manifest.fingerprints["train"]:
        return None
    return shuffled.encoded_by(encoder, manifest.n_encoded)


def _check_same_subgroups(manifest: RunManifest, sample: Sample) -> None:
    questions = manifest.plan.questions
    asked = questions.subgroups if questions else {}
    if asked.keys() != sample.subgroups.keys():
        was = listing(list(asked)) or "none"
        now = listing(list(sample.subgroups)) or "none"
        raise AnotherRunError(f"subgroups = {was}, not {now}")
    hashes = hash_subgroups(sample)
    for column, coded in sample.subgroups.items():
        has_same_names = tuple(asked[column]) == tuple(coded.values)
        has_same_rows = manifest.subgroups is None or manifest.subgroups[column] == hashes[column]
        if not (has_same_names and has_same_rows):
            raise AnotherRunError(f"other subgroups in {column!r}")


def _restore_first_weights(stored: Network, built: Network) -> Network:
    """The network as a user's learner first got it. The stored one starts at the centre of π_0."""
    weights = built.with_random(by_path(stored.mean)).mean
    if stored.units is not None:
        weights = stored.units.own(weights)
    return dataclasses.replace(stored, mean=weights)


def _check_same_learner(manifest: RunManifest, learner: Learner, stored: Posterior) -> None:
    """Refuses a learner of the user's own that has other fields, or makes another π_0."""
    changed = [name for name, *_ in differences(manifest.learner_fields, hash_fields(learner))]
    if changed:
        raise AnotherRunError(f"a learner that had another value of {listing(changed)}")
    prior = stages.first_prior(manifest.key, learner)
    if manifest.plan.prior_grid is None:
        was = stored.to_arrays()
        now = prior.to_arrays()
    else:  # The stored variance may be the one that stage 1 chose.
        was = by_path(stored.mean)
        now = by_path(prior.mean)
    if was.keys() != now.keys() or not all(alike(was[p], now[p], _SAME_PRIOR) for p in was):
        raise AnotherRunError("a learner that made another first prior")


def _check_same_start(
    model: Model, manifest: RunManifest, stored: Network, built: Network, loss: Loss
) -> None:
    if model.frozen and (paths := by_path(built.mean).keys() ^ by_path(stored.mean)):
        raise AnotherRunError(f"other frozen parameters ({listing(sorted(paths))})")
    if model.is_built_in:
        return
    was = by_path(stored.all_params(stored.mean))
    now = by_path(built.all_params(built.mean))
    # A learner of the user's own may have moved the random weights, and a regression's units do.
    was_moved = manifest.learner is not None or (loss.regression and not built.brings_weights)
    compared = by_path(stored.frozen["params"]) if was_moved else was
    if not all(alike(was[path], now[path], _SAME_START) for path in compared):
        raise AnotherRunError("other starting weights")


def _other_settings(
    given: Given, manifest: RunManifest, config: RunConfig, record: dict[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """The settings that differ from the stored ones, unless they come to the same."""
    plan, stored = manifest.plan_alone or manifest.plan, manifest.config or {}
    size = plan.n, plan.n_reserved
    same = {"model"}  # The model is known by its weights and outputs.
    if given.plan is not None:
        yield from differences(_outline(plan), _outline(plan_of(given, config, *size)), "plan")
    elif any(stored.get(name) != record[name] for name in PLAN_SETTINGS):
        # A default may have been spelled out.
        now_planned = dataclasses.replace(config, best_of=1).plan(*size)
        if now_planned == dataclasses.replace(manifest.run_config(), best_of=1).plan(*size):
            same |= set(PLAN_SETTINGS)
    if config.scaling == manifest.scaling:
        same.add("scaling")
    was, now = (_comparable(each, stored.keys() - same) for each in (stored, record))
    for where, one, other in differences(was, now):
        # A function that was stored without a hash may be any.
        if not (own_functions.is_description(one) and str(other).startswith(f"{one} ")):
            yield where, one, other


def _comparable(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    found = {name: value for name, value in config.items() if name in names}
    if found.get("pilot"):
        found["pilot"] = found["pilot"] | {"keeps": None}
    if found.get("classes"):
        found["classes"] = list(map(class_key, found["classes"]))
    return found


def _outline(plan: Plan) -> dict[str, Any]:
    """What a method decides of a plan. The bets are added later, and so are further shares."""
    own = [share for share in plan.ledger.shares if share.stage and share.index is None]
    whole = sum(share.delta for share in own)
    outline = {
        name: getattr(plan, name) for name in ("method", "draws", "classifier", "prior_grid")
    }
    return as_plain(
        outline
        | {"delta": plan.ledger.delta, "delta_mc": plan.ledger.delta_mc}
        | {"stages": [(s.train, s.evaluate, s.reference, s.gamma) for s in plan.stages]}
        | {"shares": [round(share.delta / whole, 9) for share in own]}
        | {
            "betting": [
                bool(s.loss_bets or s.excess_bets) for s in plan.stages if not s.deterministic
            ]
        }
    )
