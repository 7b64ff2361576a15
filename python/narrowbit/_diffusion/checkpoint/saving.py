"""`narrowbit.save` for diffusers' models and pipelines."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from narrowbit import _checkpoint
from narrowbit._attention.saved import saved_choice, saved_fields
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.origin import origin_of
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.saving import check_finite_parameters, staged_checkpoint
from narrowbit._checkpoint.streaming.shards import write_shards
from narrowbit._checkpoint.writing import block_of, files_of
from narrowbit._diffusion.checkpoint.stored_model import STEM, StoredModel, model_class
from narrowbit._diffusion.components import is_pipeline, models_of
from narrowbit._nn.compiled import uncompiled
from narrowbit._nn.diffusers_models import check_plain, is_diffusers_model
from narrowbit._plan.remembered import write_plan

# A shard passes through host memory whole.
_SHARD_BYTES = 10**9


def save(
    model: Any, folder: str | os.PathLike[str], *, format: str | None = None, force: bool = False
) -> None:
    save_with(model, folder, lambda staged: None, format=format, force=force)


def save_with(
    model: Any,
    folder: str | os.PathLike[str],
    add_files: Callable[[Path], None],
    *,
    format: str | None = None,
    force: bool = False,
) -> None:
    """`save`, with more files added before the folder appears."""
    whole = uncompiled(model)
    models = models_of(whole) if is_pipeline(whole) else {"model": whole}
    if not any(map(quantized_layers, models.values())):
        raise ValueError("save: model has no quantized layer; call narrowbit.quantize first")
    for part in models.values():
        _check_saveable(part, format)
    source = str(whole.config.get("_name_or_path", ""))
    with staged_checkpoint(folder, force=force, source=source) as staged:
        write_plan(whole, models.values(), staged)
        add_files(staged)
        (_write_pipeline if is_pipeline(whole) else _write_model)(whole, staged, format)


def _check_saveable(model: Any, format: str | None) -> None:
    check_plain("save", model)
    if not quantized_layers(model):
        return
    name = type(model).__name__
    if type(model) not in (model_class(name), getattr(transformers, name, None)):
        raise TypeError(
            f"save: {name} is quantized, but is not a model of diffusers or transformers, which "
            "load can rebuild from its config. Save its state_dict(), and load that into a copy "
            "quantized with the same scheme."
        )
    block_of(model, format, origin_of(model))
    check_finite_parameters(model)


def _write_pipeline(pipeline: Any, folder: Path, format: str | None) -> None:
    for name, component in pipeline.components.items():
        part = uncompiled(component)
        if part is None:
            continue
        if is_diffusers_model(part) and model_class(type(part).__name__) is type(part):
            (folder / name).mkdir()
            _write_model(part, folder / name, format)
        elif isinstance(part, nn.Module) and quantized_layers(part):
            _checkpoint.save(part, folder / name, format=format)
        elif hasattr(part, "save_pretrained"):
            part.save_pretrained(folder / name)
        else:
            raise TypeError(f"save: component `{name}`, a {type(part).__name__}, cannot be saved")
    write_config(pipeline, folder)


def _write_model(model: Any, folder: Path, format: str | None) -> None:
    block, state = None, model.state_dict()
    if quantized_layers(model):
        block, state = files_of(model, format, origin_of(model))
    write_model(model, folder, block, state.items())


def write_model(
    model: Any, folder: Path, block: dict[str, Any] | None, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Ends by checking the headers as `load` will, since a model can outgrow its config."""
    write_config(model, folder, quantization_config=block, **saved_fields(saved_choice(model)))
    write_shards(folder, tensors, _SHARD_BYTES, STEM)
    try:
        stored = StoredModel(Source(folder))
        for tensor in stored.survey(stored.empty(stored.dtype)).placement.unused.values():
            raise tensor.stray()
    except CheckpointError as error:
        raise ValueError(
            f"save: {type(model).__name__} is not what its config describes, as happens with fused "
            f"projections or an IP-Adapter: {str(error).partition(': ')[2]}"
        ) from None


def write_config(configured: Any, folder: Path, **more: Any) -> None:
    """Leaves out the folder that it came from, which says nothing about it elsewhere."""
    config = json.loads(configured.to_json_string())
    config.pop("_name_or_path", None)
    config |= {key: value for key, value in more.items() if value is not None}
    text = json.dumps(config, indent=2, sort_keys=True)
    (folder / configured.config_name).write_text(text + "\n", encoding="utf-8")
