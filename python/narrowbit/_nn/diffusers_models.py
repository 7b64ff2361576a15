"""What the other layers need to know about diffusers' models.

diffusers is not imported here: until something has, no model can be one of its.
"""

import sys
from collections.abc import Iterator

from torch import nn


def is_diffusers_model(module: object) -> bool:
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    return base is not None and isinstance(module, base)


def diffusers_models(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones: a U-Net holds transformers that are models in their own right."""
    if is_diffusers_model(model):
        yield model
    else:
        for child in model.children():
            yield from diffusers_models(child)


def kept_in_fp32(model: nn.Module) -> list[str]:
    """diffusers loads a tensor in fp32 if a component of its name is one of these."""
    names = getattr(model, "_keep_in_fp32_modules", None) or []
    return [names] if isinstance(names, str) else list(names)


def check_plain(operation: str, model: nn.Module) -> None:
    """Refuses a model whose own layers are not the whole truth about its weights."""
    name = type(model).__name__
    if getattr(model, "peft_config", None):
        raise ValueError(
            f"{operation}: {name} has LoRA adapters; call unload_lora_weights first, "
            "after fuse_lora if their effect is to stay"
        )
    for module in model.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
        # A group keeps its own list of tensors, and may leave uninitialized memory in the layers.
        if "group_offloading" in hooks:
            raise ValueError(f"{operation}: {name} is group offloaded; {operation} it before that")
        if "layerwise_casting" in hooks:
            raise ValueError(f"{operation}: {name} has layerwise casting, which rounds its weights")
        if getattr(vars(module).get("_hf_hook"), "offload", False):
            raise ValueError(
                f"{operation}: {name} is offloaded layer by layer; "
                "call its pipeline's remove_all_hooks first"
            )
