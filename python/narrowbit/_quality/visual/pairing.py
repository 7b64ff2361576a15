"""Tells pictures and clips from models, and matches the files of two folders."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowbit._quality.visual.media import SUFFIXES, is_pillow_image

_MODEL_FILES = ("config.json", "model_index.json")


def is_media(source: object) -> bool:
    """Whether it is a picture, a clip or a folder of them. A missing file goes by its suffix."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(_is_in_memory, source))
    if not isinstance(source, str | os.PathLike):
        return _is_in_memory(source)
    path = Path(source).expanduser()
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    # A model's folder may hold the figures of its card.
    return not any((path / name).exists() for name in _MODEL_FILES) and any(_media_files(path))


def _is_in_memory(source: object) -> bool:
    return isinstance(source, np.ndarray | torch.Tensor) or is_pillow_image(source)


def name_of(source: object, role: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {role}"


def pairs_of(reference: Any, candidate: Any) -> dict[str, tuple[Any, Any]]:
    """By name. Files match by their path in the folder, or failing that without its suffix."""
    names = name_of(reference, "reference"), name_of(candidate, "candidate")
    folders = []
    for source, name in zip((reference, candidate), names, strict=True):
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path is not None and not path.exists():
            raise FileNotFoundError(f"{name} does not exist")
        if not is_media(source):
            raise ValueError(
                f"{name} is not a picture, a clip or a folder of them ({', '.join(SUFFIXES)})"
            )
        if path is not None and path.is_dir():
            folders.append(path)
    if not folders:
        return {Path(names[1]).name: (reference, candidate)}
    if len(folders) == 1:
        raise ValueError(f"only one of {names[0]} and {names[1]} is a folder")

    first, second = ({_name_in(one, file): file for file in _media_files(one)} for one in folders)
    if first.keys() != second.keys():
        first, second = _by_stem(first, folders[0]), _by_stem(second, folders[1])
    unmatched = [
        f"{name} lacks {_some([stem + own[stem].suffix for stem in own if stem not in other])}"
        for own, other, name in ((first, second, names[1]), (second, first, names[0]))
        if own.keys() - other.keys()
    ]
    if unmatched:
        raise ValueError(f"the folders' files do not match: {'; '.join(unmatched)}")
    return {name: (first[name], second[name]) for name in sorted(first)}


def _media_files(folder: Path) -> Iterator[Path]:
    """Hidden files and folders hold thumbnails and metadata."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _media_files(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _name_in(folder: Path, file: Path) -> str:
    return file.relative_to(folder).as_posix()


def _by_stem(files: dict[str, Path], folder: Path) -> dict[str, Path]:
    stems = [name.rpartition(".")[0] for name in files]
    stem, count = Counter(stems).most_common(1)[0]
    if count > 1:
        raise ValueError(f"the folders' files do not match, and {folder} has several named {stem}")
    return dict(zip(stems, files.values(), strict=True))


def _some(names: list[str], limit: int = 5) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(sorted(names)[:limit]) + more
