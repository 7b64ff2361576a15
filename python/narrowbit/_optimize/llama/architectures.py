"""The classes of transformers whose arithmetic is known.

A probe cannot see what a lookalike does only at distant positions or large values, so a class has
to be listed here as well as pass it.
"""

from typing import Any

from narrowbit._optimize.matching import require

ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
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


def head_norms(attention: Any) -> tuple[Any, ...]:
    return (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()


def check_layer(layer: Any) -> None:
    require(is_known(layer, "DecoderLayer"), f"{type(layer).__name__} has no fused form")
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *head_norms(attention)]
    parts = [(attention, "Attention"), (layer.mlp, "MLP")]
    for part, role in (*parts, *((norm, "RMSNorm") for norm in norms)):
        require(is_known(part, role), f"it has a {type(part).__name__} for its {role}")
    require(len({norm.variance_epsilon for norm in norms[2:]}) < 2, "its heads' norms differ")
    activation = type(layer.mlp.act_fn).__name__
    require(activation in ACTIVATIONS, f"its activation is {activation}")
    drops = attention.training and attention.attention_dropout
    require(not drops, "it is in training mode, with dropout")
    size = attention.head_dim
    require(size % 16 == 0 and size <= 256, f"its head size is {size}, not 16, 32, ... or 256")
