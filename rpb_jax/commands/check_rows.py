"""What `check` does with new rows, whether the certificate is a run's or of stored predictions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate, get_headline_claim
from rpb_jax.certificates.decisions import Marks
from rpb_jax.certificates.outcomes import Outcomes
from rpb_jax.data import Reading, roles, shuffling
from rpb_jax.data.dataset import read_given_groups
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import itemize
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Table

# The one metric that can be tested without labels: the part of the rows that is answered.
METRIC_WITHOUT_LABELS = "answered"


class Observation(NamedTuple):
    """What was seen on new data.

    Attributes:
      reading: The account of how they were read: their rows, columns and form.
      outcomes: By the name that the claims give each model, what it did on each independent row.
    """

    reading: Reading
    outcomes: dict[str, Outcomes]


def has_claim_without_labels(certificate: BaseCertificate) -> bool:
    """Whether any of its claims can be tested on rows that have no labels."""
    return any(claim.metric == METRIC_WITHOUT_LABELS for claim in certificate.claims)


def choose_unlabelled_rows(
    certificate: BaseCertificate, x: Inputs, groups: ArrayLike | None, seed: int
) -> np.ndarray:
    """Returns the positions of all rows, or of one of each group if the certificate has groups.

    The groups are the given ones, or else the table's column of the certified name.
    """
    rows = np.arange(len(x))
    if certificate.unit is None:
        return rows
    group_key = make_column_key(certificate.unit)
    if groups is not None:
        coded = read_given_groups(groups, len(x), "groups")
    elif isinstance(x, Table) and group_key in x.raw.by_key:
        coded = roles.parse_groups(x.raw, group_key)
    else:
        raise ask_for_groups(certificate)
    return choose_one_of_each_group(rows, coded, seed)


def choose_one_of_each_group(rows: np.ndarray, groups: Coded, seed: int) -> np.ndarray:
    """Returns one random row of each group among `rows`."""
    return shuffling.shuffle_units(rows, groups, seed, "check").representatives


def ask_for_groups(certificate: BaseCertificate) -> RpbError:
    """Returns the error for rows that lack the groups which the certificate is about."""
    return RpbError(
        f"the certificate is about groups ({certificate.unit}): give those of these rows"
    )


def make_unlabelled_outcomes(
    certificate: BaseCertificate, is_answered: np.ndarray
) -> dict[str, Outcomes]:
    """Returns outcomes that tell only which rows were answered.

    Without labels no answer is known to be right, so each is recorded as wrong. Only the claim on
    the share of answered rows may be tested on the result.
    """
    is_wrong = np.ones_like(is_answered)
    marks = Marks(is_wrong=is_wrong, is_answered=is_answered, is_covered=~is_wrong)
    return {
        get_headline_claim(certificate).classifier: Outcomes(is_wrong.astype(float), marks=marks)
    }


def select_claimed_subgroups(
    certificate: BaseCertificate, subgroups: Mapping[str, Coded]
) -> dict[str, Coded]:
    """Returns the subgroup columns that the claims are about, spelt as the claims spell them."""
    by_key = {make_column_key(name): column for name, column in subgroups.items()}
    claimed = dict.fromkeys(name for claim in certificate.claims for name in claim.subgroup or ())
    absent = [name for name in claimed if make_column_key(name) not in by_key]
    if absent:
        raise RpbError(f"some claims are about subgroups: give those of {itemize(absent)} too")
    return {name: by_key[make_column_key(name)] for name in claimed}
