"""The files of a pretrained model, none of which may be code or a pickle.

They are found and hashed, and say by which steps a sentence-transformers model makes one vector.
"""

import dataclasses
import hashlib
import json
import pathlib
import re
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError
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

# By the older setting that switches each on, in the order in which their results are joined.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATION = re.compile(r"torch\.nn\.[\w.]*?(Identity|Tanh|ReLU|GELU|Sigmoid|SiLU)")
_DENSE_SETTINGS = {"in_features", "out_features", "bias", "activation_function"}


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
        folder = pathlib.Path(source).expanduser()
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
    setting = _redirecting_setting(config)
    if setting or (files.folder / "adapter_config.json").exists():
        raise RpbError(
            f"The backbone {files.name} asks for further code or weights "
            f"({quote(setting or 'adapter_config.json')}), which are never loaded: save a plain "
            "copy without that, or choose another model."
        )


def _redirecting_setting(config: dict[str, Any]) -> str | None:
    for key, value in config.items():
        if any(word in key for word in _REDIRECTING) and value not in (
            None,
            False,
            "eager",
            "sdpa",
        ):
            if not key.endswith("_autoset"):  # only a note that older releases left behind
                return key
        elif isinstance(value, dict) and (found := _redirecting_setting(value)):
            return found
    return None


class Dense(NamedTuple):
    """A dense layer: the file of its weights, and the name of its activation in `torch.nn`."""

    weights: str
    activation: str


class Steps(NamedTuple):
    """What happens before and after the transformer. Among `layers`, None is a normalisation."""

    poolings: tuple[str, ...] = ("mean",)
    layers: tuple[Dense | None, ...] = ()
    prompt: str = ""
    lowers_case: bool = False


def steps_of(files: ModelFiles) -> Steps:
    """The steps that the model's files name. One that is not known is refused."""
    problem = f"The backbone {files.name} has steps of sentence-transformers that are not followed"
    with refusing(
        (ValueError, KeyError, TypeError, AttributeError), problem, "choose another model"
    ):
        general = files.settings("config_sentence_transformers.json")
        name = general.get("default_prompt_name")
        prompt = "" if name is None else general["prompts"][name] or ""
        pooling, layers = files.settings("1_Pooling/config.json"), list[Dense | None]()
        for index, module in enumerate(files.settings("modules.json")):
            kind, folder = module["type"].rpartition(".")[2], module.get("path")
            if kind == "Pooling" and not layers:
                pooling = files.settings(f"{folder}/config.json") or pooling
            elif kind in ("Dense", "Normalize"):
                layers.append(_dense(files, folder) if kind == "Dense" else None)
            elif kind != "Dropout" and not (index == 0 and kind in ("Transformer", "CLIPModel")):
                raise ValueError(f"a module {quote(kind)}")
        if prompt and not pooling.get("include_prompt", True):
            raise ValueError("a prompt that is left out of the pooling")
        lowers_case = bool(files.settings("sentence_bert_config.json").get("do_lower_case"))
        return Steps(_poolings(pooling), tuple(layers), prompt, lowers_case)


def steps_of_format_2(files: ModelFiles) -> Steps:
    """The steps that runs of format 2 took, whatever else the model's files name."""
    pooling = files.settings("1_Pooling/config.json")
    modes = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
    named = (
        mode
        for mode, old in modes.items()
        if pooling.get(old) or pooling.get("pooling_mode") == mode
    )
    normalizes = any(step["type"].endswith("Normalize") for step in files.settings("modules.json"))
    return Steps((next(named, "mean"),), (None,) * normalizes)


def has_only_steps_of_format_2(files: ModelFiles) -> bool:
    """Whether format 2 took all the steps that the model names."""
    try:
        return steps_of(files) == steps_of_format_2(files)
    except RpbError:  # A stored run may still use it. A new one is refused when it embeds.
        return False


def _poolings(settings: dict[str, Any]) -> tuple[str, ...]:
    switched_on = [name for name in settings if name.startswith("pooling_mode_") and settings[name]]
    named = settings.get("pooling_mode") or [
        m for old, m in _POOLINGS.items() if old in switched_on
    ]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    for unknown in {*modes, *switched_on} - {*_POOLINGS.values(), *_POOLINGS}:
        raise ValueError(f"the pooling {quote(unknown)}")
    return modes


def _dense(files: ModelFiles, folder: str) -> Dense:
    weights, settings = f"{folder}/model.safetensors", files.settings(f"{folder}/config.json")
    if weights not in files.step_hashes:
        raise ValueError("a dense layer without safetensors; pickled weights are never loaded")
    others = [value for name, value in settings.items() if name not in _DENSE_SETTINGS]
    activation = _ACTIVATION.fullmatch(settings.get("activation_function", "torch.nn.Tanh"))
    if not activation or any(value and value != "sentence_embedding" for value in others):
        raise ValueError(f"the settings of its dense layer {quote(folder)}")
    return Dense(weights, activation[1])
