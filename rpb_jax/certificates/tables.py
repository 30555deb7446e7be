"""A certificate's tables as rows of text, the header first."""

from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.stream_records import StreamCertificate
from rpb_jax.certificates.wording import rounded_up

Rows = list[tuple[str, ...]]


def stage_rows(certificate: Certificate | StreamCertificate) -> Rows:
    """Every stage's sizes, evidence and bounds."""
    if isinstance(certificate, StreamCertificate):
        return _stream_rows(certificate)
    header = ("t", "n_train", "n_eval", "error", "excess", "KL/n", "E_t", "B_t", "tightest", "test")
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


def number(value: float | None) -> str:
    """A measured value, or a dash."""
    return "-" if value is None else f"{value:.4f}"


def _stream_rows(certificate: StreamCertificate) -> Rows:
    header = ("t", "n_train", "n_eval", "error", "KL", "B_t", "held_out", "tightest", "test", "")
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
