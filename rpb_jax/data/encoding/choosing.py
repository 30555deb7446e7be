"""Which encoding each kind of inputs gets, and whether that encoding depends on the data."""

import numpy as np

from rpb_jax.data.encoding.arrays import (
    ArrayEncoding,
    MatrixEncoding,
    PixelMoments,
    is_image_array,
)
from rpb_jax.data.encoding.encoder import Encoding
from rpb_jax.data.encoding.feature import Fitting
from rpb_jax.data.encoding.label_statistics import Targets
from rpb_jax.data.encoding.numbers import count_affordable_bins, is_too_wide_for_bins
from rpb_jax.data.encoding.packed import PackedEncoding
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.inputs import Inputs, SeveralInputs
from rpb_jax.data.table import Table


def fit_encoding(
    x: Inputs, fitting: Fitting, targets: Targets | None, pixel_moments: PixelMoments
) -> Encoding:
    """Chooses the encoding that suits these inputs, and fits it on the reserved rows alone.

    Args:
      x: All inputs, after any feature map. So they are no longer pictures.
      fitting: The reserved rows, and the settings.
      targets: The labels of the reserved rows, if a table is to get label statistics.
      pixel_moments: The constants with which images are standardized.
    """
    if isinstance(x, Table):
        are_all_texts = all(column.declared_text for column in x.columns.values())
        # The weight only balances texts against other columns.
        text_weight = 1.0 if are_all_texts else fitting.text_weight
        fitting = fitting._replace(n_columns=len(x.columns), text_weight=text_weight)
        return TableEncoding.fit(x, fitting, targets)
    if isinstance(x, SeveralInputs):
        return PackedEncoding.of(x, pixel_moments if fitting.scaling == "auto" else None)
    assert isinstance(x, np.ndarray)
    if fitting.map_kind:
        return ArrayEncoding.fit_on_features(x, fitting)
    if fitting.scaling == "none":
        return ArrayEncoding.without_scaling(x)
    if is_image_array(x):
        return ArrayEncoding.for_pixels(x, pixel_moments)
    is_matrix = x.ndim == 2
    if is_matrix and count_affordable_bins(fitting.bins, x.shape[1]) > 0:
        return MatrixEncoding.fit(x, fitting._replace(n_columns=x.shape[1]))
    may_be_sparse = is_matrix and is_too_wide_for_bins(fitting.bins, x.shape[1])
    return ArrayEncoding.fit(x, fitting.reserved, sparse=may_be_sparse)


def depends_on_reserved_rows(encoding: Encoding) -> bool:
    """Whether anything in the encoding was fitted. If so, no stage may be evaluated on its rows."""
    if isinstance(encoding, TableEncoding | MatrixEncoding):
        return True
    return encoding.kind == "standardized"
