"""Reading a folder of pictures that has a subfolder for each class."""

import collections
import os
import pathlib
import unicodedata
from typing import NamedTuple

from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.data import labels
from rpb_jax.data.messages import Doubt, Notes, itemize, refuse_on, warn
from rpb_jax.data.pictures import PICTURE_SUFFIXES, Pictures
from rpb_jax.data.readers.kinds import detect_split
from rpb_jax.data.roles import Parts

# What operating systems and archivers leave behind, besides hidden files.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__")


class _SplitFolders(NamedTuple):
    """The subfolders to train and to test on, and the names of those that are left out."""

    train: pathlib.Path
    test: pathlib.Path | None
    unused: list[str]


class _FoundFiles(NamedTuple):
    """The files below some paths, each list in the order of the paths."""

    pictures: list[pathlib.Path]
    others: list[pathlib.Path]


def read_picture_folder(folder: pathlib.Path) -> tuple[Parts, Parts]:
    """Reads a folder of classes, or one of splits that each hold such folders.

    Returns:
      The training examples and the test examples, which may be empty.
    """
    if not folder.is_dir():
        raise _make_no_classes_error(folder)
    folder = _skip_wrapping_folders(folder)
    splits = _find_split_folders(folder)
    if splits is None:
        return _read_class_folders(folder), Parts()

    train = _read_class_folders(_skip_wrapping_folders(splits.train))
    if splits.unused:
        train.x.notes.warn(
            f"In {folder}, {itemize(splits.unused)} is left out: only {splits.train.name!r} is "
            "trained on."
        )
    if splits.test is None:
        return train, Parts()
    return train, _read_class_folders(_skip_wrapping_folders(splits.test))


def read_unlabelled_pictures(path: pathlib.Path) -> Pictures:
    """Reads one picture, or all in a folder and its subfolders, in the order of their paths."""
    found = _find_files([path])
    if not found.pictures:
        raise RpbError(f"{path} holds no pictures ({', '.join(PICTURE_SUFFIXES)}): check the path.")
    return Pictures(tuple(found.pictures), _note_stray_files(path, found.others))


def _find_split_folders(folder: pathlib.Path) -> _SplitFolders | None:
    """Finds the splits among a folder's subfolders. Returns None if those are classes instead."""
    subfolders = _list_subfolders(folder)
    split_by_folder = {}
    for path in subfolders:
        split = detect_split(path.name)
        if split is not None:
            split_by_folder[path] = split
    named_train = [path for path, split in split_by_folder.items() if split == "train"]

    # "train" is also a class of vehicles, but then it holds pictures and no subfolders.
    with_classes = [path for path in split_by_folder if _list_subfolders(path)]
    trains = [path for path in with_classes if path in named_train]
    exact_trains = [path for path in trains if path.name.casefold() in ("train", "training")]
    are_most_named_as_splits = 2 * len(split_by_folder) > len(subfolders)
    holds_splits = bool(exact_trains) or (bool(with_classes) and are_most_named_as_splits)
    if not holds_splits:
        if named_train and len(split_by_folder) == len(subfolders):
            raise _make_no_classes_error(named_train[0])
        return None

    if not exact_trains and len(trains) != 1:
        split_names = itemize(path.name for path in split_by_folder)
        raise RpbError(
            f"{folder} holds the splits {split_names}, and not one for training: name the folder "
            "of classes in --dataset, and any other in --test_file."
        )
    train = exact_trains[0] if exact_trains else trains[0]
    # In a competition the test pictures have no labels, and so no subfolders. Of those that have,
    # "test" goes before "validation", and a short name before a long one.
    held_out = [path for path in with_classes if path not in trains]
    test = min(held_out, key=lambda path: (split_by_folder[path], len(path.name)), default=None)
    unused = [path.name for path in subfolders if path not in (train, test)]
    return _SplitFolders(train, test, unused)


def _skip_wrapping_folders(folder: pathlib.Path) -> pathlib.Path:
    """Goes down through lone subfolders, as unpacking an archive makes, to one that has several.

    If there is none such, it returns the folder itself.
    """
    subfolders = _list_subfolders(folder)
    if len(subfolders) != 1 or subfolders[0].is_symlink():
        return folder
    only = subfolders[0]
    is_lone_split = detect_split(only.name) == "train" and detect_split(folder.name) != "train"
    if is_lone_split:
        return folder
    inner = _skip_wrapping_folders(only)
    return inner if len(_list_subfolders(inner)) > 1 else folder


