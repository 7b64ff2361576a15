"""`narrowbit.load` for diffusers' models and pipelines."""

import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from narrowbit import _checkpoint
from narrowbit._checkpoint.contents import Contents
from narrowbit._checkpoint.conversions import read_layer
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.origin import remember
from narrowbit._checkpoint.placeholders import restore_shapes
from narrowbit._checkpoint.validation import check_values
from narrowbit._diffusion.checkpoint.stored_model import StoredModel, unused_tensors
from narrowbit._diffusion.checkpoint.stored_pipeline import (
    HUB_OPTIONS,
    Component,
    StoredPipeline,
    blaming,
)
from narrowbit._diffusion.sources import source_kind
from narrowbit._heap import release_freed_memory
from narrowbit._quantize.diffusers_guards import guard
from narrowbit.ops._arguments import FLOAT_DTYPES

_log = logging.getLogger("narrowbit")
_MODEL_OPTIONS = (*HUB_OPTIONS, "subfolder", "variant", "trust_remote_code", "low_cpu_mem_usage")


def load(source: str | os.PathLike[str], **from_pretrained_options: Any) -> Any:
    options = from_pretrained_options
    if options.pop("quantization_config", None) is not None:
        raise ValueError(
            "load does not take quantization_config= for a diffusion model; "
            "call narrowbit.quantize on the result, or run `narrowbit quantize`"
        )
    if options.pop("use_safetensors", None) is False:
        raise ValueError("load does not take use_safetensors=False: it reads only safetensors")
    dtype = options.pop("dtype", None) or options.get("torch_dtype")
    options.pop("torch_dtype", None)
    device = _device(options.pop("device_map", None))
    if source_kind(source, **options) == "pipeline":
        return _load_pipeline(StoredPipeline(source, **options), dtype, device, options)
    if unknown := sorted(options.keys() - _MODEL_OPTIONS):
        raise ValueError(f"load does not take {unknown[0]}= for a diffusers model")
    return _load_model(StoredModel(Source(source, **options)), _dtype(dtype), device)


def _device(device_map: Any) -> torch.device:
    is_one = isinstance(device_map, dict) and device_map.keys() == {""}
    name = device_map[""] if is_one else device_map
    try:
        return torch.device("cpu" if name is None else name)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"load: `device_map` is {device_map!r}, but a diffusion model needs one device; "
            "to save memory, load it on the CPU and turn on diffusers' offloading"
        ) from None


def _dtype(given: object) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"load: `dtype` is {given!r}, but needs to be float16, bfloat16 or float32"
        )
    return dtype


def _load_pipeline(
    stored: StoredPipeline, dtype: Any, device: torch.device, options: dict[str, Any]
) -> Any:
    """`dtype` may be a dict by component, with a "default"."""
    given = dtype if isinstance(dtype, dict) else {"default": dtype}
    if unknown := sorted(given.keys() - stored.index.keys() - {"default"}):
        raise ValueError(
            f"load: `dtype` has {unknown[0]!r}, but the pipeline has no such component"
        )
    dtypes = {name: _dtype(given.get(name, given.get("default"))) for name in stored.components}
    stored.check_other_components()
    models = {
        name: _load_component(component, dtypes[name] or stored.default_dtype(component), device)
        for name, component in stored.models.items()
    }
    rest = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    others = {name: own for name, own in dtypes.items() if own is not None}
    with blaming(stored.folder):
        pipeline = stored.kind.from_pretrained(
            str(stored.folder), **models, **rest, use_safetensors=True, dtype=others or None
        )
    return pipeline if device.type == "cpu" else pipeline.to(device)


def _load_component(component: Component, dtype: torch.dtype | None, device: torch.device) -> Any:
    if component.is_diffusers_model:
        return _load_model(StoredModel(component.source), dtype, device)
    options = component.transformers_options() | ({"dtype": dtype} if dtype else {})
    # With a `device_map`, a model could not be moved or offloaded afterwards.
    with blaming(component.folder):
        return _checkpoint.load(component.folder, **options).to(device)


def _load_model(stored: StoredModel, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Without a `dtype`, each tensor keeps the one in which it is stored."""
    model = stored.empty(dtype or stored.dtype)
    contents = stored.survey(model)
    if stored.block is not None:
        check_values(model, contents)
    for what in contents.unapplied:
        warnings.warn(
            f"{stored.config_file}: narrowbit does not apply the {what}, "
            "so results will differ from the producer's",
            stacklevel=1,
        )
    if unused := unused_tensors(model, contents):
        _log.warning(
            "%s does not use %d tensor(s): %s", stored.kind.__name__, len(unused), unused[0]
        )
    _fill(model, contents, device, casts=dtype is not None)
    if stored.block is not None:
        guard(model, remember(contents))
    return model.to(device)  # the buffers that no checkpoint holds


def _fill(model: Any, contents: Contents, device: torch.device, *, casts: bool) -> None:
    """One layer at a time. Each tensor is copied, so no file stays mapped."""
    direct, layers = contents.placement.direct, quantized_layers(model)
    for path, layer in layers.items():
        own = {
            name: direct[f"{path}.{name}"]
            for name in layer.state_dict()
            if f"{path}.{name}" in direct
        }
        for name, tensor in read_layer(layer, own).items():
            _put(layer, name, tensor.to(device, copy=True))
        restore_shapes(layer)
    for key, empty in model.state_dict().items():
        path, _, name = key.rpartition(".")
        if path not in layers:
            tensor = direct[key].read()
            dtype = empty.dtype if casts or not tensor.is_floating_point() else tensor.dtype
            _put(model.get_submodule(path), name, tensor.to(device, dtype, copy=True))
    release_freed_memory()


def _put(module: torch.nn.Module, name: str, tensor: Tensor) -> None:
    if (old := module._parameters.get(name)) is not None:
        module._parameters[name] = torch.nn.Parameter(tensor, old.requires_grad)
    else:
        module._buffers[name] = tensor
