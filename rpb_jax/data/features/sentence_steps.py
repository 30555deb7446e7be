"""How a sentence-transformers model says that its tokens become one vector."""

import re
from typing import Any, NamedTuple

from rpb_jax.data.features.hub import ModelFiles
from rpb_jax.data.messages import quote, refusing
from rpb_jax.errors import RpbError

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


def of(files: ModelFiles) -> Steps:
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


def as_in_format_2(files: ModelFiles) -> Steps:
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


def are_those_of_format_2(files: ModelFiles) -> bool:
    """Whether format 2 took all the steps that the model names."""
    try:
        return of(files) == as_in_format_2(files)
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
