"""A pretrained image or text model of the Hugging Face hub as a feature map."""

import functools
import importlib.util
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features import hub
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import quote

if TYPE_CHECKING:
    from rpb_jax.data.features.embedding import Embedder


class Backbone(FeatureMap):
    """A pretrained image or text model as a `FeatureMap`. It needs the extra `pretrained`.

    Its files are fetched and hashed at once; PyTorch is imported when it is first called.

    Args:
      source: A folder, or a NAME or NAME@REVISION on the hub.
    """

    kind = "backbone"
    takes_pictures = True
    n_rechecked = 8

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise RpbError(f"--backbone is a model's name or folder, not {quote(source)}.")
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise RpbError(
                "A backbone needs PyTorch and transformers: install the extra `pretrained`, "
                "with `pip install '.[pretrained]'` in rpb_jax's folder."
            )
        self._files = hub.find_model(os.fspath(source))
        hub.check_plain(self._files)
        # With a version, sentence-transformers takes the steps that the model names.
        version = "2" if "modules.json" in self._files.hashes else ""
        super().__init__(self._embed, name=self._files.name, version=version)

    def identity(self) -> dict[str, Any]:
        # Without the name: a copy of the files in a folder is the same backbone.
        files = self._files.used(follows_steps=bool(self.version))
        return {"kind": self.kind, "files": files} | (
            {"version": self.version} if self.version else {}
        )

    def _as_in_format_2(self) -> "Backbone":
        if not self.version:
            return self
        earlier = Backbone.__new__(Backbone)
        earlier._files = self._files
        FeatureMap.__init__(earlier, earlier._embed, name=self.name)
        return earlier

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "revision": self._files.revision}

    def cache_name(self, probe_outputs: np.ndarray) -> str:
        # The hashes say what it is, so machines that round differently can share a cache.
        return self.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        # A pickled estimator holds no copy of the weights, and finds them again when loaded.
        source = "@".join(filter(None, (self._files.name, self._files.revision)))
        return {"source": source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Backbone.__init__(self, state["source"])

    @functools.cached_property
    def _embedder(self) -> "Embedder":
        from rpb_jax.data.features.embedding import Embedder

        return Embedder(self._files, follows_steps=bool(self.version))

    def _embed(self, batch: list[Any]) -> np.ndarray:
        if isinstance(batch[0], str):
            return self._embedder.texts(batch)
        return self._embedder.pictures(batch)
