"""The report's second half, for specialists: only the sections that apply to a certificate."""

from collections.abc import Iterator

from rpb_jax.certificates import StreamCertificate
from rpb_jax.certificates.base_certificate import state_table_units, tabulate_certificate
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.wording import get_terms
from rpb_jax.reports import run_figures
from rpb_jax.reports.ledger import make_confidence_section, make_ledger_section
from rpb_jax.reports.pieces import Section, drop_unused_columns, make_settings_section
from rpb_jax.reports.subject import Subject, SubjectCertificate

# The columns of a table of stages. Only those that a table has are explained under it.
_COLUMN_MEANINGS = {
    "n_train": "the examples that stage t trains on",
    "n_eval": "those that it is evaluated on, which its prior never saw",
    "error": "its error on them",
    "loss": "its mean loss on them",
    "excess": "that less γ times the loss of its reference",
    "KL": "how far training moved it from its prior",
    "KL/n": "how far training moved it from its prior, for each of those examples",
    "E_t": "the bound on the true excess",
    "B_t": "the bound by the paper's recursion",
    "held_out": "the bound from the batches after its own",
    "tightest": "the lowest bound that the evidence gives",
    "test": "what it showed on the test set, which is no guarantee",
}

# What a reader who has not seen the manual needs to know of each figure and method.
_ON_TRIVIAL_BOUNDS = (
    "A stage without a bound of its own has the trivial one, 1, which is not drawn."
)
_ON_PARTS = (
    "Each bar starts from what was measured, and adds what it costs that the sample is finite "
    "(confidence) and any other cost that is not zero, such as that of moving away from the prior. "
    "The parts interact, so each is the rise in the bound on top of those before it."
)
_ON_TRAINING = "What the learner reported while it trained. No bound reads it."
_ON_DATA_USE = (
    "A stage may be evaluated on its own chunk, since the bound pays for that, but never on what "
    "its prior has learnt from."
)
_ON_LOSS_VALUES = (
    "The mean loss is bounded by betting on its values, which are rounded up to a fine grid."
)
_ON_TWO_MODELS = (
    "Which model is better is the exact sign test on the examples where just one errs. "
    "The difference of their errors is bounded by betting."
)
_ON_UNTOUCHED_MODEL = (
    "The model's weights were also tested as they were given, with a share of the probability of "
    "failure that was fixed beforehand. Whichever of the two has the lower bound is certified."
)
_ON_CERTIFIED_POINT = (
    "Only the diamond is certified: its error is no higher, and the share that it answers no "
    "lower. Moving the threshold voids that."
)
_ON_THRESHOLDS = (
    "The thresholds were chosen on the same examples. That of a set or an interval is an order "
    "statistic. Any other comes from a list that a fifth of the examples, 5,000 at most, fixed: "
    "the others tested its thresholds in order, up to the first that failed."
)


def list_specialist_sections(subject: Subject) -> Iterator[Section]:
    """How the guarantees were computed: the method, the stages, training, δ and the settings."""
    certificate = subject.certificate
    yield Section("Method", _describe_method(certificate))
    is_pac_bayes = any(stage.kl is not None for stage in certificate.stages)
    if is_pac_bayes:
        yield _make_stages_section(certificate)
        yield from _list_bound_figures(certificate)
    training = run_figures.draw_training_curves(subject.curves)
    if training is not None:
        yield Section("Training", figure=training, file_stem="training", caption=_ON_TRAINING)
    if len(certificate.stages) > 1:
        revisits = bool(subject.settings.get("revisit"))
        yield Section(
            "Which data trained and which evaluated each stage",
            figure=run_figures.draw_data_use(certificate, revisits=revisits),
            file_stem="data",
            caption=_ON_DATA_USE,
        )
    if is_pac_bayes or isinstance(certificate, StreamCertificate):
        yield make_ledger_section(certificate)
    else:
        yield make_confidence_section(certificate)
    yield make_settings_section({**subject.settings, **certificate.versions})


def list_abstention_sections(certificate: SubjectCertificate) -> Iterator[Section]:
    """For the first screen: the error against the share answered, if the model may abstain."""
    for rule in certificate.rules:
        if not rule.curve:
            continue
        caption = "The line is what was seen at other thresholds, and is no guarantee. "
        caption += _ON_CERTIFIED_POINT if rule.is_met else "No point on it is certified."
        figure = run_figures.draw_abstention(rule, certificate.claims)
        yield Section("What abstaining buys", figure=figure, file_stem="answers", caption=caption)


