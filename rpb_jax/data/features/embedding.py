"""Running a transformers model on pictures or texts. No other module imports PyTorch.

Stored runs rely on how the models' outputs are pooled here, so that cannot change.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import transformers

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features import hub
from rpb_jax.data.messages import itemize, refuse_on, shorten_error, warn

if TYPE_CHECKING:
    from PIL.Image import Image
    from sentence_transformers import SentenceTransformer

_MOST_TOKENS = 512
# A CPU is fastest while the activations fit in its cache.
_PICTURES_AT_ONCE_ON_A_CPU = 4
# How PyTorch, CUDA, cuBLAS and cuDNN each say that the GPU is full.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED|ALLOCATION_FAILED|STATUS_NOT_INITIALIZED")
# The weights of poolers, mask tokens and decoders are not used, so a model may lack them.
_UNUSED_WEIGHTS = ("pooler.", "mask_token", "decoder.")

# What a processor or tokenizer gives a model, by the names of the model's arguments.
_ModelInputs = Mapping[str, torch.Tensor]
_Outcome = TypeVar("_Outcome")


class Embedder:
    """A model in float32 and in evaluation mode, on a GPU if PyTorch has one with room.

    Args:
      files: The model's.
      follows_steps: Whether sentence-transformers runs the modules that the model lists.
    """

    def __init__(self, files: hub.ModelFiles, *, follows_steps: bool) -> None:
        self._files = files
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = self._load_transformer()
        self._is_sentence_model = follows_steps and not self._has_two_towers
        if self._is_sentence_model:
            self._model = self._load_sentence_model()
        self._run_with_cpu_fallback(lambda: self._model.to(self._device))

    def embed_pictures(self, pictures: "list[Image]") -> np.ndarray:
        """Computes a row for each RGB image, after the model's own resizing and normalisation."""
        # One at a time, because some processors pad to the largest picture of a batch.
        inputs = [self._processor(images=picture, return_tensors="pt") for picture in pictures]
        return self._run_with_cpu_fallback(lambda: self._run_on_pictures(inputs))

    def embed_texts(self, texts: list[str]) -> np.ndarray:
        """Computes a row for each text, which is cut at the model's length."""
        if self._is_sentence_model:
            return self._run_with_cpu_fallback(lambda: self._run_sentence_model(texts))
        tokens = self._tokenizer(
            # Without special tokens, an empty text would have nothing to take the mean of.
            [text or " " for text in texts],
            # Models with two towers read the last position, wherever the padding ends.
            padding="max_length" if self._has_two_towers else True,
            truncation=True,
            max_length=self._find_token_limit(),
            return_tensors="pt",
        )
        return self._run_with_cpu_fallback(lambda: self._run_on_tokens(tokens))

    def _find_token_limit(self) -> int:
        """Returns the smallest of the limits that the model's files set on a text, and ours."""
        limits = (
            self._files.read_json("sentence_bert_config.json").get("max_seq_length"),
            getattr(self._model.config.get_text_config(), "max_position_embeddings", None),
            self._tokenizer.model_max_length,
            _MOST_TOKENS,
        )
        return min(limit for limit in limits if limit and limit > 0)

    def _run_on_pictures(self, inputs: list[_ModelInputs]) -> np.ndarray:
        """Computes the features of processed pictures, in batches that suit the device."""
        batch_size = _PICTURES_AT_ONCE_ON_A_CPU if self._device.type == "cpu" else len(inputs)
        parts = []
        with _infer_in_float32():
            for batch in _batch_by_shape(inputs, batch_size):
                parts.append(self._pool_pictures(self._move_to_device(batch)))
        return torch.cat(parts).cpu().numpy()

    def _run_on_tokens(self, tokens: _ModelInputs) -> np.ndarray:
        with _infer_in_float32():
            return self._pool_texts(self._move_to_device(tokens)).cpu().numpy()

    def _run_sentence_model(self, texts: list[str]) -> np.ndarray:
        with _infer_in_float32():
            return self._model.encode(
                texts, batch_size=len(texts), device=self._device, show_progress_bar=False
            )

    def _run_with_cpu_fallback(self, work: Callable[[], _Outcome]) -> _Outcome:
        """Runs `work`. If the GPU's memory runs out, this and all later work move to the CPU."""
        try:
            return work()
        except RuntimeError as error:
            if self._device.type == "cpu" or not _NO_MEMORY.search(str(error)):
                raise
            warn(
                f"The backbone {self._files.name} runs on the CPU, which is slower, as the GPU's "
                f"memory is taken ({shorten_error(error)}). JAX reserves three quarters of it when "
                "it starts: set XLA_PYTHON_CLIENT_PREALLOCATE=false in the environment to share "
                "it."
            )
        self._device = torch.device("cpu")
        self._model.to(self._device)
        torch.cuda.empty_cache()
        return work()

    def _pool_pictures(self, inputs: _ModelInputs) -> torch.Tensor:
        """Runs the model, and reduces its last layer to one vector for each picture."""
        if self._has_two_towers:
            return self._model.get_image_features(**inputs).pooler_output
        states = self._model(**inputs).last_hidden_state
        if states.ndim == 4:  # a convolutional network: channels, height, width
            return states.mean(dim=(2, 3))
        has_class_token = any("cls_token" in name for name, _ in self._model.named_parameters())
        if not has_class_token:
            return states.mean(dim=1)
        # The class token comes first, then any registers, and then the patches.
        first_patch = 1 + getattr(self._model.config, "num_register_tokens", 0)
        return torch.cat([states[:, 0], states[:, first_patch:].mean(dim=1)], dim=1)

    def _pool_texts(self, inputs: _ModelInputs) -> torch.Tensor:
        """Runs the model, and reduces each text's tokens to the first, the last or their mean."""
        if self._has_two_towers:
            return self._model.get_text_features(**inputs).pooler_output
        states = self._model(**inputs).last_hidden_state
        mask = inputs["attention_mask"]
        # Without sentence-transformers, these are all the steps that format 2 followed.
        pooling = self._files.read_json("1_Pooling/config.json")
        mode = pooling.get("pooling_mode")
        if pooling.get("pooling_mode_cls_token") or mode == "cls":
            pooled = states[:, 0]
        elif pooling.get("pooling_mode_lasttoken") or mode == "lasttoken":
            pooled = states[torch.arange(len(states)), mask.sum(dim=1) - 1]
        else:
            pooled = (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        modules = self._files.read_json("modules.json")
        if any(module["type"].endswith("Normalize") for module in modules):
            return torch.nn.functional.normalize(pooled, dim=1)
        return pooled

    @property
    def _has_two_towers(self) -> bool:
        """Whether it embeds both pictures and texts, as CLIP does."""
        model = self._model
        return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")

    @functools.cached_property
    def _processor(self) -> "transformers.BaseImageProcessor":
        """What resizes and normalises pictures. A model without one is refused."""
        if not self._files.hashes.keys() & {"preprocessor_config.json", "processor_config.json"}:
            raise RpbError(
                f"The backbone {self._files.name} takes no pictures: choose an image model, such "
                "as facebook/dinov2-small."
            )
        # Pillow's resizing, so that the features are the same with and without torchvision.
        return self._load_part(transformers.AutoImageProcessor, "image processor", backend="pil")

    @functools.cached_property
    def _tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """What turns texts into tokens. A model without one is refused."""
        vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt", ".model")
        if not any(name.endswith(vocabularies) for name in self._files.hashes):
            raise RpbError(
                f"The backbone {self._files.name} takes no texts: choose a text model, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        # Padding on the left would shift a text's positions by the lengths of the others.
        tokenizer = self._load_part(transformers.AutoTokenizer, "tokenizer", padding_side="right")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _load_transformer(self) -> "transformers.PreTrainedModel":
        """Loads the model, or only its encoder if it has a decoder too. Refuses absent weights."""
        model, report = self._load_part(
            transformers.AutoModel,
            "model",
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        # transformers would fill them with random numbers.
        absent = [name for name in report["missing_keys"] if _is_used_weight(name)]
        if absent:
            raise RpbError(
                f"The backbone {self._files.name} lacks the weights "
                f"{itemize(sorted(absent), most=3)}: choose a model that transformers loads "
                "without its authors' own code."
            )
        return model.eval()

    def _load_sentence_model(self) -> "SentenceTransformer":
        """Loads the model with sentence-transformers, from local files and onto the CPU."""
        problem = f"The backbone {self._files.name} needs sentence-transformers"
        with refuse_on((ImportError,), problem, "install the extra `pretrained`"):
            import sentence_transformers

        hub.check_sentence_modules(self._files)
        problem = f"The backbone {self._files.name} cannot be loaded by sentence-transformers"
        with refuse_on((Exception,), problem, "choose another model"), _silence_transformers():
            model = sentence_transformers.SentenceTransformer(
                str(self._files.folder),
                device="cpu",
                local_files_only=True,
                model_kwargs={"use_safetensors": True, "dtype": torch.float32},
                processor_kwargs={"padding_side": "right"},
            )
        model.max_seq_length = min(model.max_seq_length or _MOST_TOKENS, _MOST_TOKENS)
        return model.eval()

    def _load_part(self, auto_class: Any, part: str, **options: object) -> Any:
        """Loads a part with one of transformers' Auto classes, from local files, without code."""
        problem = f"The {part} of the backbone {self._files.name} cannot be loaded"
        fix = "choose a model that transformers loads without its authors' own code"
        # transformers raises exceptions of many kinds.
        with refuse_on((Exception,), problem, fix), _silence_transformers():
            return auto_class.from_pretrained(
                self._files.folder, trust_remote_code=False, local_files_only=True, **options
            )

    def _move_to_device(self, inputs: _ModelInputs) -> _ModelInputs:
        return {key: value.to(self._device) for key, value in inputs.items()}


def _is_used_weight(name: str) -> bool:
    return not any(part in name for part in _UNUSED_WEIGHTS)


def _batch_by_shape(pictures: list[_ModelInputs], batch_size: int) -> Iterator[_ModelInputs]:
    """Joins consecutive processed pictures of one shape into batches of up to this size."""
    for _, group in itertools.groupby(pictures, lambda picture: picture["pixel_values"].shape):
        alike = list(group)
        for start in range(0, len(alike), batch_size):
            members = alike[start : start + batch_size]
            yield {key: torch.cat([picture[key] for picture in members]) for key in alike[0]}


@contextlib.contextmanager
def _infer_in_float32() -> Iterator[None]:
    """Switches gradients off, and makes a GPU's convolutions use all of float32's digits."""
    # `cudnn.flags` raises once the user has set any `fp32_precision`.
    convolutions = torch.backends.cudnn.conv
    precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        with torch.inference_mode():
            yield
    finally:
        convolutions.fp32_precision = precision


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hides the report on a classifier's unused head, which a backbone is meant to leave out."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
