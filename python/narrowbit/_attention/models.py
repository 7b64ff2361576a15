"""Which transformers models can take our attention, and how they come to use it.

transformers is not imported here: until something has, no model can be one of its.
"""

from typing import Any

from torch import nn

from narrowbit._attention import diffusion
from narrowbit._nn.diffusers_models import diffusers_models

IMPLEMENTATION = "narrowbit"
CHOICES = ("int8",)
# In config.json. Under `attn_implementation` it would stop transformers alone from loading it.
SAVED_FIELD = "narrowbit_attention"
_UNSUPPORTED_FIELDS = {
    "attn_logit_softcapping": "caps its attention scores",
    "index_n_heads": "selects keys by index",
    "indexer_n_heads": "selects keys by index",
    "output_attentions": "returns its attention weights",
}


def why_unsupported(model: Any) -> str | None:
    """For one transformers model, apart from those within it."""
    name = type(model).__name__
    if not model._can_set_attn_implementation():
        return f"{name} does not use transformers' attention interface"
    # Any other would read our masks, which are SDPA's, as if they were additive.
    if not model._supports_sdpa:
        return f"{name} does not support scaled dot-product attention"
    for field, feature in _UNSUPPORTED_FIELDS.items():
        if getattr(model.config, field, None):
            return f"{name} {feature} (`{field}`), which narrowbit's attention does not do"
    return None


def check_choice(operation: str, model: nn.Module, choice: str) -> None:
    if choice not in CHOICES:
        raise ValueError(f"{operation}: `attention` is {choice!r}, but needs to be 'int8' or None")
    parts = _pretrained(model)
    if denoisers := list(diffusers_models(model)):
        if all(reasons := [*map(diffusion.why_unsupported, denoisers)]):
            raise ValueError(f"{operation}: `attention` was given, but {reasons[0]}")
        return
    if not parts:
        raise ValueError(
            f"{operation}: `attention` was given, but a {type(model).__name__} holds no "
            "transformers or diffusers model; call narrowbit.attention in its forward"
        )
    for part in parts:
        if reason := why_unsupported(part):
            raise ValueError(f"{operation}: `attention` was given, but {reason}")


def switch(model: nn.Module) -> None:
    """Text encoders beside a diffusion model see too few tokens to gain, and are left alone.

    Some layers hold a copy of their model's config, which `set_attn_implementation` misses.
    """
    denoisers = list(diffusers_models(model))
    for denoiser in denoisers:
        if diffusion.why_unsupported(denoiser) is None:
            diffusion.switch(denoiser)
    for part in [] if denoisers else _pretrained(model):
        for module in part.modules():
            config: Any = getattr(module, "config", None)
            if hasattr(config, "_attn_implementation"):
                config._attn_implementation = IMPLEMENTATION


def record_choice(model: Any) -> None:
    """Makes the config say whether the whole model now uses our attention."""
    vars(model.config).pop(SAVED_FIELD, None)
    if all(part.config._attn_implementation == IMPLEMENTATION for part in _pretrained(model)):
        setattr(model.config, SAVED_FIELD, "int8")


def restore_choice(config: Any) -> None:
    """Applies a saved choice, unless the caller has named an implementation."""
    choice = vars(config).pop(SAVED_FIELD, None)
    if choice is None or config._attn_implementation is not None:
        return
    if choice not in CHOICES:
        raise ValueError(f"{SAVED_FIELD} is {choice!r}, but needs to be 'int8'")
    config._attn_implementation = IMPLEMENTATION


def _pretrained(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(type(part), "set_attn_implementation")]
