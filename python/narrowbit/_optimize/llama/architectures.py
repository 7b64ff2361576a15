"""The classes of transformers whose arithmetic is known.

A probe cannot see what a lookalike does only at distant positions or large values, so a class has
to be listed here as well as pass it.
"""

from torch import nn

_PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
_CLASSES = {
    f"transformers.models.{name}.modeling_{name}": prefix for name, prefix in _PREFIXES.items()
}


def is_known(module: object, role: str) -> bool:
    """`role` is the end of the class's name, such as "DecoderLayer". A subclass is not known."""
    kind = type(module)
    prefix = _CLASSES.get(kind.__module__)
    return prefix is not None and kind.__name__ == prefix + role


def has_hooks(module: nn.Module) -> bool:
    """transformers leaves its own in place, idle, after one call that asked for hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)
