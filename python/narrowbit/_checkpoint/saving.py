"""`narrowbit.save` for transformers' models."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel

from narrowbit._checkpoint import other_loaders
from narrowbit._checkpoint.folder import staged_folder
from narrowbit._checkpoint.layout import describe, quantized_layers
from narrowbit._checkpoint.origin import origin_of
from narrowbit._checkpoint.quantizer import mark_quantized
from narrowbit._checkpoint.writing import block_of
from narrowbit._nn.compiled import uncompiled
from narrowbit._nn.float_layers import is_finite
from narrowbit._plan.remembered import write_plan
from narrowbit.ops._arguments import FLOAT_DTYPES

# A shard passes through host memory whole when the model is on a GPU or offloaded.
_SHARD_SIZE = "5GB"


def save(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    force: bool = False,
) -> None:
    save_with(model, folder, lambda staged: None, format=format, force=force)


def save_with(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    add_files: Callable[[Path], None],
    *,
    format: str | None = None,
    force: bool = False,
    write_model: Callable[[Path], None] | None = None,
) -> None:
    """`save`, with more files (a tokenizer's, say) added before the folder appears.

    `write_model` writes the config and the tensors of a model that does not hold them.
    """
    model = _saveable(model)
    origin = origin_of(model)
    method = block_of(model, format, origin)["quant_method"]  # refuse before anything is written
    check_finite_parameters(model)
    with staged_checkpoint(folder, force=force, source=str(model.name_or_path)) as staged:
        mark_quantized(model, format)
        for warning in other_loaders.warnings(describe(model), method):
            warnings.warn(warning, stacklevel=4)
        write_plan(model, [model], staged)
        add_files(staged)
        (write_model or partial(_write_model, model))(staged)
        if model.can_generate():
            file = staged / "generation_config.json"
            model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])


@contextlib.contextmanager
def staged_checkpoint(
    folder: str | os.PathLike[str], *, force: bool, source: str
) -> Iterator[Path]:
    """`staged_folder`, for a model or a pipeline that safetensors writes."""
    with staged_folder(folder, force=force, source=source) as staged:
        try:
            yield staged
        except SafetensorError as error:
            raise OSError(f"could not write {os.fspath(folder)}: {error}") from error
        # safetensors makes its files private, which hides them from a server run by another user.
        for shard in staged.rglob("*.safetensors"):
            shutil.copymode(next(staged.rglob("config.json")), shard)


def check_finite_parameters(model: torch.nn.Module) -> None:
    """`load` would refuse the result, which may have replaced a good checkpoint."""
    for name, tensor in model.named_parameters():
        is_readable = type(tensor.detach()) is torch.Tensor and not tensor.is_meta
        if is_readable and tensor.dtype in FLOAT_DTYPES and not is_finite(tensor.detach()):
            raise ValueError(f"save: {name} holds NaN or infinity")


def _write_model(model: PreTrainedModel, folder: Path) -> None:
    """transformers loads generation configs that it refuses to save, so we write that file."""
    if not model.can_generate():
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
        return
    own = model.generation_config
    try:
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    finally:
        model.generation_config = own


def _saveable(model: object) -> PreTrainedModel:
    model = uncompiled(model)
    if getattr(model, "peft_config", None):
        raise ValueError(
            "save: model has PEFT adapters, which the checkpoint would not hold; write them with "
            "its save_pretrained, or save the result of its merge_and_unload"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"save: model is a {type(model).__name__}, but needs to be a transformers model, which "
            "load can rebuild from its config. For any other module save model.state_dict(), and "
            "load that into a copy quantized with the same scheme."
        )
    if not quantized_layers(model):
        raise ValueError("save: model has no quantized layer; call narrowbit.quantize first")
    return model
