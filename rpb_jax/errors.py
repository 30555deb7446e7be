"""The exception and the warning that rpb_jax raises on purpose."""


class RpbError(ValueError):
    """Input, settings or stored files that rpb_jax refuses. One line names the cause."""


class RpbWarning(UserWarning):
    """Something that does not stop the work but may undermine a certificate's assumptions."""
