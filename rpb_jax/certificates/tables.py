"""A certificate's tables as rows of text, the header first."""

from rpb_jax.certificates.certificate import Certificate, terms_of
from rpb_jax.certificates.stream_records import StreamCertificate
from rpb_jax.certificates.wording import rounded_up

Rows = list[tuple[str, ...]]


def stage_rows(certificate: Certificate | StreamCertificate) -> Rows:
    """Every stage's sizes, evidence and bounds."""
    if isinstance(certificate, StreamCertificate):
        return _stream_rows(certificate)
    header = (*_first_columns(certificate), "excess", "KL/n", "E_t", "B_t", "tightest", "test")
    return [header] + [
        (
            *map(str, (t, stage.n_train, stage.n_eval)),
            number(None if stage.counts is None else stage.counts.posterior_error),
            number(stage.empirical_excess),
            number(stage.kl / stage.n_eval if stage.kl is not None and stage.n_eval else None),
            "-" if stage.excess_bound is None else rounded_up(stage.excess_bound),
            *map(rounded_up, (stage.bound, stage.tightest)),
            number(stage.test_error),
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]


def units_note(certificate: Certificate | StreamCertificate) -> list[str]:
    """A line for below the table, if its figures are not in the loss's own units."""
    scale = terms_of(certificate).scale
    return [] if scale == 1 else [f"The stages' losses and bounds are divided by {scale:g}."]


def number(value: float | None) -> str:
    """A measured value, or a dash."""
    return "-" if value is None else f"{value:.4f}"


def _first_columns(certificate: Certificate | StreamCertificate) -> tuple[str, ...]:
    return "t", "n_train", "n_eval", "error" if terms_of(certificate).loss is None else "loss"


def _stream_rows(certificate: StreamCertificate) -> Rows:
    header = (*_first_columns(certificate), "KL", "B_t", "held_out", "tightest", "test", "")
    return [header] + [
        (
            *map(str, (t, stage.n_train, stage.n_eval)),
            number(stage.counts.posterior_error if stage.n_eval else None),
            f"{stage.kl:.1f}",
            *map(rounded_up, (stage.bound, stage.held_out_bound, stage.tightest)),
            number(stage.test_error),
            "best"
            if t == certificate.best_stage and not certificate.alarms
            else "retired" * stage.retired,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]
