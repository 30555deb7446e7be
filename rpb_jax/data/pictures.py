"""Pictures as raw inputs. They are decoded only when used, so any number fits in memory."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pathlib
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from rpb_jax.base.files import resolve_path
from rpb_jax.data.messages import Notes, refusing, warn

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
)
# Pillow reads more, some of it by starting other programs (EPS).
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pictures:
    """Pictures of any sizes in a fixed order.

    Attributes:
      sources: Files or Pillow images, or an array of bytes of shape (n, height, width, channels).
      notes: What else was found in their folder.
    """

    sources: "tuple[pathlib.Path | Image, ...] | np.ndarray"
    notes: Notes = dataclasses.field(default_factory=lambda: Notes(["pictures"]))

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"<Pictures: {len(self)}>"

    @functools.cached_property
    def digests(self) -> list[bytes]:
        """A SHA-256 for each. It is a file's own, as JPEG libraries differ in their pixels."""
        return [hashlib.sha256(self._content(row)).digest() for row in range(len(self))]

    def open(self, row: int) -> "Image":
        """One picture, upright and in RGB. Of an animation it is the first frame."""
        from PIL import Image, ImageOps

        source = self.sources[row]
        with self._naming(row):
            if isinstance(source, np.ndarray):
                return _as_rgb(Image.fromarray(source[..., 0] if source.shape[2] == 1 else source))
            if not isinstance(source, pathlib.Path):
                return _as_rgb(ImageOps.exif_transpose(source))
            with Image.open(source, formats=_FORMATS) as picture:
                return _as_rgb(ImageOps.exif_transpose(picture))

    def _content(self, row: int) -> bytes:
        from PIL import Image

        source = self.sources[row]
        if not isinstance(source, pathlib.Path):
            picture = self.open(row)
            return repr(picture.size).encode() + picture.tobytes()
        # Reading the header names most broken files now, and not after an hour of other work.
        with self._naming(row), Image.open(source, formats=_FORMATS):
            return source.read_bytes()

    def _naming(self, row: int) -> contextlib.AbstractContextManager[None]:
        source = self.sources[row]
        name = source if isinstance(source, pathlib.Path) else f"at position {row}"
        # Pillow's decoders raise exceptions of many kinds.
        return refusing((Exception,), f"The picture {name} cannot be read", "repair or remove it")


def as_pictures(x: Any) -> Pictures | None:
    """A list, vector or pandas column of paths or Pillow images as `Pictures`; otherwise None."""
    if isinstance(x, Pictures):
        return x
    if not (is_list_like(x) and len(x) and all(map(_is_picture, x))):
        return None
    is_path = (str, os.PathLike)
    return Pictures(tuple(resolve_path(p) if isinstance(p, is_path) else p for p in x))


def is_list_like(x: Any) -> bool:
    """Whether it is a list, or a vector or pandas column that holds strings or other objects."""
    kind = getattr(getattr(x, "dtype", None), "kind", None)
    return isinstance(x, list | tuple) or (kind in ("O", "U", "T") and x.ndim == 1)


def _is_picture(item: object) -> bool:
    # As a text, a picture's path would give its label away.
    if isinstance(item, str):
        return item.lower().endswith(SUFFIXES)
    # Whoever holds an image has imported Pillow.
    image = getattr(sys.modules.get("PIL.Image"), "Image", os.PathLike)
    return isinstance(item, (os.PathLike, image))


def _as_rgb(picture: "Image") -> "Image":
    """A picture of any mode as a viewer shows it on a white page."""
    from PIL import Image

    if picture.mode[0] in "IF":  # 16 or 32 bits, which `convert` would clip to white
        values = np.nan_to_num(np.asarray(picture))
        if picture.mode == "F":
            levels, top = (values * 255 if values.max() <= 1 else values).round(), "1 or 255"
        else:
            levels, top = values >> 8, "65,535"
        is_dark = levels.max() < 64 and values.max() > values.min()
        if is_dark or levels.min() < 0 or levels.max() > 255:
            warn(
                f"Pictures of 16 or 32 bits are taken to range from 0 to {top}, so some come out "
                "nearly black, or clipped: convert them all to 8 bits by one fixed rule."
            )
        picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    return picture.convert("RGB")
