"""The certified classifier as one ONNX file. The files here need the extra `onnx`."""

from rpb_jax.base.errors import RpbError

PRODUCER = "rpb_jax"


def refusal(cause: str) -> RpbError:
    """The error for a run that cannot be exported, with the way out."""
    return RpbError(
        f"the run cannot be exported, since {cause}: serve it with `rpb predict` or `load_run`"
    )
