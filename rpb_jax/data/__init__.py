"""From a named data set, a file or arrays to shuffled, encoded examples.

`load` and `from_arrays` give a raw `Dataset`. `prepare` shuffles it and fits an `Encoder` on a
reserved first slice, which gives a `Sample`. Nothing here imports JAX.
"""

from rpb_jax.data.dataset import Dataset, from_arrays
from rpb_jax.data.encoding.encoder import Encoder, Examples
from rpb_jax.data.features.backbone import Backbone
from rpb_jax.data.hashing import row_hashes
from rpb_jax.data.named_columns import load_columns
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.output_files import write_predictions
from rpb_jax.data.readers.sources import load, load_inputs, options_for
from rpb_jax.data.readings import Reading
from rpb_jax.data.sample import Sample, prepare

__all__ = [
    "Backbone",
    "Dataset",
    "Encoder",
    "Examples",
    "ReadOptions",
    "Reading",
    "Sample",
    "from_arrays",
    "load",
    "load_columns",
    "load_inputs",
    "options_for",
    "prepare",
    "row_hashes",
    "write_predictions",
]
