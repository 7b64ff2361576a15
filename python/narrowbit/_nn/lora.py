"""PEFT's LoRA layer, made safe for a quantized base layer. Imported only once PEFT is in use."""

import warnings
from typing import Any, cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from narrowbit._nn.float_layers import is_finite
from narrowbit._nn.linear import QuantizedLinear
from narrowbit._nn.sharded import ShardedLinear

# The others read the float weight, and most rewrite it.
_INITIALIZATIONS = (True, False, "gaussian")


def take_over(wrapper: nn.Module) -> None:
    """Turns a wrapper that PEFT has begun to build into ours, or refuses it."""
    if type(wrapper) is lora.Linear:
        wrapper.__class__ = QuantizedLoraLinear
    elif isinstance(wrapper, BaseTunerLayer) and not isinstance(wrapper, QuantizedLoraLinear):
        raise ValueError(
            f"{type(wrapper).__module__}.{type(wrapper).__name__} would take the codes of a "
            "QuantizedLinear for its weight; narrowbit supports LoraConfig with target_modules"
        )


class QuantizedLoraLinear(lora.Linear):
    # While adapters are merged, the base layer's state from before, on the CPU. Subtracting an
    # adapter again would round the weight a second time.
    _unmerged_state: dict[str, Tensor] | None = None

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **options: Any
    ) -> None:
        if isinstance(self.get_base_layer(), ShardedLinear):
            raise ValueError("LoRA is not supported on a layer that is sharded over processes")
        if config.init_lora_weights not in _INITIALIZATIONS:
            raise ValueError(
                f"init_lora_weights={config.init_lora_weights!r} is not supported on a "
                "QuantizedLinear, which has no float weight; use True or 'gaussian'"
            )
        if (variant := self.resolve_lora_variant(config=config)) is not None:
            raise ValueError(
                f"{type(variant).__name__} is not supported on a QuantizedLinear; use plain LoRA"
            )
        super().update_layer(adapter_name, r, lora_alpha, config, **options)

    def _get_base_layer_device_and_dtype(self, base_layer: nn.Module) -> tuple[Any, None]:
        """Keeps adapters from being cast to the dtype of fp8 codes."""
        return base_layer.weight.device, None

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Requantizes the weight with all merged adapters added, so it is rounded only once more.

        This is always safe: if it raises, the layer is as it was.
        """
        names = [
            name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A
        ]
        if not names:
            return
        base = self._loaded_base()
        unmerged = self._unmerged_state or {
            name: tensor.to("cpu", copy=True) for name, tensor in base.state_dict().items()
        }
        with torch.no_grad():
            _assign(base, self._merged_state(base, unmerged, [*self.merged_adapters, *names]))
        warnings.warn(
            "Merging LoRA rounds each quantized weight again, which can undo most of the training. "
            "To keep it, merge the adapter into the float model and quantize that.",
            stacklevel=1,
        )
        self._unmerged_state = unmerged
        self.merged_adapters += names

    def unmerge(self) -> None:
        """Restores the base layer bit for bit."""
        if self._unmerged_state is None:
            warnings.warn("No adapter is merged, so there is nothing to unmerge", stacklevel=1)
            return
        _assign(self._loaded_base(), self._unmerged_state)
        self._unmerged_state = None
        self.merged_adapters.clear()

    def _loaded_base(self) -> QuantizedLinear:
        base = cast(QuantizedLinear, self.get_base_layer())
        if base.weight.is_meta or getattr(getattr(base, "_hf_hook", None), "offload", False):
            raise ValueError("LoRA cannot be merged or unmerged while its base layer is offloaded")
        return base

    def _merged_state(
        self, base: QuantizedLinear, unmerged: dict[str, Tensor], names: list[str]
    ) -> dict[str, Tensor]:
        state = {name: tensor.to(base.weight.device) for name, tensor in unmerged.items()}
        weight = base._storage.dequantize(base._parameters | state, torch.float32)
        for name in names:
            down, up = cast(nn.Linear, self.lora_A[name]), cast(nn.Linear, self.lora_B[name])
            scaling = self.scaling[name]
            weight.addmm_(up.weight.to(weight), down.weight.to(weight), alpha=scaling)
            if up.bias is not None:
                if "bias" not in state:
                    raise ValueError(f"adapter {name!r} has lora_bias, but its layer has no bias")
                state["bias"] = state["bias"] + scaling * up.bias.to(weight)
            if not is_finite(weight) or not is_finite(state.get("bias", weight[:0])):
                raise ValueError(f"adapter {name!r} holds inf or NaN, but needs to be finite")
        codes = base._storage.quantize(weight, base.weight_scale.dtype)
        return state | {name: tensor for name, tensor in codes.items() if tensor is not None}


def _assign(layer: QuantizedLinear, state: dict[str, Tensor]) -> None:
    """Writes to fresh memory, as a loaded layer's may be a map of its checkpoint."""
    for name, tensor in state.items():
        parameter = layer.get_parameter(name)
        parameter.data = tensor.to(parameter)
