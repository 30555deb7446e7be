"""The certified classifier as one ONNX file. The modules here need the extra `onnx`.

`model.py` puts the file together from `encoding.py` and `network.py`, and `trial.py` runs it
against `predict` before anything is written.
"""

from rpb_jax.base.errors import RpbError

# The producer's name in every file, by which an earlier export is recognised.
PRODUCER = "rpb_jax"


def make_export_error(cause: str) -> RpbError:
    """The error for a run that cannot be exported. It names the other ways to serve the run."""
    return RpbError(
        f"the run cannot be exported, since {cause}: serve it with `rpb predict` or `load_run`"
    )
