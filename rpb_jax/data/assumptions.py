"""The sentences in which a certificate says what it takes for granted about its data."""

from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.arrays import ArrayEncoding, choose_pixel_moments
from rpb_jax.data.encoding.choosing import depends_on_reserved_rows
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.messages import itemize
from rpb_jax.data.shuffling import Units


def describe_origin_of_classes(dataset: Dataset, n_classes: int, *, are_declared: bool) -> str:
    """Says where the classes come from: the user, the data set's definition, or its labels."""
    if are_declared:
        origin = "were declared by the user"
    elif dataset.classes is not None:
        origin = "are those that the data set defines"
    else:
        origin = "were read from the training labels and are taken as known beforehand"
    return f"The {n_classes:,} classes {origin}."


def describe_preprocessing(dataset: Dataset, encoder: Encoder, n_reserved: int) -> str:
    """Says which parts of the encoding were fitted, and on which rows.

    Args:
      dataset: The training data.
      encoder: Their encoder.
      n_reserved: How many first rows, or groups, it was fitted on; 0 if on other data.
    """
    encoding = encoder._encoding
    if depends_on_reserved_rows(encoding):
        fitted_parts = _name_fitted_parts(encoder)
        if n_reserved == 0:
            return f"{fitted_parts} given, and taken as fitted on other data."
        return (
            f"{fitted_parts} fitted on the first {n_reserved:,} shuffled {dataset.unit_noun}, on "
            "which no stage is evaluated."
        )
    if isinstance(encoding, PackedEncoding):
        return "Nothing in the making or the scaling of the inputs was fitted on this data."
    if encoder.mapping is not None:
        return "Nothing in the scaling of the features was fitted on this data."
    if isinstance(encoding, ArrayEncoding) and encoding.kind == "pixels":
        mean, deviation = choose_pixel_moments(dataset.pixel_moments)
        return (
            f"Pixels in [0, 1] are standardised with the constants {mean} and {deviation}, which "
            "are taken as fixed beforehand."
        )
    return "The inputs are used as given; nothing in their making was fitted on this data."


def _name_fitted_parts(encoder: Encoder) -> str:
    """Starts the sentence about a fitted encoding, as in "The inputs' scaling was"."""
    if encoder.has_statistics:
        return "Column types, scaling, categories, label statistics and the filling of gaps were"
    if isinstance(encoder._encoding, TableEncoding):
        return "Column types, scaling, categories and the filling of gaps were"
    if encoder.mapping is None:
        return "The inputs' scaling was"
    return "The features' scaling was"


def describe_units(dataset: Dataset, used: Units, n_units: int) -> list[str]:
    """Says what holds for a random subset, for groups and for subgroups, where there are any.

    Args:
      dataset: The training data.
      used: The independent units, rows or groups, that the run uses.
      n_units: How many units the data have.
    """
    sentences = []
    if len(used) < n_units:
        sentences.append(
            f"A random subset of {len(used):,} of the {n_units:,} {dataset.unit_noun} was used."
        )
    if dataset.groups is not None:
        sentences.append(
            f"The {len(used.rows):,} rows form {len(used):,} groups by "
            f"{dataset.group_column!r}, and the groups are taken as independent. Every claim "
            "is about a random row of a new group, every group weighing the same."
        )
    if dataset.subgroups:
        sentences.append(
            f"The subgroups of {itemize(dataset.subgroups)} were read from the training "
            "examples and are taken as known beforehand."
        )
    return sentences
