"""Keeps the results of a search's long steps on disk, so that an interrupted one resumes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from narrowbit._calibration.memo import Memo, Tensors

_SUFFIX = ".step"
_DIGEST_BYTES = 32


def work_path(output: str | os.PathLike[str]) -> Path:
    return Path(f"{Path(output).expanduser().resolve()}.tuning")


class WorkFolder:
    """A step's file is named by a hash of all that it depends on, so a stale one is never read.

    That includes narrowbit's version: these files are a cache, and no format to keep.
    """

    def __init__(self, output: Path) -> None:
        self.path = work_path(output)
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, but the search keeps its work there")

    def memo(self, identity: str) -> Memo:
        def remembered(step: str, work: Callable[[], Tensors]) -> Tensors:
            name = hashlib.sha256(ascii((identity, step)).encode()).hexdigest()[:32]
            file = self.path / f"{name}{_SUFFIX}"
            if (tensors := _read(file)) is not None:
                return tensors
            tensors = work()
            _write(file, tensors)
            return tensors

        return remembered

    def remove(self, *names: str) -> None:
        """Only the steps' files and those named go. The folder stays if it holds any other."""
        for file in (*self.path.glob(f"*{_SUFFIX}"), *(self.path / name for name in names)):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()


def remembered_json(memo: Memo, step: str, work: Callable[[], Any]) -> Any:
    def encoded() -> Tensors:
        return {"json": torch.frombuffer(bytearray(json.dumps(work()).encode()), dtype=torch.uint8)}

    return json.loads(memo(step, encoded)["json"].numpy().tobytes())


def _read(file: Path) -> Tensors | None:
    """None for a file that is missing, cut short or damaged."""
    try:
        content = file.read_bytes()
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return load(payload) if hashlib.sha256(payload).digest() == digest else None
    except (FileNotFoundError, SafetensorError):
        return None


def _write(file: Path, tensors: Tensors) -> None:
    payload = save({key: tensor.contiguous().clone() for key, tensor in tensors.items()})
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(payload).digest() + payload)
    except OSError as error:
        raise type(error)(f"cannot write to {os.fspath(file.parent)}: {error.strerror}") from None
