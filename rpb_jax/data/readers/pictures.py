"""Reading a folder of pictures that has a subfolder for each class."""

import os
import pathlib
import unicodedata
from typing import Any

import numpy as np

from rpb_jax.data import labels
from rpb_jax.data.messages import listing, refusing, warn
from rpb_jax.data.pictures import SUFFIXES, Pictures
from rpb_jax.errors import RpbError

_TRAIN_NAMES = ("train", "training")
# The first of these that has classes is the test set.
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
# What operating systems and archivers leave behind, besides hidden files.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__")


def read_folder(folder: pathlib.Path) -> dict[str, Any]:
    """The pictures x and their labels y; x_test and y_test if it has `train/` and `test/`."""
    if not folder.is_dir():
        raise _no_classes(folder)
    subfolders = {path.name.casefold(): path for path in _entries(folder) if path.is_dir()}
    train = next((subfolders[name] for name in _TRAIN_NAMES if name in subfolders), None)
    # "train" is also a class of vehicles, but then it holds pictures and no subfolders.
    if train is None or not _has_subfolders(train):
        if train is not None and subfolders.keys() <= {*_TRAIN_NAMES, *_TEST_NAMES}:
            raise _no_classes(train)
        return dict(zip(("x", "y"), _labelled(folder), strict=True))
    # In a competition the test pictures have no labels, and so no subfolders.
    candidates = (subfolders[name] for name in _TEST_NAMES if name in subfolders)
    test = next((path for path in candidates if _has_subfolders(path)), None)
    if unused := [path.name for path in subfolders.values() if path not in (train, test)]:
        warn(f"In {folder}, {listing(unused)} is left out: only {train.name!r} is trained on.")
    arrays = dict(zip(("x", "y"), _labelled(train), strict=True))
    if test is not None:
        arrays["x_test"], arrays["y_test"] = _labelled(test)
    return arrays


def read_inputs(path: pathlib.Path) -> Pictures:
    """One picture, or all those in a folder and its subfolders, in the order of their paths."""
    pictures, others = _sorted_files([path])
    if not pictures:
        raise RpbError(f"{path} holds no pictures ({', '.join(SUFFIXES)}): check the path.")
    _warn_of_strays(path, others)
    return Pictures(tuple(pictures))


def _labelled(folder: pathlib.Path) -> tuple[Pictures, np.ndarray]:
    pictures: list[pathlib.Path] = []
    names: list[labels.Label] = []
    strays = []
    for entry in _entries(folder):
        if not entry.is_dir():
            strays.append(entry)
            continue
        own, others = _sorted_files([entry])
        strays += others if own else [entry]
        pictures += own
        names += [labels.label_from_text(_name(entry))] * len(own)
    if not pictures:
        raise _no_classes(folder)
    _warn_of_strays(folder, strays)
    return Pictures(tuple(pictures)), labels.label_array(names)


def _sorted_files(
    paths: list[pathlib.Path], above: frozenset[pathlib.Path] = frozenset()
) -> tuple[list[pathlib.Path], list[pathlib.Path]]:
    """The pictures and the other files at and below these paths. Links are followed, not loops."""
    pictures: list[pathlib.Path] = []
    others: list[pathlib.Path] = []
    for path in paths:
        if not path.is_dir():
            (pictures if path.suffix.lower() in SUFFIXES else others).append(path)
        elif (real := path.resolve()) not in above:
            below = _sorted_files(_entries(path), above | {real})
            pictures += below[0]
            others += below[1]
    return pictures, others


def _entries(folder: pathlib.Path) -> list[pathlib.Path]:
    """What a user sees in a folder, in the same order on every system."""
    with refusing((OSError,), f"{folder} cannot be read", "check the path and its permissions"):
        names = os.listdir(folder)
    visible = (name for name in names if name[0] != "." and name.casefold() not in _LITTER)
    return sorted((folder / name for name in visible), key=_name)


def _has_subfolders(folder: pathlib.Path) -> bool:
    return any(path.is_dir() for path in _entries(folder))


def _name(path: pathlib.Path) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", path.name)


def _warn_of_strays(folder: pathlib.Path, strays: list[pathlib.Path]) -> None:
    if strays:
        warn(
            f"{folder} has files that are no pictures, or in no class, and are left out: "
            f"{listing((str(p.relative_to(folder)) for p in strays), 3)}."
        )


def _no_classes(folder: pathlib.Path) -> RpbError:
    return RpbError(
        f"{folder} has no subfolders of pictures: put the pictures of each "
        "class into a subfolder that is named after it."
    )
