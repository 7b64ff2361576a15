"""Puts a file in place all at once, or not at all."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path


def check_writable(kind: str, path: str | os.PathLike[str]) -> Path:
    """Returns the file's real path, or raises if it could not be written. Creates nothing."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot write the {kind} {path}: it exists and is not a plain file")
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(f"cannot write the {kind} {path}: {folder}: {error.strerror}") from None
    return target


def write_atomically(kind: str, path: str | os.PathLike[str], content: str | bytes) -> None:
    target = check_writable(kind, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not from `tempfile`, whose files only their owner can read.
    partial = target.with_name(f".narrowbit-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise type(error)(f"cannot write the {kind} {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
