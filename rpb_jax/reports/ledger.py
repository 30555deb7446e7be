"""The report's account of how the probability of failure is shared among the inequalities."""

import collections
from typing import NamedTuple

from rpb_jax.certificates import StreamCertificate
from rpb_jax.certificates.base_certificate import Rows
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.ledger import EVENTS, Use
from rpb_jax.certificates.wording import UNTOUCHED, get_terms
from rpb_jax.reports.pieces import Section, drop_unused_columns
from rpb_jax.reports.subject import SubjectCertificate

_BOUNDED_QUANTITIES: dict[Use, str] = {
    "not_reference_only": "how often it is not the reference alone that errs",
    "posterior_errs": "how often the posterior errs",
    "posterior_only": "how often the posterior errs and the reference does not",
    "bernstein_excess": "the excess loss, by the unexpected Bernstein inequality",
    "betting_loss": "the loss, by betting",
    "betting_excess": "the excess loss, by betting",
    "reference_test_set": "the reference's loss, from examples that it never saw",
    "holdout": "one fixed classifier's loss, from examples that it never saw",
    "claim": "one of the other guarantees above",
}
_ON_SHARES = (
    "The guarantees rest on the inequalities below, each of which may fail with the probability "
    "that is its share."
)


class _LedgerRow(NamedTuple):
    """The shares of δ and δ′ that one inequality of a stage gets."""

    stage: int
    inequality: str
    delta: float
    delta_mc: float


def make_ledger_section(certificate: SubjectCertificate) -> Section:
    """A table of each inequality's share. Inequalities that are alike share a row."""
    rows = _list_ledger_rows(certificate)
    table: Rows
    is_split = _spends_delta_mc_on_draws(certificate)
    if is_split:
        table = [("stage", "inequality", "δ", "δ′")]
        total = (
            f"The shares sum to at most δ = {certificate.delta:.4g} for the sampling of examples "
            f"and δ′ = {certificate.delta_mc:.4g} for the sampling of classifiers."
        )
    else:
        table = [("stage", "inequality", "share")]
        total = f"The shares sum to at most {certificate.delta + certificate.delta_mc:.4g}."
    for row, count in collections.Counter(rows).items():
        name = row.inequality if count == 1 else f"{row.inequality}, each of {count:,}"
        amounts = [row.delta, row.delta_mc] if is_split else [row.delta + row.delta_mc]
        table.append((str(row.stage), name, *(f"{amount:.3g}" for amount in amounts)))

    has_one_stage = len(certificate.stages) < 2 and len({row.stage for row in rows}) < 2
    table = drop_unused_columns(table, ["stage"] if has_one_stage else [])
    caption = _explain_inequalities(certificate)
    return Section("Ledger", [f"{_ON_SHARES} {total}"], table=table, caption=caption)


def make_confidence_section(certificate: Certificate) -> Section:
    """The same shares in plain words, for a hold-out or stored predictions."""
    noun = get_terms(certificate).noun
    shares = []
    for share in certificate.ledger:
        guarantee = "a further claim" if share.claim == "claim" else f"the {noun}"
        if certificate.untouched is not None:
            owner = UNTOUCHED if share.stage == 0 else "trained network"
            guarantee += f", for the {owner}"
        shares.append((guarantee, share.delta + share.delta_mc))
    table: Rows = [("guarantee", "how many", "each may fail with probability")]
    for (guarantee, probability), count in collections.Counter(shares).items():
        table.append((guarantee, f"{count:,}", f"{probability:.3g}"))
    text = (
        "Each guarantee may fail with a probability that was fixed beforehand. These sum to at "
        f"most {certificate.delta + certificate.delta_mc:.4g}."
    )
    return Section("How the confidence is shared", [text], table=table)


def _list_ledger_rows(certificate: SubjectCertificate) -> list[_LedgerRow]:
    """A run's ledger; or for a stream, which has none, each stage's whole share."""
    if not isinstance(certificate, StreamCertificate):
        return [
            _LedgerRow(share.stage, share.claim, share.delta, share.delta_mc)
            for share in certificate.ledger
        ]
    rows = []
    for t in range(1, len(certificate.stages) + 1):
        weight = certificate.budget.weight(t)
        delta = certificate.delta * weight
        delta_mc = certificate.delta_mc * weight
        rows.append(_LedgerRow(t, "all, at all dates", delta, delta_mc))
    return rows


def _spends_delta_mc_on_draws(certificate: SubjectCertificate) -> bool:
    """Whether a step of its own pays for the sampling of classifiers. If not, δ′ joins δ."""
    if certificate.classifier != "randomized":
        return False
    if isinstance(certificate, StreamCertificate):
        return certificate.budget.inequality == "split_kl"
    return any(share.claim in (*EVENTS, "bernstein_excess") for share in certificate.ledger)


def _explain_inequalities(certificate: SubjectCertificate) -> str:
    """A sentence for each kind of inequality in a run's ledger."""
    if isinstance(certificate, StreamCertificate):
        return ""
    uses = dict.fromkeys(share.claim for share in certificate.ledger)
    return " ".join(f"{use} bounds {_BOUNDED_QUANTITIES[use]}." for use in uses)
