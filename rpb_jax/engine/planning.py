"""Makes a run's plan from its config: the method's stages, the bets and the claims."""

import dataclasses
from typing import Any

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import asking
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.data.copies import shrink_last_chunk
from rpb_jax.engine.config import AIM_SETTINGS, RunConfig
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.offsets import parse_target_aim
from rpb_jax.engine.pilot import Choices
from rpb_jax.engine.preparing import count_seen_by_model
from rpb_jax.networks.network import Network
from rpb_jax.training.losses import Loss


def collect_questions(config: RunConfig, sample: Sample) -> Questions:
    """The claims that the config asks for, and its aims: levels that a threshold is to meet.

    A target, such as a recall of 80%, adds the claim that shows whether it was met.
    """
    classes = sample.encoder.classes
    metrics = config.metrics
    target = None
    if config.pilot is not None and config.pilot.target is not None:
        target = parse_target_aim(config.pilot.target, classes)
        assert classes is not None and target.label is not None
        metrics = (*metrics, f"{target.metric}:{classes[target.label]}")
    subgroups = {column: coded.values for column, coded in sample.subgroups.items()}
    aims = {name: getattr(config, name) for name in AIM_SETTINGS}
    asked = asking.questions(metrics, classes or (), subgroups, **aims)
    return dataclasses.replace(asked, target=target)


def make_method_plan(
    given: Given, config: RunConfig, n: int, n_reserved: int, error_guess: float | None = None
) -> Plan:
    """The plan of the user's own method, or else of the config's.

    Args:
      given: Has the user's own method, if there is one.
      config: Has the built-in method and its settings.
      n: The number of examples that count.
      n_reserved: How many first examples no stage may be evaluated on.
      error_guess: A guess of the error from those examples alone, which centres the bets.
    """

    def fit_split(split: Any) -> Any:
        # Chunk sizes may add up to all the rows, of which fewer count if some are copies.
        return split if config.sample_size else shrink_last_chunk(split, given.dataset, n)

    if given.plan is None:
        config = dataclasses.replace(config, split=fit_split(config.split))
        return config.plan(n, n_reserved, error_guess)
    keywords = dict(getattr(given.plan, "keywords", {}))
    if "split" in keywords:
        keywords["split"] = fit_split(keywords["split"])
    keywords["n_reserved"] = n_reserved
    plan = given.plan(n, **keywords)
    check_instance("the result of plan", plan, Plan)
    return dataclasses.replace(plan, best_of=max(plan.best_of, config.best_of))


def make_draft_plan(given: Given, config: RunConfig, sample: Sample, questions: Questions) -> Plan:
    """The plan that the run would follow without a pilot.

    The pilot, a trial training on the first examples that chooses settings, is shown this plan.
    """
    plan = make_method_plan(given, config, len(sample.train), sample.n_reserved)
    return plan.asking(questions)


def make_final_plan(
    given: Given,
    config: RunConfig,
    choices: Choices,
    questions: Questions,
    network: Network,
    sample: Sample,
    loss: Loss,
) -> Plan:
    """The run's plan, with its bets, its claims and any test of the untouched model.

    It evaluates on no example that the encoder or the pilot has seen.
    """
    if questions.aims and loss.regression:
        _check_predicts_one_number(network, loss)
    n_reserved = max(sample.n_reserved, choices.n_read)
    plan = make_method_plan(given, config, len(sample.train), n_reserved, choices.error_guess)
    if loss.is_real_valued(network):
        plan = plan.keeping_values(choices.error_guess, choices.variance_guess)
    plan = plan.asking(questions)
    if plan.first_evaluated < choices.n_read:
        raise RpbError(
            f"the pilot has read the first {choices.n_read} examples, but the plan evaluates from "
            f"example {plan.first_evaluated} on: evaluate on none of the n_reserved it is given"
        )
    return _add_untouched_test(plan, given, config, network, sample)


def _check_predicts_one_number(network: Network, loss: Loss) -> None:
    if loss.label_shape or loss.arguments(network)[0].size > 1:
        raise RpbError(
            "--coverage gives intervals for a model that predicts one number: leave it out"
        )


def _add_untouched_test(
    plan: Plan, given: Given, config: RunConfig, network: Network, sample: Sample
) -> Plan:
    """Spends the config's `untouched_share` on a bound for the model's weights as they came.

    Where that is not possible, a preset's share is dropped and a user's is refused.
    """
    # A plan or a learner of the user's own keeps its budget, and may start from other weights.
    is_built_in = given.plan is None and given.learner is None
    is_possible = is_built_in and network.brings_weights and plan.is_one_network
    if config.untouched_share and is_possible:
        n_seen = count_seen_by_model(plan, network, sample)
        return plan.testing_untouched(config.untouched_share, n_seen)
    if given.settings.get("untouched_share"):
        raise RpbError(
            "untouched_share is for a model that brings all its weights, with the built-in plans "
            "and learner, under --method=holdout or --classifier=single: leave it out"
        )
    return plan
