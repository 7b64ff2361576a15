"""Describes a quantized model for a format's writer."""

import sys
from dataclasses import replace

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from narrowbit._checkpoint import names
from narrowbit._checkpoint.description import Layer, Layout
from narrowbit._checkpoint.experts import modules_as_stored, routers
from narrowbit._nn import QuantizedLinear


def quantized_layers(model: torch.nn.Module) -> dict[str, QuantizedLinear]:
    modules = modules_as_stored(model).items()
    return {path: module for path, module in modules if isinstance(module, QuantizedLinear)}


def describe(model: PreTrainedModel) -> Layout:
    prefix = model.base_model_prefix if getattr(model, "base_model", None) is model else ""
    layout = Layout(model.dtype, optional_prefix=prefix)
    modules = modules_as_stored(model)
    linear = [p for p, m in modules.items() if isinstance(m, torch.nn.Linear | Conv1D)]
    linear += routers(modules)
    experts = [p for p, m in modules.items() if _is_stacked_experts(p, m)]
    saved = names.saved_paths(model, (f"{path}.weight" for path in linear + experts)) or {}
    for path in linear + experts:
        layer = Layer(tuple(dict.fromkeys((path, saved.get(path, path)))))
        if isinstance(module := modules[path], QuantizedLinear):
            layer = replace(layer, shape=(module.out_features, module.in_features))
            layout.quantized[layer] = module.scheme
            layout.has_conv1d |= _is_built_from_conv1d(modules.get(path.rpartition(".")[0]))
        else:
            (layout.float_experts if path in experts else layout.float_layers).append(layer)
    return layout


def _is_stacked_experts(path: str, module: torch.nn.Module) -> bool:
    return path.endswith(".experts") and any(p.ndim == 3 for p in module.parameters(recurse=False))


def _is_built_from_conv1d(parent: torch.nn.Module | None) -> bool:
    # The replaced layer is gone, but its parent's source file still imports the class.
    return getattr(sys.modules.get(type(parent).__module__), "Conv1D", None) is Conv1D
