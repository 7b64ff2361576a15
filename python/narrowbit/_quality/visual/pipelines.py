"""Brings each of the two pipelines into memory in its turn."""

import copy
import functools
import gc
import itertools
import os
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from narrowbit._api import load
from narrowbit._device import choose_device
from narrowbit._diffusion import denoisers, is_pipeline
from narrowbit._diffusion.components import models_of
from narrowbit._diffusion.quantizing import weights_of
from narrowbit._nn import QuantizedLinear
from narrowbit._quality.results import Setting
from narrowbit._quality.twins import copy_sharing
from narrowbit.ops._arguments import dtype_name

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Placement:
    """How sources are loaded."""

    device: torch.device
    dtype: torch.dtype
    offload: bool
    _loaded: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)

    def open(self, source: Any) -> Any:
        if is_pipeline(source):
            return source
        pipeline = load(source, dtype=self.dtype)
        self._loaded.update(models_of(pipeline).values())
        try:
            if self.offload:
                pipeline.enable_model_cpu_offload(device=self.device)
            else:
                pipeline.to(self.device)
        except torch.OutOfMemoryError:
            raise ValueError(f"{source} does not fit on {self.device}; try --offload") from None
        return pipeline

    def described(self) -> dict[str, Setting]:
        described: dict[str, Setting] = {"dtype": dtype_name(self.dtype)}
        return described | {"offload": True} if self.offload else described

    def release(self) -> None:
        """Frees what was loaded and has been dropped since, if hooks have tied it in cycles."""
        if self._loaded:
            gc.collect()


def name_of(source: Any) -> str:
    if is_pipeline(source):
        return str(source.name_or_path or type(source).__name__)
    return str(os.fspath(source))


def choose_placement(
    sources: list[Any], device: str | None, dtype: torch.dtype | None, offload: bool
) -> Placement:
    """A pipeline object is never moved or cast, so a source follows it."""
    chosen, named = choose_device(device), dtype or torch.bfloat16
    objects = list(filter(is_pipeline, sources))
    for pipeline in objects:
        own_device, own_dtype = pipeline._execution_device, _dtype_of(pipeline)
        if device and (
            own_device.type != chosen.type or chosen.index not in (None, own_device.index)
        ):
            raise ValueError(f"the device is {chosen}, but the pipeline is on {own_device}")
        if dtype and own_dtype != named:
            raise ValueError(f"the dtype is {named}, but the pipeline's is {own_dtype}")
    if objects:
        _check_same_noise(*(_dtype_of(pipeline) for pipeline in (objects[0], objects[-1])))
        chosen, named = objects[0]._execution_device, _dtype_of(objects[0])
    if offload and (chosen.type != "cuda" or len(objects) == len(sources)):
        raise ValueError("offloading needs a GPU, and a pipeline that the gate loads itself")
    return Placement(chosen, named, offload)


def _dtype_of(pipeline: Any) -> torch.dtype:
    """That of most of its first denoiser, as some of a model's tensors stay float32."""
    model = next(iter((denoisers(pipeline) or models_of(pipeline)).values()))
    sizes: Counter[torch.dtype] = Counter()
    for module in model.modules():
        if not isinstance(module, QuantizedLinear):
            for tensor in module.parameters(recurse=False):
                sizes[tensor.dtype] += tensor.numel()
    return max(_DTYPES, key=sizes.__getitem__)


def _check_same_noise(first: torch.dtype, second: torch.dtype) -> None:
    one, other = (
        torch.randn(64, generator=torch.Generator().manual_seed(0), dtype=dtype).float()
        for dtype in (first, second)
    )
    if not torch.allclose(one, other, atol=0.1):
        raise ValueError(
            f"the reference is {first} and the candidate {second}, for which PyTorch draws "
            "different noise from one seed; give both the same dtype"
        )


def twin_of(pipeline: Any) -> Any:
    """A pipeline that can be quantized without changing this one, whose weights it shares."""
    twin = copy.copy(pipeline)
    for name, model in models_of(pipeline).items():
        if any(isinstance(vars(one).get("forward"), functools.partial) for one in model.modules()):
            raise ValueError(
                f"the pipeline's {name} has hooks, as for offloading, so the gate cannot quantize "
                "a copy; give the pipeline's folder, or a candidate that is quantized already"
            )
        tensors = itertools.chain(model.parameters(), model.buffers())
        shared = {id(tensor): _alias(tensor) for tensor in tensors}
        setattr(twin, name, copy_sharing(model, f"the pipeline's {name}", shared))
    return twin


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Optimizing moves a parameter to other memory, so the twin needs an object of its own."""
    is_plain = type(tensor) is torch.nn.Parameter
    return torch.nn.Parameter(tensor.detach(), tensor.requires_grad) if is_plain else tensor


def quantized_share(pipeline: Any) -> str:
    models = denoisers(pipeline).values()
    layers = (
        one for model in models for one in model.modules() if isinstance(one, QuantizedLinear)
    )
    quantized = sum(layer.in_features * layer.out_features for layer in layers)
    return f"{quantized / max(sum(map(weights_of, models)), 1):.1%} of the denoiser's weights"
