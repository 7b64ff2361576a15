"""The quantizer through which transformers loads and saves our layers."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import dot_natural_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowbit._checkpoint import names
from narrowbit._checkpoint.description import CheckpointError, Layer, SchemeLookup
from narrowbit._checkpoint.files import common_place, read_headers
from narrowbit._checkpoint.formats import DEFAULT_FORMAT, FORMATS, read_block
from narrowbit._checkpoint.layout import describe, quantized_layers
from narrowbit._checkpoint.validation import check_quantized_tensors
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.float_layers import conversion_obstacle, is_float_linear, weight_of
from narrowbit._quantize.weight_readers import weight_reader

# Exists only in memory. A folder that named it would load as garbage wherever we are not imported.
METHOD = "narrowbit"


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    """Carries a checkpoint's own block into `from_pretrained`, and the format to save in."""

    def __init__(
        self, stored: object = None, format: str = DEFAULT_FORMAT, quant_method: Any = METHOD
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
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Runs before `save_pretrained` writes the config, so that never describes stale layers."""
        self.write_config(model)
        # Shards are cut in this order, which otherwise depends on how the model came to be.
        state = model.state_dict()
        return {key: state[key] for key in sorted(state, key=dot_natural_key)}, {}

    def write_config(self, model: PreTrainedModel) -> None:
        if names.saved_paths(model, quantized_layers(model)) is None:
            # Layers with scales of their own cannot be fused again; keep the model's names.
            model._weight_conversions = []  # type: ignore[assignment]
        block = FORMATS[self.quantization_config.format].write(describe(model))
        take_blocks(model.config)
        model.config.quantization_config = block

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        files = options["checkpoint_files"]
        folder = Path(files[0]).parent
        scheme_of = read_block(self.quantization_config.stored, folder / "config.json")
        stored = read_headers(files)
        _replace_layers(model, scheme_of, names.place(model, stored), folder)
        placement = names.place(model, stored)
        check_quantized_tensors(model, placement, common_place(files))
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
        mark_quantized(model)


def mark_quantized(model: torch.nn.Module, format: str = DEFAULT_FORMAT) -> None:
    """Makes `save_pretrained` describe the quantized layers, on each transformers model within.

    Without this it writes the codes under a float model's config, and they load as garbage.
    """
    quantizer = Quantizer(Settings(format=format))
    described: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and quantized_layers(module):
            module.hf_quantizer = quantizer  # type: ignore[assignment]
            # An inner model's config is the outer one's, or a part of it.
            if module not in described:
                quantizer.write_config(module)
                described.update(module.modules())


def take_blocks(config: PreTrainedConfig) -> list[object]:
    """Removes and returns the quantization blocks of a config and its parts, outermost first."""
    own = vars(config).pop("quantization_config", None)
    parts = [part for name in config.sub_configs if (part := getattr(config, name, None))]
    inner = [block for part in parts for block in take_blocks(part)]
    return inner if own is None else [own, *inner]


def _replace_layers(
    model: PreTrainedModel, scheme_of: SchemeLookup, placement: names.Placement, folder: Path
) -> None:
    for path, module in list(model.named_modules()):
        if not is_float_linear(module):
            continue
        weight = placement.direct.get(f"{path}.weight")
        paths = (path, weight.name.removesuffix(".weight")) if weight else (path,)
        scheme = scheme_of(Layer(paths, tuple(cls.__name__ for cls in type(module).__mro__)))
        if scheme is None:
            continue
        if obstacle := _obstacle(model, path, module):
            raise CheckpointError(
                f"{folder / 'config.json'} quantizes {path}, which is not supported: {obstacle}"
            )
        float_weight = weight_of(module)
        layer = QuantizedLinear(
            float_weight.shape[1],
            float_weight.shape[0],
            module.bias is not None,
            scheme=scheme,
            device="meta",
            dtype=float_weight.dtype,
        )
        # An offloaded tensor stays on the meta device, where transformers would initialise it.
        for tensor in layer.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        model.set_submodule(path, layer)
    if not quantized_layers(model):
        raise CheckpointError(
            f"{folder / 'config.json'}: quantization_config targets none of the linear layers of "
            f"{type(model).__name__}"
        )


def _obstacle(model: PreTrainedModel, path: str, module: torch.nn.Module) -> str | None:
    """Other writers quantize layers that only work because their loader decodes the weight."""
    tied = model.all_tied_weights_keys
    if f"{path}.weight" in (*tied, *tied.values()):
        return "its weight is tied to another"
    if reader := weight_reader(model, path):
        return f"{reader} uses its weight directly"
    return conversion_obstacle(module)
