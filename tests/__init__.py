"""A regular package, so that it wins over the `tests` that some libraries install by mistake."""
