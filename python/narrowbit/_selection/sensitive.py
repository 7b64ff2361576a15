"""The layers of a diffusion model that stay float unless they are named in `include`.

They embed the timestep and the inputs, modulate the blocks, or make the output. An error there
shifts every token the same way at every step, and does not average out.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from narrowbit._nn.diffusers_models import diffusers_models, kept_in_fp32

# Globs over whole names. Each covers what lies below it.
_BY_CLASS = {
    "FluxTransformer2DModel": (
        *("time_text_embed", "x_embedder", "context_embedder", "encoder_hid_proj"),
        *("*.norm*.linear", "norm_out", "proj_out"),
    ),
    "QwenImageTransformer2DModel": (
        *("time_text_embed", "img_in", "txt_in"),
        *("*.img_mod", "*.txt_mod", "norm_out", "proj_out"),
    ),
    "ZImageTransformer2DModel": (
        *("t_embedder", "all_x_embedder", "cap_embedder", "siglip_embedder"),
        *("*.adaLN_modulation", "all_final_layer"),
    ),
    "WanTransformer3DModel": ("condition_embedder", "proj_out"),
}
# What other models call their modulation and embedding layers.
_TELLING_WORD = re.compile(
    r"norm|embed|modulat|adaln|guidance|caption_proj|\.mapper"
    r"|(^|[._])(ada|mod|t?emb|time|timestep|final)($|[._\d])",
    re.IGNORECASE,
)


def sensitive_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Of each diffusers model within `model`."""
    for part in diffusers_models(model):
        names = (cls.__name__ for cls in type(part).__mro__)
        globs = next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)
        for name, module in part.named_modules():
            if _is_sensitive(part, name, globs):
                yield module


def _is_sensitive(model: nn.Module, name: str, globs: tuple[str, ...] | None) -> bool:
    if set(kept_in_fp32(model)).intersection(name.split(".")):
        return True
    if globs is not None:
        return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)
    # diffusers' own list of the layers that should not be stored in FP8.
    patterns = getattr(model, "_skip_layerwise_casting_patterns", None) or ()
    is_listed = any(re.search(pattern, name) for pattern in patterns)
    return is_listed or bool(_TELLING_WORD.search(name)) or not _is_in_a_block(model, name)


def _is_in_a_block(model: nn.Module, name: str) -> bool:
    """A block is an element of a list of modules, other than the layer itself."""
    parts = name.split(".")
    above = (".".join(parts[:depth]) for depth in range(1, len(parts) - 1))
    return any(
        isinstance(model.get_submodule(path), nn.ModuleList | nn.Sequential) for path in above
    )
