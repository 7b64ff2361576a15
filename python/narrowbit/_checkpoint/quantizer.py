"""The quantizer through which transformers loads and saves our layers."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform, dot_natural_key
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowbit._attention.models import record_choice
from narrowbit._checkpoint import names
from narrowbit._checkpoint.conversions import Conversions
from narrowbit._checkpoint.description import CheckpointError
from narrowbit._checkpoint.files import common_place, read_headers
from narrowbit._checkpoint.formats import FORMATS, ToFiles, choose_format, read_block
from narrowbit._checkpoint.layout import describe, quantized_layers
from narrowbit._checkpoint.placeholders import replace_layers
from narrowbit._checkpoint.validation import check_quantized_tensors

# Exists only in memory. A folder that named it would load as garbage wherever we are not imported.
METHOD = "narrowbit"


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    """Carries a checkpoint's own block into `from_pretrained`, and the format to save in."""

    def __init__(
        self, stored: Any = None, format: str | None = None, quant_method: Any = METHOD
    ) -> None:
        self.quant_method = quant_method
        self.stored = stored
        self.format = format


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # transformers' word for "loads only what is already quantized"
    quantization_config: Settings

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Runs before `save_pretrained` writes the config, so that never describes stale layers."""
        layers, state = quantized_layers(model), model.state_dict()
        if to_files := choose_format(layers.values(), self.quantization_config.format).to_files:
            _translate(model, state, to_files)
        keys = [key for key in state if names.layer_path(key) in layers]
        if names.saved_paths(model, keys) is None:
            # Layers with scales of their own cannot be fused again; keep the model's names.
            model._weight_conversions = []  # type: ignore[assignment]
        self.write_config(model)
        # Shards are cut in this order, which otherwise depends on how the model came to be.
        return {key: state[key] for key in sorted(state, key=dot_natural_key)}, {}

    def write_config(self, model: PreTrainedModel) -> None:
        take_blocks(model.config)
        record_choice(model)
        format = choose_format(quantized_layers(model).values(), self.quantization_config.format)
        model.config.quantization_config = format.write(describe(model))

    def get_weight_conversions(self) -> list[WeightTransform]:
        return self._rules

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        files, block = options["checkpoint_files"], self.quantization_config.stored
        folder = Path(files[0]).parent
        scheme_of = read_block(block, folder / "config.json")
        stored = read_headers(files)
        layers = replace_layers(model, scheme_of, stored, folder / "config.json")
        conversions = Conversions()
        if to_layer := FORMATS[block["quant_method"]].to_layer:
            for layer, scheme in layers.items():
                path, stored_path = layer.names
                tensors = to_layer(layer, scheme)
                conversions.add(path, layer.tensors, tensors)
                for tensor in layer.tensors.values():
                    del stored[tensor.name]
                stored |= {f"{stored_path}.{name}": tensor for name, tensor in tensors.items()}
        check_quantized_tensors(model, names.place(model, stored), common_place(files))
        ignored = {*(model._keys_to_ignore_on_load_unexpected or ())}
        model._keys_to_ignore_on_load_unexpected = ignored | conversions.dropped_patterns()
        self._rules = conversions.rules()
        self._folder = folder
        self._kept_in_fp32 = model._get_dtype_plan(torch.get_default_dtype())  # the load dtype
        self._wanted = {key: (t.shape, t.dtype) for key, t in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        """Corrects what transformers does to tensors when a quantizer is active.

        Some releases leave a renamed tensor in its stored dtype, and all cast the fp8 codes of a
        layer that the architecture keeps in fp32, and make scales trainable.
        """
        layers = quantized_layers(model)
        for key, tensor in model.state_dict(keep_vars=True).items():
            shape, dtype = self._wanted[key]
            if tensor.shape != shape:  # only a stacked or split tensor gets this far
                raise CheckpointError(
                    f"{self._folder}: the tensors that make up {key} have shape "
                    f"{list(tensor.shape)}, but config.json needs {list(shape)}"
                )
            path, _, name = key.rpartition(".")
            if path not in layers and any(part in key for part in self._kept_in_fp32):
                dtype = torch.float32
            if tensor.dtype != dtype:
                tensor.data = tensor.data.to(dtype)
            if path in layers and name != "bias":
                tensor.requires_grad_(False)
        # Saving would run these backwards.
        used: Any = model._weight_conversions
        used[:] = [rule for rule in used if rule not in self._rules]
        mark_quantized(model)


def mark_quantized(model: torch.nn.Module, format: str | None = None) -> None:
    """Makes `save_pretrained` describe the quantized layers, on each transformers model within.

    Without this it writes the codes under a float model's config, and they load as garbage.
    """
    quantizer = Quantizer(Settings(format=format))
    described: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and quantized_layers(module):
            module.hf_quantizer = quantizer  # type: ignore[assignment]
            # Or flash attention would cast fp32 queries to the dtype of the first layer's codes.
            module.config._is_quantized = True
            # Under this flag, which only it reads, PEFT's prepare_model_for_kbit_training turns
            # checkpointing on and leaves 16-bit tensors alone, as our fastest kernels need.
            module.hqq_quantized = True  # type: ignore[assignment]
            # An inner model's config is the outer one's, or a part of it.
            if module not in described:
                # Schemes that no format holds together still run. Saving them raises.
                with contextlib.suppress(CheckpointError):
                    quantizer.write_config(module)
                described.update(module.modules())


def take_blocks(config: PreTrainedConfig) -> list[object]:
    """Removes and returns the quantization blocks of a config and its parts, outermost first."""
    own = vars(config).pop("quantization_config", None)
    parts = [part for name in config.sub_configs if (part := getattr(config, name, None))]
    inner = [block for part in parts for block in take_blocks(part)]
    return inner if own is None else [own, *inner]


def _translate(model: PreTrainedModel, state: dict[str, torch.Tensor], to_files: ToFiles) -> None:
    """Codes and biases keep their names, under which transformers fetches offloaded ones."""
    dtype = model.dtype
    for path, layer in quantized_layers(model).items():
        tensors = {}
        for name in layer.state_dict().keys() - {layer._storage.codes, "bias"}:
            tensor = state.pop(key := f"{path}.{name}")
            tensors[name] = load_offloaded_parameter(model, key).cpu() if tensor.is_meta else tensor
        state |= {f"{path}.{name}": t for name, t in to_files(layer, tensors, dtype).items()}
