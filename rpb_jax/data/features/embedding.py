"""Running a transformers model on pictures or texts. No other module imports PyTorch.

Stored runs rely on how the models' outputs are pooled here, so that cannot change.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features import hub
from rpb_jax.data.messages import first_line, listing, refusing, warn

_MOST_TOKENS = 512
# A CPU is fastest while the activations fit in its cache.
_PICTURES_AT_ONCE_ON_A_CPU = 4
# How PyTorch, CUDA, cuBLAS and cuDNN each say that the GPU is full.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED|ALLOCATION_FAILED|STATUS_NOT_INITIALIZED")


class Embedder:
    """A model in float32 and in evaluation mode, on a GPU if PyTorch has one with room."""

    def __init__(self, files: hub.ModelFiles, *, follows_steps: bool) -> None:
        self._files = files
        model, loading = self._load(
            transformers.AutoModel,
            "model",
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        # transformers fills these with random numbers. Poolers and mask tokens are not used.
        unused = ("pooler.", "mask_token", "decoder.")
        if absent := [k for k in loading["missing_keys"] if not any(u in k for u in unused)]:
            raise RpbError(
                f"The backbone {files.name} lacks the weights {listing(sorted(absent), 3)}: choose "
                "a model that transformers loads without its authors' own code."
            )
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model, self._sentences = model.eval(), None
        if follows_steps and not self._has_two_towers:
            self._model = self._sentences = self._sentence_model()
        self._where_there_is_room(lambda: self._model.to(self._device))

    def pictures(self, pictures: list[Any]) -> np.ndarray:
        """A row for each RGB image, after the model's own resizing and normalisation."""
        # One at a time, because some processors pad to the largest picture of a batch.
        inputs = [self._processor(images=picture, return_tensors="pt") for picture in pictures]
        return self._where_there_is_room(lambda: self._embedded_pictures(inputs))

    def _embedded_pictures(self, inputs: list[Any]) -> np.ndarray:
        step = _PICTURES_AT_ONCE_ON_A_CPU if self._device.type == "cpu" else len(inputs)
        parts = []
        with _exact_inference():
            for _, group in itertools.groupby(inputs, lambda one: one["pixel_values"].shape):
                alike = list(group)
                for start in range(0, len(alike), step):
                    batch = {
                        key: torch.cat([one[key] for one in alike[start : start + step]])
                        for key in alike[0]
                    }
                    parts.append(self._pooled_pictures(self._on_device(batch)))
        return torch.cat(parts).cpu().numpy()

    def texts(self, texts: list[str]) -> np.ndarray:
        """A row for each text, which is cut at the model's length."""
        if self._sentences is not None:
            return self._where_there_is_room(lambda: self._embedded_sentences(texts))
        tokenizer = self._tokenizer
        limits = (
            self._files.settings("sentence_bert_config.json").get("max_seq_length"),
            getattr(self._model.config.get_text_config(), "max_position_embeddings", None),
            tokenizer.model_max_length,
            _MOST_TOKENS,
        )
        tokens = tokenizer(
            # Without special tokens, an empty text would have nothing to take the mean of.
            [text or " " for text in texts],
            # Models with two towers read the last position, wherever the padding ends.
            padding="max_length" if self._has_two_towers else True,
            truncation=True,
            max_length=min(limit for limit in limits if limit and limit > 0),
            return_tensors="pt",
        )
        return self._where_there_is_room(lambda: self._embedded_texts(tokens))

    def _embedded_sentences(self, texts: list[str]) -> np.ndarray:
        with _exact_inference():
            return self._model.encode(
                texts, batch_size=len(texts), device=self._device, show_progress_bar=False
            )

    def _sentence_model(self) -> Any:
        problem = f"The backbone {self._files.name} needs sentence-transformers"
        with refusing((ImportError,), problem, "install the extra `pretrained`"):
            import sentence_transformers

        hub.check_modules(self._files)
        problem = f"The backbone {self._files.name} cannot be loaded by sentence-transformers"
        with refusing((Exception,), problem, "choose another model"), _quiet():
            model = sentence_transformers.SentenceTransformer(
                str(self._files.folder),
                device="cpu",
                local_files_only=True,
                model_kwargs={"use_safetensors": True, "dtype": torch.float32},
                processor_kwargs={"padding_side": "right"},
            )
        model.max_seq_length = min(model.max_seq_length or _MOST_TOKENS, _MOST_TOKENS)
        return model.eval()

    def _embedded_texts(self, tokens: Any) -> np.ndarray:
        with _exact_inference():
            return self._pooled_texts(self._on_device(tokens)).cpu().numpy()

    def _where_there_is_room(self, work: Callable[[], Any]) -> Any:
        """The result of `work`. If the GPU's memory runs out, this and all later work move."""
        try:
            return work()
        except RuntimeError as error:
            if self._device.type == "cpu" or not _NO_MEMORY.search(str(error)):
                raise
            warn(
                f"The backbone {self._files.name} runs on the CPU, which is slower, as the GPU's "
                f"memory is taken ({first_line(error)}). JAX reserves three quarters of it when it "
                "starts: set XLA_PYTHON_CLIENT_PREALLOCATE=false in the environment to share it."
            )
        self._device = torch.device("cpu")
        self._model.to(self._device)
        torch.cuda.empty_cache()
        return work()

    def _pooled_pictures(self, inputs: dict[str, Any]) -> torch.Tensor:
        if self._has_two_towers:
            return self._model.get_image_features(**inputs).pooler_output
        states = self._model(**inputs).last_hidden_state
        if states.ndim == 4:  # a convolutional network: channels, height, width
            return states.mean(dim=(2, 3))
        if not any("cls_token" in name for name, _ in self._model.named_parameters()):
            return states.mean(dim=1)
        patches = states[:, 1 + getattr(self._model.config, "num_register_tokens", 0) :]
        return torch.cat([states[:, 0], patches.mean(dim=1)], dim=1)

    def _pooled_texts(self, inputs: dict[str, Any]) -> torch.Tensor:
        if self._has_two_towers:
            return self._model.get_text_features(**inputs).pooler_output
        states = self._model(**inputs).last_hidden_state
        # Without sentence-transformers, these are all the steps that format 2 followed.
        pooling, mask = self._files.settings("1_Pooling/config.json"), inputs["attention_mask"]
        mode = pooling.get("pooling_mode")
        if pooling.get("pooling_mode_cls_token") or mode == "cls":
            pooled = states[:, 0]
        elif pooling.get("pooling_mode_lasttoken") or mode == "lasttoken":
            pooled = states[torch.arange(len(states)), mask.sum(dim=1) - 1]
        else:
            pooled = (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        if any(step["type"].endswith("Normalize") for step in self._files.settings("modules.json")):
            return torch.nn.functional.normalize(pooled, dim=1)
        return pooled

    @property
    def _has_two_towers(self) -> bool:
        """Whether it embeds both pictures and texts, as CLIP does."""
        return all(hasattr(self._model, f"get_{kind}_features") for kind in ("image", "text"))

    @functools.cached_property
    def _processor(self) -> Any:
        if not self._files.hashes.keys() & {"preprocessor_config.json", "processor_config.json"}:
            raise RpbError(
                f"The backbone {self._files.name} takes no pictures: choose an image model, such "
                "as facebook/dinov2-small."
            )
        # Pillow's resizing, so that the features are the same with and without torchvision.
        return self._load(transformers.AutoImageProcessor, "image processor", backend="pil")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt", ".model")
        if not any(name.endswith(vocabularies) for name in self._files.hashes):
            raise RpbError(
                f"The backbone {self._files.name} takes no texts: choose a text model, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        # Padding on the left would shift a text's positions by the lengths of the others.
        tokenizer = self._load(transformers.AutoTokenizer, "tokenizer", padding_side="right")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _load(self, auto_class: Any, part: str, **options: Any) -> Any:
        problem = f"The {part} of the backbone {self._files.name} cannot be loaded"
        fix = "choose a model that transformers loads without its authors' own code"
        # transformers raises exceptions of many kinds.
        with refusing((Exception,), problem, fix), _quiet():
            return auto_class.from_pretrained(
                self._files.folder, trust_remote_code=False, local_files_only=True, **options
            )

    def _on_device(self, inputs: Any) -> dict[str, Any]:
        return {key: value.to(self._device) for key, value in inputs.items()}


@contextlib.contextmanager
def _exact_inference() -> Iterator[None]:
    """No gradients, and all of float32's digits in a GPU's convolutions."""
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
def _quiet() -> Iterator[None]:
    """Hides the report on a classifier's unused head, which a backbone is meant to leave out."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