def _read_class_folders(folder: pathlib.Path) -> Parts:
    """Labels all pictures below each subfolder with that subfolder's name."""
    pictures: list[pathlib.Path] = []
    picture_labels: list[labels.Label] = []
    strays = []
    for entry in _list_entries(folder):
        if not entry.is_dir():
            strays.append(entry)
            continue
        found = _find_files([entry])
        strays += found.others if found.pictures else [entry]
        label = labels.parse_label_text(make_encodable(_normalize_file_name(entry)))
        pictures += found.pictures
        picture_labels += [label] * len(found.pictures)
    if not pictures:
        raise _make_no_classes_error(folder)

    notes = _note_stray_files(folder, strays)
    inner_names = _find_doubtful_subfolders(folder)
    if inner_names:
        cause = (
            f"The folders {itemize(dict.fromkeys(picture_labels), most=3)} have subfolders such as "
            f"{itemize(inner_names, most=3)}: arrange {folder} as split/class/picture if those are "
            "the classes or the splits, and otherwise list the classes in --classes"
        )
        notes.doubts.append(Doubt(cause, declaration="classes"))
    return Parts(Pictures(tuple(pictures), notes), labels.make_label_array(picture_labels))


def _find_doubtful_subfolders(folder: pathlib.Path) -> tuple[str, ...]:
    """Returns the names of one class's subfolders if they may be the true classes, or splits.

    They may if they are several and another class has the same ones, or if one is named as a split.
    """
    names_by_class = []
    for class_folder in _list_subfolders(folder):
        names_by_class.append(tuple(path.name for path in _list_subfolders(class_folder)))
    for names, n_classes in collections.Counter(names_by_class).items():
        if len(names) > 1 and n_classes > 1:
            return names
    for names in names_by_class:
        if any(map(detect_split, names)):
            return names
    return ()


def _find_files(
    paths: list[pathlib.Path], ancestors: frozenset[pathlib.Path] = frozenset()
) -> _FoundFiles:
    """Finds the files at and below these paths. Links are followed, except to the `ancestors`."""
    found = _FoundFiles([], [])
    for path in paths:
        if path.is_dir():
            real_path = path.resolve()
            if real_path not in ancestors:
                below = _find_files(_list_entries(path), ancestors | {real_path})
                found.pictures.extend(below.pictures)
                found.others.extend(below.others)
        elif path.suffix.lower() in PICTURE_SUFFIXES:
            found.pictures.append(path)
        else:
            found.others.append(path)
    return found


def _list_entries(folder: pathlib.Path) -> list[pathlib.Path]:
    """Lists what a user sees in a folder, in the same order on every system."""
    with refuse_on((OSError,), f"{folder} cannot be read", "check the path and its permissions"):
        names = os.listdir(folder)
    visible = [name for name in names if name[0] != "." and name.casefold() not in _LITTER]
    return sorted((folder / name for name in visible), key=_normalize_file_name)


def _list_subfolders(folder: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in _list_entries(folder) if path.is_dir()]


def _normalize_file_name(path: pathlib.Path) -> str:
    """Returns a file's name with its accents joined to their letters: macOS stores them apart."""
    return unicodedata.normalize("NFC", path.name)


def _note_stray_files(folder: pathlib.Path, strays: list[pathlib.Path]) -> Notes:
    """Starts the notes on a folder of pictures, and warns of the files that are left out."""
    notes = Notes([f"pictures in {folder.absolute().name!r}"])
    if strays:
        notes.left_out["no pictures, or in no class"] = len(strays)
        names = [str(path.relative_to(folder)) for path in strays]
        warn(
            f"{folder} has files that are no pictures, or in no class, and are left out: "
            f"{itemize(names, most=3)}."
        )
    return notes


def _make_no_classes_error(folder: pathlib.Path) -> RpbError:
    return RpbError(
        f"{folder} has no subfolders of pictures, no Parquet parts and no IDX files: put the "
        "pictures of each class into a subfolder that is named after it, or name one file."
    )
