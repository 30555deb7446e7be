"""A certificate as text: the table of stages and what it means."""

from collections.abc import Sequence

from rpb_jax.certificates.certificate import Certificate, rounded_up
from rpb_jax.certificates.stream import StreamCertificate

_STREAM_HEADER = (
    "t",
    "n_train",
    "n_eval",
    "error",
    "KL",
    "B_t",
    "held_out",
    "tightest",
    "test",
    "",
)
_HEADER = ("t", "n_train", "n_eval", "error", "excess", "KL/n", "E_t", "B_t", "tightest", "test")


def describe(certificate: Certificate) -> str:
    """The table, then any separate statement, and last the guarantee."""
    rows = [
        (
            str(t),
            str(stage.n_train),
            str(stage.n_eval),
            _number(stage.counts and stage.counts.posterior_error),
            _number(stage.empirical_excess),
            _number(stage.kl / stage.n_eval if stage.kl is not None and stage.n_eval else None),
            "-" if stage.excess_bound is None else rounded_up(stage.excess_bound),
            rounded_up(stage.bound),
            rounded_up(stage.tightest),
            _number(stage.test_error),
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]
    lines = [_aligned([_HEADER, *rows]), ""]
    if certificate.mean_network is not None:
        lines += [certificate.mean_network.statement(), ""]
    return "\n".join([*lines, certificate.statement()])


def describe_stream(certificate: StreamCertificate) -> str:
    """Every stage's current bounds, and the guarantee of the best."""
    rows = [
        (
            str(t),
            str(stage.n_train),
            str(stage.n_eval),
            _number(stage.counts.posterior_error if stage.n_eval else None),
            f"{stage.kl:.1f}",
            *map(rounded_up, (stage.bound, stage.held_out_bound, stage.tightest)),
            _number(stage.test_error),
            "best" if t == certificate.best_stage else "retired" * stage.retired,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]
    batches, n = len(certificate.history), certificate.history[-1].n_seen
    deploy = f"After batch {batches} and {n} examples, deploy stage {certificate.best_stage}."
    return "\n".join([_aligned([_STREAM_HEADER, *rows]), "", deploy, certificate.statement()])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
