"""Which models, and which of their modules, can take our attention, and how they come to use it.

transformers is not imported here: until something has, no model can be one of its.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from narrowbit._attention import diffusion, single_modules
from narrowbit._nn.diffusers_models import diffusers_models

IMPLEMENTATION = single_modules.IMPLEMENTATION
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
    parts = pretrained_parts(model)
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


def attention_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that `switch` can be given, by their names in `model`."""
    if denoisers := list(diffusers_models(model)):
        inner = (own for part in denoisers for own in diffusion.attention_modules(part).values())
        found = set(filter(diffusion.calls_pytorch, inner))
    elif any(map(why_unsupported, parts := pretrained_parts(model))):
        found = set()
    else:
        # A model itself looks the names up only to check them.
        inner = (own for part in parts for own in part.modules() if own not in parts)
        found = set(filter(single_modules.is_attention, inner))
    return {name: module for name, module in model.named_modules() if module in found}


def check_blocks(subject: str, model: nn.Module, names: Collection[str]) -> None:
    """Raises what `switch` would for these names, and changes nothing."""
    blocks = attention_blocks(model)
    if unknown := [name for name in names if name not in blocks]:
        known = f"its first is {next(iter(blocks))!r}" if blocks else "it has none"
        raise ValueError(
            f"{subject}: {unknown[0]!r} is not an attention module of {type(model).__name__} "
            f"that can take 8 bits; {known}"
        )
    if blocks.keys() != set(names) and not list(diffusers_models(model)):
        for name in names:
            if reason := single_modules.why_unsupported(blocks[name]):
                raise ValueError(f"{subject}: {name!r} cannot take 8 bits alone, as {reason}")


def switch(model: nn.Module, names: Collection[str] | None = None) -> None:
    """Switches the named ones of `attention_blocks`, or all. The others stay as they are.

    Text encoders beside a diffusion model see too few tokens to gain, and are left alone.
    """
    denoisers = list(diffusers_models(model))
    if names is not None:
        check_blocks("attention", model, names)
        if not names or attention_blocks(model).keys() != set(names):
            switch_module = diffusion.redirect if denoisers else single_modules.switch
            for name in names:
                switch_module(model.get_submodule(name))
            return
    for denoiser in denoisers:
        if diffusion.why_unsupported(denoiser) is None:
            diffusion.switch(denoiser)
    # Some layers hold a copy of their model's config, which `set_attn_implementation` misses.
    for part in [] if denoisers else pretrained_parts(model):
        for module in part.modules():
            config: Any = getattr(module, "config", None)
            if hasattr(config, "_attn_implementation"):
                config._attn_implementation = IMPLEMENTATION


def is_switched(model: nn.Module) -> bool:
    """Whether any of its modules has our attention."""
    return any(
        diffusion.is_redirected(own)
        or (single_modules.is_attention(own) and single_modules.is_switched(own))
        for own in model.modules()
    )


def pretrained_parts(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(type(part), "set_attn_implementation")]
