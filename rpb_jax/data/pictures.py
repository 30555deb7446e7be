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
from rpb_jax.data.messages import Notes, refuse_on, warn

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
)
# Pillow reads more, some of it by starting other programs (EPS).
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# A picture whose brightest pixel stays below this, of 255, comes out nearly black.
_DARK_LEVEL = 64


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
        """A SHA-256 for each picture: of a file's bytes, as JPEG libraries differ in its pixels."""
        return [hashlib.sha256(self._read_content(row)).digest() for row in range(len(self))]

    def open(self, row: int) -> "Image":
        """Decodes one picture, upright and in RGB. Of an animation it takes the first frame."""
        from PIL import Image, ImageOps

        source = self.sources[row]
        with self._refuse_if_broken(row):
            if isinstance(source, np.ndarray):
                pixels = source[..., 0] if source.shape[2] == 1 else source
                return _convert_to_rgb(Image.fromarray(pixels))
            if not isinstance(source, pathlib.Path):
                return _convert_to_rgb(ImageOps.exif_transpose(source))
            with Image.open(source, formats=_PILLOW_FORMATS) as picture:
                return _convert_to_rgb(ImageOps.exif_transpose(picture))

    def _read_content(self, row: int) -> bytes:
        """Returns the bytes of a picture's file, or else those of its size and RGB pixels."""
        from PIL import Image

        source = self.sources[row]
        if not isinstance(source, pathlib.Path):
            picture = self.open(row)
            return repr(picture.size).encode() + picture.tobytes()
        # Reading the header names most broken files now, and not after an hour of other work.
        with self._refuse_if_broken(row), Image.open(source, formats=_PILLOW_FORMATS):
            return source.read_bytes()

    def _refuse_if_broken(self, row: int) -> contextlib.AbstractContextManager[None]:
        """Makes a context that turns any error into a refusal that names this picture."""
        source = self.sources[row]
        name = source if isinstance(source, pathlib.Path) else f"at position {row}"
        # Pillow's decoders raise exceptions of many kinds.
        return refuse_on((Exception,), f"The picture {name} cannot be read", "repair or remove it")


def as_pictures(x: Any) -> Pictures | None:
    """Takes a list, vector or pandas column of paths or Pillow images. Anything else gives None."""
    if isinstance(x, Pictures):
        return x
    if not is_list_like(x) or len(x) == 0 or not all(map(_is_picture, x)):
        return None
    sources = [resolve_path(item) if isinstance(item, str | os.PathLike) else item for item in x]
    return Pictures(tuple(sources))


def is_list_like(x: Any) -> bool:
    """Whether it is a list, or a vector or pandas column that holds strings or other objects."""
    if isinstance(x, list | tuple):
        return True
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "kind", None) in ("O", "U", "T") and x.ndim == 1


def _is_picture(item: object) -> bool:
    """Whether it is a Pillow image, a path, or a text that ends like a picture's file."""
    # Taken as a text, a picture's path would give its label away.
    if isinstance(item, str):
        return item.lower().endswith(PICTURE_SUFFIXES)
    if isinstance(item, os.PathLike):
        return True
    # Whoever holds an image has imported Pillow.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(item, pillow.Image)


def _convert_to_rgb(picture: "Image") -> "Image":
    """Converts a picture of any mode to RGB, as a viewer shows it on a white page."""
    from PIL import Image

    if picture.mode.startswith(("I", "F")):
        picture = _reduce_to_8_bits(picture)
    if picture.has_transparency_data:
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    return picture.convert("RGB")


def _reduce_to_8_bits(picture: "Image") -> "Image":
    """Scales a grey picture of 16 or 32 bits down, which Pillow's `convert` would clip to white.

    Integers are taken to range up to 65,535, and floats up to 1 or 255. A picture that does not
    seem to gets a warning.
    """
    from PIL import Image

    values = np.nan_to_num(np.asarray(picture))
    if picture.mode == "F":
        assumed_top = "1 or 255"
        scaled = values * 255 if values.max() <= 1 else values
        levels = scaled.round()
    else:
        assumed_top = "65,535"
        levels = values >> 8
    is_dark = levels.max() < _DARK_LEVEL and values.max() > values.min()
    is_clipped = levels.min() < 0 or levels.max() > 255
    if is_dark or is_clipped:
        warn(
            f"Pictures of 16 or 32 bits are taken to range from 0 to {assumed_top}, so some come "
            "out nearly black, or clipped: convert them all to 8 bits by one fixed rule."
        )
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
