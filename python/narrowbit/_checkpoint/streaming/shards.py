"""Writes a checkpoint's tensors as they come, holding no more than one shard of them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int, stem: str = "model"
) -> None:
    """A tensor that is larger than `shard_bytes` gets a shard of its own."""
    sizes = [*_write_numbered(folder, tensors, shard_bytes)]
    if len(sizes) == 1:
        _numbered(folder, 0).rename(folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, shard in enumerate(sizes):
        name = f"{stem}-{index + 1:05d}-of-{len(sizes):05d}.safetensors"
        _numbered(folder, index).rename(folder / name)
        weight_map |= dict.fromkeys(shard, name)
    metadata = {"total_size": sum(sum(shard.values()) for shard in sizes)}
    text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2, sort_keys=True)
    (folder / f"{stem}.safetensors.index.json").write_text(text + "\n", encoding="utf-8")


def _write_numbered(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int
) -> Iterator[dict[str, int]]:
    """Yields the sizes of each shard's tensors. A shard's name needs the number of shards."""
    held: dict[str, Tensor] = {}
    written = held_bytes = 0

    def flush() -> dict[str, int]:
        nonlocal written, held_bytes
        save_file(held, _numbered(folder, written), metadata={"format": "pt"})
        sizes = {name: tensor.nbytes for name, tensor in held.items()}
        held.clear()
        written, held_bytes = written + 1, 0
        return sizes

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            yield flush()
        held[name] = tensor.cpu().contiguous()
        held_bytes += tensor.nbytes
        del tensor  # or it would stay in memory while the next is made
        if held_bytes >= shard_bytes:
            yield flush()
    if held:
        yield flush()


def _numbered(folder: Path, index: int) -> Path:
    return folder / f"shard-{index}"
