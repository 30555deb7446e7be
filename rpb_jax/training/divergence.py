"""The error for training that gives NaN or infinity, and the advice that goes with it."""

from rpb_jax.base.errors import RpbError

NAN_ADVICE = (
    "A model that gives NaN from the start may have inputs that it cannot take, as an embedding "
    "cannot take a token past its vocabulary."
)


class DivergedError(RpbError):
    """Training left the range of finite numbers. `where` says when, as in "in the pilot"."""

    def __init__(self, where: str) -> None:
        super().__init__(f"training diverged {where}: lower the learning rate. {NAN_ADVICE}")
