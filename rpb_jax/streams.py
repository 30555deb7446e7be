"""Streams: add a batch, get a new certificate, and keep all the old ones valid."""

from rpb_jax.commands.update import update_stored
from rpb_jax.store.streams import load, verify
from rpb_jax.streaming.state import Stream, start
from rpb_jax.streaming.updating import update

__all__ = ["Stream", "load", "start", "update", "update_stored", "verify"]
