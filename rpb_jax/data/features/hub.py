"""Finding and hashing the files of a pretrained model, none of which may be code or a pickle."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data.messages import quote, refuse_on

# Stored runs hold the hashes of these files, so the list cannot change.
_MODEL_FILE_PATTERNS = (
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
_STEP_FILE_PATTERNS = (
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
)
# These settings make transformers load other weights or libraries, or fetch compiled kernels.
_REDIRECTING_SETTINGS = ("quantization_config", "transformers_weights", "_implementation")
_HARMLESS_VALUES = (None, False, "eager", "sdpa")

# The modules of sentence-transformers whose files a run records.
_KNOWN_MODULES = ("Transformer", "CLIPModel", "Pooling", "Dense", "Normalize", "Dropout")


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

    def get_recorded_hashes(self, *, follows_steps: bool) -> dict[str, str]:
        """Returns the hashes that a run records: those of further steps only if it runs them."""
        return self.hashes | self.step_hashes if follows_steps else dict(self.hashes)

    def read_json(self, file_name: str) -> Any:
        """Reads one of its JSON files. Returns an empty dict if it has none of that name."""
        if file_name not in self.hashes | self.step_hashes:
            return {}
        path = self.folder / file_name
        with refuse_on((OSError, ValueError), f"{path} cannot be read", "fetch the model again"):
            return json.loads(path.read_bytes())


def format_model_source(name: str, revision: str | None) -> str:
    """Writes a model's name and revision as `find_model` takes them."""
    return f"{name}@{revision}" if revision else name


def find_model(source: str, *, download: bool = True) -> ModelFiles:
    """Finds and hashes a model's files.

    Args:
      source: A folder, or a NAME or NAME@REVISION on the hub.
      download: Whether to fetch what is not in the hub's cache on this machine.
    """
    with refuse_on((OSError, RuntimeError), f"The backbone {source} cannot be read", "check it"):
        folder = resolve_path(source)
        if source and folder.is_dir():
            name = str(folder.resolve())
            revision = None
        else:
            name, _, wanted_revision = source.partition("@")
            folder = _fetch_snapshot(name, wanted_revision or None, download)
            revision = folder.name
        hashes = _hash_model_files(folder, _MODEL_FILE_PATTERNS)
        step_hashes = _hash_model_files(folder, _STEP_FILE_PATTERNS)
    return ModelFiles(name, revision, folder, hashes, step_hashes)


def _hash_model_files(folder: pathlib.Path, patterns: tuple[str, ...]) -> dict[str, str]:
    """Returns the SHA-256 of each file that matches a pattern, by its path within the folder."""
    paths: set[pathlib.Path] = set()
    for pattern in patterns:
        paths.update(folder.glob(pattern))
    hashes = {}
    for path in sorted(paths):
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        hashes[path.relative_to(folder).as_posix()] = digest
    return hashes


def _fetch_snapshot(name: str, revision: str | None, download: bool) -> pathlib.Path:
    """Returns a model's folder in the hub's cache, which is named after its commit."""
    with refuse_on((ImportError,), f"{name} is no folder", "install the extra `pretrained`"):
        import huggingface_hub.utils

    class LateBar(huggingface_hub.utils.tqdm):
        """A progress bar that waits two seconds, and so stays hidden if the files are here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **(options | {"delay": 2}))

    problem = f"The backbone {quote(name)} is no folder and cannot be had from the Hugging Face hub"
    # The hub's client raises exceptions of many kinds.
    with refuse_on((Exception,), problem, "check --backbone and the network, or give a folder"):
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=[*_MODEL_FILE_PATTERNS, *_STEP_FILE_PATTERNS],
            local_files_only=not download,
            tqdm_class=LateBar,
        )
    return pathlib.Path(folder)


def check_plain_model(files: ModelFiles) -> None:
    """Refuses a model that would load anything but its own safetensors into known classes."""
    config = files.read_json("config.json")
    index = files.read_json("model.safetensors.index.json")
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
    cause = _find_redirecting_setting(config)
    if cause is None:
        cause = _find_redirecting_setting(files.read_json("sentence_bert_config.json"))
    if cause is None and (files.folder / "adapter_config.json").exists():
        cause = "adapter_config.json"
    if cause is not None:
        raise RpbError(
            f"The backbone {files.name} asks for further code or weights ({quote(cause)}), which "
            "are never loaded: save a plain copy without that, or choose another model."
        )


def _find_redirecting_setting(config: dict[str, Any]) -> str | None:
    """Finds a setting, at any depth, that would make transformers load other weights or code."""
    for key, value in config.items():
        may_redirect = any(word in key for word in _REDIRECTING_SETTINGS)
        if may_redirect and value not in _HARMLESS_VALUES:
            is_old_note = key.endswith("_autoset")  # Older releases left it behind.
            if not is_old_note:
                return key
        elif isinstance(value, dict):
            inner_key = _find_redirecting_setting(value)
            if inner_key is not None:
                return inner_key
    return None


def check_sentence_modules(files: ModelFiles) -> None:
    """Refuses a sentence-transformers model with a module whose files no run records."""
    problem = f"The backbone {files.name} has steps of sentence-transformers that are not followed"
    with refuse_on((ValueError, KeyError, TypeError), problem, "choose another model"):
        for module in files.read_json("modules.json"):
            class_name = module["type"].rpartition(".")[2]
            subfolder = module["path"]
            # A transformer's files are recorded only at the top of the model's folder.
            if class_name not in _KNOWN_MODULES or (class_name == "Transformer" and subfolder):
                raise ValueError(f"a module {quote(class_name)}")
            if class_name == "Dense" and f"{subfolder}/model.safetensors" not in files.step_hashes:
                raise ValueError(
                    "a dense layer without safetensors; pickled weights are never loaded"
                )
