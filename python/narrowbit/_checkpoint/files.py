"""Finds a checkpoint's files in a folder or on the hub, and reads their headers."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_file

from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._file_names import ADAPTER_FILES
from narrowbit._parsing import parse_json
from narrowbit._text_file import LFS_POINTER, read_model_text

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")

# As safetensors spells them.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
FLOATS = ("F16", "BF16", "F32", "F64")
# No format uses these, but a model's buffers may.
_READABLE = DTYPES | {
    "BOOL": torch.bool,
    "I16": torch.int16,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E5M2": torch.float8_e5m2,
}


def stored_dtypes(dtype: torch.dtype) -> tuple[str, ...]:
    """What a tensor of this dtype may be stored as. The first is its own spelling, unless float."""
    exact = tuple(name for name, own in DTYPES.items() if own == dtype and name not in FLOATS)
    return (*exact, "I32") if dtype == torch.int64 else exact or FLOATS


@dataclass(frozen=True)
class Extent:
    """A tensor's bytes within its file."""

    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it: I8, F8_E4M3, BF16
    shape: tuple[int, ...]
    extent: Extent
    # Set by a format whose tensor is not ours as it is. `dtype` and `shape` are then the result's.
    decode: Callable[[torch.Tensor], torch.Tensor] | None = None

    def read(self, device: Any = "cpu") -> torch.Tensor:
        """Maps the file anew, so that what was read leaves memory with the tensor.

        safetensors would parse the whole header each time, which takes minutes with many experts.
        """
        extent = self.extent
        if extent.dtype not in _READABLE:
            raise self.error(f"is {extent.dtype}, which is not supported")
        mapped = torch.UntypedStorage.from_file(str(self.file), shared=False, nbytes=extent.stop)
        empty = torch.empty(0, dtype=_READABLE[extent.dtype], device="cpu")
        tensor = empty.set_(mapped[extent.start : extent.stop]).view(extent.shape).to(device)
        return self.decode(tensor) if self.decode else tensor

    def check_header(self, dtypes: Sequence[str] | None, shape: Sequence[int]) -> None:
        if dtypes is not None and self.dtype not in dtypes:
            raise self.error(f"is {self.dtype}, but config.json needs {' or '.join(dtypes)}")
        if self.shape != tuple(shape):
            raise self.error(f"has shape {list(self.shape)}, but config.json needs {list(shape)}")

    def stray(self) -> CheckpointError:
        return self.error("is stray: under the scheme in config.json, no layer takes it")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.name} {problem}")


class Source:
    """A folder or a hub id, with the `from_pretrained` options that choose its files."""

    def __init__(self, name: str | os.PathLike[str], **options: Any) -> None:
        name = os.path.expanduser(name)
        # Absolute, as offloaded layers read the files long after loading.
        self.name = os.path.abspath(name) if os.path.isdir(name) else name
        self._variant = options.get("variant")
        self._download = {key: options[key] for key in _DOWNLOAD_OPTIONS if options.get(key)}

    def is_folder_or_id(self) -> bool:
        is_id = not os.path.exists(self.name) and bool(_HUB_ID.fullmatch(self.name))
        return is_id or os.path.isdir(self.name)

    def config_file(self) -> Path:
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file; give the model's folder")
        if not self.is_folder_or_id():
            raise FileNotFoundError(f"model folder {self.name!r} does not exist")
        try:
            file = self.find("config.json", explain_absence=True)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not provide it: {cause}"
            ) from error
        if file is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a model")
        return file

    def weight_files(self, stem: str = "model") -> list[Path]:
        suffix = f".{self._variant}" if self._variant else ""
        index_name = f"{stem}.safetensors.index{suffix}.json"
        if single := self.find(f"{stem}{suffix}.safetensors"):
            _check_unrivalled(single, single.with_name(index_name))
            return [single]
        index = self.find(index_name)
        if index is None:
            raise FileNotFoundError(
                f"{self.name} has no {stem}{suffix}.safetensors and no index of shards; "
                "narrowbit reads only safetensors"
            )
        shards = []
        for name in _shard_names(index):
            with about(name):
                shard = self.find(name)
                if shard is None:
                    raise FileNotFoundError(f"{index}: shard {name} is missing")
                shards.append(shard)
        return shards

    def has_adapter(self) -> bool:
        try:
            return self.find(ADAPTER_FILES[0]) is not None
        except OSError:  # offline, the hub cannot say that there is none
            return False

    def find(self, name: str, *, explain_absence: bool = False) -> Path | None:
        """The file's path, or None. With `explain_absence`, the hub's own error is raised."""
        if os.path.isdir(self.name):
            path = Path(self.name, self._download.get("subfolder", ""), name)
            return path if path.is_file() else None
        found = cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=explain_absence, **self._download
        )
        return None if found is None else Path(found)


def read_json_object(file: Path) -> dict[str, Any]:
    try:
        content = parse_json(str(file), read_model_text(file), is_foreign=True)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_headers(files: Iterable[str | Path]) -> dict[str, StoredTensor]:
    """Lists the tensors by name."""
    tensors: dict[str, StoredTensor] = {}
    for file in map(Path, files):
        with about(file.name):
            for tensor in _read_header(file):
                if tensor.name in tensors:
                    raise tensor.error(f"is also in {tensors[tensor.name].file.name}")
                tensors[tensor.name] = tensor
    return tensors


def common_place(files: Sequence[str | Path]) -> Path:
    """What to name in an error about a tensor that is in none of the files."""
    return Path(files[0]) if len(files) == 1 else Path(files[0]).parent


def _read_header(file: Path) -> Iterator[StoredTensor]:
    try:  # safetensors checks the header, and the file's length against it
        with safe_open(file, framework="pt") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise CheckpointError(f"{file} {_diagnose(file)} ({error})") from None
    if not names:
        raise CheckpointError(f"{file} holds no tensor")
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        data = opened.tell()
    for name in names:
        dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])
        start, stop = (data + offset for offset in header[name]["data_offsets"])
        yield StoredTensor(file, name, dtype, shape, Extent(start, stop, dtype, shape))


def _diagnose(file: Path) -> str:
    with file.open("rb") as opened:
        if opened.read(32).startswith(LFS_POINTER):
            return "is a Git LFS pointer; run `git lfs pull`"
    return "is truncated or damaged"


def _check_unrivalled(single: Path, index: Path) -> None:
    """Saving in shards leaves an older single file in place, and loaders would prefer that."""
    shards = [index.with_name(name) for name in _shard_names(index)] if index.is_file() else []
    if shards and single not in shards and all(shard.is_file() for shard in shards):
        raise CheckpointError(
            f"{single} lies beside the shards of {index.name}; remove whichever is stale"
        )


def _shard_names(index: Path) -> list[str]:
    content = read_json_object(index)
    weight_map = content.get("weight_map")
    has_metadata = isinstance(content.get("metadata"), dict)
    if not (weight_map and isinstance(weight_map, dict) and has_metadata):
        raise CheckpointError(f"{index} must hold a weight_map and metadata")
    for tensor, name in weight_map.items():
        if not (isinstance(name, str) and name.endswith(".safetensors") and "/" not in name):
            raise CheckpointError(
                f"{index}: tensor {tensor} is in {name!r}, not in a safetensors file of this folder"
            )
    return sorted(set(weight_map.values()))
