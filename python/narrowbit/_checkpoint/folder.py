"""Puts a checkpoint's folder in place all at once, or not at all."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from narrowbit._file_names import ADAPTER_FILES, is_checkpoint_file
from narrowbit._parsing import parse_json
from narrowbit._text_file import read_verbatim


def check_destination(folder: str | os.PathLike[str], *, force: bool, source: str) -> Path:
    """Returns the folder's real path, or raises if a checkpoint may not be written there."""
    if not os.fspath(folder):
        raise ValueError("the output folder's name is empty")
    target = Path(folder).expanduser().resolve()
    if target.is_dir():
        _check_replaceable(target, force, source)
    elif target.exists():
        raise NotADirectoryError(f"{target} is a file, but the output must be a folder")
    parent = next(path for path in target.parents if path.exists())
    if not parent.is_dir():
        raise NotADirectoryError(f"cannot create {target}: {parent} is a file")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot create {target}: {parent} is not writable")
    return target


@contextlib.contextmanager
def staged_folder(folder: str | os.PathLike[str], *, force: bool, source: str) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` if the block ends normally."""
    target = check_destination(folder, force=force, source=source)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, for a rename within one file system. The files lie one level down, so what
    # a killed process leaves here is not a checkpoint.
    scratch = Path(tempfile.mkdtemp(prefix=f"{target.name[:100]}.partial-", dir=target.parent))
    try:
        staged = scratch / "incomplete"
        staged.mkdir()
        yield staged
        for path in (*staged.rglob("*"), staged):
            _flush(path)
        # Writing takes a while, and the folder may have appeared meanwhile.
        check_destination(target, force=force, source=source)
        if force and target.is_dir():
            _keep_other_files(target, staged)
            _swap(staged, target)
        else:
            staged.rename(target)  # fails unless the target is absent or empty
        _flush(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(target: Path, force: bool, source: str) -> None:
    sources = {Path(source), *_components(Path(source))} if os.path.isdir(source) else set()
    if any(_holds(target, folder) for folder in sources):
        raise FileExistsError(f"{target} holds the source model; choose another folder")
    if os.path.ismount(target) or _holds(target, Path.cwd()):
        raise FileExistsError(
            f"{target} is a mount point or holds the working directory, so it cannot be replaced "
            "in one step; choose a new folder inside it"
        )
    if not any(target.iterdir()):
        return
    is_pipeline = (target / "model_index.json").is_file()
    config = target / ("model_index.json" if is_pipeline else "config.json")
    if not (is_pipeline or _is_model(target)):
        raise FileExistsError(
            f"{target} is not empty and is not a checkpoint, so even force does not replace it"
        )
    if config.is_symlink():
        raise FileExistsError(f"{target} holds links into a model cache; choose another folder")
    folders = {target, *_components(target)}
    if adapters := sorted(own for own in folders if (own / ADAPTER_FILES[0]).exists()):
        raise FileExistsError(
            f"{adapters[0]} holds a PEFT adapter, which would be applied to the new model; "
            "move it away, or choose another folder"
        )
    if all(map(_is_float, filter(_is_model, folders))):
        raise FileExistsError(
            f"{target} holds no quantized model, so even force does not replace it"
        )
    if not force:
        raise FileExistsError(f"{target} already exists; --force (force=True) replaces it")


def _is_model(folder: Path) -> bool:
    stems, ends = ("model", "diffusion_pytorch_model"), ("", ".index.json")
    weights = (folder / f"{stem}.safetensors{end}" for stem in stems for end in ends)
    return (folder / "config.json").is_file() and any(file.is_file() for file in weights)


def _is_float(model: Path) -> bool:
    """It may be the source, under a name that the model does not know."""
    try:
        return '"quant_method"' not in read_verbatim(model / "config.json")
    except (OSError, ValueError):
        return True


def _components(folder: Path) -> set[Path]:
    """A pipeline has a folder for each, which is a checkpoint in its turn."""
    try:
        names = parse_json("", read_verbatim(folder / "model_index.json"), is_foreign=True)
        return {path for path in folder.iterdir() if path.name in names and path.is_dir()}
    except (OSError, ValueError, TypeError):
        return set()


def _holds(folder: Path, path: Path) -> bool:
    path = path.resolve()
    return any(folder.samefile(ancestor) for ancestor in (path, *path.parents))


def _keep_other_files(old: Path, new: Path) -> None:
    components = {path for path in _components(old) if not path.is_symlink()}

    def replaced(directory: str, names: list[str]) -> list[str]:
        if Path(directory) not in (old, *components):
            return []
        twin = new / Path(directory).relative_to(old)
        written = {path.name for path in twin.glob("*") if old / path.name not in components}
        return [name for name in names if name in written or is_checkpoint_file(name)]

    shutil.copytree(
        old, new, symlinks=True, ignore=replaced, copy_function=_link_or_copy, dirs_exist_ok=True
    )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _swap(staged: Path, target: Path) -> None:
    if _exchange(staged, target):
        return
    # Outside the scratch folder, so that no clean-up can take the old checkpoint while it is the
    # only one.
    previous = staged.parent.with_name(f"{staged.parent.name}.previous")
    target.rename(previous)
    try:
        staged.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the kernel and the file system can."""
    at_fdcwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(at_fdcwd, bytes(first), at_fdcwd, bytes(second), rename_exchange) == 0)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if path.is_file():  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
