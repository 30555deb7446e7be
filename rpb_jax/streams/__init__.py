"""Streams: add a batch, get a new certificate, and keep all the old ones valid."""

from rpb_jax.streams.state import Stream, start
from rpb_jax.streams.stored import load, verify
from rpb_jax.streams.transaction import update_stored
from rpb_jax.streams.updating import update

__all__ = ["Stream", "load", "start", "update", "update_stored", "verify"]
