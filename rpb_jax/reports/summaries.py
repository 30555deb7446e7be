"""The section that opens a report on several runs: a sweep, seeds, or any directories."""

from collections.abc import Sequence

from rpb_jax.certificates.base_certificate import Rows, state_scaling
from rpb_jax.certificates.wording import ZERO_ONE_NAME, format_percent, get_terms
from rpb_jax.reports import run_figures
from rpb_jax.reports.pieces import Section, drop_unused_columns
from rpb_jax.reports.subject import Subject, SubjectCertificate
from rpb_jax.reports.sweep import Spread, Sweep
from rpb_jax.reports.sweep_figures import draw_sweep

_ON_PICKING = (
    "Each certificate holds on its own. To pick the best of r on the same data, each must be "
    "allowed to fail only 1/r as often, and all must be fixed before any is evaluated."
)


def summarize_sweep(sweep: Sweep) -> Section:
    """A sweep's means over seeds, and the remarks on its runs."""
    return Section(
        f"The sweep in {sweep.workdir}",
        figure=draw_sweep(sweep),
        file_stem="sweep",
        table=sweep.table(),
        caption=" ".join(sweep.remarks()),
    )


def summarize_subjects(subjects: Sequence[Subject], *, are_seeds: bool) -> Section:
    """Several certificates side by side, with their means if they differ in the seed alone."""
    certificates = [subject.certificate for subject in subjects]
    paragraphs = []
    caption = _ON_PICKING
    if are_seeds:
        paragraphs = _state_means_over_seeds(certificates)
        if all(getattr(each, "best_of", 1) >= len(subjects) for each in certificates):
            caption = "These certificates hold together, so the best of them may be used."
    return Section(
        "Comparison",
        paragraphs,
        figure=run_figures.draw_subjects(subjects),
        file_stem="comparison",
        table=_tabulate_subjects(subjects),
        caption=caption,
    )


def _state_means_over_seeds(certificates: Sequence[SubjectCertificate]) -> list[str]:
    """Sentences with the mean and the standard deviation of these runs' bounds."""
    bound = Spread.of([each.bound for each in certificates])
    tightest = Spread.of([each.tightest for each in certificates])
    if certificates[0].is_holdout:
        means = f"the certified bound is {tightest}"
    else:
        means = f"B_T is {bound} and the certified bound {tightest}"
    return [
        f"Over these {len(certificates)} seeds, {means} (mean ± standard deviation).",
        *state_scaling(certificates[0], "These means"),
    ]


def _tabulate_subjects(subjects: Sequence[Subject]) -> Rows:
    """A row for each directory in the report, without the columns that say nothing of any."""
    table: Rows = [
        ("", "directory", "certified", "B_T", "test", "confidence", "method", "loss", "groups")
    ]
    for subject in subjects:
        certificate = subject.certificate
        terms = get_terms(certificate)
        has_one_bound = certificate.is_holdout or certificate.bound == certificate.tightest
        row = (
            "ALARM" if certificate.alarms else "",
            subject.short_name,
            terms.format_bound(certificate.tightest),
            "-" if has_one_bound else terms.format_bound(certificate.bound),
            "-" if certificate.test_error is None else terms.format_mean(certificate.test_error),
            format_percent(certificate.confidence),
            certificate.method,
            certificate.loss,
            certificate.unit or "",
        )
        table.append(row)
    are_all_errors = all(subject.certificate.loss == ZERO_ONE_NAME for subject in subjects)
    return drop_unused_columns(table, ["loss"] if are_all_errors else [])
