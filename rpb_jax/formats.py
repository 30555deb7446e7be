"""All that differs between the format versions of stored runs, streams and certificates.

A stored run is measured again, and predicts, by the rules of the release that began it. Each rule
that ever changed is a field of `Format`. Other code asks for a field, and never compares versions.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """The rules of one format version. The defaults are those of the present one.

    Attributes:
      version: The number that stored files state.
      hashes_keys: Keys are hashes of the user's key, and those of measuring of the data too.
      order_version: The first version that shuffled as this one does.
      present_presets: The presets are today's, and not those of the first release.
      has_authors_rate: The preset `neurips` has the learning rate 0.001, and not 0.005.
      fits_batch_statistics: A model's batch statistics are fitted on the first examples.
      lists_claims: Plans, evidence and certificates hold claims, alarms and the test set's size,
        and a stream keeps each stage's lowest bound.
      states_terms: Each claim names its own loss and unit, and a plan says of how many runs the
        best will be kept.
      reads_as_today: Files, frames and test sets are read as the present release reads them.
      shuffles_by_content: The order depends on the data too, and keeps groups together.
      keeps_spelling: Labels and categories are told apart as they are written: 007 is not 7.
      knows_column_types: A table's dates, durations, declared categories and index are recognised.
      bins_numbers: A column of numbers may be cut into ranges.
      stores_read_options: A stored encoder remembers how its training data were read.
      ignores_float_width: A number has one encoding, whether it comes as text, float32 or float64.
      clips_dates: The trend of a date stops at the ends of the training data.
      embeds_texts_fully: N-grams keep combining marks, and a backbone takes every step it names.
      keeps_loss_values: Betting and hold-out count a real-valued loss's values, and toss no coins.
      standardizes_targets: A regression's last layer starts in the units of the first targets.
      tests_untouched_model: A model that brings its weights may get a share for them as they are.
      suits_wide_tables: Wide, sparse numbers and text beside other columns are scaled down, `tight`
        has label statistics and tries a hidden layer on any table, and it narrows σ₀.
    """

    version: int
    hashes_keys: bool = True
    order_version: int = 2
    present_presets: bool = True
    has_authors_rate: bool = True
    fits_batch_statistics: bool = True
    lists_claims: bool = True
    states_terms: bool = True
    reads_as_today: bool = True
    shuffles_by_content: bool = True
    keeps_spelling: bool = True
    knows_column_types: bool = True
    bins_numbers: bool = True
    stores_read_options: bool = True
    ignores_float_width: bool = True
    clips_dates: bool = True
    embeds_texts_fully: bool = True
    keeps_loss_values: bool = True
    standardizes_targets: bool = True
    tests_untouched_model: bool = True
    suits_wide_tables: bool = True


_FORMAT_4 = Format(version=4)
_FORMAT_3 = Format(version=3)
_FORMAT_2 = dataclasses.replace(
    _FORMAT_3,
    version=2,
    has_authors_rate=False,
    states_terms=False,
    reads_as_today=False,
    ignores_float_width=False,
    clips_dates=False,
    embeds_texts_fully=False,
    keeps_loss_values=False,
    standardizes_targets=False,
    tests_untouched_model=False,
    suits_wide_tables=False,
)
_FORMAT_1 = dataclasses.replace(
    _FORMAT_2,
    version=1,
    hashes_keys=False,
    order_version=1,
    present_presets=False,
    fits_batch_statistics=False,
    lists_claims=False,
    shuffles_by_content=False,
    keeps_spelling=False,
    knows_column_types=False,
    bins_numbers=False,
    stores_read_options=False,
)

PRESENT = _FORMAT_4
FORMATS = {each.version: each for each in (_FORMAT_1, _FORMAT_2, _FORMAT_3, _FORMAT_4)}