def _describe_method(certificate: SubjectCertificate) -> list[str]:
    """Paragraphs on how the bounds came about."""
    if isinstance(certificate, StreamCertificate):
        return [
            f"A stream of {len(certificate.history):,} batches. Each stage trains on one batch, "
            "starting from the stage before, and is scored on that batch and the later ones. The "
            "bounds of all stages and dates hold together."
        ]
    if certificate.kind == "predictions":
        paragraphs = [_describe_test_set_bounds(certificate)]
        if any(claim.metric == "wins" for claim in certificate.claims):
            paragraphs.append(_ON_TWO_MODELS)
    elif certificate.stages[-1].kl is None:
        stage = certificate.stages[-1]
        paragraphs = [
            f"One network was trained on {stage.n_train:,} {get_terms(certificate).units}, and "
            f"tested on {stage.n_eval:,} others. {_describe_test_set_bounds(certificate)}"
        ]
    else:
        paragraphs = _describe_pac_bayes(certificate)
    if certificate.untouched is not None:
        paragraphs.append(_ON_UNTOUCHED_MODEL)
    if certificate.rules:
        paragraphs.append(_ON_THRESHOLDS)
    return paragraphs


def _describe_test_set_bounds(certificate: Certificate) -> str:
    """How a fixed classifier is bounded from examples that it never saw."""
    if any(share.claim == "betting_loss" for share in certificate.ledger):
        return f"{_ON_LOSS_VALUES} Any rate of mistakes is bounded by the exact binomial tail."
    return "Each rate is bounded by the exact binomial tail (Clopper–Pearson)."


def _describe_pac_bayes(certificate: Certificate) -> list[str]:
    """Paragraphs on a run's PAC-Bayes bound, with any drawn network or mean network."""
    last = certificate.stages[-1]
    paragraphs = [
        f"A PAC-Bayes bound (method: {certificate.method}). Training moves a distribution over "
        "the weights from a prior to a posterior, and the bound pays for how far it moved."
    ]
    if last.log_ratio is not None:
        paragraphs.append(
            "One network was drawn from the last posterior, once. In place of the KL it pays its "
            f"own log-ratio of posterior to prior density, {last.log_ratio:.2f}."
        )
    if last.values is not None:
        paragraphs.append(_ON_LOSS_VALUES)
    if certificate.mean_network is not None:
        paragraphs.append(certificate.mean_network.statement())
    return paragraphs


def _make_stages_section(certificate: SubjectCertificate) -> Section:
    """The table of stages with its legend, and a figure if several stages have a bound below 1."""
    table = drop_unused_columns(
        tabulate_certificate(certificate), _find_redundant_columns(certificate)
    )
    legend = [f"{name}: {_COLUMN_MEANINGS[name]}." for name in table[0] if name in _COLUMN_MEANINGS]
    legend += state_table_units(certificate)
    figure = None
    bounded_stages = sum(stage.tightest < 1 for stage in certificate.stages)
    if bounded_stages > 1:
        figure = run_figures.draw_bounds_by_stage(certificate)
        if bounded_stages < len(certificate.stages):
            legend.append(_ON_TRIVIAL_BOUNDS)
    caption = " ".join(legend)
    return Section(
        "Bounds by stage", figure=figure, file_stem="stages", table=table, caption=caption
    )


def _find_redundant_columns(certificate: SubjectCertificate) -> list[str]:
    """The headers of those columns in the table of stages that would tell nothing new."""
    redundant = []
    if all(stage.bound == stage.tightest for stage in certificate.stages):
        redundant.append("B_t")
    if isinstance(certificate, Certificate):
        # At γ = 0 the excess is the error itself.
        if all(stage.reference == "none" or stage.gamma == 0 for stage in certificate.stages):
            redundant += ["excess", "E_t"]
    elif not any(stage.n_held_out for stage in certificate.stages):
        redundant.append("held_out")
    return redundant


def _list_bound_figures(certificate: SubjectCertificate) -> Iterator[Section]:
    """For a stream its history, and for a run what its bounds are made of, if there is any."""
    if isinstance(certificate, StreamCertificate):
        if len(certificate.history) > 1:
            history = run_figures.draw_stream_history(certificate)
            yield Section("The certificate after each batch", figure=history, file_stem="history")
        return
    parts = run_figures.draw_parts_of_bounds(certificate)
    if parts is not None:
        title = "What the bounds are made of"
        yield Section(title, figure=parts, file_stem="parts", caption=_ON_PARTS)
