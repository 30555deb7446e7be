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

    Its files are fetched and hashed at once; PyTorch is imported when it is first called. A run
    records the revision and every file's SHA-256, and later refuses other files.

    Pictures get the model's own resizing and normalisation, and texts are cut at its length or at
    512 tokens. It runs in float32, on a GPU if PyTorch has one with room. JAX takes most of a
    GPU's memory unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set. The features are:

    - of a vision transformer, the class token and the mean of the patch tokens;
    - of a convolutional network, the mean of its last feature maps;
    - of a text model, the mean of the tokens, or for a sentence-transformers model what that
      library gives, with its default prompt;
    - of a model of both, such as CLIP, its projection.

    Only safetensors weights are read. Refused are models that need their authors' code, those in
    timm's format, and sentence-transformers models with other modules than poolings, dense layers
    and normalisation.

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
        hub.check_plain_model(self._files)
        # A model that lists its modules gets a version, which makes sentence-transformers run them.
        version = "2" if "modules.json" in self._files.hashes else ""
        super().__init__(self._embed, name=self._files.name, version=version)

    def identity(self) -> dict[str, Any]:
        """Returns what the fingerprint covers: the hashes of the model's files, and any version."""
        # Without the name: a copy of the files in a folder is the same backbone.
        hashes = self._files.get_recorded_hashes(follows_steps=bool(self.version))
        identity: dict[str, Any] = {"kind": self.kind, "files": hashes}
        if self.version:
            identity["version"] = self.version
        return identity

    def _as_in_format_2(self) -> "Backbone":
        """Returns the backbone as runs of format 2 computed it: without sentence-transformers."""
        if not self.version:
            return self
        # Without `__init__`, which would hash all files again.
        unversioned = Backbone.__new__(Backbone)
        unversioned._files = self._files
        FeatureMap.__init__(unversioned, unversioned._embed, name=self.name)
        return unversioned

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "revision": self._files.revision}

    def cache_name(self, probe_outputs: np.ndarray) -> str:
        # The hashes say what it is, so machines that round differently can share a cache.
        return self.fingerprint

    def __getstate__(self) -> dict[str, str]:
        # A pickled estimator holds no copy of the weights, and finds them again when loaded.
        return {"source": hub.format_model_source(self._files.name, self._files.revision)}

    def __setstate__(self, state: dict[str, str]) -> None:
        Backbone.__init__(self, state["source"])

    @functools.cached_property
    def _embedder(self) -> "Embedder":
        from rpb_jax.data.features.embedding import Embedder

        return Embedder(self._files, follows_steps=bool(self.version))

    def _embed(self, batch: list[Any]) -> np.ndarray:
        """Computes the features of a list of texts, or of a list of Pillow images."""
        if isinstance(batch[0], str):
            return self._embedder.embed_texts(batch)
        return self._embedder.embed_pictures(batch)
