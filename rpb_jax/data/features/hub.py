"""Finding and hashing the files of a pretrained model, none of which may be code or a pickle."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data.messages import quote, refusing

# Stored runs hold the hashes of these files, so the list cannot change.
_PATTERNS = (
    "config.json",
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
# Those of sentence-transformers' further steps, which count only for a model that has any.
_STEP_PATTERNS = (
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
)
# These settings make transformers load other weights or libraries, or fetch compiled kernels.
_REDIRECTING = ("quantization_config", "transformers_weights", "_implementation")

_MODULES = ("Transformer", "CLIPModel", "Pooling", "Dense", "Normalize", "Dropout")


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A model on this machine.

    Attributes:
      name: Its name on the hub, or the absolute path of the user's folder.
      revision: The hub's commit; None for a folder.
      folder: Where the files are.
      hashes: The SHA-256 of each file, by its name.
      step_hashes: Likewise for the files of sentence-transformers' further steps.
    """

    name: str
    revision: str | None
    folder: pathlib.Path
    hashes: dict[str, str]
    step_hashes: dict[str, str] = dataclasses.field(default_factory=dict)

    def used(self, *, follows_steps: bool) -> dict[str, str]:
        """The hashes that a run records."""
        return self.hashes | (self.step_hashes if follows_steps else {})

    def settings(self, file_name: str) -> Any:
        """The content of one of its JSON files; an empty dict if it has none of that name."""
        if file_name not in self.hashes | self.step_hashes:
            return {}
        path = self.folder / file_name
        with refusing((OSError, ValueError), f"{path} cannot be read", "fetch the model again"):
            return json.loads(path.read_bytes())


def find_model(source: str, *, download: bool = True) -> ModelFiles:
    """The files in a folder, or those of a hub's NAME or NAME@REVISION, downloaded if need be."""
    with refusing((OSError, RuntimeError), f"The backbone {source} cannot be read", "check it"):
        folder = resolve_path(source)
        if source and folder.is_dir():
            name, revision = str(folder.resolve()), None
        else:
            name, _, wanted = source.partition("@")
            folder = _snapshot(name, wanted or None, download)
            revision = folder.name
        hashes = [_hashes(folder, patterns) for patterns in (_PATTERNS, _STEP_PATTERNS)]
    return ModelFiles(name, revision, folder, *hashes)


def _hashes(folder: pathlib.Path, patterns: tuple[str, ...]) -> dict[str, str]:
    hashes = {}
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        hashes[path.relative_to(folder).as_posix()] = digest
    return hashes


def _snapshot(name: str, revision: str | None, download: bool) -> pathlib.Path:
    with refusing((ImportError,), f"{name} is no folder", "install the extra `pretrained`"):
        import huggingface_hub.utils

    class LateBar(huggingface_hub.utils.tqdm):
        """Stays hidden when the files are here already."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    problem = f"The backbone {quote(name)} is no folder and cannot be had from the Hugging Face hub"
    # The hub's client raises exceptions of many kinds.
    with refusing((Exception,), problem, "check --backbone and the network, or give a folder"):
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=[*_PATTERNS, *_STEP_PATTERNS],
            local_files_only=not download,
            tqdm_class=LateBar,
        )
    return pathlib.Path(folder)


def check_plain(files: ModelFiles) -> None:
    """Refuses a model that would load anything but its own safetensors into known classes."""
    config, index = files.settings("config.json"), files.settings("model.safetensors.index.json")
    if not isinstance(config, dict) or "model_type" not in config:
        raise RpbError(
            f"The backbone {files.name} has no config.json with a model_type: give a model in the "
            "format of transformers, such as facebook/dinov2-small or microsoft/resnet-50. "
            "Models in timm's format are not read."
        )
    shards = index.get("weight_map") if isinstance(index, dict) else None
    weights = map(str, shards.values()) if isinstance(shards, dict) else ["model.safetensors"]
    if not all(name.endswith(".safetensors") and name in files.hashes for name in weights):
        raise RpbError(
            f"The backbone {files.name} has no complete weights as safetensors, and pickled ones "
            "are never loaded, as they can run code: convert them, or choose another model."
        )
    setting = _redirecting_setting(config) or _redirecting_setting(
        files.settings("sentence_bert_config.json")
    )
    if setting or (files.folder / "adapter_config.json").exists():
        raise RpbError(
            f"The backbone {files.name} asks for further code or weights "
            f"({quote(setting or 'adapter_config.json')}), which are never loaded: save a plain "
            "copy without that, or choose another model."
        )


def _redirecting_setting(config: dict[str, Any]) -> str | None:
    for key, value in config.items():
        is_plain = value in (None, False, "eager", "sdpa")
        if any(word in key for word in _REDIRECTING) and not is_plain:
            if not key.endswith("_autoset"):  # only a note that older releases left behind
                return key
        elif isinstance(value, dict) and (found := _redirecting_setting(value)):
            return found
    return None


def check_modules(files: ModelFiles) -> None:
    """Refuses a sentence-transformers model with a module whose files no run records."""
    problem = f"The backbone {files.name} has steps of sentence-transformers that are not followed"
    with refusing((ValueError, KeyError, TypeError), problem, "choose another model"):
        for module in files.settings("modules.json"):
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind not in _MODULES or (kind == "Transformer" and folder):
                raise ValueError(f"a module {quote(kind)}")
            if kind == "Dense" and f"{folder}/model.safetensors" not in files.step_hashes:
                raise ValueError(
                    "a dense layer without safetensors; pickled weights are never loaded"
                )
