"""Keeps diffusers from taking a quantized layer's codes for float weights.

Imported only once there is a diffusers model.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import nn

from narrowbit._nn import QuantizedLinear


class Mark(DiffusersQuantizer):
    """A model's `hf_quantizer`, which `save_pretrained` asks before it writes anything."""

    def __init__(self, origin: Any = None) -> None:
        super().__init__(QuantizationConfigMixin("narrowbit"))  # type: ignore[arg-type]
        self.origin = origin  # how the checkpoint that it came from was spelled

    @property
    def is_serializable(self) -> NoReturn:
        raise ValueError(
            "save_pretrained would write narrowbit's codes under a float model's config; "
            "call narrowbit.save"
        )

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        """diffusers never loads through this class."""

    _process_model_after_weight_loading = _process_model_before_weight_loading


def guard(model: Any, origin: Any = None) -> None:
    """For a diffusers model. One without a quantized layer is left as it is."""
    if not _is_quantized(model):
        return
    model.hf_quantizer = Mark(origin)
    for module in model.modules():
        if hasattr(type(module), "fuse_projections") and _is_quantized(module):
            module.fuse_projections = _refuse_to_fuse


def _is_quantized(module: nn.Module) -> bool:
    return any(isinstance(inner, QuantizedLinear) for inner in module.modules())


def _refuse_to_fuse(*arguments: Any, **options: Any) -> NoReturn:
    raise ValueError("quantized projections cannot be fused; fuse them before narrowbit.quantize")


def _sparing_quantized_layers(name: str) -> None:
    """FLUX's LoRA loader widens a layer, or an adapter, whose `weight` has another shape.

    Packed codes always have. So these methods are shown only the adapters of float layers, and
    PEFT refuses one that does not fit a quantized layer.
    """
    if name not in vars(FluxLoraLoaderMixin):
        return
    stock: Callable[..., Any] = vars(FluxLoraLoaderMixin)[name].__func__

    @functools.wraps(stock)
    def sparing(cls: Any, transformer: Any, lora_state_dict: Any, *more: Any, **named: Any) -> Any:
        paths = {
            path.removesuffix(".base_layer")
            for path, module in transformer.named_modules(prefix=cls.transformer_name)
            if isinstance(module, QuantizedLinear)
        }
        if not paths:
            return stock(cls, transformer, lora_state_dict, *more, **named)
        shown = {k: t for k, t in lora_state_dict.items() if k.partition(".lora_")[0] not in paths}
        result = stock(cls, transformer, shown, *more, **named)
        return lora_state_dict | result if isinstance(result, dict) else result

    setattr(FluxLoraLoaderMixin, name, classmethod(sparing))


_sparing_quantized_layers("_maybe_expand_transformer_param_shape_or_error_")
_sparing_quantized_layers("_maybe_expand_lora_state_dict")
