"""Reading a folder of pictures that has a subfolder for each class."""

import collections
import os
import pathlib
import unicodedata
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data import labels
from rpb_jax.data.messages import Doubt, Notes, listing, refusing, warn
from rpb_jax.data.pictures import SUFFIXES, Pictures
from rpb_jax.data.readers.kinds import split_of

# What operating systems and archivers leave behind, besides hidden files.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__")


def read_folder(folder: pathlib.Path) -> dict[str, Any]:
    """The pictures x and their labels y; x_test and y_test if it has folders of splits."""
    if not folder.is_dir():
        raise _no_classes(folder)
    folder = _unwrapped(folder)
    subfolders = _subfolders(folder)
    splits = {path: split for path in subfolders if (split := split_of(path.name))}
    # "train" is also a class of vehicles, but then it holds pictures and no subfolders.
    nested = [path for path in splits if _subfolders(path)]
    trains = [path for path in nested if splits[path] == "train"]
    plain = [path for path in trains if path.name.casefold() in ("train", "training")]
    if not plain and (not nested or 2 * len(splits) <= len(subfolders)):
        if len(splits) == len(subfolders) and "train" in splits.values():
            raise _no_classes(next(path for path in splits if splits[path] == "train"))
        return dict(zip(("x", "y"), _labelled(folder), strict=True))
    if len(trains := plain[:1] or trains) != 1:
        raise RpbError(
            f"{folder} holds the splits {listing(path.name for path in splits)}, and not one for "
            "training: name the folder of classes in --dataset, and any other in --test_file."
        )
    # In a competition the test pictures have no labels, and so no subfolders.
    held_out = [path for path in nested if splits[path] != "train"]
    test = min(held_out, key=lambda path: (splits[path], len(path.name)), default=None)
    x, y = _labelled(_unwrapped(trains[0]))
    if unused := [path.name for path in subfolders if path not in (*trains, test)]:
        x.notes.warn(
            f"In {folder}, {listing(unused)} is left out: only {trains[0].name!r} is trained on."
        )
    x_test, y_test = (None, None) if test is None else _labelled(_unwrapped(test))
    return {"x": x, "y": y, "x_test": x_test, "y_test": y_test}


def read_unlabelled(path: pathlib.Path) -> Pictures:
    """One picture, or all those in a folder and its subfolders, in the order of their paths."""
    pictures, others = _sorted_files([path])
    if not pictures:
        raise RpbError(f"{path} holds no pictures ({', '.join(SUFFIXES)}): check the path.")
    return Pictures(tuple(pictures), _notes(path, others))


def _unwrapped(folder: pathlib.Path) -> pathlib.Path:
    """The folder of splits or classes, which unpacking an archive may have put into another."""
    below = _subfolders(folder)
    if (
        len(below) != 1
        or below[0].is_symlink()
        or split_of(below[0].name) == "train" != split_of(folder.name)
    ):
        return folder
    return inner if len(_subfolders(inner := _unwrapped(below[0]))) > 1 else folder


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
        names += [labels.label_from_text(encodable(_name(entry)))] * len(own)
    if not pictures:
        raise _no_classes(folder)
    notes = _notes(folder, strays)
    inside = [tuple(path.name for path in _subfolders(entry)) for entry in _subfolders(folder)]
    shared = [each for each, times in collections.Counter(inside).items() if each[1:] and times > 1]
    if doubtful := shared or [each for each in inside if any(map(split_of, each))]:
        notes.doubts.append(
            Doubt(
                f"The folders {listing(dict.fromkeys(names), 3)} have subfolders such as "
                f"{listing(doubtful[0], 3)}: arrange {folder} as split/class/picture if those are "
                "the classes or the splits, and otherwise list the classes in --classes",
                "classes",
            )
        )
    return Pictures(tuple(pictures), notes), labels.label_array(names)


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


def _subfolders(folder: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _name(path: pathlib.Path) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", path.name)


def _notes(folder: pathlib.Path, strays: list[pathlib.Path]) -> Notes:
    notes = Notes([f"pictures in {folder.absolute().name!r}"])
    if strays:
        notes.left_out["no pictures, or in no class"] = len(strays)
        warn(
            f"{folder} has files that are no pictures, or in no class, and are left out: "
            f"{listing((str(p.relative_to(folder)) for p in strays), 3)}."
        )
    return notes


def _no_classes(folder: pathlib.Path) -> RpbError:
    return RpbError(
        f"{folder} has no subfolders of pictures, no Parquet parts and no IDX files: put the "
        "pictures of each class into a subfolder that is named after it, or name one file."
    )
